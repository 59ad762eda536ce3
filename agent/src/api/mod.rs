//! How the agent is reached: its Unix socket, its probes and its metrics.

mod http;
mod metrics;
mod report;
mod socket;

use std::{os::fd::OwnedFd, sync::Arc};

use anyhow::{Context, Result};
pub use http::PORT;
pub use metrics::Vitals;
use podlane_cni::{
    error::Error,
    protocol::{Request, Response},
};
pub use report::{DatapathReport, NodeReport, PodReport, ProfileReport, Report};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot, watch};

use crate::{cluster::Cluster, notices::Notices};

/// A request, on its way to the task that owns the ledger.
pub struct Call {
    pub request: Request,
    pub namespace: Option<OwnedFd>,
    pub reply: Reply,
}

pub struct Reply(oneshot::Sender<Response<Value>>);

impl Reply {
    pub fn accept(self, answer: impl Serialize) {
        let _ = self.0.send(Response::Ok(serde_json::json!(answer)));
    }

    pub fn refuse(self, error: Error) {
        let _ = self.0.send(Response::Error(error));
    }

    pub fn send(self, outcome: Result<impl Serialize, Error>) {
        match outcome {
            Ok(answer) => self.accept(answer),
            Err(error) => self.refuse(error),
        }
    }

    /// Replies for the parts of a job. The caller hears of success once all have succeeded.
    pub fn split(self, parts: usize) -> Vec<Self> {
        let (senders, answers): (Vec<_>, Vec<_>) = (0..parts).map(|_| oneshot::channel()).unzip();
        tokio::spawn(async move {
            let mut outcome = Ok(());
            for answer in answers {
                if let Ok(Response::Error(error)) = answer.await {
                    outcome = Err(error);
                }
            }
            self.send(outcome);
        });
        senders.into_iter().map(Self).collect()
    }

    /// Whether the caller has hung up.
    pub fn is_abandoned(&self) -> bool {
        self.0.is_closed()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    NotReady(String),
    /// aws-node has the node. That counts as ready, so that a rollout goes on.
    Waiting(String),
    Serving,
}

impl State {
    pub fn starting() -> Self {
        Self::NotReady("the agent is starting".to_owned())
    }
}

/// The agent's side that is always there, even while it cannot start.
#[derive(Clone)]
pub struct Front {
    pub vitals: Arc<Vitals>,
    state: watch::Sender<State>,
    is_managing: watch::Sender<bool>,
    calls: mpsc::Sender<Call>,
    notices: Notices,
    cluster: Cluster,
}

impl Front {
    pub async fn open(
        notices: &Notices,
        cluster: &Cluster,
    ) -> Result<(Self, mpsc::Receiver<Call>)> {
        let (calls, received) = mpsc::channel(1024);
        let front = Self {
            vitals: Arc::default(),
            state: watch::Sender::new(State::starting()),
            is_managing: watch::Sender::new(false),
            calls,
            notices: notices.clone(),
            cluster: cluster.clone(),
        };
        http::serve(&front).await?;
        socket::serve(&front)?;
        Ok((front, received))
    }

    pub fn set_state(&self, state: State) {
        self.state.send_replace(state);
    }

    /// From now on, calls are taken.
    pub fn start_managing(&self) {
        self.is_managing.send_replace(true);
    }

    /// `None` if the agent does not take calls yet.
    async fn call(&self, request: Request, namespace: Option<OwnedFd>) -> Option<Response<Value>> {
        if !*self.is_managing.borrow() {
            return None;
        }
        let (reply, answer) = oneshot::channel();
        self.calls.send(Call { request, namespace, reply: Reply(reply) }).await.ok()?;
        answer.await.ok()
    }

    async fn report(&self) -> Result<Report> {
        let node = match self.call(Request::Report, None).await {
            Some(Response::Ok(node)) => {
                serde_json::from_value(node).context("cannot read the report")?
            }
            _ => None,
        };
        let (state, reason) = match self.state.borrow().clone() {
            State::NotReady(reason) => ("not-ready", Some(reason)),
            State::Waiting(reason) => ("waiting", Some(reason)),
            State::Serving => ("serving", None),
        };
        Ok(Report {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready: state != "not-ready",
            state: state.to_owned(),
            reason,
            warnings: self.notices.list(),
            node,
            services: Vec::new(),
        })
    }
}
