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

pub const STAGE: &str = "linux-6.1";
/// The suites, and which of their tests run.
const TESTS: [(&str, &str); 2] =
    [("packets", ""), ("datapath", "every_path an_upgrade an_ingress_qdisc others_filters")];
const PASSED: &str = "Every test passed on Linux 6.1.";

/// With a `filter`, runs the tests of its suites whose names contain that instead.
pub fn run(bin_dir: &Path, filter: Option<&str>) -> Result<()> {
    crate::setup::tests()?;
    let (kernel, mut qemu) = (fetch::kernel()?, fetch::qemu()?);
    let mut job = vec![
        "#!/bin/sh".to_owned(),
        format!("export PATH={}", quoted(std::env::join_paths(tools::search_path())?)),
        format!("export XDG_CACHE_HOME={}", quoted(tools::folder().join("../..").canonicalize()?)),
        format!("export PODLANE_BIN_DIR={} TMPDIR=/run", quoted(bin_dir)),
        "uname -r | tee /dev/console | grep -q '^6\\.1\\.' &&".to_owned(),
    ];
    for (suite, tests) in TESTS {
        let (binary, tests) = (quoted(test_binary(suite)?), filter.map_or(tests.into(), quoted));
        job.push(format!("{binary} --color=never --nocapture --test-threads=1 {tests} &&"));
    }
    job.push(format!("echo {PASSED}\nexec {} poweroff -f\n", quoted(tools::find("busybox")?)));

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
    .arg(initramfs(folder.path(), &kernel, &job.join("\n"))?);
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

fn test_binary(suite: &str) -> Result<String> {
    let build = "test --locked --package podlane-tests --no-run --message-format=json-render-diagnostics --test";
    let messages = tools::cargo().args(build.split(' ')).arg(suite).run()?;
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let binary = messages.find_map(|message| Some(message["executable"].as_str()?.to_owned()));
    binary.with_context(|| format!("cargo built no binary for the suite {suite}"))
}

/// Holds just enough to mount the host's files. Other modules are loaded from there on demand.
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
