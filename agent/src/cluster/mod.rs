//! Kubernetes: this Node and its pods.
//!
//! The agent starts without the API server. What that says arrives in a [`View`] when it can, and with
//! no cluster configured the view stays empty.

mod annotator;
mod cni_node;
mod connect;
mod endpoint;
mod events;
mod facts;
mod max_pods;
mod namespaces;
mod node_updater;
mod own_node;
mod returner;
mod taints;
mod unschedulable;
pub mod waiting_nodes;
pub mod watch;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use anyhow::Result;
pub use connect::connect;
pub use facts::{ADDRESS_RESOURCE, named_ports, node_facts, pod_facts, transport};
use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Client, Resource};
pub use max_pods::MaxPods;
pub use own_node::{FURTHER_ADDRESSES, MAX_PODS_MISMATCH, OwnNode, TAKEOVER_READY};
use podlane_cni::protocol::PodName;
use podlane_ipam::EniConfig;
use podlane_policy::parse_range;
pub use podlane_state::cluster::{
    BoundPods, CapacityReport, Condition, Grant, NodeFacts, POD_ENI, PodAddresses, PodFacts, View,
};
pub use returner::PodReturner;
use serde::Deserialize;
use serde_json::Value;
pub use taints::{AGENT_NOT_READY, is_address_taint, taint};
use tokio::{
    sync::{
        mpsc,
        watch::{Receiver, Sender},
    },
    time::{sleep, timeout},
};
use tracing::{info, warn};

use self::watch::{Change, Changes, Collection, Failure, Name, WatchHandle, WatchRegistry};
use crate::{
    notices::{Notice, Notices, Problem},
    settings::Environment,
};

const PEER_CLIENTS: usize = 4;

/// A handle on the cluster, if there is one. Clones share their view.
#[derive(Clone)]
pub struct Cluster {
    node: Option<OwnNode>,
    peer_clients: Arc<[Client]>,
    view: Sender<View>,
    watches: WatchRegistry,
    /// The watch of the node's pods.
    own_pods: Option<WatchHandle>,
    namespaces: Arc<namespaces::Namespaces>,
    notices: Notices,
}

impl Cluster {
    /// Starts to follow the Node and its pods. This does not wait for the API server.
    pub fn join(
        environment: &Environment,
        notices: &Notices,
        announcements: mpsc::Receiver<Notice>,
    ) -> Result<Self> {
        let (node, peer_clients) = connect::connect_with_spares(environment, PEER_CLIENTS)?.unzip();
        let mut cluster = Self {
            node,
            peer_clients: peer_clients.unwrap_or_default().into(),
            view: Sender::default(),
            watches: WatchRegistry::new(notices.clone()),
            own_pods: None,
            namespaces: Arc::default(),
            notices: notices.clone(),
        };
        let Some(node) = &cluster.node else {
            info!("no cluster is configured, so the agent runs alone");
            return Ok(cluster);
        };
        cluster.follow_node(node);
        let bound = Collection::of::<Pod>().with_fields(format!("spec.nodeName={}", node.name));
        let (pods, handle) = cluster.watches.follow(&node.client, bound, pod_facts);
        cluster.own_pods = Some(handle);
        cluster.mirror(pods, |view, pods| view.pods = Some(pods.values().cloned().collect()));
        tokio::spawn(events::record(node.clone(), cluster.view(), announcements));
        Ok(cluster)
    }

    /// The watch of the Node also tells whether the API server can be reached.
    fn follow_node(&self, node: &OwnNode) {
        let own = Collection::of::<Node>().with_fields(format!("metadata.name={}", node.name));
        let (changes, handle) = self.watches.follow(&node.client, own, node_facts);
        let notices = self.notices.clone();
        tokio::spawn(handle.report_failures(move |failure| {
            let message = failure.map(|failure| format!("cannot read this Node: {failure}"));
            notices.set_announcing_once(Problem::ApiServerUnreachable, message);
        }));
        self.mirror(changes, |view, nodes| view.node = nodes.values().next().cloned());
    }

    /// Keeps a part of the view in step with some objects.
    fn mirror<T: PartialEq + Send + Sync + 'static>(
        &self,
        mut changes: Changes<T>,
        show: fn(&mut View, &BTreeMap<Name, T>),
    ) {
        let view = self.view.clone();
        tokio::spawn(async move {
            let mut known = BTreeMap::new();
            while let Some(change) = changes.next().await {
                if matches!(&change, Change::One(name, new) if known.get(name) == new.as_ref()) {
                    continue;
                }
                change.apply(&mut known);
                view.send_modify(|view| show(view, &known));
            }
        });
    }

    pub fn own_node(&self) -> Option<&OwnNode> {
        self.node.as_ref()
    }

    /// The clients for watches of other nodes' pods. The API server allows a connection 100 requests at
    /// once, and a node can have twice as many such watches.
    pub fn peer_clients(&self) -> Arc<[Client]> {
        Arc::clone(&self.peer_clients)
    }

    pub fn watches(&self) -> &WatchRegistry {
        &self.watches
    }

    pub fn view(&self) -> Receiver<View> {
        self.view.subscribe()
    }

    /// Whether the Node and its pods are known, or there is no cluster.
    pub fn is_described(&self) -> bool {
        let view = self.view.borrow();
        self.node.is_none() || (view.node.is_some() && view.pods.is_some())
    }

    pub async fn described_or_unreachable(&self) {
        while !self.is_described() && !self.notices.stands(Problem::ApiServerUnreachable) {
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Starts to keep the Node's taints, condition and resource true to what is sent here.
    pub fn start_node_updater(&self) -> Sender<Option<CapacityReport>> {
        let capacity = Sender::new(None);
        if let Some(node) = self.node.clone() {
            tokio::spawn(
                self.clone().follow_eni_configs(node.client.clone(), capacity.subscribe()),
            );
            tokio::spawn(
                self.clone().follow_unschedulable_pods(node.client.clone(), capacity.subscribe()),
            );
            let (client, view) = (node.client.clone(), self.view.clone());
            tokio::spawn(waiting_nodes::follow(client, view, capacity.subscribe()));
            tokio::spawn(node_updater::run(
                node,
                self.view(),
                capacity.subscribe(),
                self.notices.clone(),
            ));
        }
        capacity
    }

    /// Starts to keep pods' annotations true to what is sent here.
    pub fn start_annotator(&self) -> Sender<PodAddresses> {
        let addresses = Sender::new(None);
        if let Some(node) = &self.node {
            tokio::spawn(annotator::run(node.client.clone(), self.view(), addresses.subscribe()));
        }
        addresses
    }

    /// Most clusters have none, so they are watched only once a profile asks for one.
    async fn follow_eni_configs(
        self,
        client: Client,
        mut capacity: Receiver<Option<CapacityReport>>,
    ) {
        let is_needed =
            |now: &Option<CapacityReport>| now.as_ref().is_some_and(|now| now.uses_eni_config);
        if capacity.wait_for(is_needed).await.is_err() {
            return;
        }
        let digest = |object: Value| {
            let spec = Option::<EniConfig>::deserialize(&object["spec"]);
            let name = object["metadata"]["name"].as_str();
            let warn = |error: &_| warn!(name, %error, "cannot read an ENIConfig");
            spec.map(Option::unwrap_or_default).inspect_err(warn).ok()
        };
        let path = "/apis/crd.k8s.amazonaws.com/v1alpha1/eniconfigs".to_owned();
        let all = Collection::at("ENIConfig", path).optional();
        let (changes, _) = self.watches.follow(&client, all, digest);
        self.mirror(changes, |view, configs| {
            let by_name = configs.iter().map(|(name, spec)| (name.to_string(), spec.clone()));
            view.eni_configs = Some(by_name.collect());
        });
    }

    /// Starts to follow the ranges from which Services get their `ClusterIPs`.
    pub fn follow_service_ranges(&self, client: &Client) {
        let digest = |object: Value| {
            let listed = object["spec"]["cidrs"].as_array()?;
            Some(
                listed
                    .iter()
                    .filter_map(|range| parse_range(range.as_str()?))
                    .collect::<Vec<IpNet>>(),
            )
        };
        let path = "/apis/networking.k8s.io/v1/servicecidrs".to_owned();
        let all = Collection::at("ServiceCIDR", path).optional();
        let (changes, _) = self.watches.follow(client, all, digest);
        self.mirror(changes, |view, ranges| {
            view.service_ranges = ranges.values().flatten().map(IpNet::trunc).collect();
        });
    }

    pub fn set_first_service(&self, address: Option<IpNet>) {
        self.view.send_modify(|view| view.first_service = address);
    }

    /// Says of some Services which ClusterIPs they have on the DNS port, if any.
    pub fn set_dns_services(&self, changes: impl Iterator<Item = (Name, Vec<IpAddr>)>) {
        self.view.send_if_modified(|view| {
            let mut has_changed = view.dns_services.is_none();
            let known = view.dns_services.get_or_insert_default();
            for (name, addresses) in changes {
                has_changed |= known.remove(&name).unwrap_or_default() != addresses;
                known.extend((!addresses.is_empty()).then_some((name, addresses)));
            }
            has_changed
        });
    }

    /// Looks up the pod of an ADD, which may be ahead of the watch. `uid` tells it from an earlier pod
    /// of the same name. `None` if there is no such pod, or the API server does not answer.
    pub async fn describe(&self, pod: &PodName, uid: Option<&str>) -> Option<PodFacts> {
        let known = self.view.borrow().pod(pod).filter(|facts| is_meant(facts, uid)).cloned();
        if known.is_some() {
            return known;
        }
        let (facts, _) =
            timeout(Duration::from_secs(2), self.fetch(pod, uid)).await.ok()?.ok()??;
        // The ADD goes by the pod's labels and annotations too.
        self.view.send_modify(|view| {
            if let Some(all) = &mut view.pods
                && all.get(pod).is_none_or(|watched| watched.uid != facts.uid)
            {
                all.insert(pod.clone(), facts.clone());
            }
        });
        Some(facts)
    }

    /// Asks the API server for the pod of an ADD, and waits until the watch of the node's pods has come
    /// as far. That shows that changes of pods still reach this node.
    pub async fn describe_latest(
        &self,
        pod: &PodName,
        uid: Option<&str>,
    ) -> Result<Option<PodFacts>, Failure> {
        let latest = self.fetch(pod, uid).await?;
        if let Some((own_pods, (_, version))) = self.own_pods.as_ref().zip(latest.as_ref()) {
            own_pods.reach(*version).await;
        }
        Ok(latest.map(|(facts, _)| facts))
    }

    /// The pod, and its resource version.
    async fn fetch(
        &self,
        pod: &PodName,
        uid: Option<&str>,
    ) -> Result<Option<(PodFacts, u64)>, Failure> {
        let Some(node) = &self.node else { return Ok(None) };
        let path = format!("{}/{}", Pod::url_path(&(), Some(&pod.namespace)), pod.name);
        let found = watch::get(&node.client, &path).await?;
        let described = found.and_then(|(pod, version)| Some((pod_facts(pod)?.1, version)));
        Ok(described.filter(|(facts, _)| is_meant(facts, uid)))
    }
}

fn is_meant(facts: &PodFacts, uid: Option<&str>) -> bool {
    uid.is_none_or(|uid| facts.has_uid(uid))
}
