//! The watches that network policy needs. Most run only while some rule depends on them.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    net::IpAddr,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::{
    Resource,
    api::{core::v1, discovery::v1::EndpointSlice},
};
use kube::Client;
use podlane_policy::{DnsService, Facts, Kind, Labels, Needs, PodScope, Policy, SelectableNode};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{
    identity::{self, Description},
    objects::{self, Published},
    remote_pods::{PodRecord, PodWatch, RemotePods},
    resolvers::{self, Resolvers},
};
use crate::{
    cluster::{
        Cluster, OwnNode,
        watch::{Change, Collection, Name, WatchHandle, WatchRegistry},
    },
    services::Slice,
};

/// For how long a watch outlasts its use. Without this, each pod of a Job could cost a list of pods.
const LINGER: Duration = Duration::from_secs(30);
/// A tenant can cause a new list of all policies, but no more often than this.
const RELIST_PAUSE: Duration = Duration::from_mins(1);
/// How many watches of pods share a connection. The API server allows 100 requests on each.
const WATCHES_PER_CLIENT: usize = 80;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum WatchTarget {
    /// Whether the cluster has a custom kind.
    Definition(Kind),
    /// A kind, and the version in which it is read.
    Policies(Kind, String),
    Namespaces,
    Nodes,
    Peers(PodWatch),
    /// The Service of a trusted resolver, as `namespace/name`.
    DnsService(String),
    DnsSlices(String),
}

impl WatchTarget {
    fn is_of_policies(&self) -> bool {
        matches!(self, Self::Definition(_) | Self::Policies(..))
    }

    /// No ADD waits for these to be current, since a Service's selector stands for its pods in the rules.
    fn is_of_resolvers(&self) -> bool {
        matches!(self, Self::DnsService(_) | Self::DnsSlices(_))
    }
}

pub enum Update {
    /// The version to read the kind in, if the cluster has it.
    Definition(Kind, Option<String>),
    Policies(Kind, Change<Policy>),
    Namespaces(Change<Labels>),
    Nodes(Change<SelectableNode>),
    Identities(Change<Published>),
    Pods(PodScope, Change<PodRecord>),
    DnsService(String, Change<DnsService>),
    DnsSlices(String, Change<Vec<IpAddr>>),
}

/// The watches that an ADD turns to.
#[derive(Default)]
pub struct Handles {
    /// It confirms these. The pods' watches are many or large, so it has other proofs for those: its
    /// own Pod and its own identity must come by.
    pub confirmed: Vec<WatchHandle>,
    pub identities: Option<WatchHandle>,
}

struct Watch {
    updates: BoxStream<'static, Update>,
    handle: WatchHandle,
    /// Which of the clients for peers it uses, if any.
    peer_client: Option<usize>,
    is_listed: bool,
    unneeded_since: Option<Instant>,
}

pub struct Watches {
    node: OwnNode,
    peer_clients: Arc<[Client]>,
    registry: WatchRegistry,
    handles: watch::Sender<Handles>,
    running: BTreeMap<WatchTarget, Watch>,
    /// The custom kinds that the cluster has, and the versions in which they are read.
    defined: BTreeMap<Kind, String>,
    remote_pods: RemotePods,
    pub resolvers: Resolvers,
    /// This node's identities, as they have come back among everybody's.
    own_identities: BTreeMap<Name, Description>,
    relisted_at: Option<Instant>,
    /// The policies may have changed since this was last cleared.
    pub has_new_policies: bool,
}

impl Watches {
    pub fn new(cluster: &Cluster, node: OwnNode, handles: watch::Sender<Handles>) -> Self {
        Self {
            node,
            peer_clients: cluster.peer_clients(),
            registry: cluster.watches().clone(),
            handles,
            running: BTreeMap::new(),
            defined: BTreeMap::new(),
            remote_pods: RemotePods::default(),
            resolvers: Resolvers::default(),
            own_identities: BTreeMap::new(),
            relisted_at: None,
            has_new_policies: true,
        }
    }

    /// The next change, or `None` when a watch has fallen behind or caught up. Dropping the future
    /// loses no change.
    pub async fn next(&mut self) -> Option<Update> {
        poll_fn(|context| {
            for watch in self.running.values_mut() {
                let was_current = watch.handle.is_current();
                if let Poll::Ready(Some(update)) = watch.updates.poll_next_unpin(context) {
                    watch.is_listed = true;
                    return Poll::Ready(Some(update));
                }
                if watch.handle.is_current() != was_current {
                    return Poll::Ready(None);
                }
            }
            Poll::Pending
        })
        .await
    }

    pub fn apply(&mut self, update: Update, facts: &mut Facts) {
        match update {
            Update::Definition(kind, Some(version)) => self.defined.extend([(kind, version)]),
            Update::Definition(kind, None) => self.defined.retain(|other, _| *other != kind),
            Update::Policies(kind, change) => {
                self.has_new_policies = true;
                match change {
                    Change::All(all) => facts.set_policies(kind, all),
                    Change::One(name, policy) => facts.set_policy(kind, name, policy),
                }
            }
            Update::Namespaces(Change::All(all)) => facts.set_namespaces(all),
            Update::Namespaces(Change::One(name, labels)) => facts.set_namespace(name, labels),
            Update::Nodes(Change::All(all)) => facts.set_nodes(all),
            Update::Nodes(Change::One(name, node)) => facts.set_node(name, node),
            Update::Identities(change) => {
                let remote = self.keep_own(change);
                self.apply_pods(&PodWatch::Identities, remote, facts);
            }
            Update::Pods(scope, change) => self.apply_pods(&PodWatch::Pods(scope), change, facts),
            Update::DnsService(name, change) => {
                change.apply(&mut self.resolvers.0.entry(name).or_default().service);
                facts.set_dns_services(self.resolvers.services());
            }
            Update::DnsSlices(name, change) => {
                change.apply(&mut self.resolvers.0.entry(name).or_default().slices);
                facts.set_dns_services(self.resolvers.services());
            }
        }
    }

    fn apply_pods(&mut self, origin: &PodWatch, change: Change<PodRecord>, facts: &mut Facts) {
        self.remote_pods.apply(origin, change, |key, pod| facts.set_remote_pod(key, pod));
    }

    /// Returns the part of the change that is about other nodes.
    fn keep_own(&mut self, change: Change<Published>) -> Change<PodRecord> {
        match &change {
            Change::All(_) => self.own_identities.clear(),
            Change::One(name, _) => drop(self.own_identities.remove(name)),
        }
        change.filter_map(|name, published| match published {
            Published::Own(pod) => self.own_identities.insert(name.clone(), *pod).and(None),
            Published::Remote(record) => Some(record),
        })
    }

    /// Whether this identity has come back, and so all that were published before it have come too.
    pub fn has_seen(&self, own: &Description) -> bool {
        self.own_identities.values().any(|seen| seen == own)
    }

    pub fn follow_policies(&mut self, is_on: bool, facts: &mut Facts) {
        let custom = Kind::ALL.into_iter().filter(|&kind| kind != Kind::NetworkPolicy);
        let built_in = (Kind::NetworkPolicy, Kind::NetworkPolicy.version().to_owned());
        let served = self.defined.clone().into_iter().chain([built_in]);
        let sources = custom
            .map(WatchTarget::Definition)
            .chain(served.map(|(kind, it)| WatchTarget::Policies(kind, it)));
        self.follow(&sources.filter(|_| is_on).collect(), true, facts);
    }

    /// With any policy in the cluster, a connection's other end may have rules, so all pods matter.
    /// `resolvers` are the Services of the trusted ones.
    pub fn follow_peers(
        &mut self,
        needs: &Needs,
        has_policies: bool,
        resolvers: BTreeSet<String>,
        facts: &mut Facts,
    ) {
        let suspect = self.remote_pods.suspect_namespaces();
        let room = WATCHES_PER_CLIENT * self.peer_clients.len();
        let mut scopes = needs.pods.clone();
        scopes.extend(suspect.into_iter().map(|name| PodScope::Namespace(name.into())));
        if scopes.len() > room.max(needs.pods.len()) {
            scopes = needs.pods.iter().cloned().chain([PodScope::All]).collect();
        }
        let others = [
            (WatchTarget::Namespaces, needs.namespaces),
            (WatchTarget::Nodes, needs.nodes),
            (WatchTarget::Peers(PodWatch::Identities), has_policies),
        ];
        let pods = scopes.into_iter().map(|scope| WatchTarget::Peers(PodWatch::Pods(scope)));
        let others =
            others.into_iter().filter_map(|(source, is_needed)| is_needed.then_some(source));
        let both =
            |name: String| [WatchTarget::DnsService(name.clone()), WatchTarget::DnsSlices(name)];
        self.follow(
            &pods.chain(others).chain(resolvers.into_iter().flat_map(both)).collect(),
            false,
            facts,
        );
    }

    /// Looks for identities whose labels are out of date. It is meant to be called every second.
    pub fn review_published_labels(&mut self, needs: &Needs) {
        // A watch that is behind would disagree with every new pod.
        if needs.selectors.is_empty() || self.are_current() {
            self.remote_pods.review(&needs.selectors);
        }
    }

    /// Makes `needed` the running watches either of policies or of all else.
    fn follow(&mut self, needed: &BTreeSet<WatchTarget>, of_policies: bool, facts: &mut Facts) {
        let total = self.running.keys().filter(|it| !needed.contains(it)).count() + needed.len();
        let is_crowded = total > WATCHES_PER_CLIENT * self.peer_clients.len();
        let linger = if of_policies || is_crowded { Duration::ZERO } else { LINGER };
        let is_over = |source: &WatchTarget, watch: &mut Watch| {
            if source.is_of_policies() == of_policies {
                let since = || watch.unneeded_since.unwrap_or_else(Instant::now);
                watch.unneeded_since = (!needed.contains(source)).then(since);
            }
            // One that is not needed and fails would only feed the rules with stale facts.
            let is_over = |since: Instant| {
                since.elapsed() >= linger || !watch.handle.is_current() || source.is_of_resolvers()
            };
            source.is_of_policies() == of_policies && watch.unneeded_since.is_some_and(is_over)
        };
        let ended: Vec<_> =
            self.running.extract_if(.., is_over).map(|(source, _)| source).collect();
        let new: Vec<_> = needed.iter().filter(|it| !self.running.contains_key(it)).collect();
        if ended.is_empty() && new.is_empty() {
            return;
        }
        for source in ended {
            self.apply(nothing(source), facts);
        }
        for source in new {
            self.running.insert(source.clone(), self.start(source.clone()));
        }
        self.announce();
    }

    /// Starts the watches of policies anew, unless they were lately, so that every policy comes again.
    pub fn list_policies_again(&mut self) {
        if self.relisted_at.is_some_and(|at| at.elapsed() < RELIST_PAUSE) {
            return;
        }
        self.relisted_at = Some(Instant::now());
        let sources =
            self.running.keys().filter(|source| matches!(source, WatchTarget::Policies(..)));
        for source in sources.cloned().collect::<Vec<_>>() {
            self.running.insert(source.clone(), self.start(source));
        }
        self.announce();
    }

    /// Tells the registry and the ADDs that other watches run now.
    fn announce(&self) {
        self.registry.announce();
        let confirmed = self.running.iter().filter(|(source, _)| {
            !matches!(source, WatchTarget::Peers(_)) && !source.is_of_resolvers()
        });
        self.handles.send_replace(Handles {
            confirmed: confirmed.map(|(_, watch)| watch.handle.clone()).collect(),
            identities: self
                .running
                .get(&WatchTarget::Peers(PodWatch::Identities))
                .map(|it| it.handle.clone()),
        });
    }

    pub fn is_lingering(&self) -> bool {
        self.running.values().any(|watch| watch.unneeded_since.is_some())
    }

    /// Whether every policy has been listed.
    pub fn knows_policies(&self) -> bool {
        self.running.iter().all(|(source, watch)| watch.is_listed || !source.is_of_policies())
    }

    /// A kind that is needed, either for the resolvers or for all else, and has not been listed yet.
    pub fn awaited(&self, of_resolvers: bool) -> Option<&'static str> {
        let mut meant = self.running.iter().filter(|(it, _)| it.is_of_resolvers() == of_resolvers);
        meant.find(|(_, watch)| !watch.is_listed).map(|(_, watch)| watch.handle.kind())
    }

    /// The resolvers' Services whose backends may have changed unseen.
    pub fn resolvers_behind(&self) -> Vec<&str> {
        let behind = self.running.iter().filter_map(|(source, watch)| match source {
            WatchTarget::DnsSlices(name) if !watch.handle.is_current() => Some(name.as_str()),
            _ => None,
        });
        behind.collect()
    }

    pub fn are_current(&self) -> bool {
        self.running
            .iter()
            .all(|(source, watch)| source.is_of_resolvers() || watch.handle.is_current())
    }

    fn start(&self, source: WatchTarget) -> Watch {
        let own_node = self.node.name.clone();
        match source {
            WatchTarget::Definition(kind) => {
                let path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions".to_owned();
                let one = Collection::at("CustomResourceDefinition", path).with_fields(format!(
                    "metadata.name={}.{}",
                    plural(kind),
                    kind.group()
                ));
                let version = move |definition| objects::served_version(kind, definition);
                self.watch(one.often_confirmed().needing_every_object(), version, move |change| {
                    match change {
                        Change::All(all) => Update::Definition(kind, all.into_values().next()),
                        Change::One(_, version) => Update::Definition(kind, version),
                    }
                })
            }
            WatchTarget::Policies(kind, version) => {
                let path = format!("/apis/{}/{version}/{}", kind.group(), plural(kind));
                let all = Collection::at(kind.name(), path).often_confirmed();
                self.watch(
                    all,
                    move |it| objects::policy(kind, it),
                    move |it| Update::Policies(kind, it),
                )
            }
            WatchTarget::Namespaces => {
                let all = Collection::of::<v1::Namespace>().often_confirmed();
                self.watch(all, objects::namespace, Update::Namespaces)
            }
            WatchTarget::Nodes => self.watch(
                Collection::of::<v1::Node>().often_confirmed().needing_every_object(),
                objects::node,
                Update::Nodes,
            ),
            WatchTarget::Peers(PodWatch::Identities) => {
                let digest = move |object| objects::published(&own_node, object);
                self.watch(
                    identity::collection().needing_every_object(),
                    digest,
                    Update::Identities,
                )
            }
            WatchTarget::Peers(PodWatch::Pods(scope)) => {
                let pods = match &scope {
                    PodScope::All => Collection::of::<v1::Pod>(),
                    PodScope::Namespace(name) => Collection::in_namespace::<v1::Pod>(Some(name)),
                    PodScope::Labelled(selector) => {
                        Collection::of::<v1::Pod>().with_labels(selector)
                    }
                };
                // A watch by labels must have a pod before its node publishes it, or that would be suspect.
                let filter =
                    if matches!(scope, PodScope::Labelled(_)) { "" } else { ",status.podIP!=" };
                let elsewhere = pods.with_fields(format!("spec.nodeName!={own_node}{filter}"));
                self.watch(elsewhere, objects::remote_pod, move |it| {
                    Update::Pods(scope.clone(), it)
                })
            }
            WatchTarget::DnsService(name) => self.watch_dns_service(name),
            WatchTarget::DnsSlices(name) => self.watch_dns_slices(name),
        }
    }

    fn watch_dns_service(&self, service: String) -> Watch {
        let (namespace, name) = service.split_once('/').unwrap_or_default();
        let one = Collection::in_namespace::<v1::Service>(Some(namespace))
            .with_fields(format!("metadata.name={name}"));
        self.watch(one, resolvers::service, move |it| Update::DnsService(service.clone(), it))
    }

    fn watch_dns_slices(&self, service: String) -> Watch {
        let (namespace, name) = service.split_once('/').unwrap_or_default();
        let own = Collection::in_namespace::<EndpointSlice>(Some(namespace))
            .with_labels(format!("kubernetes.io/service-name={name}"));
        let addresses =
            |slice| Some(Slice::of(slice)?.endpoints.iter().map(|it| it.address).collect());
        self.watch(own, addresses, move |it| Update::DnsSlices(service.clone(), it))
    }

    fn watch<K: DeserializeOwned, T: Send + 'static>(
        &self,
        collection: Collection,
        digest: impl Fn(K) -> Option<T> + Send + Sync + 'static,
        update: impl Fn(Change<T>) -> Update + Send + 'static,
    ) -> Watch {
        let has_room = |&client: &usize| {
            self.running.values().filter(|it| it.peer_client == Some(client)).count()
                < WATCHES_PER_CLIENT
        };
        let peer_client = (0..self.peer_clients.len())
            .find(has_room)
            .filter(|_| collection.kind() == v1::Pod::KIND);
        let client = peer_client.map_or(&self.node.client, |place| &self.peer_clients[place]);
        let (changes, handle) = self.registry.follow(client, collection, digest);
        Watch {
            updates: changes.map(update).boxed(),
            handle,
            peer_client,
            is_listed: false,
            unneeded_since: None,
        }
    }
}

fn plural(kind: Kind) -> String {
    kind.name().to_lowercase().replace("policy", "policies")
}

/// The update that says that a source has no objects.
fn nothing(source: WatchTarget) -> Update {
    match source {
        WatchTarget::Definition(kind) => Update::Definition(kind, None),
        WatchTarget::Policies(kind, _) => Update::Policies(kind, Change::All(BTreeMap::new())),
        WatchTarget::Namespaces => Update::Namespaces(Change::All(BTreeMap::new())),
        WatchTarget::Nodes => Update::Nodes(Change::All(BTreeMap::new())),
        WatchTarget::Peers(PodWatch::Identities) => {
            Update::Identities(Change::All(BTreeMap::new()))
        }
        WatchTarget::Peers(PodWatch::Pods(scope)) => {
            Update::Pods(scope, Change::All(BTreeMap::new()))
        }
        WatchTarget::DnsService(name) => Update::DnsService(name, Change::All(BTreeMap::new())),
        WatchTarget::DnsSlices(name) => Update::DnsSlices(name, Change::All(BTreeMap::new())),
    }
}
