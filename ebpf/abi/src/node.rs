//! What the agent tells the programs about the node.

use crate::{Addr, Addr6, code, layout};

/// The device index of the primary ENI.
pub const PRIMARY_ENI: u8 = 0;
/// Stands for the device index where no ENI that podlane manages owns an address.
pub const NO_ENI: u8 = u8::MAX;
/// The ENIs of further network cards have the places from here on.
pub const FIRST_CARD_ENI: u8 = 32;
/// The place of the trunk. Each branch has this plus its VLAN id.
pub const TRUNK_ENI: u8 = 128;
/// VLAN ids run from 1 to this.
pub const LAST_VLAN: u8 = 120;
/// Stands for the trunk's link on a node that has lost it, and still has branches.
pub const NO_TRUNK: u32 = u32::MAX;

/// The one value of the `CONFIG` map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Config<A = Addr> {
    /// The address that translated connections take.
    pub node: A,
    /// Grows with every change that may outdate a flow. A flow from an earlier epoch is checked
    /// again at its next packet, so no change has to search the table.
    pub epoch: u32,
    /// Seconds that an idle connection is kept, by [`crate::State`].
    pub timeouts: [u32; 8],
    /// The ports that translated connections may take.
    pub first_port: u16,
    pub last_port: u16,
    /// Not 0 if connections may skip the stack.
    pub fast_path: u8,
    /// Not 0 once the Services are known, or it is known that there are none.
    pub services_known: u8,
    /// Not 0 if a translated connection keeps its source port where that is free.
    pub keeps_ports: u16,
}

impl Config {
    /// The place in `timeouts` of the time for which a closed connection's SNAT port rests.
    pub const TIME_WAIT: usize = 6;
    /// The place in `timeouts` of the time for which data may stay unacknowledged.
    pub const UNACKNOWLEDGED: usize = 7;
}

impl<A: Copy> Config<A> {
    pub const fn timeout(&self, state: crate::State) -> u32 {
        self.timeouts[state.0 as usize % 8]
    }
}

code! {
    /// Who has an address.
    Holder {
        /// Nobody. The entry stays while an ENI of the node has the address, and then until the last
        /// pod's flows have been swept.
        VACANT = 0, "vacant";
        NODE = 1, "node";
        POD = 2, "pod";
        /// A pod whose packets all cross the stack, as one with a bandwidth limit must.
        STACK_POD = 3, "shaped-pod";
    }
}

/// An address on this node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Local {
    /// The pod's MAC, then that of the host's end of its veth: the start of a frame to the pod.
    pub macs: [[u8; 6]; 2],
    /// The host's end of the pod's veth.
    pub ifindex: u32,
    /// The epoch in which the address came to this holder. Older flows are someone else's.
    pub since: u32,
    pub mtu: u16,
    /// The device index of the ENI that owns the address, or [`NO_ENI`].
    pub eni: u8,
    pub holder: Holder,
}

impl Local {
    /// Whether the address is in the node's pool, and no pod has it.
    pub const fn is_unused(&self) -> bool {
        matches!(self.holder, Holder::VACANT) && self.eni != NO_ENI
    }

    pub const fn is_pod(&self) -> bool {
        matches!(self.holder, Holder::POD | Holder::STACK_POD)
    }
}

/// An ENI, stored at its device index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Eni<A = Addr> {
    /// 0 if there is no ENI at this index.
    pub ifindex: u32,
    /// Its subnet's router.
    pub gateway: A,
}

/// How pods reach a range of destinations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Range {
    pub mtu: u16,
    /// Not 0 if they take the node's address.
    pub snat: u16,
}

layout!(Config = 48, Local = 24, Eni = 8, Range = 4);
layout!(Config<Addr6> = 60, Eni<Addr6> = 20);

/// The values of the map `LINK_KINDS`. A link is of one kind at most.
pub mod link_kind {
    /// Its packets have no Ethernet header.
    pub const RAW: u8 = 1;
    /// It is the veth of a pod whose security groups are strict.
    pub const STRICT: u8 = 2;
    /// It is a network's ENI, or the veth of a pod on that ENI. The other bits are the ENI's index in the map of uplinks.
    pub const NETWORK: u8 = 0x80;

    /// The kind of a network's link. A pod whose ENI is not known yet shares it with no ENI.
    pub const fn of_network(eni: u8) -> u8 {
        NETWORK | eni
    }
}
