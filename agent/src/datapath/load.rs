//! Loads the embedded programs, and pins them with their maps.

use std::{collections::BTreeMap, ffi::CStr, fs, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    maps::{Map, MapInfo},
    programs::SchedClassifier,
    util::KernelVersion,
};
use podlane_abi::Hook;
use rustix::mount::{MountFlags, mount};

use super::{FlowTable, maps};
use crate::{
    digest::sha1_hex,
    settings::{ServiceMode, Settings},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("PODLANE_EBPF_OBJECT"));

/// Each map that is pinned, and its size under `services.mode: ebpf` if it is otherwise 1.
const MAPS: [(&str, Option<u32>); 20] = [
    ("CONFIG", None),
    ("LOCALS", None),
    ("ENIS", None),
    ("RANGES", None),
    ("PROXIED", None),
    ("FLOW_TABLES", None),
    ("UNRECORDED", None),
    ("DATAGRAMS", None),
    ("HOST_PORTS", None),
    ("FRONTENDS", Some(65_536)),
    ("BACKENDS", Some(262_144)),
    ("MEMBERS", Some(262_144)),
    ("SOURCE_RANGES", None),
    ("AFFINITY", Some(32_768)),
    ("PACKETS", None),
    ("DROPS", None),
    ("TABLE_EVENTS", None),
    ("TRACE_FILTER", None),
    ("TRACE", None),
    ("AYA_LOGS", None),
];

pub struct Loaded {
    pub programs: BTreeMap<Hook, SchedClassifier>,
    /// Holds the buffer of the programs' log.
    pub object: Ebpf,
    /// Why this release's programs did not load, if these are the previous one's.
    pub failure: Option<anyhow::Error>,
}

pub fn check_kernel(running: KernelVersion) -> Result<()> {
    ensure!(
        running >= KernelVersion::new(6, 1, 0),
        "podlane needs Linux 6.1 or later, and this node runs {running}"
    );
    Ok(())
}

/// Has the verifier judge the programs, and leaves nothing behind.
pub fn verify() -> Result<()> {
    check_kernel(KernelVersion::current()?)?;
    pass_verifier(&mut loader().load(OBJECT)?)
}

/// Makes the pinned maps and programs be this release's. The links are not touched.
pub fn load(settings: &Settings) -> Result<Loaded> {
    check_kernel(KernelVersion::current()?)?;
    mount_bpffs().context("cannot mount bpffs on /sys/fs/bpf")?;
    let folder = maps::folder();
    let all_programs = folder.join("programs");
    fs::create_dir_all(&all_programs)?;

    let mut loader = loader();
    // A connection has an entry for each direction.
    loader.map_max_entries("FLOWS", settings.datapath.max_flows.saturating_mul(2));
    let mut new_maps = Vec::new();
    for (name, size) in MAPS {
        let pin = folder.join(name.to_lowercase());
        let size =
            size.map(|size| if settings.services.mode == ServiceMode::Ebpf { size } else { 1 });
        if let Some(size) = size {
            loader.map_max_entries(name, size);
        }
        // aya would reuse a pinned map of another size.
        let fits = |pinned: MapInfo| size.is_none_or(|size| size == pinned.max_entries());
        if MapInfo::from_pin(&pin).is_ok_and(fits) {
            loader.map_pin_path(name, pin);
        } else {
            new_maps.push(name);
        }
    }
    let mut object = loader.load(OBJECT).context("cannot create the eBPF maps")?;

    // A restart finds its own programs pinned, and is spared the verifier.
    let ours = all_programs.join(sha1_hex(OBJECT));
    let outcome = if new_maps.is_empty() && ours.is_dir() {
        Ok(())
    } else {
        pass_verifier(&mut object).and_then(|()| pin(&mut object, &new_maps, &ours))
    };
    let (programs, failure) = match outcome {
        Ok(()) => (pinned_programs(&ours)?, None),
        Err(error) => match fs::read_dir(&all_programs)?
            .find_map(|entry| pinned_programs(&entry.ok()?.path()).ok())
        {
            Some(programs) => (programs, Some(error)),
            None => return Err(error),
        },
    };
    let Some(Map::HashMap(fresh)) = object.take_map("FLOWS") else {
        return Err(anyhow!("the object has no flow table"));
    };
    FlowTable::resize(fresh).context("cannot set up the flow table")?;
    Ok(Loaded { programs, object, failure })
}

fn loader() -> EbpfLoader<'static> {
    let mut loader = EbpfLoader::new();
    // The programs read no kernel type, and the kernel's BTF takes tens of megabytes.
    loader.btf(None).verifier_log_level(VerifierLogLevel::DEBUG);
    loader
}

pub(super) fn program_name(hook: Hook) -> String {
    format!("podlane_{}", hook.name().replace('-', "_"))
}

fn program(object: &mut Ebpf, hook: Hook) -> Result<&mut SchedClassifier> {
    Ok(object.program_mut(&program_name(hook)).context("the object lacks a program")?.try_into()?)
}

fn pass_verifier(object: &mut Ebpf) -> Result<()> {
    for &hook in Hook::ALL {
        program(object, hook)?.load().map_err(|error| {
            // The verifier's log has thousands of lines, and ends with its reason.
            let text = format!("{:#}", anyhow!(error));
            let tail: Vec<_> = text.lines().rev().take(40).collect();
            let tail: Vec<_> = tail.into_iter().rev().collect();
            anyhow!("the kernel refused the program {}: {}", program_name(hook), tail.join("\n"))
        })?;
    }
    Ok(())
}

/// The folder of the programs appears last and whole, so a crash here only repeats the work.
fn pin(object: &mut Ebpf, new_maps: &[&str], programs: &Path) -> Result<()> {
    let folder = maps::folder();
    let all_programs = folder.join("programs");
    fs::remove_dir_all(&all_programs)?;
    for name in new_maps {
        let pin = folder.join(name.to_lowercase());
        if pin.exists() {
            fs::remove_file(&pin)?;
        }
        object.map(name).context("the object lacks a map")?.pin(pin)?;
    }
    let unfinished = all_programs.join("unfinished");
    fs::create_dir_all(&unfinished)?;
    for &hook in Hook::ALL {
        program(object, hook)?.pin(unfinished.join(program_name(hook)))?;
    }
    Ok(fs::rename(unfinished, programs)?)
}

fn pinned_programs(folder: &Path) -> Result<BTreeMap<Hook, SchedClassifier>> {
    let open = |&hook| Ok((hook, SchedClassifier::from_pin(folder.join(program_name(hook)))?));
    Hook::ALL.iter().map(open).collect()
}

/// In a container, `/sys/fs/bpf` is a shared mount of the host's, so this one outlives it.
fn mount_bpffs() -> Result<()> {
    const MOUNT_POINT: &str = "/sys/fs/bpf";
    if rustix::fs::statfs(MOUNT_POINT)?.f_type != libc::BPF_FS_MAGIC {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount("bpf", MOUNT_POINT, "bpf", flags, None::<&CStr>)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_kernel_is_named_in_the_refusal() {
        let error = check_kernel(KernelVersion::new(5, 15, 9)).unwrap_err();
        assert_eq!(
            error.to_string(),
            "podlane needs Linux 6.1 or later, and this node runs 5.15.9"
        );
        assert!(check_kernel(KernelVersion::new(6, 1, 0)).is_ok());
    }
}
