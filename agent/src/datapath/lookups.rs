//! Reads the maps that describe the node, for commands that change nothing.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result};
use podlane_abi::{
    Hook, IpFamily, Local, PRIMARY_ENI, Range,
    wide::{Backend, Config, Eni, FrontendKey, Subject},
};
use podlane_policy::Direction;

use super::{
    maps,
    mirror::trie_key,
    policy::SubjectsInForce,
    table::{Table, Trie},
};

pub struct Lookups {
    configs: Table<(IpFamily, u32), Config>,
    locals: BTreeMap<IpAddr, Local>,
    enis: BTreeMap<(IpFamily, u32), Eni>,
    host_ports: Table<FrontendKey, Backend>,
    untracked_ports: Table<FrontendKey, u8>,
    ranges: Trie<IpAddr, Range>,
    stack_ranges: Trie<IpAddr, u8>,
    subjects: SubjectsInForce,
}

impl Lookups {
    pub fn open() -> Result<Self> {
        let mut enis = Table::<_, Eni>::array(maps::ENIS)?.entries()?;
        enis.retain(|_, eni| eni.ifindex != 0);
        Ok(Self {
            configs: Table::array(maps::CONFIG)?,
            locals: Table::hash(maps::LOCALS)?.entries()?,
            enis,
            host_ports: Table::hash(maps::HOST_PORTS)?,
            untracked_ports: Table::hash(maps::UNTRACKED_PORTS)?,
            ranges: Table::trie(maps::RANGES)?,
            stack_ranges: Table::trie(maps::STACK_RANGES)?,
            subjects: SubjectsInForce::read()?,
        })
    }

    pub fn config(&self, family: IpFamily) -> Result<Config> {
        self.configs.get((family, 0)).context("the node does not carry that IP family")
    }

    /// Whether this is the node's address that translated connections take.
    pub fn is_primary_address(&self, address: IpAddr) -> bool {
        self.config(IpFamily::of(address)).is_ok_and(|config| config.node == address)
    }

    pub fn local(&self, address: IpAddr) -> Option<Local> {
        self.locals.get(&address).copied()
    }

    /// The pod behind a port of one of the node's addresses.
    pub fn host_port(&self, port: FrontendKey) -> Option<Backend> {
        let everywhere = FrontendKey { address: IpFamily::of(port.address).any(), ..port };
        self.host_ports.get(port).or_else(|| self.host_ports.get(everywhere))
    }

    /// Whether the firewall keeps a port of one of the node's addresses from conntrack.
    pub fn is_untracked(&self, port: FrontendKey) -> bool {
        self.untracked_ports.get(port).is_some()
    }

    /// The link of the ENI that owns an address, or else the primary ENI's.
    pub fn eni_link(&self, address: IpAddr) -> Option<u32> {
        let link =
            |eni: u8| self.enis.get(&(IpFamily::of(address), eni.into())).map(|eni| eni.ifindex);
        self.local(address).and_then(|local| link(local.eni)).or_else(|| link(PRIMARY_ENI))
    }

    /// The hook that a packet meets as it leaves by a link other than `lo`.
    pub fn egress_hook(&self, link: u32) -> Hook {
        if self.enis.values().any(|eni| eni.ifindex == link) {
            Hook::TO_ENI
        } else if self.locals.values().any(|local| local.is_pod() && local.ifindex == link) {
            Hook::TO_POD
        } else {
            Hook::TO_LINK
        }
    }

    pub fn path_mtu(&self, destination: IpAddr) -> u16 {
        self.ranges.get(trie_key(destination.into())).map_or(1500, |range| range.mtu)
    }

    pub fn is_stack_range(&self, address: IpAddr) -> bool {
        let is_link_local = match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        is_link_local || self.stack_ranges.get(trie_key(address.into())).is_some()
    }

    /// Whether any policy selects a pod.
    pub fn has_rules(&self, pod: IpAddr) -> bool {
        [Direction::Ingress, Direction::Egress].iter().any(|&way| self.rule_set(pod, way) != 0)
    }

    /// The number of a pod's rule set. It is 0 if no policy restricts that direction.
    pub fn rule_set(&self, pod: IpAddr, direction: Direction) -> u32 {
        set_of(&self.subjects.enforced, pod, direction)
    }

    /// As [`Self::rule_set`], in the audit's generation.
    pub fn audited_rule_set(&self, pod: IpAddr, direction: Direction) -> u32 {
        set_of(&self.subjects.audited, pod, direction)
    }

    /// Whether `policy.mode` is `audit`.
    pub fn audits_all(&self) -> bool {
        self.subjects.switch.is_audit != 0
    }
}

fn set_of(subjects: &[Subject], pod: IpAddr, direction: Direction) -> u32 {
    let subject = subjects.iter().find(|subject| subject.address == pod);
    subject.map_or(0, |it| if direction == Direction::Ingress { it.ingress } else { it.egress })
}
