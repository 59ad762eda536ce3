//! The stage `linux-6.1`: the oldest supported kernel, in QEMU.
//!
//! The virtual machine has no network device, and sees this machine's files read-only. It runs the
//! same test binaries as the other stages.

mod fetch;

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use podlane_lab::{Run, tools};
use serde_json::Value;

use self::fetch::Kernel;
use crate::libtest;

pub const STAGE: &str = "linux-6.1";
/// The suites that run, each with the filters that select its tests. The empty filter selects all.
const TESTS: [(&str, &[&str]); 2] = [
    ("packets", &[""]),
    ("datapath", &["every_path", "an_upgrade", "an_ingress_qdisc", "others_filters"]),
];
const PASSED: &str = "Every test passed on Linux 6.1.";

/// Runs the tests in [`TESTS`], or those of the same suites that match `filter`. Returns how many
/// matches there were.
pub fn run(bin_dir: &Path, filter: Option<&str>) -> Result<usize> {
    crate::setup::tests()?;
    let (mut commands, mut total) = (Vec::new(), 0);
    for (suite, filters) in TESTS {
        let binary = test_binary(suite)?;
        total += match filter {
            Some(_) => libtest::count(|| Command::new(&binary), filter)?,
            None => count_requiring_each(&binary, filters).context(suite)?,
        };
        let filters = filter.as_ref().map_or(filters, std::slice::from_ref);
        let filters = filters.iter().map(quoted).collect::<Vec<_>>().join(" ");
        let binary = quoted(binary);
        commands.push(format!("{binary} --color=never --nocapture --test-threads=1 {filters}"));
    }
    if total > 0 {
        boot(&script(bin_dir, &commands)?)?;
    }
    Ok(total)
}

/// Fails if any one filter matches no test, as happens when a test is renamed.
fn count_requiring_each(binary: &Path, filters: &[&str]) -> Result<usize> {
    let count = |filter: &&str| {
        let count = libtest::count(|| Command::new(binary), Some(filter))?;
        ensure!(count > 0, "no test's name contains {filter:?}; update TESTS in {}", file!());
        Ok(count)
    };
    filters.iter().map(count).sum()
}

/// Makes the script that the virtual machine runs. It prints [`PASSED`] if every command succeeds.
fn script(bin_dir: &Path, commands: &[String]) -> Result<String> {
    let lines = [
        "#!/bin/sh".to_owned(),
        format!("export PATH={}", quoted(std::env::join_paths(tools::search_path())?)),
        format!("export XDG_CACHE_HOME={}", quoted(tools::folder().join("../..").canonicalize()?)),
        format!("export PODLANE_BIN_DIR={} TMPDIR=/run", quoted(bin_dir)),
        "uname -r | tee /dev/console | grep -q '^6\\.1\\.' &&".to_owned(),
        format!("{} &&", commands.join(" &&\n")),
        format!("echo {PASSED}\nexec {} poweroff -f\n", quoted(tools::find("busybox")?)),
    ];
    Ok(lines.join("\n"))
}

fn boot(job: &str) -> Result<()> {
    let (kernel, mut qemu) = (fetch::kernel()?, fetch::qemu()?);
    let folder = tempfile::tempdir()?;
    // Nested virtualisation is often missing or broken where CI runs, so the CPU is emulated.
    // Without RDRAND, the agent would wait for ever for the kernel to gather entropy.
    qemu.args(
        "-accel tcg -cpu qemu64,+rdrand -m 1536 -nodefaults -display none -serial stdio -no-reboot"
            .split(' '),
    )
    .args([
        "-virtfs",
        "local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap",
    ])
    .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off", "-kernel"])
    .arg(kernel.image())
    .arg("-initrd")
    .arg(initramfs(folder.path(), &kernel, job)?);
    let mut machine =
        qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot run QEMU")?;
    let mut has_passed = false;
    for line in BufReader::new(machine.stdout.take().expect("stdout is piped")).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        eprintln!("{line}");
        has_passed |= line == PASSED;
    }
    let status = machine.wait()?;
    ensure!(status.success(), "QEMU failed or ran out of time ({status})");
    ensure!(has_passed, "not every test passed on Linux {}", kernel.release);
    Ok(())
}

fn quoted(word: impl AsRef<std::ffi::OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

fn test_binary(suite: &str) -> Result<PathBuf> {
    let build = "test --locked --package podlane-tests --no-run --message-format=json-render-diagnostics --test";
    let messages = tools::cargo().args(build.split(' ')).arg(suite).run()?;
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let binary = messages.find_map(|message| Some(message["executable"].as_str()?.into()));
    binary.with_context(|| format!("cargo built no binary for the suite {suite}"))
}

/// Makes an initramfs with just enough to mount the host's files. Other modules are loaded from
/// there on demand.
fn initramfs(folder: &Path, kernel: &Kernel, job: &str) -> Result<PathBuf> {
    let (root, busybox, modprobe) =
        (folder.join("root"), tools::find("busybox")?, tools::find("modprobe")?);
    fs::create_dir_all(root.join("modules"))?;
    fs::create_dir(root.join("host"))?;
    fs::copy(&busybox, root.join("busybox"))?;
    let loader =
        format!("#!/bin/sh\nexec {} -d {} \"$@\"\n", quoted(&modprobe), quoted(&kernel.root));
    for (name, script) in [("init", include_str!("init.sh")), ("job", job), ("modprobe", &loader)] {
        fs::write(root.join(name), script)?;
        fs::set_permissions(root.join(name), Permissions::from_mode(0o755))?;
    }
    let needed = (Command::new(modprobe).arg("-d").arg(&kernel.root))
        .args(["-S", &kernel.release, "--show-depends", "-a", "virtio_pci", "9pnet_virtio", "9p"])
        .run()?;
    let mut modules = Vec::new();
    for module in needed.lines().filter_map(|line| line.trim_end().strip_prefix("insmod ")) {
        if !modules.contains(&module) {
            fs::copy(module, root.join(format!("modules/{:02}.ko", modules.len())))?;
            modules.push(module);
        }
    }
    let pack = r#"find . | "$0" cpio -o -H newc >../initramfs"#;
    Command::new("sh").args(["-c", pack]).arg(busybox).current_dir(root).run()?;
    Ok(folder.join("initramfs"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_filter_without_a_match_fails_although_another_matches() {
        let (this_binary, matching) = (std::env::current_exe().unwrap(), "one_filter_without");
        assert_eq!(count_requiring_each(&this_binary, &[matching]).unwrap(), 1);
        let error = count_requiring_each(&this_binary, &[matching, "renamed_away"]).unwrap_err();
        assert!(error.to_string().contains("renamed_away"), "{error}");
    }
}
