//! The labels of namespaces, by which a network may select its pods.

use std::{collections::BTreeMap, sync::OnceLock, time::Duration};

use k8s_openapi::api::core::v1::Namespace;
use podlane_ipam::Network;
use tokio::{sync::watch::Sender, time::timeout};

use super::{
    Cluster,
    watch::{Collection, WatchHandle},
};

/// For how long an ADD waits until the watch has caught up.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Namespaces {
    networks: Sender<Vec<Network>>,
    watch: OnceLock<WatchHandle>,
}

impl Cluster {
    /// Starts to watch the namespaces once a network selects by labels.
    pub fn set_networks(&self, networks: &[Network]) {
        self.namespaces.networks.send_replace(networks.to_vec());
        let needs_labels = networks.iter().any(|it| !it.namespaces.labels.is_empty());
        let Some(node) = self.node.as_ref().filter(|_| needs_labels) else { return };
        self.namespaces.watch.get_or_init(|| {
            let labels = |namespace: Namespace| Some(namespace.metadata.labels.unwrap_or_default());
            let all = Collection::of::<Namespace>().often_confirmed();
            let (changes, handle) = self.watches.follow(&node.client, all, labels);
            self.mirror(changes, |view, all: &BTreeMap<_, _>| view.namespaces = Some(all.clone()));
            handle
        });
    }

    /// Returns once the view has a namespace's latest labels, if those choose its network. Old labels could choose the wrong one.
    pub async fn confirm_labels(&self, namespace: &str) -> Result<(), String> {
        let needs_labels =
            Network::of(&self.namespaces.networks.borrow(), namespace, None).is_err();
        let Some(watch) = self.namespaces.watch.get().filter(|_| needs_labels) else {
            return Ok(());
        };
        let confirmed = timeout(PATIENCE, watch.confirm()).await;
        confirmed.map_err(|_| format!("the API server has not confirmed the labels of the namespace {namespace}, which choose this pod's network"))
    }
}
