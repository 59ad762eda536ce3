//! Which source decides kubelet's max pods, and whether it is right.

use std::{
    fs,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{Finding, ok, warn};
use crate::{
    cluster::MaxPods,
    host::processes::{Daemon, Process, open_on_node, read_on_node},
    report::{self, NodeReport},
};

const DEFAULT: &str = "kubelet's default";

#[derive(Debug, PartialEq, Eq)]
struct MaxPodsSource {
    place: String,
    pods: u32,
}

pub(super) fn examine(node: &NodeReport) -> Finding {
    let Some(kubelet) = Process::find(Daemon::Kubelet) else {
        return ok("no kubelet runs on this node");
    };
    let mut sources = sources(&kubelet);
    let winner = sources.pop().unwrap_or(MaxPodsSource { place: DEFAULT.to_owned(), pods: 110 });
    let lost: Vec<_> =
        sources.iter().rev().map(|lost| format!("{} from {}", lost.pods, lost.place)).collect();
    let overrides = if lost.is_empty() {
        String::new()
    } else {
        format!(", which overrides {}", lost.join(" and "))
    };
    let origin = format!("kubelet has {} from {}{overrides}", winner.pods, winner.place);

    let mut max_pods = report::max_pods(node);
    max_pods.kubelet = max_pods.kubelet.or(Some(winner.pods));
    let Some((_, mismatch)) = max_pods.mismatch() else { return ok(origin) };
    let (advised, would_fit) = (max_pods.advised(), |pods| {
        MaxPods { kubelet: Some(pods), ..max_pods }.mismatch().is_none()
    });
    let fix = if would_fit(winner.pods) {
        "kubelet has not read that yet, so restart it".to_owned()
    } else if !winner.place.starts_with("the flag") {
        let place = if winner.place == DEFAULT { "in kubelet's config file" } else { "there" };
        format!("Set maxPods {place} to {advised}, and restart kubelet")
    } else if sources.last().is_some_and(|next| would_fit(next.pods)) {
        "Remove the flag, which a managed node group or the bootstrap script adds, and restart kubelet".to_owned()
    } else {
        format!("Set the flag to {advised}, and restart kubelet")
    };
    warn(format!("{mismatch}. {origin}. {fix}"))
}

/// In rising order of precedence: the file, the drop-ins, the flags.
fn sources(kubelet: &Process) -> Vec<MaxPodsSource> {
    let file = kubelet.flag("config").pop().map(|path| ("the config file", PathBuf::from(path)));
    let drop_ins = kubelet
        .flag("config-dir")
        .pop()
        .map(|folder| drop_ins(folder.as_ref()))
        .unwrap_or_default();
    let files = file.into_iter().chain(drop_ins.into_iter().map(|path| ("the drop-in", path)));
    let files = files.filter_map(|(kind, path)| {
        Some(MaxPodsSource {
            pods: max_pods_in(&read_on_node(&path).ok()?)?,
            place: format!("{kind} {}", path.display()),
        })
    });
    let flags = kubelet.flag("max-pods").into_iter();
    files
        .chain(flags.filter_map(|value| {
            Some(MaxPodsSource {
                pods: value.parse().ok()?,
                place: "the flag --max-pods".to_owned(),
            })
        }))
        .collect()
}

/// Every `*.conf` under a folder of the node's, in the order in which kubelet reads them.
fn drop_ins(folder: &Path) -> Vec<PathBuf> {
    let Ok(opened) = open_on_node(folder) else { return Vec::new() };
    let entries = fs::read_dir(format!("/proc/self/fd/{}", opened.as_raw_fd()));
    let mut entries: Vec<_> = entries.into_iter().flatten().flatten().collect();
    entries.sort_by_key(fs::DirEntry::file_name);
    let expand = |entry: fs::DirEntry| match folder.join(entry.file_name()) {
        path if entry.file_type().is_ok_and(|kind| kind.is_dir()) => drop_ins(&path),
        path if path.extension().is_some_and(|extension| extension == "conf") => vec![path],
        _ => Vec::new(),
    };
    entries.into_iter().flat_map(expand).collect()
}

fn max_pods_in(configuration: &str) -> Option<u32> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Configuration {
        max_pods: Option<u32>,
    }
    serde_saphyr::from_str::<Configuration>(configuration).ok()?.max_pods
}
