//! Kubernetes: this Node, its pods, and the Services.
//!
//! Nothing here is needed to start or to serve a pod. What the API server says arrives in a
//! [`View`] when it can, and with no cluster configured the view stays empty.

mod connect;
mod events;
mod facts;
mod keeper;
mod marks;
mod max_pods;
pub mod objects;
mod services;

use std::{collections::BTreeMap, pin::pin, time::Duration};

use anyhow::Result;
pub use connect::connect;
pub use facts::{NodeFacts, PodFacts, PodSpec};
use futures::StreamExt;
use ipnet::Ipv4Net;
pub use keeper::Standing;
use kube::Client;
pub use marks::{Condition, OwnNode, TAKEOVER_READY};
pub use max_pods::MaxPods;
use podlane_cni::protocol::PodName;
use podlane_ipam::EniConfig;
pub use services::ServiceName;
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tracing::info;

use self::objects::{Change, Kind, Name, Object};
use crate::{
    host::processes::Neighbours,
    notices::{Notices, Problem, Subject, Warning},
    settings::{Environment, ServiceMode},
};

/// What the API server has said. A part that is `None` is not known yet.
#[derive(Debug, Default)]
pub struct View {
    pub node: Option<NodeFacts>,
    /// The pods on this node that have not finished.
    pub pods: Option<BTreeMap<PodName, PodFacts>>,
    pub eni_configs: Option<BTreeMap<String, EniConfig>>,
    pub has_network_policies: bool,
    pub service_ranges: Vec<Ipv4Net>,
    /// The API server's ClusterIP: all that a cluster before 1.33 tells of its Service range.
    pub first_service: Option<Ipv4Net>,
}

#[derive(Clone)]
pub struct Cluster {
    node: Option<OwnNode>,
    view: watch::Sender<View>,
    services: services::Shared,
    notices: Notices,
}

impl Cluster {
    /// Starts to follow the Node and its pods. This does not wait for the API server.
    pub fn join(
        environment: &Environment,
        notices: &Notices,
        announcements: mpsc::Receiver<(Subject, Warning)>,
    ) -> Result<Self> {
        let cluster = Self {
            node: connect(environment)?,
            view: watch::Sender::default(),
            services: services::Shared::default(),
            notices: notices.clone(),
        };
        let Some(node) = &cluster.node else {
            info!("no cluster is configured, so the agent runs alone");
            return Ok(cluster);
        };
        let own = format!("metadata.name={}", node.name);
        cluster.mirror(&node.client, objects::NODES, &own, NodeFacts::of, |view, nodes| {
            view.node = nodes.values().next().cloned();
        });
        let bound = format!("spec.nodeName={}", node.name);
        cluster.mirror(&node.client, objects::PODS, &bound, PodFacts::of, |view, pods| {
            view.pods = Some(pods.values().cloned().collect());
        });
        let policies = objects::NETWORK_POLICIES;
        cluster.mirror(
            &node.client,
            policies,
            "",
            |_| Some(()),
            |view, policies| {
                view.has_network_policies = !policies.is_empty();
            },
        );
        tokio::spawn(events::record(node.clone(), cluster.view(), announcements));
        Ok(cluster)
    }

    /// Keeps a part of the view in step with some objects.
    fn mirror<T: PartialEq + Send + Sync + 'static>(
        &self,
        client: &Client,
        kind: Kind,
        fields: &str,
        digest: fn(Object) -> Option<T>,
        show: fn(&mut View, &BTreeMap<Name, T>),
    ) {
        let changes = objects::follow(client, kind, fields, &self.notices, digest);
        let view = self.view.clone();
        tokio::spawn(async move {
            let (mut changes, mut known) = (pin!(changes), BTreeMap::new());
            while let Some(change) = changes.next().await {
                match change {
                    Change::All(all) => known = all,
                    Change::One(name, new) if known.get(&name) == new.as_ref() => continue,
                    Change::One(name, Some(new)) => drop(known.insert(name, new)),
                    Change::One(name, None) => drop(known.remove(&name)),
                }
                view.send_modify(|view| show(view, &known));
            }
        });
    }

    pub fn own_node(&self) -> Option<&OwnNode> {
        self.node.as_ref()
    }

    pub fn view(&self) -> watch::Receiver<View> {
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
    pub fn keep_node(&self) -> watch::Sender<Option<Standing>> {
        let standing = watch::Sender::new(None);
        if let Some(node) = self.node.clone() {
            tokio::spawn(
                self.clone().follow_eni_configs(node.client.clone(), standing.subscribe()),
            );
            tokio::spawn(keeper::run(
                node,
                self.view(),
                standing.subscribe(),
                self.notices.clone(),
            ));
        }
        standing
    }

    /// Most clusters have none, so they are watched only once a profile asks for one.
    async fn follow_eni_configs(
        self,
        client: Client,
        mut standing: watch::Receiver<Option<Standing>>,
    ) {
        if standing
            .wait_for(|now| now.as_ref().is_some_and(|now| now.uses_eni_config))
            .await
            .is_ok()
        {
            let digest = |object: Object| object.part::<EniConfig>("spec");
            self.mirror(&client, objects::ENI_CONFIGS, "", digest, |view, configs| {
                let by_name = configs.iter().map(|(name, spec)| (name.to_string(), spec.clone()));
                view.eni_configs = Some(by_name.collect());
            });
        }
    }

    /// Starts to keep the Services' maps. A message says that they are complete and have changed.
    pub fn follow_services(
        &self,
        mode: ServiceMode,
        neighbours: watch::Receiver<Neighbours>,
    ) -> Result<mpsc::Receiver<()>> {
        let (changed, receiver) = mpsc::channel(1);
        match &self.node {
            Some(node) => services::start(self, node, mode, neighbours, changed)?,
            None => changed.try_send(())?,
        }
        Ok(receiver)
    }

    pub fn service_names(&self) -> Vec<ServiceName> {
        self.services.names()
    }

    /// Whether a pod requests an ENI of its own. Its ADD may be ahead of the watch. With the API
    /// server down the answer is no, or static pods could not start.
    pub async fn wants_own_eni(&self, pod: &PodName) -> bool {
        let Some(node) = &self.node else { return false };
        let known =
            self.view.borrow().pods.as_ref().and_then(|all| Some(all.get(pod)?.wants_own_eni));
        if let Some(known) = known {
            return known;
        }
        let pods = objects::PODS.api(&node.client, Some(&pod.namespace));
        let fetched = timeout(Duration::from_secs(2), pods.get(&pod.name)).await;
        let facts = fetched.ok().and_then(Result::ok).map(Object).and_then(PodFacts::of);
        facts.is_some_and(|(_, facts)| facts.wants_own_eni)
    }
}
