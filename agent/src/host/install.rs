//! What the container runtime needs: the plugin and the conflist.

use std::{
    env,
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tracing::info;

use super::files;
use crate::settings::Settings;

pub const PLUGIN: &str = "/opt/cni/bin/podlane-cni";
pub const LOOPBACK: &str = "/opt/cni/bin/loopback";
pub const CONFLIST: &str = "/etc/cni/net.d/05-podlane.conflist";
pub const AWS_CONFLIST: &str = "/etc/cni/net.d/10-aws.conflist";
const OURS: &str = "podlane-cni";
/// The plugin whose work the agent does itself under `cni.bandwidth`. Both at once would fail.
const BANDWIDTH: &str = "bandwidth";

/// Copies the plugin from beside the agent. It also becomes `loopback` if there is none, or if that
/// is an earlier copy.
pub fn plugin() -> Result<()> {
    let source = env::current_exe()?.with_file_name(OURS);
    let binary = fs::read(&source).with_context(|| {
        format!("cannot read {}, which must lie beside the agent", source.display())
    })?;
    if !Path::new(LOOPBACK).exists() || loopback_is_ours() {
        files::replace(LOOPBACK.as_ref(), &binary, 0o755)?;
    }
    files::replace(PLUGIN.as_ref(), &binary, 0o755)
}

/// Removes the conflist first, so that the runtime calls no plugin that is gone.
pub fn remove() -> Result<()> {
    withdraw_conflist()?;
    loopback_is_ours().then_some(LOOPBACK).into_iter().chain([PLUGIN]).try_for_each(delete)
}

pub fn withdraw_conflist() -> Result<()> {
    delete(CONFLIST)
}

fn delete(path: &str) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {path}")),
    }
}

/// The network configurations on the node, in the runtime's order of preference.
fn configurations() -> Vec<PathBuf> {
    let folder = Path::new(CONFLIST).parent().and_then(|folder| fs::read_dir(folder).ok());
    let mut all: Vec<_> =
        folder.into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    all.retain(|path| {
        matches!(path.extension().and_then(OsStr::to_str), Some("conf" | "conflist" | "json"))
    });
    all.sort();
    all
}

fn mentions(path: &Path, word: &str) -> bool {
    fs::read_to_string(path).is_ok_and(|text| text.contains(word))
}

/// The configurations that the runtime prefers to podlane's, and that do not delegate to it.
pub fn preferred_conflists() -> Vec<PathBuf> {
    let mut all = configurations();
    all.retain(|path| path.as_path() < Path::new(CONFLIST) && !mentions(path, "podlane"));
    all
}

/// The configuration of a CNI that podlane would displace, on a node that podlane has never served.
pub fn other_cnis_conflist() -> Option<PathBuf> {
    /// The networks that come with the runtimes' packages, and are meant for no cluster.
    const DEFAULTS: [&str; 4] = ["containerd-net", "crio", "lo", "podman"];
    let is_default = |path: &PathBuf| {
        read(path).is_some_and(|it| {
            it["type"] == "loopback" || DEFAULTS.iter().any(|name| it["name"] == *name)
        })
    };
    let in_use = configurations().into_iter().find(|path| !is_default(path))?;
    let is_expected = Path::new(CONFLIST).exists()
        || ["podlane", "aws-cni"].iter().any(|it| mentions(&in_use, it));
    (!is_expected).then_some(in_use)
}

fn loopback_is_ours() -> bool {
    fs::read(PLUGIN).is_ok_and(|plugin| fs::read(LOOPBACK).is_ok_and(|loopback| plugin == loopback))
}

/// Writes the conflist, unless it already says the same.
pub fn conflist(settings: &Settings) -> Result<()> {
    let present = read(CONFLIST);
    let base = present.clone().or_else(|| read(AWS_CONFLIST).map(without_aws_nodes_entries));
    let wanted = merge(&base.unwrap_or_default(), settings);
    // With one plugin missing, every ADD would fail.
    for plugin in &settings.cni.chain {
        let binary = Path::new(PLUGIN).with_file_name(plugin["type"].as_str().unwrap_or_default());
        let is_replaced = settings.cni.bandwidth && plugin["type"] == BANDWIDTH;
        ensure!(
            is_replaced || binary.exists(),
            "cni.chain names {}, but the node has no {}; install it, or take it out of the chain. cni.bandwidth and \
             cni.disableIpv6 need no plugin",
            plugin["type"],
            binary.display()
        );
    }
    if Some(&wanted) != present.as_ref() {
        files::replace(CONFLIST.as_ref(), format!("{wanted:#}\n").as_bytes(), 0o644)?;
        info!("wrote {CONFLIST}");
    }
    Ok(())
}

fn read(path: impl AsRef<Path>) -> Option<Value> {
    serde_json::from_str(fs::read_to_string(path).ok()?.trim_start_matches('\u{feff}')).ok()
}

fn without_aws_nodes_entries(mut conflist: Value) -> Value {
    if let Some(plugins) = conflist.get_mut("plugins").and_then(Value::as_array_mut) {
        plugins.retain(|plugin| {
            !matches!(
                plugin["type"].as_str(),
                Some("aws-cni" | "egress-cni" | "egress-v4-cni" | "portmap")
            )
        });
    }
    conflist
}

/// podlane's entry, those of `cni.chain`, and then whatever other tools have added. podlane's entry
/// lists the types that it chained, to tell them from the others' when the setting changes.
fn merge(present: &Value, settings: &Settings) -> Value {
    let chain = &settings.cni.chain;
    let chained: Vec<_> = chain.iter().map(|plugin| &plugin["type"]).collect();
    // The agent gives up first, so that the error names the cause.
    let timeout = settings.addresses.housekeeping.cooldown / 1000 + 20;
    let ours = json!({
        "type": OURS,
        "capabilities": {"portMappings": true, "bandwidth": true},
        "timeoutSeconds": timeout.min(u16::MAX.into()),
        "chained": chained,
    });
    let entries = present["plugins"].as_array().into_iter().flatten();
    let earlier = entries
        .clone()
        .find(|plugin| plugin["type"] == OURS)
        .and_then(|plugin| plugin["chained"].as_array());
    let foreign = entries.filter(|plugin| {
        let kind = &plugin["type"];
        kind != OURS
            && !chained.contains(&kind)
            && !earlier.is_some_and(|earlier| earlier.contains(kind))
    });
    let mut plugins: Vec<_> = [&ours].into_iter().chain(chain).chain(foreign).collect();
    plugins.retain(|plugin| !settings.cni.bandwidth || plugin["type"] != BANDWIDTH);
    // containerd before 2.0 rejects a result of 1.1.0, and knows nothing of `cniVersions`. A runtime
    // that does would ask every plugin for 1.1.0, which others' may not speak.
    let versions = if plugins.len() == 1 { &["1.0.0", "1.1.0"][..] } else { &["1.0.0"] };
    json!({
        "cniVersion": "1.0.0",
        "cniVersions": versions,
        "name": "podlane",
        // CRI-O checks every pod when it starts, and kubelet replaces one whose check fails, as all
        // would while the agent is down.
        "disableCheck": true,
        "plugins": plugins,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chaining(kinds: &[&str]) -> Settings {
        let mut settings = Settings::default();
        settings.cni.chain = kinds.iter().map(|kind| json!({"type": kind})).collect();
        settings
    }

    fn types(conflist: &Value) -> Vec<&str> {
        conflist["plugins"]
            .as_array()
            .unwrap()
            .iter()
            .map(|plugin| plugin["type"].as_str().unwrap())
            .collect()
    }

    #[test]
    fn another_tools_entry_outlasts_changes_of_the_chain() {
        let mut conflist = merge(&Value::Null, &chaining(&["tuning"]));
        conflist["plugins"]
            .as_array_mut()
            .unwrap()
            .push(json!({"type": "istio-cni", "log_level": "info"}));
        let changed = merge(&conflist, &chaining(&["bandwidth"]));
        assert_eq!(types(&changed), ["podlane-cni", "bandwidth", "istio-cni"]);
        assert_eq!(changed["plugins"][2]["log_level"], "info");
        assert_eq!(merge(&changed, &chaining(&["bandwidth"])), changed);
    }
}
