//! One archive to attach to a bug report.
//!
//! It holds only what is listed here. No environment, token or kubeconfig is ever read into it.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use podlane_messages::archive::Archive;
use serde_json::Value;
use tokio::process::Command;

use crate::{
    allowances::EniCounters,
    host::{Host, files::STATE, install::CONFLIST},
    query, store,
};

const COMMANDS: [&str; 9] =
    ["status", "doctor", "pods", "enis", "flows", "services", "policies", "drops", "traffic"];
const FILES: [&str; 4] = ["/proc/version", "/proc/net/snmp", "/proc/net/snmp6", "/proc/net/dev"];
/// Where the chart puts them.
const SETTINGS: [&str; 2] = ["/etc/podlane/settings.yaml", "/etc/podlane/datapath.yaml"];

pub async fn pack() -> Result<Vec<u8>> {
    let mut archive = Archive::new(Vec::new());
    for (name, content) in contents().await? {
        archive.add(&name, &content)?;
    }
    archive.finish()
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
    for file in FILES
        .map(PathBuf::from)
        .into_iter()
        .chain(store::LEDGER_FILES.map(|name| Path::new(STATE).join(name)))
    {
        let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        contents.extend(fs::read(&file).map(|content| (name, content)));
    }
    for file in SETTINGS.into_iter().chain([CONFLIST]) {
        let name = format!("{}.json", file.rsplit('/').next().unwrap_or_default());
        contents.extend(
            fs::read_to_string(file).map(|text| (name, without_plugin_settings(&text).into())),
        );
    }
    let network = async { Host::connect()?.snapshot().await }.await;
    contents.push(("network.txt".to_owned(), format!("{network:#?}\n").into()));
    if let Some(node) = query::report().node {
        let counters = serde_json::to_vec_pretty(&EniCounters::read(&node).0)?;
        contents.push(("ethtool.json".to_owned(), counters));
    }
    contents.retain(|(_, content)| !content.is_empty());
    Ok(contents)
}

/// Another plugin's settings may hold a secret, so only its type is taken.
fn without_plugin_settings(document: &str) -> String {
    let mut document: Value = serde_saphyr::from_str(document).unwrap_or_default();
    for list in ["/plugins", "/cni/chain"] {
        let plugins = document.pointer_mut(list).and_then(Value::as_array_mut);
        plugins.into_iter().flatten().for_each(|plugin| *plugin = plugin["type"].clone());
    }
    format!("{document:#}\n")
}
