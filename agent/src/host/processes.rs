//! The node's processes and files, as a container with `hostPID` sees them.
//!
//! A pod can run as root, give its processes any name, and may have `hostPID` and `hostNetwork`.
//! So a name only makes a process a candidate for being a [`Daemon`]. It is believed if it also has
//! privileges with which it could do the daemon's job itself.

use std::{
    collections::BTreeMap,
    fs, io, mem,
    os::{fd::OwnedFd, unix::fs::DirEntryExt},
    path::Path,
};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags, openat, openat2, readlinkat},
    thread::CapabilitySet,
};

/// The node's programs that podlane looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Daemon {
    Kubelet,
    KubeProxy,
    AwsNode,
    NmCloudSetup,
}

impl Daemon {
    fn named(name: &str) -> Option<Self> {
        match name.trim_end() {
            "kubelet" => Some(Self::Kubelet),
            "kube-proxy" => Some(Self::KubeProxy),
            "aws-k8s-agent" | "aws-vpc-cni" => Some(Self::AwsNode),
            "nm-cloud-setup" => Some(Self::NmCloudSetup),
            _ => None,
        }
    }

    /// The mount namespace is no evidence, because Talos and RKE run kubelet in a container.
    fn is_proven_by(self, process: &ProcFolder) -> bool {
        // Any process can have every capability in a user namespace of its own.
        let has_on_node =
            |capability| process.shares("user") && process.shares("net") && process.has(capability);
        match self {
            Self::Kubelet => has_on_node(CapabilitySet::SYS_ADMIN) && process.shares("pid"),
            Self::KubeProxy | Self::AwsNode => has_on_node(CapabilitySet::NET_ADMIN),
            // Its unit takes every capability away.
            Self::NmCloudSetup => process
                .read("cgroup")
                .is_some_and(|cgroups| is_in_system_unit(&cgroups, "nm-cloud-setup.service")),
        }
    }
}

/// The paths in `/proc/PID/cgroup` are relative to the reader's cgroup namespace.
fn is_in_system_unit(cgroups: &str, unit: &str) -> bool {
    let mut paths = cgroups.lines().filter_map(|line| line.splitn(3, ':').nth(2));
    paths.any(|path| {
        path.split('/').skip_while(|part| matches!(*part, "" | "..")).eq(["system.slice", unit])
    })
}

/// An open `/proc/PID`. Reads fail once the process has ended, even if another has got its id.
struct ProcFolder(OwnedFd);

impl ProcFolder {
    fn open(id: u32) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(Self(openat(CWD, format!("/proc/{id}"), flags, Mode::empty())?))
    }

    fn read(&self, name: &str) -> Option<String> {
        let file = openat(&self.0, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
        io::read_to_string(fs::File::from(file)).ok()
    }

    /// Whether the process is in podlane's own namespace of this kind, which is the node's.
    fn shares(&self, kind: &str) -> bool {
        let theirs = readlinkat(&self.0, format!("ns/{kind}"), Vec::new());
        theirs.is_ok() && theirs == readlinkat(CWD, format!("/proc/self/ns/{kind}"), Vec::new())
    }

    fn has(&self, capability: CapabilitySet) -> bool {
        let status = self.read("status").unwrap_or_default();
        let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
        let bits = effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
        bits.is_some_and(|bits| CapabilitySet::from_bits_retain(bits).contains(capability))
    }

    fn open_in_root(&self, path: &Path) -> io::Result<fs::File> {
        let root = openat(&self.0, "root", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        Ok(openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?.into())
    }
}

/// A process that has proved to be one of the node's daemons.
pub struct Process {
    folder: ProcFolder,
    /// The command line, the program first.
    pub arguments: Vec<String>,
}

impl Process {
    pub fn find(daemon: Daemon) -> Option<Self> {
        running().find_map(|(id, _)| Self::with_id(id, daemon))
    }

    /// The process with this id, if it is that daemon.
    pub fn with_id(id: u32, daemon: Daemon) -> Option<Self> {
        let (folder, _) = identify(id).filter(|(_, found)| *found == daemon)?;
        let arguments = folder.read("cmdline")?.split_terminator('\0').map(str::to_owned).collect();
        Some(Self { folder, arguments })
    }

    /// Reads a file as the process sees it, which may be inside a container.
    pub fn read(&self, path: &Path) -> io::Result<String> {
        io::read_to_string(self.folder.open_in_root(path)?)
    }

    /// Each value that the command line gives a flag, in order.
    pub fn flag(&self, name: &str) -> Vec<&str> {
        let flag = format!("--{name}");
        let value = |(index, argument): (usize, &'_ String)| {
            // Go's flags take '_' for '-'.
            match argument.split_once('=') {
                Some((given, _)) if given.replace('_', "-") == flag => {
                    Some(&self.arguments[index][given.len() + 1..])
                }
                None if argument.replace('_', "-") == flag => {
                    self.arguments.get(index + 1).map(String::as_str)
                }
                _ => None,
            }
        };
        self.arguments.iter().enumerate().filter_map(value).collect()
    }
}

/// Lists each process's id with the inode of its folder, which differs when an id is used again.
fn running() -> impl Iterator<Item = (u32, u64)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.ino())))
}

/// Reads the name before the privileges: a container's first process is privileged while it is
/// still the runtime's, and gets the name that the pod chose only afterwards.
fn identify(id: u32) -> Option<(ProcFolder, Daemon)> {
    let folder = ProcFolder::open(id).ok()?;
    let daemon = Daemon::named(&folder.read("comm")?)?;
    daemon.is_proven_by(&folder).then_some((folder, daemon))
}

/// Which programs that bear on podlane run in the node's network namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OtherDaemons {
    pub aws_node: bool,
    /// kube-proxy's process id.
    pub kube_proxy: Option<u32>,
}

/// Looks for [`OtherDaemons`] again and again, at little cost on a node with thousands of processes.
#[derive(Default)]
pub struct Scanner {
    /// How often each process has turned out to be something else.
    dismissed: BTreeMap<(u32, u64), u8>,
}

impl Scanner {
    /// A process that has just been forked may not have its own name yet, so it gets several looks.
    const LOOKS: u8 = 3;

    pub fn scan(&mut self) -> OtherDaemons {
        let (earlier, mut found) = (mem::take(&mut self.dismissed), OtherDaemons::default());
        for process @ (id, _) in running() {
            let looks = earlier.get(&process).copied().unwrap_or(0);
            match (looks < Self::LOOKS).then(|| identify(id)).flatten() {
                Some((_, Daemon::AwsNode)) => found.aws_node = true,
                Some((_, Daemon::KubeProxy)) => found.kube_proxy = found.kube_proxy.or(Some(id)),
                _ => drop(self.dismissed.insert(process, looks.saturating_add(1))),
            }
        }
        found
    }
}

/// Opens a path of the node's own, whose symbolic links lead into its file system and not ours.
pub fn open_on_node(path: &Path) -> io::Result<fs::File> {
    ProcFolder::open(1)?.open_in_root(path)
}

pub fn read_on_node(path: &Path) -> io::Result<String> {
    io::read_to_string(open_on_node(path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_inside_a_pod_is_not_a_system_unit() {
        let is_unit = |cgroups| is_in_system_unit(cgroups, "a.service");
        assert!(is_unit("0::/system.slice/a.service\n"));
        assert!(is_unit("1:cpu:/\n0::/../../../system.slice/a.service\n"));
        assert!(!is_unit("0::/../../pod1.slice/cri-2.scope/system.slice/a.service\n"));
        assert!(!is_unit("0::/system.slice/containerd.service/a.service\n"));
    }
}
