//! Chooses the API server's URL, with no DNS, no pod network and no kube-proxy.
//!
//! The agent sends its token to that server and believes what it says about network policy, so
//! the URL comes only from sources that a pod cannot influence.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use hyper::Uri;
use kube::{Config, config::Kubeconfig};

use crate::{
    host::processes::{Daemon, Process, read_on_node},
    settings::Environment,
};

/// Where kubeadm and EKS's node images keep kubelet's kubeconfig.
const USUAL_KUBECONFIGS: [&str; 2] =
    ["/etc/kubernetes/kubelet.conf", "/var/lib/kubelet/kubeconfig"];

/// Returns `CLUSTER_ENDPOINT`, or else kubelet's server, or else the `kubernetes` Service.
pub fn api_server(environment: &Environment) -> Result<Uri> {
    if let Some(endpoint) = &environment.cluster_endpoint {
        return https_url(endpoint).context("CLUSTER_ENDPOINT is not usable");
    }
    match kubelets_server() {
        Some(server) => https_url(&server)
            .context("the server in kubelet's kubeconfig is not usable, so set CLUSTER_ENDPOINT"),
        None => Ok(Config::incluster_env()?.cluster_url),
    }
}

fn https_url(endpoint: &str) -> Result<Uri> {
    let scheme = if endpoint.contains("://") { "" } else { "https://" };
    let url = format!("{scheme}{endpoint}").parse::<Uri>();
    let url = url.with_context(|| format!("{endpoint:?} is not a URL"))?;
    ensure!(
        url.scheme_str() == Some("https"),
        "{endpoint:?} is not an https URL, and podlane sends its token only over TLS"
    );
    Ok(url)
}

fn kubelets_server() -> Option<String> {
    // A kubelet that runs in a container has files of its own.
    let given = Process::find(Daemon::Kubelet)
        .and_then(|kubelet| kubelet.read(Path::new(kubelet.flag("kubeconfig").pop()?)).ok());
    let usual = USUAL_KUBECONFIGS.iter().filter_map(|path| read_on_node(Path::new(path)).ok());
    given.into_iter().chain(usual).find_map(|kubeconfig| current_server(&kubeconfig))
}

fn current_server(kubeconfig: &str) -> Option<String> {
    let Kubeconfig { contexts, current_context, clusters, .. } =
        Kubeconfig::from_yaml(kubeconfig).ok()?;
    let current = contexts.into_iter().find(|named| Some(&named.name) == current_context.as_ref());
    let wanted = current.and_then(|named| named.context).map(|context| context.cluster);
    let mut clusters = clusters.into_iter();
    clusters.find(|named| wanted.as_ref().is_none_or(|name| *name == named.name))?.cluster?.server
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_https_or_refused() {
        for endpoint in ["api.test:6443", "https://api.test:6443", "HTTPS://api.test:6443"] {
            assert_eq!(https_url(endpoint).unwrap(), "https://api.test:6443/");
        }
        for endpoint in ["http://api.test", "HTTP://api.test:443", "ws://api.test"] {
            let error = https_url(endpoint).unwrap_err().to_string();
            assert!(error.contains("only over TLS"), "{error}");
        }
    }
}
