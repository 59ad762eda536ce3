//! How the agent is reached: its Unix socket, its probes and its metrics.

mod access;
mod add;
mod call;
mod http;
mod metrics;
mod socket;
mod traffic_series;

use std::{os::fd::OwnedFd, sync::Arc};

use anyhow::{Context, Result};
pub use call::{Call, Reply};
pub use http::PORT;
pub use metrics::AddMetrics;
use podlane_cni::protocol::{Request, Response};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot, watch};

use crate::{
    cluster::Cluster,
    notices::Notices,
    policy::PolicyGate,
    report::{AgentState, Report},
    services::ServiceNames,
    settings::{IpFamilies, Settings},
    state::Readiness,
};

/// Serves the socket, the probes and the metrics, also before start-up completes.
#[derive(Clone)]
pub struct LocalApi {
    pub adds: Arc<AddMetrics>,
    pub service_names: ServiceNames,
    metrics_access: access::MetricsAccess,
    traffic_series: Arc<traffic_series::TrafficSeries>,
    readiness: watch::Sender<Readiness>,
    is_managing: watch::Sender<bool>,
    calls: mpsc::Sender<Call>,
    notices: Notices,
    pub cluster: Cluster,
    pub policy: PolicyGate,
    ip_family: IpFamilies,
    takes_branches: bool,
}

impl LocalApi {
    pub async fn open(
        notices: &Notices,
        cluster: &Cluster,
        policy: PolicyGate,
        settings: &Settings,
    ) -> Result<(Self, mpsc::Receiver<Call>)> {
        let (calls, received) = mpsc::channel(1024);
        let api = Self {
            adds: Arc::default(),
            service_names: ServiceNames::default(),
            metrics_access: access::MetricsAccess::default(),
            traffic_series: Arc::default(),
            readiness: watch::Sender::new(Readiness::starting()),
            is_managing: watch::Sender::new(false),
            calls,
            notices: notices.clone(),
            cluster: cluster.clone(),
            policy,
            ip_family: settings.ip_family,
            takes_branches: settings.pod_security_groups.enabled,
        };
        http::serve(&api).await?;
        socket::serve(&api)?;
        Ok((api, received))
    }

    pub fn set_readiness(&self, readiness: Readiness) {
        self.readiness.send_replace(readiness);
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
        let (state, reason) = match self.readiness.borrow().clone() {
            Readiness::NotReady(reason) => (AgentState::NotReady, Some(reason)),
            Readiness::Waiting(reason) => (AgentState::Waiting, Some(reason)),
            Readiness::Serving => (AgentState::Serving, None),
        };
        Ok(Report {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready: state != AgentState::NotReady,
            state,
            reason,
            policy: Some(self.policy.status().mode),
            watches: self.cluster.watches().reports(),
            ip_family: self.ip_family,
            warnings: self.notices.list(),
            node,
            services: Vec::new(),
        })
    }
}
