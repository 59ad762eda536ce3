//! What each CPU keeps for itself, because the stack has no room for it or because it outlasts one packet.

use podlane_abi::Hook;

use crate::{
    packet::{Arrival, Packet},
    recent::RecentPods,
};

pub const HOOKS: usize = Hook::ALL.len();
pub const ARRIVALS: u32 = 256;

/// The value of the map `CPU_STATE`. It starts as zeros.
pub struct CpuState<A> {
    /// The packet that is being handled, by its hook.
    pub packets: [Packet<A>; HOOKS],
    pub recent_pods: RecentPods<A>,
    /// The place of the newest note in `arrivals`.
    pub newest_arrival: u32,
    /// Notes of the last packets that the CPU has handed to the stack. The first place stays empty, so that a
    /// `tc_index` of 0 names no note.
    pub arrivals: [Arrival<A>; ARRIVALS as usize],
}

const _: () = assert!(
    size_of::<CpuState<podlane_abi::Addr6>>() <= 32 << 10,
    "the kernel allows no larger value in a per-CPU map"
);
