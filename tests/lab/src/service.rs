//! A long-running program on a node, which outlives whoever started it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::machine::Machine;
use crate::{Run, wait_for};

/// Starts the program in the node's cgroup and records its process id, then lets go of the caller
/// and waits to record its exit status.
const SUPERVISE: &str = r#"
rm -f "$0.exit"
[ ! -e /sys/fs/cgroup/cgroup.procs ] || echo $$ >/sys/fs/cgroup/cgroup.procs
nsenter --target 1 --cgroup -- "$@" </dev/null >>"$0.log" 2>&1 &
echo $! >"$0.pid"
exec >/dev/null 2>&1
wait $!
echo $? >"$0.exit"
"#;

pub struct Service {
    pub(crate) machine: Machine,
    /// Its files are this path with an extension.
    pub(crate) stem: PathBuf,
}

impl Service {
    pub(crate) fn file(&self, extension: &str) -> PathBuf {
        self.stem.with_added_extension(extension)
    }

    fn number(&self, extension: &str) -> Option<i32> {
        fs::read_to_string(self.file(extension)).ok()?.trim().parse().ok()
    }

    /// A command that starts `program` as this service, and ends as soon as it has.
    pub fn launcher(&self, program: impl AsRef<std::ffi::OsStr>) -> Result<Command> {
        ensure!(self.pid().is_none(), "{} is already running", self.stem.display());
        let mut command = self.machine.command("setsid");
        command.args(["--fork", "sh", "-c", SUPERVISE]).arg(&self.stem).arg(program);
        Ok(command)
    }

    /// Its process id in the node, while it runs.
    pub fn pid(&self) -> Option<i32> {
        self.number("pid").filter(|_| self.exit_status().is_none())
    }

    /// How its last run ended, as a shell reports it: 137 after SIGKILL.
    pub fn exit_status(&self) -> Option<i32> {
        self.number("exit")
    }

    pub fn wait_for_exit(&self) -> Result<i32> {
        let what = format!("{} to exit", self.stem.display());
        wait_for(&what, Duration::from_mins(1), || self.exit_status().context("it still runs"))
    }

    /// Sends a signal, named as for `kill`, if it runs.
    pub fn signal(&self, name: &str) -> Result<()> {
        let Some(pid) = self.pid() else { return Ok(()) };
        // It may end by itself at any moment, which is no failure.
        self.machine
            .command("sh")
            .args(["-c", &format!("kill -s {name} {pid} || ! kill -0 {pid}")])
            .run()
            .map(drop)
    }

    /// Sends SIGTERM, and waits for it to end.
    pub fn stop(&self) -> Result<()> {
        self.end("TERM")
    }

    /// Sends SIGKILL, and waits for it to end.
    pub fn kill(&self) -> Result<()> {
        self.end("KILL")
    }

    fn end(&self, signal: &str) -> Result<()> {
        if self.pid().is_some() {
            self.signal(signal)?;
            self.wait_for_exit()?;
        }
        Ok(())
    }

    /// What all its runs have printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.file("log")).unwrap_or_default()).into_owned()
    }

    pub fn log_tail(&self, lines: usize) -> String {
        last_lines(&self.log(), lines)
    }
}

pub fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}
