//! Asks the API server which pods have some addresses. No pod is watched for this, and none is listed but those.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ListParams, core::Request};
use podlane_messages::{api_object, workload::Workload};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::timeout;
use tracing::debug;

use crate::{
    cluster::OwnNode,
    policy::identity::{self, Identity},
};

/// An address rests for longer between two pods, unless the setting `cooldownSeconds` says otherwise.
const LIFETIME: Duration = Duration::from_secs(20);
const PATIENCE: Duration = Duration::from_secs(3);
const ADDRESSES_IN_A_REQUEST: usize = 200;
const MOST_ADDRESSES: usize = 2000;
/// A search among the Pods takes a request for each address.
const MOST_SEARCHES: usize = 32;

/// A pod, as a report names it.
#[derive(Debug)]
pub struct NamedPod {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub workload: Option<Workload>,
    pub node: Option<String>,
    pub labels: Option<BTreeMap<String, String>>,
    /// When it got its address, in Unix seconds.
    pub since: i64,
    pub location: PodLocation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodLocation {
    OnThisNode,
    /// Its node's agent has published it.
    WithAnAgent,
    Elsewhere,
    /// The address is its node's.
    OnHostNetwork,
}

pub struct RemotePods {
    node: OwnNode,
    /// Each answer, with the time at which it has come.
    known: BTreeMap<IpAddr, (Instant, Option<Arc<NamedPod>>)>,
    pub lifetime: Duration,
    /// Whether to search the Pods for an address that no PodIdentity has.
    pub searches_pods: bool,
    failed_at: Option<Instant>,
}

#[derive(Deserialize)]
struct List {
    items: Option<Vec<Box<RawValue>>>,
}

#[derive(Deserialize)]
struct Published {
    metadata: kube::api::ObjectMeta,
    spec: Identity,
}

impl RemotePods {
    pub fn new(node: OwnNode) -> Self {
        Self {
            node,
            known: BTreeMap::new(),
            lifetime: LIFETIME,
            searches_pods: false,
            failed_at: None,
        }
    }

    pub fn own_node(&self) -> &str {
        &self.node.name
    }

    pub fn get(&self, address: IpAddr) -> Option<&Arc<NamedPod>> {
        self.known.get(&address)?.1.as_ref()
    }

    /// Makes [`Self::get`] current for these addresses. After a failure it asks nothing for a while.
    pub async fn look_up(&mut self, addresses: impl Iterator<Item = IpAddr>) {
        self.known.retain(|_, (at, _)| at.elapsed() < self.lifetime.min(LIFETIME));
        let wanted: Vec<_> =
            addresses.filter(|it| !self.known.contains_key(it)).take(MOST_ADDRESSES).collect();
        if wanted.is_empty() || self.failed_at.is_some_and(|at| at.elapsed() < LIFETIME) {
            return;
        }
        match timeout(PATIENCE, self.find(&wanted)).await.map_err(Into::into).flatten() {
            Ok(mut found) => self
                .known
                .extend(wanted.iter().map(|&it| (it, (Instant::now(), found.remove(&it))))),
            Err(error) => {
                debug!(error = format!("{error:#}"), "cannot look up other nodes' pods");
                self.failed_at = Some(Instant::now());
            }
        }
    }

    async fn find(&self, wanted: &[IpAddr]) -> Result<BTreeMap<IpAddr, Arc<NamedPod>>> {
        let selectors = wanted.chunks(ADDRESSES_IN_A_REQUEST).flat_map(identity::selectors_for);
        let lists = selectors
            .map(|it| self.list::<Published>(identity::PATH, ListParams::default().labels(&it)));
        let mut published: Vec<_> = try_join_all(lists).await?.into_iter().flatten().collect();
        // If a dead node still claims an address, the later claim counts.
        published.sort_by_key(|it| it.spec.since);
        let mut found = BTreeMap::new();
        for Published { metadata, spec: Identity { pod, since } } in published {
            let named = Arc::new(NamedPod {
                name: format!("{}/{}", pod.namespace, pod.name),
                workload: pod.workload,
                node: metadata.name.and_then(|slot| Some(slot.rsplit_once('.')?.0.to_owned())),
                labels: Some(pod.labels),
                since,
                location: PodLocation::WithAnAgent,
            });
            found.extend(pod.addresses.into_iter().map(|address| (address, Arc::clone(&named))));
        }
        let missing = wanted.iter().filter(|it| self.searches_pods && !found.contains_key(it));
        let searched =
            try_join_all(missing.take(MOST_SEARCHES).map(|&it| self.search_pods(it))).await?;
        found.extend(searched.into_iter().flatten());
        Ok(found)
    }

    async fn search_pods(&self, address: IpAddr) -> Result<Option<(IpAddr, Arc<NamedPod>)>> {
        let fields = format!("status.podIP={address},status.phase!=Succeeded,status.phase!=Failed");
        let pods = self.list::<Pod>("/api/v1/pods", ListParams::default().fields(&fields)).await?;
        let describe = |pod: Pod| {
            let spec = pod.spec.as_ref()?;
            let is_on_host = spec.host_network == Some(true);
            Some(NamedPod {
                name: format!("{}/{}", pod.namespace()?, pod.name_any()),
                workload: Some(Workload::of(&pod.metadata)),
                node: spec.node_name.clone(),
                since: pod.creation_timestamp()?.0.as_second(),
                location: if is_on_host {
                    PodLocation::OnHostNetwork
                } else {
                    PodLocation::Elsewhere
                },
                labels: Some(pod.metadata.labels.unwrap_or_default()),
            })
        };
        Ok(pods
            .into_iter()
            .filter_map(describe)
            .max_by_key(|it| it.since)
            .map(|it| (address, it.into())))
    }

    /// The API server answers from its cache, and so spares etcd the search.
    async fn list<T: DeserializeOwned>(&self, path: &str, params: ListParams) -> Result<Vec<T>> {
        let list: List =
            self.node.client.request(Request::new(path).list(&params.match_any())?).await?;
        Ok(list.items.iter().flatten().filter_map(|item| api_object::read(item).ok()).collect())
    }
}
