//! The figures of a node whose pods have only IPv6 addresses, and which therefore has no pool.

use std::collections::BTreeMap;

use crate::{
    EniState, EniSummary, Instance, Limit, Load, Owner, Policy, PrimaryEni, Room, Summary,
    capacity::IPV6_PODS,
};

/// What the room and the summary of such a node follow from.
pub struct Ipv6OnlyNode<'a> {
    pub instance: &'a Instance,
    pub policy: &'a Policy,
    pub load: Load,
    /// The pods that have an address of the prefix.
    pub used: u32,
    pub is_primary_ready: bool,
}

impl Ipv6OnlyNode<'_> {
    pub fn room(&self) -> Room {
        let (used, host_network) = (self.used, self.load.host_network);
        let by_profile = (self.policy.max_pods)
            .map(|pods| (pods.saturating_sub(host_network), Limit::MaxPods { pods, host_network }));
        let (capacity, limit) = by_profile
            .filter(|&(pods, _)| pods < IPV6_PODS)
            .unwrap_or((IPV6_PODS, Limit::Ipv6Pods { pods: IPV6_PODS }));
        let kubelet_full = self.load.is_kubelet_full(used);
        Room { pods: capacity.saturating_sub(used), limit, used, capacity, kubelet_full }
    }

    pub fn summary(&self) -> Summary {
        let (mode, limits) = (self.policy.mode(), &self.instance.limits);
        Summary {
            target: self.policy.target,
            prefix_delegation: mode.uses_prefixes(limits),
            draining: self.load.draining,
            total: self.used,
            used: self.used,
            cooling: 0,
            free: 0,
            max_enis: mode.eni_limit(limits),
            room: self.room(),
            trouble: None,
            lost: Vec::new(),
            reserved: Vec::new(),
            subnets: BTreeMap::new(),
            subnets_age_seconds: None,
            enis: vec![self.primary_eni()],
            ipv6: None,
        }
    }

    fn primary_eni(&self) -> EniSummary {
        let PrimaryEni { id, mac, address, subnet_id, subnet } = self.instance.primary.clone();
        EniSummary {
            id,
            mac,
            device_index: Some(0),
            address,
            subnet_id,
            subnet,
            owner: Owner::Primary,
            state: if self.is_primary_ready { EniState::Ready } else { EniState::Attaching },
            used: self.used,
            cooling: 0,
            free: 0,
            slots: 0,
            addresses: Vec::new(),
            prefixes: Vec::new(),
            ena_express: crate::EnaExpress::Disabled,
            tcp_timeout: self.instance.features.and_then(|it| it.tcp_timeout),
            ipv6_prefix: None,
            is_outdated: false,
        }
    }
}
