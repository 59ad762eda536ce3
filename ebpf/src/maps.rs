//! The maps. The agent pins each under its name in lower case, and sizes those of size 1.
#![allow(unsafe_code, reason = "`btf_map` exports each map from a link section")]

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{
        Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, lpm_trie::Key,
    },
    macros::btf_map,
};
use podlane_abi::{
    Addr, Address, Affinity, Backend, COUNTERS, ClientKey, Config, Datagram, DatagramKey, Eni,
    Flow, FlowKey, Frontend, FrontendKey, Holder, Hook, Local, MemberKey, NO_ENI, Range, SlotKey,
    TraceEvent, TraceFilter, Tuple,
};

use crate::{packet::Packet, shared::Lookup};

/// A hash table that takes memory only for what it holds, and never evicts.
pub type Table<K, V, const SIZE: usize> = HashMap<K, V, SIZE, { BPF_F_NO_PREALLOC as usize }>;
pub type Counters = PerCpuArray<u64, COUNTERS>;

/// Declares the maps that each family has for itself: the trait [`Maps`], with a function for each
/// map, and IPv4's instances.
macro_rules! family_maps {
    ($($(#[$doc:meta])* $function:ident, $ipv4:ident: $map:ty;)+) => {
        pub trait Maps: Address {
            $($(#[$doc])* fn $function() -> &'static $function::Map<Self>;)+
        }

        $(
            pub mod $function {
                #[allow(clippy::wildcard_imports)]
                use super::*;

                pub type Map<A> = $map;
            }

            #[btf_map]
            static $ipv4: $function::Map<Addr> = $function::Map::new();
        )+

        impl Maps for Addr {
            $(
                #[inline(always)]
                fn $function() -> &'static $function::Map<Self> {
                    &$ipv4
                }
            )+
        }
    };
}

family_maps! {
    /// The working state of the packet that a CPU is handling, by [`Hook`].
    slots, SLOTS: PerCpuArray<Packet<A>, { Hook::ALL.len() }>;
    config, CONFIG: Array<Config<A>, 1>;
    /// The addresses of the node and of its pods.
    locals, LOCALS: Table<A, Local, 16_384>;
    enis, ENIS: Array<Eni<A>, 256>;
    ranges, RANGES: LpmTrie<A, Range, 4096>;
    /// The destinations that kube-proxy may rewrite.
    proxied, PROXIED: LpmTrie<A, u8, 262_144>;

    flow_tables, FLOW_TABLES: ArrayOfMaps<Table<FlowKey<A>, Flow<A>, 1>, 2>;
    datagrams, DATAGRAMS: LruHashMap<DatagramKey<A>, Datagram<A>, 4096>;

    host_ports, HOST_PORTS: Table<FrontendKey<A>, Backend<A>, 16_384>;
    frontends, FRONTENDS: Table<FrontendKey<A>, Frontend, 1>;
    backends, BACKENDS: Table<SlotKey, Backend<A>, 1>;
    members, MEMBERS: Table<MemberKey<A>, u8, 1>;
    source_ranges, SOURCE_RANGES: LpmTrie<ClientKey<A>, u8, 65_536>;
    affinity, AFFINITY: LruHashMap<ClientKey<A>, Affinity<A>, 1>;

    trace_filter, TRACE_FILTER: Array<TraceFilter<A>, 1>;
    trace, TRACE: RingBuf<TraceEvent<A>, 131_072>;
}

/// No program names this map. The agent puts it, or an earlier one, into `FLOW_TABLES`.
#[btf_map]
static FLOWS: Table<FlowKey, Flow, 1> = Table::new();
/// Until this second, conntrack may know of a connection that the flow table had no room for.
#[btf_map]
pub static UNRECORDED: Array<u32, 1> = Array::new();

#[btf_map]
pub static PACKETS: Counters = Counters::new();
#[btf_map]
pub static DROPS: Counters = Counters::new();
#[btf_map]
pub static TABLE_EVENTS: Counters = Counters::new();

#[inline(always)]
pub fn local<A: Maps>(address: A) -> Option<Local> {
    A::locals().read(address)
}

#[inline(always)]
pub fn holder<A: Maps>(address: A) -> Holder {
    if address.is_loopback() {
        return Holder::NODE;
    }
    local(address).map_or(Holder::VACANT, |local| local.holder)
}

#[inline(always)]
pub fn is_pod<A: Maps>(address: A) -> bool {
    local(address).is_some_and(|local| local.is_pod())
}

/// How pods reach `destination`. Before the agent has said, they take the node's address.
#[inline(always)]
pub fn range<A: Maps>(destination: A) -> Range {
    let found = A::ranges().get(&Key::new(A::BITS, destination));
    found.copied().unwrap_or(Range { mtu: 1500, snat: 1 })
}

/// The path MTU of packets that leave by an ENI, and the ENI that owns their source.
#[inline(always)]
pub fn uplink<A: Maps>(tuple: &Tuple<A>) -> (u16, u8) {
    (range(tuple.dst).mtu, local(tuple.src).map_or(NO_ENI, |local| local.eni))
}

#[inline(always)]
pub fn is_proxied<A: Maps>(destination: A) -> bool {
    A::proxied().get(&Key::new(A::BITS, destination)).is_some()
}
