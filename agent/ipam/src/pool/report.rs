//! What the pool tells operators and the scheduler.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::{Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use super::{
    Pool,
    census::{Census, EniCount},
};
use crate::{
    Allocation, Api, Cause, EnaExpress, EniId, Limit, Mac, Millis, Owner, SubnetId, Target,
    capacity::IPV6_PODS,
    ledger::{Stage, size},
};

/// How many more pods the node can give an address.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Room {
    /// Further pods that can get an address, at once or after a short wait. Pods that are bound
    /// to the node and have none yet come out of this number.
    pub pods: u32,
    /// What stops it there.
    pub limit: Limit,
    /// Pods that hold an address now.
    pub used: u32,
    /// The pods with an address that the instance and the profile allow, however full the subnet.
    pub capacity: u32,
    /// kubelet's own limit admits no further pod.
    pub kubelet_full: bool,
}

/// The pool in figures.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub target: Target,
    /// Whether the pool asks for prefixes: the profile says so and the instance type allows it.
    pub prefix_delegation: bool,
    pub draining: bool,
    /// Addresses held, in any state.
    pub total: u32,
    pub used: u32,
    pub cooling: u32,
    pub free: u32,
    pub max_enis: u32,
    pub room: Room,
    /// The last failure that keeps the pool from growing.
    pub trouble: Option<Cause>,
    /// Addresses that pods hold, although EC2 does not list them on this instance.
    pub lost: Vec<IpAddr>,
    /// Secondary addresses that the node's operator uses, and podlane leaves alone.
    #[serde(default)]
    pub reserved: Vec<Ipv4Addr>,
    /// The free addresses of the subnets that the pool draws on, as last counted.
    #[serde(default)]
    pub subnets: BTreeMap<SubnetId, u32>,
    /// The age of that count.
    #[serde(default)]
    pub subnets_age_seconds: Option<u64>,
    pub enis: Vec<EniSummary>,
    /// Absent if pods get no IPv6 address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<Ipv6Summary>,
}

/// The primary ENI's IPv6 prefixes, and how many pods have an IPv6 address.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ipv6Summary {
    pub prefixes: Vec<Ipv6Net>,
    pub used: u32,
}

/// Whether an ENI can carry new pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EniState {
    Ready,
    Attaching,
    /// It takes no new pods.
    Unused,
    /// EC2's last description left it out.
    Missing,
    Leaving,
}

impl fmt::Display for EniState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// One ENI in figures.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EniSummary {
    pub id: EniId,
    pub mac: Mac,
    pub device_index: Option<u32>,
    pub address: Ipv4Addr,
    pub subnet_id: SubnetId,
    pub subnet: Ipv4Net,
    pub owner: Owner,
    pub state: EniState,
    pub used: u32,
    pub cooling: u32,
    pub free: u32,
    /// The secondary addresses or prefixes that it can take in all.
    pub slots: u32,
    pub addresses: Vec<Ipv4Addr>,
    pub prefixes: Vec<Ipv4Net>,
    #[serde(default)]
    pub ena_express: EnaExpress,
    /// For how many seconds its security groups remember an idle TCP connection, if that is known.
    #[serde(default)]
    pub tcp_timeout: Option<i32>,
    /// Only a network's ENI has one here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6_prefix: Option<Ipv6Net>,
    /// Its network's subnets or security groups have changed since it was made.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_outdated: bool,
}

impl Pool {
    pub fn room(&self, now: Millis) -> Room {
        self.room_of(&self.census(now), now)
    }

    fn room_of(&self, census: &Census<'_>, now: Millis) -> Room {
        let unused = census.free + census.cooling;
        let (obtainable, limit) = self.obtainable(census, now);
        let allowance = self.pod_allowance(census);
        let allowed = allowance.as_ref().map_or(u32::MAX, |(pods, _)| *pods);
        let (pods, limit) =
            allowance.filter(|_| allowed <= obtainable).unwrap_or((obtainable, limit));
        let slot_size = self.policy.mode().slot_size(&self.instance.limits);
        let by_size = census.used + unused + self.growth(census, slot_size, now);
        let by_pods = self.policy.max_pods.map(|pods| pods.saturating_sub(self.load.host_network));
        Room {
            pods,
            limit,
            used: census.used,
            capacity: by_pods.into_iter().chain(self.policy.max_ips).fold(by_size, u32::min),
            kubelet_full: self.load.is_kubelet_full(census.used + self.neighbours.pods),
        }
    }

    /// The unused addresses and those that the pool could still get, and what stops it there.
    fn obtainable(&self, census: &Census<'_>, now: Millis) -> (u32, Limit) {
        let (supply, limit) = self.supply(census, now);
        if self.is_ipv6_alone() {
            let has_eni = supply > 0 || census.enis.iter().any(|eni| eni.suits);
            return (if has_eni { IPV6_PODS } else { 0 }, limit);
        }
        let Some((api, Cause::Denied { .. })) = self.trouble else {
            return (census.free + census.cooling + supply, limit);
        };
        let attached = census.enis.iter().filter(|eni| eni.suits && eni.is_attached());
        let unused: u32 = attached.clone().map(|eni| eni.free + eni.cooling).sum();
        let open_slots: u32 = match api {
            Api::CreateNetworkInterface | Api::AttachNetworkInterface => {
                attached.map(|eni| eni.open_slots).sum()
            }
            _ => 0,
        };
        let slot_size = self.policy.mode().slot_size(&self.instance.limits);
        (unused + supply.min(open_slots * slot_size), Limit::Denied { api })
    }

    fn free_by_subnet(&self, census: &Census<'_>) -> BTreeMap<SubnetId, u32> {
        let in_use = census.enis.iter().filter(|eni| eni.suits).map(|eni| &eni.eni.subnet_id);
        let count = |id: &SubnetId| Some((id.clone(), self.ledger.subnets.get(id)?.free?));
        in_use.chain(self.candidate_subnets()).filter_map(count).collect()
    }

    pub fn summary(&self, now: Millis) -> Summary {
        let census = self.census(now);
        let mut enis: Vec<_> = census.enis.iter().map(|eni| self.summarise(eni)).collect();
        enis.sort_by_key(|eni| eni.device_index.unwrap_or(u32::MAX));
        let known = &self.ledger.enis;
        let is_lost = |&(address, held): &(Ipv4Addr, &Allocation)| {
            // Its own ENI nearly always has it, so that is asked first.
            let own = held.eni.as_ref().and_then(|id| known.get(id));
            !known.is_empty()
                && !own.into_iter().chain(known.values()).any(|eni| eni.covers(address))
        };
        Summary {
            target: self.policy.target,
            prefix_delegation: self.uses_prefixes(),
            draining: self.load.draining,
            total: census.held,
            used: census.used,
            cooling: census.cooling,
            free: census.free,
            max_enis: self.policy.mode().eni_limit(&self.instance.limits),
            room: self.room_of(&census, now),
            trouble: self.trouble(),
            lost: self
                .ledger
                .allocations()
                .filter(is_lost)
                .map(|(address, _)| address.into())
                .collect(),
            reserved: self.ledger.reserved.iter().copied().collect(),
            subnets: self.free_by_subnet(&census),
            subnets_age_seconds: self
                .subnet_scan
                .tried_at
                .map(|at| now.saturating_sub(at) / crate::SECOND),
            enis,
            ipv6: None,
        }
    }

    fn summarise(&self, count: &EniCount<'_>) -> EniSummary {
        let eni = count.eni;
        let state = match eni.stage {
            Stage::Detaching(_) | Stage::Detached { .. } => EniState::Leaving,
            _ if eni.missing => EniState::Missing,
            _ if !count.suits => EniState::Unused,
            _ if count.ready => EniState::Ready,
            _ => EniState::Attaching,
        };
        EniSummary {
            id: eni.id.clone(),
            mac: eni.mac,
            device_index: eni.device_index(),
            address: eni.address,
            subnet_id: eni.subnet_id.clone(),
            subnet: eni.subnet,
            owner: eni.owner,
            state,
            used: count.used,
            cooling: count.cooling,
            free: count.free,
            slots: self.instance.limits.slots_per_eni(),
            addresses: eni.blocks().filter(|&b| size(b) == 1).map(|b| b.addr()).collect(),
            prefixes: eni.blocks().filter(|&b| size(b) > 1).collect(),
            ena_express: eni.express,
            tcp_timeout: eni
                .tracking
                .tcp_established
                .or(self.instance.features.and_then(|it| it.tcp_timeout)),
            ipv6_prefix: eni.ipv6_prefix,
            is_outdated: self.is_outdated(eni),
        }
    }
}
