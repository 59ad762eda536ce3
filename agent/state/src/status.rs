//! What the agent tells the pool, the scheduler and the operator about the node.

use std::collections::{BTreeMap, BTreeSet};

use podlane_ipam::{EniState, Limit, Load, NetworkName, NodeRole, Summary};

use super::{Configuration, Reserve, network_of};
use crate::{
    cluster::{CapacityReport, PodAddresses, View},
    datapath::HeavyUsers,
    notices::Problem,
    pod::{Interface, Pod, Pods},
    settings::FastPath,
};

fn count<T>(items: impl Iterator<Item = T>) -> u32 {
    items.count().try_into().unwrap_or(u32::MAX)
}

/// The node's demand for addresses.
pub fn demand(configuration: &Configuration, pods: &Pods, view: &View, waiting: u32) -> Load {
    let served = pods.names();
    let bound = view.pods.iter().flatten();
    let expected = bound
        .clone()
        .filter(|(name, pod)| pod.awaits_address && !pod.wants_own_eni && !served.contains(name))
        .filter(|(name, _)| network_of(&name.namespace, configuration, view) == Ok(None));
    Load {
        waiting,
        expected: count(expected),
        branches: count(bound.clone().filter(|(_, pod)| pod.wants_own_eni && !pod.host_network)),
        awaits_trunk: false,
        reserve: 0,
        waiting_nodes: view.waiting_nodes,
        host_network: count(bound.filter(|(_, pod)| pod.host_network)),
        kubelet_max_pods: view.node.as_ref().and_then(|node| node.max_pods),
        draining: configuration.cache().node.as_ref().is_some_and(NodeRole::is_draining),
    }
}

/// The network of each pod that is bound to the node, belongs to one, and has no interface yet.
pub fn expected_in_networks(
    configuration: &Configuration,
    pods: &Pods,
    view: &View,
) -> Vec<NetworkName> {
    let served = pods.names();
    let expected =
        view.pods.iter().flatten().filter(|(name, pod)| {
            pod.awaits_address && !pod.wants_own_eni && !served.contains(name)
        });
    expected
        .filter_map(|(name, _)| network_of(&name.namespace, configuration, view).ok()?)
        .collect()
}

/// How many pods that ask for every network card are bound to the node, and have no interface yet.
pub fn expected_on_cards(pods: &Pods, view: &View) -> u32 {
    let (served, bound) = (pods.names(), view.pods.iter().flatten());
    let asking = bound.filter(|(_, pod)| pod.wants_every_card && !pod.wants_own_eni);
    count(asking.filter(|(name, pod)| pod.awaits_address && !served.contains(name)))
}

/// The message about the links on which somebody else's program runs first, if there are any.
pub fn program_ahead(links: &BTreeSet<&str>) -> Option<String> {
    let named: Vec<_> = links.iter().copied().take(3).collect();
    (!links.is_empty()).then(|| {
        format!(
            "another tc program runs ahead of podlane's on {}{}, and podlane sees only the packets that it \
             passes on; find it with `bpftool net`",
            named.join(", "),
            if links.len() > named.len() { " and more" } else { "" },
        )
    })
}

/// Whether connections skip the stack, as of the last pass.
#[derive(Clone, Debug, Default)]
pub struct FastPathState {
    pub is_on: bool,
    /// The firewall's rule that the fast path would skip, if it has one.
    pub foreign_rule: Option<String>,
}

/// The pods that hold much of the flow table, with their connections.
pub fn heavy_pods<'a>(
    pods: &'a Pods,
    users: &'a HeavyUsers,
) -> impl Iterator<Item = (&'a Pod, u32)> {
    pods.interfaces().filter_map(|(pod, interface)| {
        let counts = interface.addresses.all().filter_map(|address| users.pods.get(&address));
        Some((pod, *counts.max()?))
    })
}

/// What the statuses below are made from.
pub struct StatusInputs<'a> {
    pub configuration: &'a Configuration,
    pub pods: &'a Pods,
    pub pool: &'a Summary,
    pub networks: &'a BTreeMap<NetworkName, Summary>,
    pub has_full_network: bool,
    pub load: Load,
    pub reserve: &'a Reserve,
    pub view: &'a View,
    pub aws_node_runs: bool,
    pub fast_path: &'a FastPathState,
    pub heavy_users: &'a HeavyUsers,
}

impl StatusInputs<'_> {
    /// The ordinary pool, and those of the networks.
    pub fn pools(&self) -> impl Iterator<Item = &Summary> {
        [self.pool].into_iter().chain(self.networks.values())
    }

    pub fn capacity(&self, has_served: bool, is_ready: bool) -> CapacityReport {
        let selection = self.configuration.selection();
        let is_listed = |name| self.view.pods.as_ref().is_some_and(|pods| pods.contains_key(name));
        let names = self.pods.interfaces().map(|(pod, _)| pod.name.as_ref());
        let of_enis = self.pools().flat_map(|pool| &pool.enis).map(|eni| eni.address.into());
        let own: BTreeSet<_> =
            self.configuration.cache().instance.addresses().chain(of_enis).collect();
        CapacityReport {
            has_served,
            node_addresses: own.into_iter().collect(),
            is_ready,
            reserve: self.reserve.size(self.configuration, &self.pool.room, self.load),
            awaits_daemon_set: self.reserve.awaits_daemon_set(),
            has_full_network: self.has_full_network,
            aws_node_runs: self.aws_node_runs,
            room: self.pool.room.clone(),
            expected: self.load.expected.max(self.load.waiting),
            unlisted: count(names.filter(|name| !name.is_some_and(is_listed))),
            profile: selection.profile.clone(),
            max_pods: selection.policy.max_pods,
            uses_eni_config: selection.uses_eni_config,
            settings: self.configuration.settings().capacity.clone(),
        }
    }

    pub fn annotated_addresses(&self) -> PodAddresses {
        let first = self.pods.interfaces().filter_map(|(pod, _)| {
            Some((pod.name.clone()?, pod.interfaces.first()?.addresses.own().collect()))
        });
        self.configuration.settings().cni.annotate_pod_ip.then(|| first.collect())
    }

    /// Each problem that follows from the situation alone, with its message if it stands.
    pub fn problems(&self) -> [(Problem, Option<String>); 7] {
        let returned = "aws-node is running on this node again. podlane keeps forwarding, but changes \
                        no address and starts no pod until it has gone; run `kubectl podlane migrate`";
        let foreign_rule = self
            .fast_path
            .foreign_rule
            .as_ref()
            .filter(|_| self.configuration.settings().datapath.fast_path == FastPath::Auto);
        let slowed = foreign_rule
            .map(|cause| format!("connections take the stack, which is slower, because {cause}"));
        [
            (Problem::PoolCannotGrow, self.obstacle_to_growth()),
            (Problem::AwsNodeReturned, self.aws_node_runs.then(|| returned.to_owned())),
            (Problem::AddressesLost, self.losses()),
            (Problem::EniConfigDeleted, self.deleted_eni_config()),
            (Problem::FastPathOff, slowed),
            (Problem::FlowTableCrowded, self.crowding()),
            (Problem::ServiceRangeOverlapsVpc, self.service_overlap()),
        ]
    }

    /// Whether no ordinary pod can get an address, because of the subnets.
    fn lacks_subnet(&self) -> bool {
        let room = &self.pool.room;
        room.pods <= self.reserve.size(self.configuration, room, self.load)
            && matches!(room.limit, Limit::SubnetFull { .. } | Limit::NoSubnet { .. })
    }

    fn obstacle_to_growth(&self) -> Option<String> {
        let failure = self.pool.trouble.as_ref().map(ToString::to_string);
        let of_network = |(name, pool): (_, &Summary)| {
            Some(format!("in the network {name}, {}", pool.trouble.as_ref()?))
        };
        (failure.or_else(|| self.lacks_subnet().then(|| self.pool.room.limit.to_string())))
            .or_else(|| self.networks.iter().find_map(of_network))
    }

    fn deleted_eni_config(&self) -> Option<String> {
        let name = self.configuration.eni_config_name()?;
        (!self.view.eni_configs.as_ref()?.contains_key(name)).then(|| {
            format!("the ENIConfig {name:?} has been deleted. This node goes on with its last copy until it reboots, but new nodes get no address; create it again")
        })
    }

    fn losses(&self) -> Option<String> {
        let is_lost = |(_, interface): &(&Pod, &Interface)| {
            interface
                .addresses
                .own()
                .any(|address| self.pools().any(|pool| pool.lost.contains(&address)))
        };
        let pods: Vec<_> =
            self.pods.interfaces().filter(is_lost).map(|(pod, _)| pod.to_string()).collect();
        let missing = self
            .pools()
            .flat_map(|pool| &pool.enis)
            .filter(|eni| eni.state == EniState::Missing && eni.used > 0);
        let enis: Vec<_> = missing.map(|eni| eni.id.as_str()).collect();
        let cause = if enis.is_empty() {
            "addresses have been unassigned from outside".to_owned()
        } else {
            format!("{} has been detached from outside", enis.join(" and "))
        };
        (!pods.is_empty()).then(|| {
            format!(
                "{cause}, so these pods have no network until they are deleted: {}",
                pods.join(", ")
            )
        })
    }

    fn crowding(&self) -> Option<String> {
        let pods = heavy_pods(self.pods, self.heavy_users).map(|(pod, _)| pod.to_string());
        let outsiders = "clients on other hosts, which `podlane flows` lists".to_owned();
        let clients: Vec<_> =
            pods.chain(self.heavy_users.has_heavy_outsiders.then_some(outsiders)).collect();
        (self.heavy_users.is_crowded && !clients.is_empty()).then(|| {
            format!(
                "the flow table is filling, and more than a quarter of it is held by {}; other pods keep \
                 their share, so raise datapath.maxFlows only if that load is meant",
                clients.join(" and ")
            )
        })
    }

    fn service_overlap(&self) -> Option<String> {
        let vpc = self.configuration.cache().instance.all_vpc_ranges();
        self.view.service_ranges.iter().chain(&self.view.first_service).find_map(|services| {
            let vpc = vpc.iter().find(|vpc| vpc.contains(services) || services.contains(*vpc))?;
            Some(format!(
                "the Service range {services} overlaps the VPC's {vpc}, so a Service can hide a pod \
                 or a host; move the Services to a range outside the VPC"
            ))
        })
    }
}
