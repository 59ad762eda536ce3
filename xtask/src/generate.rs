//! The files that are made from others, and the check that they have not drifted.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use podlane_lab::{Run, tools};
use serde_json::Value;

use crate::build::Binaries;
use crate::setup;

/// Makes a file's content, given the folder of the binaries.
type Generator = fn(&Path) -> Result<String>;

/// Each may depend on those before it.
const FILES: [(&str, Generator); 3] = [
    ("deploy/settings.schema.json", settings_schema),
    ("deploy/chart/values.schema.json", values_schema),
    ("deploy/podlane.yaml", |_| manifest(&[])),
];

pub fn write(binaries: &Binaries) -> Result<()> {
    let bin_dir = binaries.folder()?;
    FILES.iter().try_for_each(|(path, generate)| {
        Ok(fs::write(tools::repository().join(path), generate(&bin_dir)?)?)
    })
}

pub fn check(bin_dir: &Path) -> Result<()> {
    for (path, generate) in FILES {
        ensure!(
            read(path)? == generate(bin_dir)?,
            "{path} is out of date; run `cargo xtask generate`"
        );
    }
    let chart = read("deploy/chart/Chart.yaml")?;
    for key in ["version", "appVersion"] {
        let line = format!("{key}: {}", env!("CARGO_PKG_VERSION"));
        ensure!(
            chart.lines().any(|found| found == line),
            "deploy/chart/Chart.yaml must say `{line}`"
        );
    }
    Ok(())
}

fn read(path: &str) -> Result<String> {
    fs::read_to_string(tools::repository().join(path))
        .with_context(|| format!("cannot read {path}"))
}

fn settings_schema(bin_dir: &Path) -> Result<String> {
    Command::new(bin_dir.join("podlane")).args(["config", "schema"]).run()
}

/// The schema of `settings` and its definitions are the agent's own. The rest is edited in place.
fn values_schema(_: &Path) -> Result<String> {
    let mut schema: Value = serde_json::from_str(&read("deploy/chart/values.schema.json")?)?;
    let mut settings: serde_json::Map<_, _> =
        serde_json::from_str(&read("deploy/settings.schema.json")?)?;
    settings.remove("$schema");
    for key in ["$defs", "definitions"] {
        if let Some(definitions) = settings.remove(key) {
            schema[key] = definitions;
        }
    }
    schema["properties"]["settings"] = settings.into();
    Ok(format!("{schema:#}\n"))
}

/// The chart as one file, with further arguments for `helm template`.
pub fn manifest(args: &[String]) -> Result<String> {
    setup::helm()?;
    let rendered = Command::new(tools::find("helm")?)
        .args(["template", "podlane", "--namespace", "kube-system", "--kube-version", "1.34.0"])
        .arg(tools::repository().join("deploy/chart"))
        .args(args)
        .run()?;
    // Helm's versions differ in the blank lines that they leave between documents.
    let lines: Vec<_> = rendered.lines().filter(|line| !line.is_empty()).collect();
    Ok(format!("# Rendered from the chart by cargo xtask. Do not edit.\n{}\n", lines.join("\n")))
}
