//! The probes and the metrics.

use std::time::Duration;

use anyhow::{Context, Result};
use axum::{
    Router, extract,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use podlane_cni::protocol::Request;
use tokio::{sync::Mutex, time::timeout};

use super::{LocalApi, metrics};
use crate::{listener, state::Readiness};

pub const PORT: u16 = 9712;
/// Where dashboards expect aws-node's series.
const AWS_NODE_PORT: u16 = 61678;

pub async fn serve(api: &LocalApi) -> Result<()> {
    let socket =
        listener::bind(PORT).await.with_context(|| format!("cannot listen on port {PORT}"))?;
    let routes = Router::new()
        .route("/healthz", get(liveness))
        .route("/readyz", get(readiness))
        .route("/metrics", get(|api| scrape(api, metrics::own)));
    tokio::spawn(listener::serve(socket, routes.with_state(api.clone())));
    tokio::spawn(serve_aws_node_metrics(api.clone()));
    Ok(())
}

async fn serve_aws_node_metrics(api: LocalApi) {
    let _ = api.is_managing.subscribe().wait_for(|&is_managing| is_managing).await;
    let routes = Router::new().route("/metrics", get(|api| scrape(api, metrics::aws_nodes)));
    listener::serve_when_free(AWS_NODE_PORT, routes.with_state(api)).await;
}

/// Fails only if the task that owns the ledger is stuck. That never waits for anything remote.
async fn liveness(api: extract::State<LocalApi>) -> impl IntoResponse {
    match timeout(Duration::from_secs(4), api.call(Request::Status, None)).await {
        Ok(_) => (StatusCode::OK, "ok\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "the agent does not take calls\n"),
    }
}

async fn readiness(api: extract::State<LocalApi>) -> impl IntoResponse {
    match &*api.readiness.borrow() {
        Readiness::Serving => (StatusCode::OK, "ok\n".to_owned()),
        Readiness::Waiting(reason) => (StatusCode::OK, format!("{reason}\n")),
        Readiness::NotReady(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
    }
}

async fn scrape(api: extract::State<LocalApi>, render: metrics::Render) -> impl IntoResponse {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    /// Scrapes take turns, so that a crowd of them holds up an ADD by one report at most.
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    let text = api.report().await.and_then(|report| render(&report, &api.adds));
    text.map(|text| ([(CONTENT_TYPE, OPEN_METRICS)], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")))
}
