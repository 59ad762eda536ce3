//! A virtual machine that runs some commands and powers off.
//!
//! It has no network device, and its root is a folder of this machine, which it sees read-only.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use podlane_lab::{Run, tools};

use super::fetch::{self, Kernel};
use crate::architecture::Architecture;
use crate::libtest::Tally;

const PASSED: &str = "Every command in the virtual machine succeeded.";

pub struct Guest {
    pub architecture: Architecture,
    pub kernel: Kernel,
    /// The kernel and `busybox` lie inside it.
    pub root: PathBuf,
    /// A static one.
    pub busybox: PathBuf,
}

pub fn quoted(word: impl AsRef<OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

impl Guest {
    /// Fails unless every command succeeds. The tests that they run are added to `tally`.
    pub fn run(&self, commands: &[String], tally: &mut Tally) -> Result<()> {
        let job = format!(
            "#!/bin/sh\nuname -rm &&\n{} &&\necho {PASSED}\nexec {} poweroff -f\n",
            commands.join(" &&\n"),
            self.inside(&self.busybox)?
        );
        // Nested virtualisation is often missing or broken where CI runs, so the CPU is emulated.
        // Without a source of random numbers, the agent would wait for ever for the kernel's entropy.
        let (machine, console) = match self.architecture {
            Architecture::ARM64 => ("-machine virt -cpu max,pauth=off,sve=off", "ttyAMA0"),
            _ => ("-cpu qemu64,+rdrand", "ttyS0"),
        };
        let (mut qemu, folder) = (fetch::qemu(self.architecture)?, tempfile::tempdir()?);
        let share = format!(
            "local,path={},mount_tag=host,readonly=on,security_model=none,multidevs=remap",
            self.root.display()
        );
        qemu.args(machine.split(' '))
            .args(
                "-accel tcg -m 1536 -nodefaults -display none -serial stdio -no-reboot".split(' '),
            )
            .args([
                "-virtfs",
                &share,
                "-append",
                &format!("console={console} quiet panic=-1 mitigations=off"),
                "-kernel",
            ])
            .arg(self.kernel.image())
            .arg("-initrd")
            .arg(self.initramfs(folder.path(), &job)?);
        let mut machine =
            qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot run QEMU")?;
        let mut has_passed = false;
        for line in BufReader::new(machine.stdout.take().expect("stdout is piped")).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            // Other stages may be printing too.
            eprintln!("{}: {line}", self.kernel.release);
            *tally += Tally::of_line(&line).unwrap_or_default();
            has_passed |= line == PASSED;
        }
        let status = machine.wait()?;
        ensure!(status.success(), "QEMU failed or ran out of time ({status})");
        ensure!(has_passed, "not every test passed on Linux {}", self.kernel.release);
        Ok(())
    }

    /// A file's path as the guest sees it, quoted for its shell.
    fn inside(&self, path: &Path) -> Result<String> {
        Ok(quoted(Path::new("/").join(path.strip_prefix(&self.root)?)))
    }

    /// Makes an initramfs with just enough to mount the host's files. Other modules are loaded from
    /// there on demand.
    fn initramfs(&self, folder: &Path, job: &str) -> Result<PathBuf> {
        let (root, kernel, modprobe) =
            (folder.join("root"), &self.kernel, tools::find("modprobe")?);
        fs::create_dir_all(root.join("modules"))?;
        fs::create_dir(root.join("host"))?;
        fs::copy(&self.busybox, root.join("busybox"))?;
        let loader =
            format!("#!/bin/sh\nexec /sbin/modprobe -d {} \"$@\"\n", self.inside(&kernel.root)?);
        for (name, script) in
            [("init", include_str!("init.sh")), ("job", job), ("modprobe", &loader)]
        {
            fs::write(root.join(name), script)?;
            fs::set_permissions(root.join(name), Permissions::from_mode(0o755))?;
        }
        let needed = (Command::new(modprobe).arg("-d").arg(&kernel.root))
            .args([
                "-S",
                &kernel.release,
                "--show-depends",
                "-a",
                "virtio_pci",
                "9pnet_virtio",
                "9p",
            ])
            .run()?;
        let mut modules = Vec::new();
        for module in needed.lines().filter_map(|line| line.trim_end().strip_prefix("insmod ")) {
            if !modules.contains(&module) {
                let name = module.rsplit('/').next().unwrap_or_default();
                fs::copy(module, root.join(format!("modules/{:02}-{name}", modules.len())))?;
                modules.push(module);
            }
        }
        let pack = r#"find . | "$0" cpio -o -H newc >../initramfs"#;
        Command::new("sh")
            .args(["-c", pack])
            .arg(tools::find("busybox")?)
            .current_dir(root)
            .run()?;
        Ok(folder.join("initramfs"))
    }
}
