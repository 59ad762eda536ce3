//! The maps. The agent pins each under its name in lower case, and sizes those of size 1.
//!
//! Keys are passed by value. Linux 6.1 accepts a key on the stack, but not one that lies in the
//! argument of a global function.
#![allow(unsafe_code, reason = "`btf_map` exports each map from a link section")]

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{
        Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, lpm_trie::Key,
    },
    macros::btf_map,
};
use podlane_abi::{
    Addr, Affinity, Backend, COUNTERS, ClientKey, Config, Datagram, DatagramKey, Eni, Flow,
    FlowKey, Frontend, FrontendKey, Local, MemberKey, Range, SlotKey, TraceEvent, TraceFilter,
};

use crate::kernel::in_place;

/// A hash table that takes memory only for what it holds, and never evicts.
pub type Table<K, V, const SIZE: usize> = HashMap<K, V, SIZE, { BPF_F_NO_PREALLOC as usize }>;
pub type Counters = PerCpuArray<u64, COUNTERS>;

#[btf_map]
pub static CONFIG: Array<Config, 1> = Array::new();
/// The addresses of the node and of its pods.
#[btf_map]
static LOCALS: Table<Addr, Local, 16_384> = Table::new();
#[btf_map]
pub static ENIS: Array<Eni, 256> = Array::new();
#[btf_map]
static RANGES: LpmTrie<Addr, Range, 4096> = LpmTrie::new();
/// The destinations that kube-proxy may rewrite.
#[btf_map]
static PROXIED: LpmTrie<Addr, u8, 262_144> = LpmTrie::new();

/// No program names this map. The agent puts it, or an earlier one, into [`FLOW_TABLES`].
#[btf_map]
static FLOWS: Table<FlowKey, Flow, 1> = Table::new();
#[btf_map]
pub static FLOW_TABLES: ArrayOfMaps<Table<FlowKey, Flow, 1>, 2> = ArrayOfMaps::new();
/// Until this second, conntrack may know of a connection that the flow table had no room for.
#[btf_map]
pub static UNRECORDED: Array<u32, 1> = Array::new();
#[btf_map]
pub static DATAGRAMS: LruHashMap<DatagramKey, Datagram, 4096> = LruHashMap::new();

#[btf_map]
pub static HOST_PORTS: Table<FrontendKey, Backend, 16_384> = Table::new();
#[btf_map]
pub static FRONTENDS: Table<FrontendKey, Frontend, 1> = Table::new();
#[btf_map]
pub static BACKENDS: Table<SlotKey, Backend, 1> = Table::new();
#[btf_map]
pub static MEMBERS: Table<MemberKey, u8, 1> = Table::new();
#[btf_map]
pub static SOURCE_RANGES: LpmTrie<ClientKey, u8, 65_536> = LpmTrie::new();
#[btf_map]
pub static AFFINITY: LruHashMap<ClientKey, Affinity, 1> = LruHashMap::new();

#[btf_map]
pub static PACKETS: Counters = Counters::new();
#[btf_map]
pub static DROPS: Counters = Counters::new();
#[btf_map]
pub static TABLE_EVENTS: Counters = Counters::new();
#[btf_map]
pub static TRACE_FILTER: Array<TraceFilter, 1> = Array::new();
#[btf_map]
pub static TRACE: RingBuf<TraceEvent, 131_072> = RingBuf::new();

#[inline(always)]
pub fn find<'a, K, V, const SIZE: usize>(table: &Table<K, V, SIZE>, key: K) -> Option<&'a V> {
    in_place(table.get_ptr_mut(key)).map(|value| &*value)
}

#[inline(always)]
pub fn local(address: Addr) -> Option<&'static Local> {
    find(&LOCALS, address)
}

/// How pods reach `destination`. Before the agent has said, they take the node's address.
#[inline(always)]
pub fn range(destination: Addr) -> Range {
    RANGES.get(&Key::new(32, destination)).copied().unwrap_or(Range { mtu: 1500, snat: 1 })
}

#[inline(always)]
pub fn is_proxied(destination: Addr) -> bool {
    PROXIED.get(&Key::new(32, destination)).is_some()
}
