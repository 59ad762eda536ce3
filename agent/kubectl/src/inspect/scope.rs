//! The pods that `--namespace` and `--pod` choose, for the commands that ask about their connections.

use anyhow::Result;
use podlane_messages::question::Among;

use super::{
    directory::{Directory, NamedPods},
    session::{Agents, Privilege, Session},
};

#[derive(clap::Args)]
pub struct Scope {
    /// Only this pod, as NAME or NAMESPACE/NAME, or the pods of a workload such as deploy/NAME
    #[arg(long)]
    pod: Option<String>,
    #[command(flatten)]
    agents: Agents,
}

impl Scope {
    pub async fn connect(&self, privilege: Privilege) -> Result<(Session, Directory)> {
        let session = self.agents.connect(privilege).await?;
        let directory = session.directory_with(self.pod.as_deref()).await?;
        Ok((session, directory))
    }

    /// The chosen pods' names and addresses. `None` stands for all pods.
    pub fn pods<'a>(
        &self,
        session: &Session,
        directory: &'a Directory,
    ) -> Result<Option<NamedPods<'a>>> {
        let (pod, namespace) = (self.pod.as_deref(), session.namespace());
        pod.or(namespace.as_deref()).map(|_| directory.pods(pod, namespace.as_deref())).transpose()
    }

    pub fn addresses(&self, session: &Session, directory: &Directory) -> Result<Among> {
        Ok(self
            .pods(session, directory)?
            .map(|pods| pods.into_iter().flat_map(|(_, own)| own).copied().collect()))
    }
}
