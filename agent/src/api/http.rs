//! The probes and the metrics.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Context, Result};
use axum::{
    Router, extract,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use podlane_cni::protocol::Request;
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};

use super::{Front, State, metrics};

pub const PORT: u16 = 9712;
/// Where dashboards expect aws-node's series.
const AWS_NODE_PORT: u16 = 61678;

pub async fn serve(front: &Front) -> Result<()> {
    let listener = (TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)).await)
        .with_context(|| format!("cannot listen on port {PORT}"))?;
    let routes = Router::new()
        .route("/healthz", get(liveness))
        .route("/readyz", get(readiness))
        .route("/metrics", get(|front| scrape(front, metrics::own)));
    tokio::spawn(axum::serve(listener, routes.with_state(front.clone())).into_future());
    tokio::spawn(stand_in_for_aws_node(front.clone()));
    Ok(())
}

async fn stand_in_for_aws_node(front: Front) {
    let _ = front.is_managing.subscribe().wait_for(|&is_managing| is_managing).await;
    let routes = Router::new().route("/metrics", get(|front| scrape(front, metrics::aws_nodes)));
    loop {
        match TcpListener::bind((Ipv4Addr::UNSPECIFIED, AWS_NODE_PORT)).await {
            Ok(listener) => return drop(axum::serve(listener, routes.with_state(front)).await),
            Err(_) => sleep(Duration::from_secs(5)).await,
        }
    }
}

/// Fails only if the task that owns the ledger is stuck. That never waits for anything remote.
async fn liveness(front: extract::State<Front>) -> impl IntoResponse {
    match timeout(Duration::from_secs(4), front.call(Request::Status, None)).await {
        Ok(_) => (StatusCode::OK, "ok\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "the agent does not take calls\n"),
    }
}

async fn readiness(front: extract::State<Front>) -> impl IntoResponse {
    match &*front.state.borrow() {
        State::Serving => (StatusCode::OK, "ok\n".to_owned()),
        State::Waiting(reason) => (StatusCode::OK, format!("{reason}\n")),
        State::NotReady(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
    }
}

async fn scrape(front: extract::State<Front>, render: metrics::Render) -> impl IntoResponse {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let text = front.report().await.and_then(|report| render(&report, &front.vitals));
    text.map(|text| ([(CONTENT_TYPE, OPEN_METRICS)], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")))
}
