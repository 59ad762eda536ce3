//! The node's processes and files, as a container with `hostPID` sees them.

use std::{collections::BTreeMap, fs, io, mem, path::Path};

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};

pub struct Process {
    id: u32,
    /// The command line, the program first.
    pub arguments: Vec<String>,
}

impl Process {
    pub fn with_id(id: u32) -> Option<Self> {
        let line = fs::read_to_string(format!("/proc/{id}/cmdline")).ok()?;
        Some(Self { id, arguments: line.split_terminator('\0').map(str::to_owned).collect() })
    }

    /// The running process whose program has this file name.
    pub fn named(program: &str) -> Option<Self> {
        fs::read_dir("/proc").ok()?.find_map(|entry| {
            let process = Self::with_id(entry.ok()?.file_name().to_str()?.parse().ok()?)?;
            (Path::new(process.arguments.first()?).file_name()? == program).then_some(process)
        })
    }

    /// Reads a file as the process sees it, which may be inside a container.
    pub fn read(&self, path: &Path) -> io::Result<String> {
        io::read_to_string(open_in_root_of(self.id, path)?)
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
    dismissed: BTreeMap<u32, u8>,
}

impl Scanner {
    /// A process that has just been forked may not have its own name yet, so it gets several looks.
    const LOOKS: u8 = 3;

    pub fn scan(&mut self) -> OtherDaemons {
        let (earlier, mut found) = (mem::take(&mut self.dismissed), OtherDaemons::default());
        let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok()) {
            let looks = earlier.get(&pid).copied().unwrap_or(0);
            let name =
                (looks < Self::LOOKS).then(|| fs::read_to_string(format!("/proc/{pid}/comm")).ok());
            let is_here = || namespace(&pid.to_string()) == namespace("self");
            match name.flatten().as_deref().map(str::trim_end) {
                Some("aws-k8s-agent" | "aws-vpc-cni") => found.aws_node |= is_here(),
                Some("kube-proxy") => {
                    found.kube_proxy = found.kube_proxy.or(is_here().then_some(pid));
                }
                _ => drop(self.dismissed.insert(pid, looks.saturating_add(1))),
            }
        }
        found
    }
}

/// Opens a path of the node's own, whose symbolic links lead into its file system and not ours.
pub fn open_on_node(path: &Path) -> io::Result<fs::File> {
    open_in_root_of(1, path)
}

fn open_in_root_of(process: u32, path: &Path) -> io::Result<fs::File> {
    let root =
        open(format!("/proc/{process}/root"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    Ok(openat2(root, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT)?
        .into())
}

pub fn read_on_node(path: &Path) -> io::Result<String> {
    io::read_to_string(open_on_node(path)?)
}
