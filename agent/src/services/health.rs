//! The endpoints that load balancers probe, which kube-proxy would otherwise serve.

use std::{collections::BTreeMap, future::ready};

use axum::{Json, Router, http::StatusCode, routing::get};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::{sync::watch, task::JoinHandle};

use crate::{
    cluster::{View, watch::Name},
    listener::serve_when_free,
};

const NODE_HEALTH_PORT: u16 = 10256;

fn status(is_healthy: bool) -> StatusCode {
    if is_healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

/// Says that the node takes traffic, until it is being deleted or the cluster autoscaler is about to remove it.
/// The answers have kube-proxy's fields. `updated` is when the maps were last written.
pub async fn serve_node(view: watch::Receiver<View>, updated: watch::Receiver<Timestamp>) {
    let alive = move || json!({"lastUpdated": updated.borrow().to_string(), "currentTime": Timestamp::now().to_string(), "healthy": true});
    let body = alive.clone();
    let answer = move || {
        let (view, mut body) = (view.borrow(), body());
        let mut taints = view.node.iter().flat_map(|node| &node.role.taints);
        let is_eligible = taints.all(|taint| taint.key != "ToBeDeletedByClusterAutoscaler")
            && view.node.iter().all(|node| !node.is_being_deleted);
        body["nodeEligible"] = is_eligible.into();
        ready((status(is_eligible), Json(body)))
    };
    let routes = Router::new()
        .route("/healthz", get(answer))
        .route("/livez", get(move || ready(Json(alive()))));
    serve_when_free(NODE_HEALTH_PORT, routes).await;
}

/// One server for each Service with a `healthCheckNodePort`.
#[derive(Default)]
pub struct HealthChecks(BTreeMap<Name, Server>);

struct Server {
    port: u16,
    endpoints: watch::Sender<usize>,
    task: JoinHandle<()>,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl HealthChecks {
    /// `check` is the port, and the Service's ready endpoints on this node.
    pub fn set(&mut self, service: &Name, check: Option<(u16, usize)>) {
        let running = self.0.remove(service);
        if let Some((port, endpoints)) = check {
            let server = running.filter(|server| server.port == port);
            let server = server.unwrap_or_else(|| Server::start(port, endpoints));
            server.endpoints.send_replace(endpoints);
            self.0.insert(service.clone(), server);
        }
    }
}

impl Server {
    /// Any pod can ask, so unlike kube-proxy's the answer does not name the Service.
    fn start(port: u16, endpoints: usize) -> Self {
        let (endpoints, count) = watch::channel(endpoints);
        let answer = move || {
            let count = *count.borrow();
            let body = json!({"localEndpoints": count, "serviceProxyHealthy": true});
            ready((
                status(count > 0),
                [("X-Load-Balancing-Endpoint-Weight", count.to_string())],
                Json(body),
            ))
        };
        Self {
            port,
            endpoints,
            task: tokio::spawn(serve_when_free(port, Router::new().fallback(answer))),
        }
    }
}
