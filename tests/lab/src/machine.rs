//! A machine: a set of namespaces that lives as long as its PID 1.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::{EC2, IMDS, Netns, tools};

/// A handle on a running machine, through which its files and namespaces are reached.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Machine {
    pub pid: u32,
}

impl Machine {
    pub fn netns(self) -> Netns {
        Netns(format!("/proc/{}/ns/net", self.pid).into())
    }

    /// Where a file of the machine is, seen from outside.
    pub fn path(self, inside: &str) -> PathBuf {
        // Followed from outside, the link /var/run would lead out of the machine.
        let inside = inside
            .strip_prefix("/var/run")
            .map_or_else(|| inside.to_owned(), |rest| format!("/run{rest}"));
        format!("/proc/{}/root{inside}", self.pid).into()
    }

    /// A command that runs inside. It inherits no credentials or proxies, and an AWS SDK finds the lab.
    pub fn command(self, program: impl AsRef<OsStr>) -> Command {
        let path = std::env::join_paths(tools::search_path()).unwrap_or_default();
        let mut command = Command::new("nsenter");
        command
            .args([
                "--target",
                &self.pid.to_string(),
                "--mount",
                "--uts",
                "--ipc",
                "--net",
                "--pid",
                "--",
            ])
            .arg(program)
            .env_clear()
            .envs(std::env::var("TERM").map(|term| ("TERM", term)))
            .env("PATH", format!("/run/bin:{}", path.display()))
            .env("HOME", "/run")
            .env("AWS_ENDPOINT_URL_EC2", format!("http://{EC2}"))
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", format!("http://{IMDS}"));
        command
    }
}

/// Owns a machine's PID 1, which reads a pipe from this process and so ends even if this one
/// crashes.
pub struct InitProcess(Child);

impl InitProcess {
    /// Boots a machine. `folders` is empty for a host. For a node it holds the lab's folder, the
    /// binaries' folder and, in a cluster, the node's cgroup.
    pub fn spawn(name: &str, folders: &[&Path]) -> Result<(Self, Machine)> {
        let mut child = Command::new("unshare")
            .args(["--mount", "--uts", "--ipc", "--net", "--pid", "--fork", "--kill-child"])
            .args(["bash", "-c", include_str!("machine.sh"), "init", name])
            .args(folders)
            .current_dir("/")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot run unshare, which is in the package util-linux")?;
        let mut line = String::new();
        BufReader::new(child.stdout.take().expect("stdout is piped")).read_line(&mut line)?;
        let Ok(pid) = line.trim().parse() else {
            bail!(
                "{name} did not boot: {}",
                String::from_utf8_lossy(&child.wait_with_output()?.stderr).trim_end()
            );
        };
        Ok((Self(child), Machine { pid }))
    }

    /// Begins the shutdown without waiting for it. Dropping this waits.
    pub fn begin_shutdown(&mut self) {
        self.0.stdin.take();
    }
}

impl Drop for InitProcess {
    fn drop(&mut self) {
        self.begin_shutdown();
        self.0.wait().ok();
    }
}
