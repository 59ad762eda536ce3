//! Keeps the output that the manual shows true.

use std::fs;

use anyhow::{Context, Result, ensure};
use podlane_lab::tools;

/// Fails unless a page of `docs` shows what a command has said, apart from figures, ids and repetitions.
pub fn ensure_documented(page: &str, command: &str, said: &str) -> Result<()> {
    let manual = fs::read_to_string(tools::repository().join("docs").join(page))?;
    let shown =
        manual.split(&format!("$ {command}\n")).nth(1).and_then(|rest| rest.split("```").next());
    let shown =
        shown.with_context(|| format!("{page} does not show `{command}`, which says\n{said}"))?;
    ensure!(shape(said) == shape(shown), "{page} has drifted from\n{said}");
    Ok(())
}

fn shape(text: &str) -> Vec<String> {
    let varies = |word: &&str| word.contains(|c: char| c.is_ascii_digit() || c == '#');
    let line = |line: &str| {
        line.split_whitespace().filter(|word| !varies(word)).collect::<Vec<_>>().join(" ")
    };
    let mut lines: Vec<_> = text.lines().map(line).collect();
    lines.dedup();
    lines
}
