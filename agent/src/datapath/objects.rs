//! The eBPF objects that the agent embeds, one for each IP family, and the programs in them.

use anyhow::{Context, Result, anyhow, ensure};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel, programs::SchedClassifier, util::KernelVersion};
use podlane_abi::{CalledProgram, Hook, IpFamily};

use crate::digest::sha1_hex;

/// aya reads an object's headers in place.
#[repr(C, align(8))]
struct Aligned<T>(T);

/// Embeds the file that a variable of build.rs names. Each object has an ELF section of the binary to itself, where
/// the tests and `objcopy --dump-section` find it.
macro_rules! embed {
    ($variable:literal in $section:literal) => {{
        #[allow(unsafe_code, reason = "the section holds only constant bytes")]
        #[unsafe(link_section = $section)]
        static OBJECT: Aligned<[u8; include_bytes!(env!($variable)).len()]> =
            Aligned(*include_bytes!(env!($variable)));
        OBJECT.0.as_slice()
    }};
}

pub fn bytes_of(family: IpFamily) -> &'static [u8] {
    family.pick(
        embed!("PODLANE_EBPF_IPV4" in ".ebpf.ipv4"),
        embed!("PODLANE_EBPF_IPV6" in ".ebpf.ipv6"),
    )
}

/// Names the programs that this release runs for these families.
pub fn digest(families: &[IpFamily]) -> String {
    let digests: Vec<_> = families.iter().map(|&family| sha1_hex(bytes_of(family))).collect();
    digests.join("-")
}

pub fn check_kernel() -> Result<()> {
    judge_kernel(KernelVersion::current()?, &rustix::system::uname().version().to_string_lossy())
}

/// `build` is what `uname -v` prints.
fn judge_kernel(running: KernelVersion, build: &str) -> Result<()> {
    ensure!(
        running >= KernelVersion::new(6, 1, 0),
        "podlane needs Linux 6.1 or later, and this node runs {running}"
    );
    // Two programs could then be under way on one CPU, and share its slot for a packet's state.
    ensure!(
        !build.split_whitespace().any(|word| word == "PREEMPT_RT"),
        "podlane does not support a real-time kernel, and this node's is built with PREEMPT_RT"
    );
    Ok(())
}

pub fn loader<'a>() -> EbpfLoader<'a> {
    let mut loader = EbpfLoader::new();
    // The programs read no kernel type, and the kernel's BTF takes tens of megabytes.
    loader.btf(None).verifier_log_level(VerifierLogLevel::DEBUG);
    loader
}

pub fn program_name(hook: Hook) -> String {
    format!("podlane_{}", hook.name().replace('-', "_"))
}

/// The programs that a node runs of a family's object. IPv4's has those that serve both families.
pub fn program_names(family: IpFamily) -> impl Iterator<Item = String> {
    let called = CalledProgram::AFTER_PIPELINE.map(|program| program.name.to_owned());
    let shared = Hook::ALL.iter().copied().map(program_name).chain(called);
    shared
        .filter(move |_| family == IpFamily::V4)
        .chain([CalledProgram::pipeline(family).name.to_owned()])
}

/// Returns a program. The verifier judges it first, unless it has already.
pub fn verified<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut SchedClassifier> {
    let program: &mut SchedClassifier =
        object.program_mut(name).context("the object lacks a program")?.try_into()?;
    if program.fd().is_err() {
        program.load().map_err(|error| {
            // The verifier's log has thousands of lines, and ends with its reason.
            let text = format!("{:#}", anyhow!(error));
            let tail: Vec<_> = text.lines().rev().take(40).collect();
            let tail: Vec<_> = tail.into_iter().rev().collect();
            anyhow!("the kernel refused the program {name}: {}", tail.join("\n"))
        })?;
    }
    Ok(program)
}

pub fn verify_all(object: &mut Ebpf, family: IpFamily) -> Result<()> {
    program_names(family).try_for_each(|name| verified(object, &name).map(drop))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_kernel_is_named_in_the_refusal() {
        let error = judge_kernel(KernelVersion::new(5, 15, 9), "#1 SMP").unwrap_err();
        assert_eq!(
            error.to_string(),
            "podlane needs Linux 6.1 or later, and this node runs 5.15.9"
        );
        assert!(judge_kernel(KernelVersion::new(6, 1, 0), "#1 SMP PREEMPT_DYNAMIC").is_ok());
    }

    #[test]
    fn a_real_time_kernel_is_refused_by_name() {
        let error = judge_kernel(KernelVersion::new(6, 12, 0), "#1 SMP PREEMPT_RT Debian 6.12.9-1");
        assert!(error.unwrap_err().to_string().contains("PREEMPT_RT"));
    }
}
