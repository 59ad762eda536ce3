//! A cluster whose agents and sandboxes the caller runs, in kubelet's place.

use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Cluster;
use crate::API_SERVER;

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

    /// Starts an agent as a plain process, with the administrator's token where a pod has its own.
    pub fn start_plain_agent(&self, node: &str, settings: &str) -> Result<()> {
        let lab = &self.lab;
        let (agent, cluster) = (lab.agent(node)?, lab.folder().join("cluster"));
        let kubeconfig: Value =
            serde_saphyr::from_str(&fs::read_to_string(cluster.join("admin.conf"))?)?;
        let account = lab.path(node, "/var/run/secrets/kubernetes.io/serviceaccount")?;
        fs::create_dir_all(&account)?;
        fs::write(
            account.join("token"),
            kubeconfig["users"][0]["user"]["token"].as_str().context("no token")?,
        )?;
        fs::write(account.join("namespace"), "kube-system")?;
        fs::copy(cluster.join("apiserver.crt"), account.join("ca.crt"))?;
        agent.set_settings(settings)?;
        agent.set_env([("CLUSTER_ENDPOINT", &*API_SERVER.to_string())])?;
        agent.start()
    }
}
