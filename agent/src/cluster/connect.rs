//! Finds the API server with no DNS, no pod network and no kube-proxy.

use std::{env, path::Path, time::Duration};

use anyhow::{Context, Result};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{Client, Config, client::ConfigExt, config::Kubeconfig};
use tower::{BoxError, ServiceBuilder};
use tracing::info;

use super::OwnNode;
use crate::{
    host::processes::{Process, read_on_node},
    settings::Environment,
};

/// Where kubeadm and EKS's node images keep kubelet's kubeconfig.
const USUAL_KUBECONFIGS: [&str; 2] =
    ["/etc/kubernetes/kubelet.conf", "/var/lib/kubelet/kubeconfig"];

/// `None` if no cluster is configured. The credentials are always the pod's ServiceAccount's.
pub fn connect(environment: &Environment) -> Result<Option<OwnNode>> {
    if env::var_os("KUBERNETES_SERVICE_HOST").is_none() && environment.cluster_endpoint.is_none() {
        return Ok(None);
    }
    let mut config = Config::incluster_dns().context("cannot read the pod's ServiceAccount")?;
    config.cluster_url = match environment.cluster_endpoint.clone().or_else(kubelets_server) {
        Some(endpoint) => {
            let scheme = if endpoint.contains("://") { "" } else { "https://" };
            let url = format!("{scheme}{endpoint}").parse();
            url.with_context(|| format!("CLUSTER_ENDPOINT: {endpoint:?} is not a URL"))?
        }
        None => Config::incluster_env()?.cluster_url,
    };
    let hostname = || rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    let name = environment.node_name.clone().unwrap_or_else(hostname);
    info!(server = %config.cluster_url, node = name, "joining the cluster");
    Ok(Some(OwnNode { client: client(config)?, name }))
}

/// A watch may be silent for many minutes, so TCP's keepalive is what finds a server that has
/// vanished, within half a minute. kube's own client cannot turn it on.
fn client(config: Config) -> Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));
    tcp.set_keepalive(Some(Duration::from_secs(15)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(5)));
    tcp.set_tcp_user_timeout(Some(Duration::from_secs(30)));
    let http = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

fn kubelets_server() -> Option<String> {
    let kubelet = Process::named("kubelet");
    let given = kubelet.as_ref().and_then(|kubelet| kubelet.flag("kubeconfig").pop());
    given.into_iter().chain(USUAL_KUBECONFIGS).find_map(|path| {
        let kubeconfig = Kubeconfig::from_yaml(&read_on_node(Path::new(path)).ok()?).ok()?;
        let current = kubeconfig
            .contexts
            .iter()
            .find(|c| Some(&c.name) == kubeconfig.current_context.as_ref());
        let wanted =
            current.and_then(|named| named.context.as_ref()).map(|context| &context.cluster);
        let named = kubeconfig
            .clusters
            .iter()
            .find(|cluster| wanted.is_none_or(|name| *name == cluster.name))?;
        named.cluster.as_ref()?.server.clone()
    })
}
