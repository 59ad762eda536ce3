//! Says who the ends of a connection are: their names, workloads, nodes and zones.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use podlane_ipam::Topology;
use podlane_messages::{record::Party, workload::Workload};
use podlane_state::accounts::Owner;
use tokio::{runtime::Handle, task::block_in_place};

use crate::{
    clock, cluster,
    names::Names,
    remote_pods::{NamedPod, PodLocation, RemotePods},
    report::Report,
    settings::{Environment, PolicyMode},
    store,
};

type Pods = BTreeMap<IpAddr, Arc<NamedPod>>;

#[derive(Default)]
pub struct Parties {
    pub names: Names,
    /// The node's present pods, and then those at the refresh before, among which is one that has just gone.
    local: [Pods; 2],
    /// Absent outside a cluster, and in a shell that lacks the agent's credentials.
    remote: Option<RemotePods>,
    vpc: Vec<IpNet>,
    zone: Option<String>,
    topology: Topology,
    /// Whether a party gets its labels.
    pub with_labels: bool,
}

impl Parties {
    /// It knows nobody until it is refreshed.
    pub fn connect() -> Self {
        let node = Environment::from_process().ok().and_then(|it| cluster::connect(&it).ok()?);
        Self { remote: node.map(RemotePods::new), ..Self::default() }
    }

    pub fn refresh(&mut self, report: &Report) {
        self.names = Names::of(report);
        let now = clock::unix_seconds();
        let mut pods = Pods::new();
        for pod in self.names.interfaces() {
            let named = Arc::new(NamedPod {
                name: pod.pod.clone(),
                workload: pod.workload.clone(),
                node: self.remote.as_ref().map(|it| it.own_node().to_owned()),
                labels: None,
                since: now.saturating_sub(pod.age_seconds).cast_signed(),
                location: PodLocation::OnThisNode,
            });
            pods.extend(pod.all_addresses().map(|address| (address, Arc::clone(&named))));
        }
        self.local = [pods, std::mem::take(&mut self.local[0])];
        self.topology = store::read_topology().unwrap_or_default();
        let Some(node) = &report.node else { return };
        (self.vpc, self.zone) = (node.instance.all_vpc_ranges(), Some(node.instance.zone.clone()));
        if let Some(remote) = &mut self.remote {
            remote.lifetime = Duration::from_millis(node.housekeeping.cooldown);
            // Such agents publish no PodIdentities.
            remote.searches_pods |= report.policy.is_some_and(|it| it.mode == PolicyMode::Off);
        }
    }

    /// From now on it also finds nodes, and the pods of nodes that have no agent. That costs the API server more.
    pub fn search_all_pods(&mut self) {
        self.remote.iter_mut().for_each(|remote| remote.searches_pods = true);
    }

    /// Finds out who has those of the addresses that may be pods'.
    pub fn look_up(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        let Some(remote) = &mut self.remote else { return };
        let is_unknown = |it: &IpAddr| {
            self.vpc.iter().any(|range| range.contains(it))
                && (self.with_labels || !self.local[0].contains_key(it))
                && !self.names.is_node(*it)
        };
        let wanted: BTreeSet<_> = addresses.into_iter().filter(is_unknown).collect();
        block_in_place(|| Handle::current().block_on(remote.look_up(wanted.into_iter())));
    }

    /// The pod that has had an address for so many seconds at least.
    pub fn pod(&self, address: IpAddr, seconds: u32) -> Option<Arc<NamedPod>> {
        // The clocks that are compared have whole seconds, and a pod is published a moment after its start.
        const TOLERANCE: i64 = 3;
        let [present, earlier] = self.local.each_ref().map(|pods| pods.get(&address));
        let pod = present.or(earlier).or_else(|| self.remote.as_ref()?.get(address))?;
        let latest = clock::unix_seconds().cast_signed() - i64::from(seconds) + TOLERANCE;
        (pod.location != PodLocation::OnHostNetwork && (seconds == 0 || pod.since <= latest))
            .then(|| Arc::clone(pod))
    }

    /// The other node that has an address, or whose pod has it.
    pub fn other_node_of(&self, address: IpAddr) -> Option<&str> {
        self.remote.as_ref()?.get(address)?.node.as_deref()
    }

    pub fn party(
        &self,
        (address, port): (IpAddr, u16),
        protocol: u8,
        pod: Option<&NamedPod>,
    ) -> Party {
        let zone = self.topology.zone_of(address).map(str::to_owned);
        let Some(pod) = pod else {
            let name = self.names.service_or_node(address, port, protocol);
            let workload =
                name.filter(|it| it.contains('/')).and_then(|it| Owner::service(Some(it)).workload);
            return Party { workload, zone, ..Party::new(address, port, name.map(str::to_owned)) };
        };
        let published =
            || self.remote.as_ref()?.get(address).filter(|it| it.name == pod.name)?.labels.clone();
        let itself = || Some(Workload::new(Workload::POD, pod.name.split_once('/')?.1));
        Party {
            workload: pod.workload.clone().or_else(itself),
            node: pod.node.clone(),
            zone: if pod.location == PodLocation::OnThisNode { self.zone.clone() } else { zone },
            labels: self.with_labels.then(|| pod.labels.clone().or_else(published)).flatten(),
            ..Party::new(address, port, Some(pod.name.clone()))
        }
    }
}
