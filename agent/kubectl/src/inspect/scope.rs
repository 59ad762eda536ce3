//! The pods that `--namespace` and `--pod` choose, for the commands that ask about their connections.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::de::DeserializeOwned;

use super::{
    agents::{Agent, Agents, Answers},
    directory::{Directory, NamedPods},
};

#[derive(clap::Args)]
pub struct Scope {
    /// Only this pod, as NAME or NAMESPACE/NAME, or the pods of a workload such as deploy/NAME
    #[arg(long)]
    pod: Option<String>,
    #[command(flatten)]
    pub agents: Agents,
}

impl Scope {
    /// The chosen pods' names and addresses. `None` stands for all pods.
    pub fn pods<'a>(&self, directory: &'a Directory) -> Result<Option<NamedPods<'a>>> {
        let (pod, namespace) = (self.pod.as_deref(), self.agents.namespace.as_deref());
        pod.or(namespace).map(|_| directory.pods(pod, namespace)).transpose()
    }

    /// Runs a command that can keep to some addresses on every node. The other end's node may be the only one
    /// to know of a denial.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        command: &[&str],
        directory: &Directory,
    ) -> Result<Answers<T>> {
        let addresses: Option<BTreeSet<_>> =
            self.pods(directory)?.map(|pods| pods.into_iter().flat_map(|(_, own)| own).collect());
        let among = addresses.as_ref().map(|_| "--among-addresses");
        let command = [command, &["--output=json"], among.as_slice()].concat();
        let question = async |agent: &Agent| self.agents.call(agent, &command, &addresses).await;
        Ok(self.agents.ask(self.agents.find_all().await?, question).await)
    }
}
