//! The probes and the metrics.

use std::time::Duration;

use anyhow::{Context, Result};
use axum::{
    Extension, Router, extract,
    http::{
        HeaderMap, StatusCode,
        header::{AUTHORIZATION, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
    routing::get,
};
use podlane_cni::protocol::Request;
use tokio::{sync::Mutex, time::timeout};

use super::{LocalApi, metrics};
use crate::{
    listener::{self, Client},
    report::Report,
    state::Readiness,
};

pub const PORT: u16 = 9712;
/// Where dashboards expect aws-node's series.
const AWS_NODE_PORT: u16 = 61678;

pub async fn serve(api: &LocalApi) -> Result<()> {
    let socket =
        listener::bind(PORT).await.with_context(|| format!("cannot listen on port {PORT}"))?;
    let routes = Router::new()
        .route("/healthz", get(liveness))
        .route("/readyz", get(readiness))
        .route("/metrics", get(own_metrics));
    tokio::spawn(listener::serve(socket, routes.with_state(api.clone())));
    tokio::spawn(serve_aws_node_metrics(api.clone()));
    Ok(())
}

async fn serve_aws_node_metrics(api: LocalApi) {
    let _ = api.is_managing.subscribe().wait_for(|&is_managing| is_managing).await;
    let routes = Router::new().route("/metrics", get(aws_node_metrics));
    listener::serve_when_free(AWS_NODE_PORT, routes.with_state(api)).await;
}

/// Fails only if the task that owns the ledger is stuck. That never waits for anything remote.
async fn liveness(api: extract::State<LocalApi>) -> impl IntoResponse {
    match timeout(Duration::from_secs(4), api.call(Request::Status, None)).await {
        Ok(_) => (StatusCode::OK, "ok\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "the agent does not take calls\n"),
    }
}

/// Only the node hears the reason, since that may have a name in it.
async fn readiness(api: extract::State<LocalApi>, client: Extension<Client>) -> impl IntoResponse {
    let say = |reason: &str, brief| format!("{}\n", if client.is_on_node { reason } else { brief });
    match &*api.readiness.borrow() {
        Readiness::Serving => (StatusCode::OK, "ok\n".to_owned()),
        Readiness::Waiting(reason) => (StatusCode::OK, say(reason, "waiting")),
        Readiness::NotReady(reason) => (StatusCode::SERVICE_UNAVAILABLE, say(reason, "not ready")),
    }
}

async fn own_metrics(
    api: extract::State<LocalApi>,
    client: Extension<Client>,
    headers: HeaderMap,
) -> impl IntoResponse {
    let token = headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.strip_prefix("Bearer "));
    let with_names = match token.zip(api.cluster.own_node()) {
        _ if client.address.is_loopback() => true,
        Some((token, node)) => {
            api.metrics_access.allows(&node.client, client.address, token.trim()).await
        }
        None => false,
    };
    scrape(&api, |report| {
        metrics::own(report, &api.adds, with_names.then_some(&api.traffic_series))
    })
    .await
}

async fn aws_node_metrics(api: extract::State<LocalApi>) -> impl IntoResponse {
    scrape(&api, |report| metrics::aws_nodes(report, &api.adds)).await
}

async fn scrape(api: &LocalApi, render: impl FnOnce(&Report) -> Result<String>) -> Response {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    /// Scrapes take turns, so that a crowd of them holds up an ADD by one report at most.
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    let text = api.report().await.and_then(|report| render(&report));
    text.map(|text| ([(CONTENT_TYPE, OPEN_METRICS)], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")))
        .into_response()
}
