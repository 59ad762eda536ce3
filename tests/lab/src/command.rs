//! Running other programs.

use std::io::Write;
use std::process::{Command, Output, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};

/// Runs a command to its end.
pub trait Run {
    /// Feeds it `input` and collects its output, whatever its exit status.
    fn output_for(&mut self, input: &[u8]) -> Result<Output>;

    /// Feeds it `input` and returns what it printed. A failure is an error that quotes it.
    fn feed(&mut self, input: &str) -> Result<String>;

    /// As [`Run::feed`], with no input.
    fn run(&mut self) -> Result<String> {
        self.feed("")
    }
}

impl Run for Command {
    fn output_for(&mut self, input: &[u8]) -> Result<Output> {
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child =
            self.spawn().with_context(|| format!("cannot run {}", self.get_program().display()))?;
        let mut stdin = child.stdin.take().expect("stdin is piped");
        thread::scope(|scope| {
            // A program may exit without reading its input: its status tells how it went.
            scope.spawn(move || stdin.write_all(input).ok());
            Ok(child.wait_with_output()?)
        })
    }

    fn feed(&mut self, input: &str) -> Result<String> {
        let output = self.output_for(input.as_bytes())?;
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        ensure!(
            output.status.success(),
            "`{}` failed ({}):\n{stdout}{}",
            words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "),
            output.status,
            String::from_utf8_lossy(&output.stderr).trim_end(),
        );
        Ok(stdout)
    }
}
