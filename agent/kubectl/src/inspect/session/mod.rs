//! One command's access to the agents.
//!
//! [`route`] finds out what the caller's rights allow: to run the question by [`exec`], or to put it into a
//! [`query`]. [`nodes`] finds whom to ask. [`ask`] collects single answers, and [`follow`] those that come over time.

mod ask;
mod exec;
mod follow;
mod missing;
mod nodes;
mod query;
mod route;
mod vitals;

use std::time::Duration;

use anyhow::{Context, Result};
use futures::AsyncReadExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::LogParams};
use tokio::{sync::OnceCell, time::timeout};

use self::route::Route;
pub use self::{
    ask::Answers,
    follow::Observers,
    missing::{Missing, paragraphs, some_of},
    nodes::{Agent, Nodes},
    route::Privilege,
};
use super::directory::Directory;
use crate::cluster::Access;

const LOG_LINES: i64 = 20_000;

/// The nodes to ask, and how.
#[derive(Clone, clap::Args)]
pub struct Agents {
    /// Ask only the nodes that match this label selector
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Look only at the pods of this namespace
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// The namespace in which podlane runs
    #[arg(long, value_name = "NAMESPACE", default_value = "kube-system")]
    agent_namespace: String,
    /// How long a node may take to answer
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    #[command(flatten)]
    access: Access,
}

pub struct Session {
    options: Agents,
    /// There is one for all requests, so that a credential helper runs once.
    pub client: Client,
    privilege: Privilege,
    route: Route,
    directory: OnceCell<Directory>,
}

impl Agents {
    /// Without --namespace, somebody who has no right for the whole cluster gets the kubeconfig's namespace.
    pub async fn connect(&self, privilege: Privilege) -> Result<Session> {
        self.clone().session(Box::pin(self.access.connect()).await?, privilege).await
    }

    /// The session is for one namespace, whoever asks.
    pub async fn connect_to_namespace(&self) -> Result<Session> {
        let client = Box::pin(self.access.connect()).await?;
        let namespace =
            self.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
        Self { namespace: Some(namespace), ..self.clone() }.session(client, Privilege::Tenant).await
    }

    async fn session(mut self, client: Client, privilege: Privilege) -> Result<Session> {
        self.namespace = self.namespace.map(|name| name.trim().to_lowercase());
        let route = self.in_time(route::choose(&client, &self, privilege)).await?;
        if let (Route::TenantQuery(namespace), None) = (&route, &self.namespace) {
            eprintln!("Your rights cover the namespace {namespace}, and not the whole cluster.");
            self.namespace = Some(namespace.clone());
        }
        Ok(Session { options: self, client, privilege, route, directory: OnceCell::new() })
    }

    fn patience(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    async fn in_time<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let late = || format!("the API server took more than {} s; raise --timeout", self.timeout);
        timeout(self.patience(), Box::pin(request)).await.ok().with_context(late)?
    }
}

impl Session {
    pub async fn in_time<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        self.options.in_time(request).await
    }

    /// The one namespace that the command is about.
    pub fn namespace(&self) -> Option<String> {
        self.options.namespace.clone()
    }

    /// The namespace of a name that has none: that of --namespace, or else the kubeconfig's.
    pub fn default_namespace(&self) -> &str {
        self.options.namespace.as_deref().unwrap_or(self.client.default_namespace())
    }

    /// The directory of the command's namespace, or else of the whole cluster.
    pub async fn directory(&self) -> Result<&Directory> {
        let read =
            || self.in_time(Directory::read(&self.client, self.options.namespace.as_deref()));
        self.directory.get_or_try_init(read).await
    }

    /// The same, with what the user has named outside the namespace.
    pub async fn directory_with(&self, names: impl IntoIterator<Item = &str>) -> Result<Directory> {
        let mut directory = self.directory().await?.clone();
        self.in_time(directory.add_named(&self.client, names)).await?;
        Ok(directory)
    }

    /// The end of the agent's log, or of the `previous` container's.
    pub async fn log(&self, agent: &Agent, previous: bool) -> Result<Vec<u8>> {
        let (container, tail_lines) = (Some(exec::CONTAINER.into()), Some(LOG_LINES));
        let params = LogParams { container, tail_lines, previous, ..LogParams::default() };
        let mut log = Vec::new();
        Box::pin(self.agent_pods().log_stream(agent.pod()?, &params).await?)
            .read_to_end(&mut log)
            .await?;
        Ok(log)
    }

    fn agent_pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.options.agent_namespace)
    }

    /// The namespace in which the session's Queries are created, unless it uses `exec`.
    fn queries_in(&self) -> Option<&str> {
        match &self.route {
            Route::Exec => None,
            Route::OperatorQuery => Some(&self.options.agent_namespace),
            Route::TenantQuery(namespace) => Some(namespace),
        }
    }
}
