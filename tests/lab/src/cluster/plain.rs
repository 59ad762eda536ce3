//! A cluster whose agents and sandboxes the caller runs, in kubelet's place.

use std::fs;

use anyhow::Result;
use serde_json::json;

use super::{Cluster, TOKEN};
use crate::API_SERVER;

/// What kubelet would tell a container without a limit, on a node with 8 GiB for pods.
const MEMORY_LIMIT: u64 = 8 << 30;

impl Cluster {
    /// Ends what has done its job once the nodes are registered, and would only take CPU.
    pub fn quieten(&self) -> Result<()> {
        let lab = &self.lab;
        ["kube-scheduler", "kube-controller-manager"]
            .iter()
            .try_for_each(|name| lab.service("aws", name)?.kill())?;
        for node in lab.spec()?.nodes {
            ["kubelet", "containerd"]
                .iter()
                .try_for_each(|name| lab.service(&node.name, name)?.kill())?;
        }
        Ok(())
    }

    /// Does the same as [`Self::quieten`], and then installs the chart. That gives the cluster podlane's
    /// kinds and rights, and starts no pod.
    pub fn prepare_for_plain_agents(&self) -> Result<()> {
        self.quieten()?;
        self.install(&json!({}))
    }

    /// Starts an agent as a plain process, with the administrator's token where a pod has its own.
    pub fn start_plain_agent(&self, node: &str, settings: &str) -> Result<()> {
        self.spawn_plain_agent(node, settings)?;
        self.lab.agent(node)?.wait_until_ready()
    }

    /// Starts it without waiting until it is ready.
    pub fn spawn_plain_agent(&self, node: &str, settings: &str) -> Result<()> {
        let agent = self.lab.agent(node)?;
        self.mount_token(node, TOKEN)?;
        self.write(node, "/etc/podlane/memory-limit", &MEMORY_LIMIT.to_string())?;
        agent.set_settings(settings)?;
        agent.set_env([("CLUSTER_ENDPOINT", &*API_SERVER.to_string())])?;
        agent.spawn()
    }

    /// Gives a node's plain processes the rights of a ServiceAccount of the chart. The token
    /// names the node, as a pod's does.
    pub fn mount_service_account(&self, node: &str, account: &str) -> Result<()> {
        let bound = format!("--bound-object-kind Node --bound-object-name {node}");
        let token =
            self.run(&format!("create token {account} -n kube-system --duration 24h {bound}"))?;
        self.mount_token(node, token.trim())
    }

    fn mount_token(&self, node: &str, token: &str) -> Result<()> {
        let account = self.lab.path(node, "/var/run/secrets/kubernetes.io/serviceaccount")?;
        fs::create_dir_all(&account)?;
        fs::write(account.join("token"), token)?;
        fs::write(account.join("namespace"), "kube-system")?;
        fs::copy(self.file("apiserver.crt"), account.join("ca.crt"))?;
        Ok(())
    }
}
