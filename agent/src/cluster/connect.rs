//! Makes the client of the API server.

use std::{env, time::Duration};

use anyhow::{Context, Result};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{Client, Config, client::ConfigExt};
use tower::{BoxError, ServiceBuilder};
use tower_http::decompression::DecompressionLayer;
use tracing::info;

use super::{OwnNode, endpoint};
use crate::settings::Environment;

/// `None` if no cluster is configured. The credentials are always the pod's ServiceAccount's.
pub fn connect(environment: &Environment) -> Result<Option<OwnNode>> {
    Ok(connect_with_spares(environment, 0)?.map(|(node, _)| node))
}

/// Also makes further clients, each of which opens a connection of its own when it is first used.
pub fn connect_with_spares(
    environment: &Environment,
    spares: usize,
) -> Result<Option<(OwnNode, Vec<Client>)>> {
    if env::var_os("KUBERNETES_SERVICE_HOST").is_none() && environment.cluster_endpoint.is_none() {
        return Ok(None);
    }
    let mut config = Config::incluster_dns().context("cannot read the pod's ServiceAccount")?;
    config.cluster_url = endpoint::api_server(environment)?;
    let hostname = || rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    let name = environment.node_name.clone().unwrap_or_else(hostname);
    info!(server = %config.cluster_url, node = name, "joining the cluster");
    let spares = (0..spares).map(|_| client(config.clone())).collect::<Result<_>>()?;
    Ok(Some((OwnNode { client: client(config)?, name }, spares)))
}

/// A watch may be silent for many minutes, so TCP's keepalive is what finds a server that has
/// vanished, within half a minute. HTTP/2 lets a node's many watches share one connection. kube's own
/// client has neither.
fn client(config: Config) -> Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));
    tcp.set_keepalive(Some(Duration::from_secs(15)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(5)));
    tcp.set_tcp_user_timeout(Some(Duration::from_secs(30)));
    tcp.set_nodelay(true);
    let tls = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?);
    let http = legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(None)
        // A proxy or a load balancer may answer TCP's keepalive for a server that has gone.
        .http2_keep_alive_interval(Duration::from_secs(15))
        .http2_keep_alive_timeout(Duration::from_secs(15))
        .build(tls.https_only().enable_all_versions().wrap_connector(tcp));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(DecompressionLayer::new())
        .option_layer(config.auth_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}
