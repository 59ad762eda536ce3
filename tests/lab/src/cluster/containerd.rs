//! A node's container runtime.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Cluster, PATIENCE};
use crate::{NodeSpec, Run, tools, wait_for};

/// Where the configuration of containerd 2 expects the script that runs runc.
const RUNC_WRAPPER: &str = "/etc/containerd/runc";

/// A major version of containerd. Only version 2 speaks CNI 1.1, and so calls STATUS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Containerd {
    #[value(name = "1")]
    V1,
    #[default]
    #[value(name = "2")]
    V2,
}

impl Containerd {
    pub const BOTH: [Self; 2] = [Self::V1, Self::V2];

    pub fn major(self) -> u8 {
        match self {
            Self::V1 => 1,
            Self::V2 => 2,
        }
    }

    /// Where set-up unpacks this version's package.
    pub fn folder(self) -> PathBuf {
        tools::folder().join(format!("containerd-{}", self.major()))
    }

    /// One of this version's programs. The PATH is not searched, since it may hold either version.
    pub fn program(self, name: &str) -> Result<PathBuf> {
        let path = self.folder().join("usr/bin").join(name);
        ensure!(path.is_file(), "{} is missing; `cargo xtask setup` gets it", path.display());
        Ok(path)
    }

    fn config(self) -> &'static str {
        match self {
            Self::V1 => include_str!("containerd-1.toml"),
            Self::V2 => include_str!("containerd-2.toml"),
        }
    }
}

impl Cluster {
    pub(super) fn start_containerd(&self, node: &NodeSpec) -> Result<()> {
        let (name, version) = (&node.name, node.containerd);
        self.write(name, "/etc/containerd/config.toml", version.config())?;
        if version == Containerd::V2 {
            self.write(name, RUNC_WRAPPER, include_str!("runc.sh"))?;
            fs::set_permissions(self.lab.path(name, RUNC_WRAPPER)?, Permissions::from_mode(0o755))?;
        }
        // containerd looks for its shim on the PATH, and must find that of its own version.
        let path = [vec![version.folder().join("usr/bin")], tools::search_path()].concat();
        let service = self.lab.service(name, "containerd")?;
        let mut launcher = service.launcher(version.program("containerd")?)?;
        launcher.env("PATH", std::env::join_paths(path)?).run()?;
        wait_for("containerd", PATIENCE, || self.ctr(name, &["version"])).with_context(|| {
            format!("the log of containerd on {name} ends:\n{}", service.log_tail(10))
        })?;
        for image in fs::read_dir(self.file("images"))? {
            self.ctr(name, &["images", "import", &image?.path().to_string_lossy()])?;
        }
        Ok(())
    }

    /// Runs containerd's own client on a node, in kubelet's namespace.
    pub fn ctr(&self, node: &str, args: &[&str]) -> Result<String> {
        let spec = self.lab.spec()?.nodes.into_iter().find(|spec| spec.name == node);
        let version = spec.with_context(|| format!("no node is named {node}"))?.containerd;
        let mut ctr = self.lab.command(node, version.program("ctr")?)?;
        ctr.args(["--namespace", "k8s.io"]).args(args).run()
    }
}
