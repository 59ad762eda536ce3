//! Keeps the manual true: runs a page's commands as they are written, and compares the output that it shows.

use std::collections::VecDeque;
use std::fmt::Write;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use podlane_lab::{BUSYBOX, Cluster, EC2, IMDS, Run, merge, tools};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::eventually;

/// A command that begins otherwise is never run, so that a new `aws` line cannot reach AWS.
const RUNNABLE: [&str; 4] = ["kubectl ", "helm ", "cat ", "cargo xtask lab "];
/// These only report a state that takes a moment to settle, so they are polled until it has.
const REPORTS: [&str; 4] = ["kubectl get ", " doctor", "podlane status", "podlane explain "];

/// Fails unless a page of `docs` shows what a command has said, apart from figures, ids and repetitions.
pub fn ensure_documented(page: &str, command: &str, said: &str) -> Result<()> {
    let manual = read(page)?;
    let shown =
        manual.split(&format!("$ {command}\n")).nth(1).and_then(|rest| rest.split("```").next());
    let shown =
        shown.with_context(|| format!("{page} does not show `{command}`, which says\n{said}"))?;
    ensure_no_drift(page, shown, said)
}

fn read(page: &str) -> Result<String> {
    fs::read_to_string(tools::repository().join("docs").join(page))
        .with_context(|| format!("cannot read {page}"))
}

fn ensure_no_drift(page: &str, shown: &str, said: &str) -> Result<()> {
    ensure!(without_figures(said) == without_figures(shown), "{page} has drifted from\n{said}");
    Ok(())
}

/// The lines of an output without what differs from run to run: figures, ids and repetitions.
///
/// A size's unit belongs to its figure, and a range of durations such as `10s to 11s` counts as one figure.
pub fn without_figures(text: &str) -> Vec<String> {
    let is_number = |word: &str| word.parse::<f64>().is_ok();
    let is_duration = |word: &str| {
        word.trim_end_matches('.').strip_suffix(['s', 'm', 'h', 'd']).is_some_and(is_number)
    };
    let line = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let fixed = words.iter().enumerate().filter_map(|(index, &word)| {
            let (before, after) = (words[..index].last().copied(), words.get(index + 1).copied());
            let varies = match word {
                "B" | "KiB" | "MiB" | "GiB" => before.is_some_and(is_number),
                "to" => before.is_some_and(is_duration) && after.is_some_and(is_duration),
                _ => word.contains(|c: char| c.is_ascii_digit() || c == '#'),
            };
            (!varies).then_some(word)
        });
        fixed.collect::<Vec<_>>().join(" ")
    };
    let mut lines: Vec<_> = text.trim_end().lines().map(line).collect();
    lines.dedup();
    lines
}

/// One command of a page.
struct Step {
    command: String,
    /// The output, if the command is in a `console` block. One with an `error:` line must fail.
    shown: Option<String>,
}

/// Returns the commands of the `sh` and `console` blocks.
fn steps_in(markdown: &str) -> VecDeque<Step> {
    let mut steps = VecDeque::new();
    for block in markdown.split("```").skip(1).step_by(2) {
        let mut lines = block.lines().peekable();
        let is_console = match lines.next() {
            Some("sh") => false,
            Some("console") => true,
            _ => continue,
        };
        while let Some(first) = lines.next() {
            let mut command = first.trim_start_matches("$ ").to_owned();
            let is_open = |command: &str| {
                command.ends_with('\\') || (first.contains("<<EOF") && !command.ends_with("\nEOF"))
            };
            while let Some(line) = lines.next_if(|_| is_open(&command)) {
                command.extend(["\n", line]);
            }
            let mut shown = is_console.then(String::new);
            while let Some(line) = lines.next_if(|line| is_console && !line.starts_with("$ ")) {
                shown.get_or_insert_default().extend([line, "\n"]);
            }
            steps.push_back(Step { command, shown });
        }
    }
    steps
}

/// A reader who follows a page, in a folder that stands for their checkout.
pub struct Guide {
    page: String,
    text: String,
    steps: VecDeque<Step>,
    folder: TempDir,
    cluster: Option<Cluster>,
    /// What the shell reads before each command: the wrappers, and the page's aliases and variables so far.
    prelude: String,
    variables: Vec<(&'static str, String)>,
}

impl Guide {
    fn open(page: &str, text: String, cluster: Option<Cluster>) -> Result<Self> {
        let (steps, folder) = (steps_in(&text), tempfile::tempdir()?);
        ensure!(!steps.is_empty(), "{page} has no command");
        symlink(tools::repository().join("deploy"), folder.path().join("deploy"))?;
        let prelude = "set -euo pipefail; shopt -s expand_aliases; exec 2>&1\n".into();
        let variables = vec![("REGISTRY", "localhost".into()), ("BUSYBOX", BUSYBOX.into())];
        Ok(Self { page: page.into(), text, steps, folder, cluster, prelude, variables })
    }

    /// For a page that starts a lab itself. `cargo xtask lab` leads to the lab of this name.
    pub fn with_own_lab(page: &str, lab: &str) -> Result<Self> {
        let mut guide = Self::open(page, read(page)?, None)?;
        let xtask = tools::target_dir().join("debug/xtask");
        let xtask = xtask.display();
        writeln!(guide.prelude, r#"cargo() {{ '{xtask}' "$2" --name '{lab}' "${{@:3}}"; }}"#)?;
        Ok(guide)
    }

    /// For a page, or its section `PAGE#Heading`, whose `kubectl` and `helm` lead to `cluster`.
    pub fn on(cluster: &Cluster, page: &str) -> Result<Self> {
        let text = match page.split_once('#') {
            None => read(page)?,
            Some((file, heading)) => {
                let whole = read(file)?;
                let section = whole.split("\n## ").find(|section| section.starts_with(heading));
                section.with_context(|| format!("{file} has no section {heading}"))?.into()
            }
        };
        let mut guide = Self::open(page, text, Some(cluster.clone()))?;
        let helm = tools::find("helm")?;
        writeln!(
            guide.prelude,
            r#"helm() {{
                case $1 in install|upgrade|template) set -- "$@" --values lab.json;; esac
                '{}' "$@"
            }}"#,
            helm.display()
        )?;
        guide.lab_values(&json!({}))
    }

    /// Chart values that Helm gets after the page's own. They always point the agents at the lab's EC2 and IMDS.
    pub fn lab_values(self, further: &Value) -> Result<Self> {
        let mut values = json!({"env": {
            "AWS_ENDPOINT_URL_EC2": format!("http://{EC2}"),
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": format!("http://{IMDS}"),
        }});
        merge(&mut values, further);
        fs::write(self.file("lab.json"), values.to_string())?;
        Ok(self)
    }

    /// The reader's own value for a variable. It applies once the page has exported that variable.
    #[must_use]
    pub fn variable(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    pub fn kubeconfig(mut self, file: &Path) -> Result<Self> {
        writeln!(self.prelude, "export KUBECONFIG='{}'", file.display())?;
        Ok(self)
    }

    /// Leaves out the commands that begin like these. The page must have each, and must say that it is not run.
    pub fn without(mut self, beginnings: &[&str]) -> Result<Self> {
        let notice = self.text.split("\n\n").find(|text| text.contains("not been run"));
        for beginning in beginnings {
            let (before, page) = (self.steps.len(), &self.page);
            self.steps.retain(|step| !step.command.starts_with(&format!("{beginning} ")));
            ensure!(self.steps.len() < before, "{page} has no command `{beginning}`");
            ensure!(
                notice.is_some_and(|text| text.contains(&format!("`{beginning}`"))),
                "{page} does not say that `{beginning}` has not been run"
            );
        }
        Ok(self)
    }

    /// A file that the page's commands have written.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs the next commands up to and including the first that contains `words`, and returns that one's output.
    pub fn run_through(&mut self, words: &str) -> Result<String> {
        while let Some(step) = self.steps.pop_front() {
            let said = self.take(&step)?;
            if step.command.contains(words) {
                return Ok(said);
            }
        }
        bail!("{} has no further command with `{words}`", self.page)
    }

    /// Runs all the commands that are left.
    pub fn finish(mut self) -> Result<()> {
        while let Some(step) = self.steps.pop_front() {
            self.take(&step)?;
        }
        Ok(())
    }

    fn take(&mut self, step: &Step) -> Result<String> {
        let command = &step.command;
        if command.starts_with("alias ") || command.starts_with("export ") {
            writeln!(self.prelude, "{command}")?;
            for (name, value) in &self.variables {
                if command.contains(&format!(" {name}=")) {
                    writeln!(self.prelude, "{name}='{value}'")?;
                }
            }
            return Ok(String::new());
        }
        ensure!(
            RUNNABLE.iter().any(|beginning| command.starts_with(beginning)),
            "{}: `{command}` cannot run in the lab, and is not listed as left out",
            self.page
        );
        let is_report = REPORTS.iter().any(|words| command.contains(words));
        let outcome =
            if is_report { eventually(command, || self.run(step)) } else { self.run(step) };
        let said = outcome.with_context(|| format!("{}: {command}", self.page))?;
        eprintln!("$ {command}\n{said}");
        Ok(said)
    }

    fn run(&self, Step { command, shown }: &Step) -> Result<String> {
        let mut shell = match &self.cluster {
            Some(cluster) => cluster.client("bash")?,
            None => Command::new("bash"),
        };
        // The page's own lab is reached by its alias alone, never by the developer's kubeconfig.
        if self.cluster.is_none() {
            shell.env("KUBECONFIG", self.file("no-kubeconfig"));
        }
        shell.arg("-c").arg(format!("{}{command}", self.prelude)).current_dir(&self.folder);
        let output = shell.output_for(b"")?;
        let said = String::from_utf8([output.stdout, output.stderr].concat())?;
        let must_fail =
            shown.iter().flat_map(|it| it.lines()).any(|line| line.starts_with("error: "));
        ensure!(output.status.success() != must_fail, "it ended with {}:\n{said}", output.status);
        if let Some(shown) = shown {
            ensure_no_drift(&self.page, shown, &said)?;
        }
        Ok(said)
    }
}
