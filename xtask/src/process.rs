//! Runs a program with its output shown as progress.

use std::io;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub trait RunWithOutput {
    /// Runs it with all its output on standard error, which is where progress goes.
    fn run_with_output(&mut self) -> Result<()>;
}

impl RunWithOutput for Command {
    fn run_with_output(&mut self) -> Result<()> {
        let program = self.get_program().display().to_string();
        let status =
            self.stdout(io::stderr()).status().with_context(|| format!("cannot run {program}"))?;
        let args: Vec<_> = self.get_args().map(|arg| arg.to_string_lossy()).collect();
        ensure!(status.success(), "`{program} {}` failed ({status})", args.join(" "));
        Ok(())
    }
}
