//! A lab that belongs to one test.

use std::net::IpAddr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, fs, process, thread};

use anyhow::{Context, Result, ensure};
use podlane_lab::{Family, Lab, NodeStatus, Pod, Run, Server, Spec, tools};
use serde_json::Value;

/// The folder of the binaries under test.
pub fn bin_dir() -> Result<PathBuf> {
    let folder = env::var_os("PODLANE_BIN_DIR")
        .context("PODLANE_BIN_DIR is not set: run `cargo xtask test`")?;
    Ok(folder.into())
}

/// A [`Lab`] with a name of its own, which is taken down when this is dropped.
pub struct TestLab {
    lab: Lab,
    _server: Server,
}

impl TestLab {
    pub fn up(mut spec: Spec) -> Result<Self> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        remove_abandoned_labs();
        let name = format!("test-{}-{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        if spec.bin_dir.is_none() {
            spec.bin_dir = if spec.agents { Some(bin_dir()?) } else { bin_dir().ok() };
        }
        let server = Server::start(&name, spec)?;
        let this = Self { lab: Lab::open(&name)?, _server: server };
        this.provision()?;
        Ok(this)
    }

    /// What the cloud holds for a node.
    pub fn node(&self, name: &str) -> Result<NodeStatus> {
        Ok(self.status()?.node(name).clone())
    }

    /// The address of a pod or a host, or the primary address of a node.
    pub fn ip(&self, target: &str) -> Result<IpAddr> {
        let status = self.status()?;
        let nodes = status.nodes.iter().map(|node| (&node.name, node.primary_ip));
        let mut known = nodes.chain(status.hosts.iter().map(|host| (&host.name, host.ip)));
        known
            .find(|(name, _)| *name == target)
            .map_or_else(|| Ok(self.pod(target)?.ip), |(_, ip)| Ok(ip))
    }

    /// The address that a pod, a host or a node has in one family.
    pub fn ip_in(&self, family: Family, target: &str) -> Result<IpAddr> {
        let status = self.status()?;
        let nodes = status.nodes.iter().map(|node| (&node.name, node.ips().collect()));
        let hosts = status
            .hosts
            .iter()
            .map(|host| (&host.name, [host.ip].into_iter().chain(host.ipv6).collect()));
        let found = nodes.chain(hosts).find(|(name, _)| *name == target);
        let all = found.map_or_else(|| self.pod(target).map(|pod| pod.ips), |(_, all)| Ok(all))?;
        family.find(all).with_context(|| format!("{target} has no {} address", family.name()))
    }

    /// Runs `podlane ARGS --output json` on a node.
    pub fn podlane(&self, node: &str, args: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(
            &self.command(node, "podlane")?.args(args).args(["--output", "json"]).run()?,
        )?)
    }

    /// The addresses that a node's agent says its pods hold, in order.
    pub fn held_addresses(&self, node: &str) -> Result<Vec<IpAddr>> {
        let pods: Vec<Value> = serde_json::from_value(self.podlane(node, &["pods"])?)?;
        let addresses =
            pods.into_iter().map(|mut pod| serde_json::from_value(pod["address"].take()));
        let mut addresses: Vec<_> = addresses.collect::<Result<_, _>>()?;
        addresses.sort_unstable();
        Ok(addresses)
    }

    /// Puts one of the CNI project's own plugins on a node.
    pub fn install_plugin(&self, node: &str, name: &str) -> Result<()> {
        fs::copy(tools::cni_plugin(name), self.path(node, &format!("/opt/cni/bin/{name}"))?)?;
        Ok(())
    }

    /// Adds pods named after the node until it has one on its primary ENI and one on another.
    pub fn pods_on_two_enis(&self, node: &str) -> Result<(Pod, Pod)> {
        let (mut primary, mut secondary) = (None, None);
        for number in 0..64 {
            let pod = self.add_pod(node, &format!("{node}-{number}"))?;
            let status = self.node(node)?;
            let eni = status
                .eni_of(pod.ip)
                .with_context(|| format!("{node} does not have {}", pod.ip))?;
            if eni.device_index == Some(0) { &mut primary } else { &mut secondary }
                .get_or_insert(pod);
            if primary.is_some() && secondary.is_some() {
                break;
            }
        }
        ensure!(primary.is_some(), "no pod of {node} is on its primary ENI");
        primary.zip(secondary).with_context(|| format!("no pod of {node} is on a secondary ENI"))
    }
}

/// Removes the folders and cgroups that the labs of an interrupted run have left behind.
fn remove_abandoned_labs() {
    for name in Lab::names() {
        let owner = name.strip_prefix("test-").and_then(|rest| rest.split_once('-'));
        if owner.is_some_and(|(pid, _)| !Path::new("/proc").join(pid).exists())
            && Lab::open(&name).is_err()
        {
            // Another test may be removing it too.
            Lab::down(&name).ok();
        }
    }
}

impl Deref for TestLab {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Drop for TestLab {
    /// Prints the agents' logs and the last EC2 calls. The harness shows them only if the test
    /// failed.
    fn drop(&mut self) {
        for node in self.spec().map(|spec| spec.nodes).unwrap_or_default() {
            let in_cluster = self.cluster().map(|cluster| cluster.agent_log_tail(&node.name, 60));
            let plain = || self.agent(&node.name).ok().map(|agent| agent.log_tail(60));
            let log = in_cluster.ok().filter(|log| !log.is_empty()).or_else(plain);
            eprintln!("--- the agent's log on {} ends:\n{}", node.name, log.unwrap_or_default());
        }
        let calls = self.calls().unwrap_or_default();
        eprintln!("--- the last of {} EC2 calls:", calls.len());
        for call in &calls[calls.len().saturating_sub(20)..] {
            let node = call.node.as_deref().unwrap_or("-");
            eprintln!("{node} {} {}", call.action, call.error.as_deref().unwrap_or("ok"));
        }
        if env::var_os("PODLANE_LAB_HOLD").is_some() {
            eprintln!("--- holding {} until it is taken down", self.folder().display());
            while self.spec().is_ok() {
                thread::sleep(Duration::from_secs(1));
            }
        }
    }
}
