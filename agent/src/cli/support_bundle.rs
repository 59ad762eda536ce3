//! `podlane support-bundle`: one archive to attach to a bug report.
//!
//! It holds only what is listed here. No environment, token or kubeconfig is ever read into it.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use serde_json::Value;
use tokio::process::Command;

use super::output;
use crate::{
    clock,
    host::{Host, files::STATE, install::CONFLIST},
};

/// Write the node's state to one archive, with no credentials in it
#[derive(clap::Args)]
pub struct Args {
    /// Where to write it; - is standard output, for `kubectl exec`
    #[arg(default_value = "/tmp/podlane-support.tar.gz")]
    file: PathBuf,
}

const COMMANDS: [&str; 7] = ["status", "doctor", "pods", "enis", "flows", "services", "drops"];
const FILES: [&str; 5] = [
    "/proc/version",
    "/proc/net/snmp",
    "/proc/net/dev",
    "/etc/podlane/settings.yaml",
    "/etc/podlane/datapath.yaml",
];

pub async fn run(args: &Args) -> Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, content) in contents().await? {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(clock::unix_seconds());
        archive.append_data(
            &mut header,
            Path::new("podlane-support").join(name),
            content.as_slice(),
        )?;
    }
    let archive = archive.into_inner()?.finish()?;
    if args.file == Path::new("-") {
        return Ok(io::stdout().write_all(&archive)?);
    }
    fs::write(&args.file, archive)
        .with_context(|| format!("cannot write {}", args.file.display()))?;
    output::print(&format!("wrote {}", args.file.display()))
}

/// A part that fails leaves its error, since a broken node is what the bundle is for.
async fn contents() -> Result<Vec<(String, Vec<u8>)>> {
    let mut contents = Vec::new();
    for command in COMMANDS {
        let ran =
            Command::new(env::current_exe()?).args([command, "--output", "json"]).output().await?;
        contents.extend([
            (format!("{command}.json"), ran.stdout),
            (format!("{command}.stderr"), ran.stderr),
        ]);
    }
    for file in FILES.map(PathBuf::from).into_iter().chain([Path::new(STATE).join("ledger.json")]) {
        let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        contents.extend(fs::read(&file).map(|content| (name, content)));
    }
    contents.extend(
        fs::read(CONFLIST).map(|content| ("plugins.txt".to_owned(), plugin_types(&content).into())),
    );
    let network = async { Host::connect()?.snapshot().await }.await;
    contents.push(("network.txt".to_owned(), format!("{network:#?}\n").into()));
    contents.retain(|(_, content)| !content.is_empty());
    Ok(contents)
}

/// Another tool's entry may hold a secret, so only its type is taken.
fn plugin_types(conflist: &[u8]) -> String {
    let conflist: Value = serde_json::from_slice(conflist).unwrap_or_default();
    output::joined(
        conflist["plugins"].as_array().into_iter().flatten().map(|plugin| &plugin["type"]),
    )
}
