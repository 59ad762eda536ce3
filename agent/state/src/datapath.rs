//! What the agent wants in the node's maps, and what it learns from the flow table, as plain data.

use std::{collections::BTreeMap, net::IpAddr, ops::RangeInclusive, sync::Arc};

use ipnet::IpNet;
use podlane_abi::{Range, protocol, wide::Backend};
use podlane_cni_types::protocol::Transport;

/// How pods reach each range of destinations. The longest match applies.
pub type Ranges = BTreeMap<IpNet, Range>;

/// What goes into the `CONFIG` maps.
pub struct Options {
    /// One for each family that the programs carry, and IPv4's first.
    pub ways_out: Vec<WayOut>,
    pub ports: RangeInclusive<u16>,
    pub keeps_ports: bool,
    /// False if the settings keep the fast path whatever the firewall says.
    pub obeys_firewall: bool,
    /// There is no kube-proxy, so the programs translate Services on both paths.
    pub translates_services: bool,
}

/// How one family's packets leave the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WayOut {
    /// The address that translated connections take.
    pub node: IpAddr,
    /// The router at the primary ENI.
    pub gateway: IpAddr,
    pub fast_path: bool,
    /// Whether forwarded packets take podlane's routes in place of the node's default route.
    pub routes_forwarded: bool,
}

/// The clients that each hold more than a quarter of the flow table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HeavyUsers {
    /// Their connections, by their address.
    pub pods: BTreeMap<IpAddr, u32>,
    /// Clients elsewhere hold more than a quarter between them.
    pub has_heavy_outsiders: bool,
    /// More than half of the table is in use.
    pub is_crowded: bool,
}

pub fn transport_number(transport: Transport) -> u8 {
    match transport {
        Transport::Tcp => protocol::TCP,
        Transport::Udp => protocol::UDP,
        Transport::Sctp => protocol::SCTP,
    }
}

/// What a frontend leads to. The lists are sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub inside: Vec<Backend>,
    pub outside: Vec<Backend>,
    /// These keep the connections that they have, even if they get no new ones.
    pub serving: Vec<Backend>,
    /// Empty if every client may connect.
    pub sources: Arc<[IpNet]>,
    pub affinity_seconds: u32,
    pub affinity_group: u32,
    pub flags: u32,
}
