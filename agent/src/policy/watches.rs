//! The watches that network policy needs. Most run only while some rule on the node depends on them.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    task::Poll,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::BoxStream};
use kube::{Api, api::GroupVersionKind};
use podlane_policy::{Facts, Kind, Labels, Needs, Node, Policy, RemotePod};

use super::objects;
use crate::cluster::{
    OwnNode,
    watch::{Change, Selector, follow, log_errors, untyped},
};

/// For how long a watch outlasts its use. Without this, each pod of a Job could cost a list of all pods.
const LINGER: Duration = Duration::from_secs(30);
const CUSTOM_KINDS: [Kind; 2] = [Kind::ClusterNetworkPolicy, Kind::EksClusterNetworkPolicy];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Policies(Kind),
    /// Whether the cluster has this kind.
    Definition(Kind),
    Namespaces,
    RemotePods,
    Nodes,
}

impl Source {
    fn name(self) -> &'static str {
        match self {
            Self::Policies(kind) => kind.name(),
            Self::Definition(_) => "CustomResourceDefinition",
            Self::Namespaces => "Namespace",
            Self::RemotePods => "Pod",
            Self::Nodes => "Node",
        }
    }
}

pub enum Update {
    Policies(Kind, Change<Policy>),
    /// Whether it serves the version that podlane knows, if there is a definition.
    Definition(Kind, Option<bool>),
    Namespaces(Change<Labels>),
    RemotePods(Change<RemotePod>),
    Nodes(Change<Node>),
}

struct Watch {
    updates: BoxStream<'static, Update>,
    is_listed: bool,
    unneeded_since: Option<Instant>,
}

pub struct Watches {
    node: OwnNode,
    running: BTreeMap<Source, Watch>,
    /// The custom kinds that the cluster has, and whether it serves the version that podlane knows.
    defined: BTreeMap<Kind, bool>,
    /// The policies may have changed since this was last cleared.
    pub has_new_policies: bool,
}

impl Watches {
    pub fn new(node: OwnNode) -> Self {
        Self { node, running: BTreeMap::new(), defined: BTreeMap::new(), has_new_policies: true }
    }

    /// The next change. Dropping the future loses none.
    pub async fn next(&mut self) -> Update {
        poll_fn(|context| {
            for watch in self.running.values_mut() {
                if let Poll::Ready(Some(update)) = watch.updates.poll_next_unpin(context) {
                    watch.is_listed = true;
                    return Poll::Ready(update);
                }
            }
            Poll::Pending
        })
        .await
    }

    pub fn apply(&mut self, update: Update, facts: &mut Facts) {
        match update {
            Update::Policies(kind, change) => {
                self.has_new_policies = true;
                match change {
                    Change::One(name, policy) => facts.set_policy(kind, name, policy),
                    Change::All(all) => facts.set_policies(kind, all),
                }
            }
            Update::Definition(kind, Some(is_served)) => self.defined.extend([(kind, is_served)]),
            Update::Definition(kind, None) => self.defined.retain(|other, _| *other != kind),
            Update::Namespaces(Change::All(all)) => facts.set_namespaces(all),
            Update::Namespaces(Change::One(name, labels)) => facts.set_namespace(name, labels),
            Update::RemotePods(Change::All(all)) => facts.set_remote_pods(all),
            Update::RemotePods(Change::One(name, pod)) => facts.set_remote_pod(name, pod),
            Update::Nodes(Change::All(all)) => facts.set_nodes(all),
            Update::Nodes(Change::One(name, node)) => facts.set_node(name, node),
        }
    }

    pub fn follow_policies(&mut self, is_on: bool, facts: &mut Facts) {
        self.set(Source::Policies(Kind::NetworkPolicy), is_on, Duration::ZERO, facts);
        for kind in CUSTOM_KINDS {
            self.set(Source::Definition(kind), is_on, Duration::ZERO, facts);
            self.set(
                Source::Policies(kind),
                self.defined.get(&kind) == Some(&true),
                Duration::ZERO,
                facts,
            );
        }
    }

    pub fn follow_peers(&mut self, needs: &Needs, facts: &mut Facts) {
        self.set(Source::Namespaces, needs.namespaces, LINGER, facts);
        self.set(Source::RemotePods, !needs.pods.is_empty(), LINGER, facts);
        self.set(Source::Nodes, needs.nodes, LINGER, facts);
    }

    fn set(&mut self, source: Source, is_needed: bool, linger: Duration, facts: &mut Facts) {
        if is_needed {
            let start = || Watch {
                updates: start(&self.node, source),
                is_listed: false,
                unneeded_since: None,
            };
            self.running.entry(source).or_insert_with(start).unneeded_since = None;
        } else if let Some(watch) = self.running.get_mut(&source)
            && watch.unneeded_since.get_or_insert_with(Instant::now).elapsed() >= linger
        {
            self.running.remove(&source);
            self.apply(nothing(source), facts);
        }
    }

    /// Names a kind whose policies cannot be listed, because the cluster has another version of it.
    pub fn unknown_version(&self) -> Option<String> {
        let (kind, _) = self.defined.iter().find(|(_, is_served)| !**is_served)?;
        let (name, group, version) = (kind.name(), kind.group(), kind.version());
        Some(format!(
            "{name} is not enforced, because the cluster does not serve it as {group}/{version}"
        ))
    }

    pub fn is_lingering(&self) -> bool {
        self.running.values().any(|watch| watch.unneeded_since.is_some())
    }

    /// Whether every policy has been listed.
    pub fn knows_policies(&self) -> bool {
        !self.unlisted().any(|source| matches!(source, Source::Policies(_) | Source::Definition(_)))
    }

    /// A kind that is needed, and has not been listed yet.
    pub fn awaited(&self) -> Option<&'static str> {
        self.unlisted().next().map(Source::name)
    }

    fn unlisted(&self) -> impl Iterator<Item = Source> {
        let unlisted = self
            .running
            .iter()
            .filter(|(_, watch)| !watch.is_listed && watch.unneeded_since.is_none());
        unlisted.map(|(&source, _)| source)
    }
}

/// The update that says that a source has no objects.
fn nothing(source: Source) -> Update {
    match source {
        Source::Policies(kind) => Update::Policies(kind, Change::All(BTreeMap::new())),
        Source::Definition(kind) => Update::Definition(kind, None),
        Source::Namespaces => Update::Namespaces(Change::All(BTreeMap::new())),
        Source::RemotePods => Update::RemotePods(Change::All(BTreeMap::new())),
        Source::Nodes => Update::Nodes(Change::All(BTreeMap::new())),
    }
}

fn start(OwnNode { client, name }: &OwnNode, source: Source) -> BoxStream<'static, Update> {
    let report = log_errors(source.name());
    match source {
        Source::Policies(kind) => {
            let api =
                untyped(client, &GroupVersionKind::gvk(kind.group(), kind.version(), kind.name()));
            let changes =
                follow(api, Selector::All, move |object| objects::policy(kind, object), report);
            changes.map(move |change| Update::Policies(kind, change)).boxed()
        }
        Source::Definition(kind) => {
            let api = untyped(
                client,
                &GroupVersionKind::gvk("apiextensions.k8s.io", "v1", source.name()),
            );
            let one = format!("metadata.name=clusternetworkpolicies.{}", kind.group());
            let changes = follow(
                api,
                Selector::Fields(&one),
                move |definition| objects::serves(kind, &definition),
                report,
            );
            let is_served = |change| match change {
                Change::All(all) => all.into_values().next(),
                Change::One(_, definition) => definition,
            };
            changes.map(move |change| Update::Definition(kind, is_served(change))).boxed()
        }
        Source::Namespaces => {
            follow(Api::all(client.clone()), Selector::All, objects::namespace, report)
                .map(Update::Namespaces)
                .boxed()
        }
        Source::RemotePods => {
            let elsewhere = format!("spec.nodeName!={name},status.podIP!=");
            let changes = follow(
                Api::all(client.clone()),
                Selector::Fields(&elsewhere),
                objects::remote_pod,
                report,
            );
            changes.map(Update::RemotePods).boxed()
        }
        Source::Nodes => follow(Api::all(client.clone()), Selector::All, objects::node, report)
            .map(Update::Nodes)
            .boxed(),
    }
}
