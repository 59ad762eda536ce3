//! The maps. The agent pins each under its name in lower case, and sizes those of size 1.
#![allow(unsafe_code, reason = "`btf_map` exports each map from a link section")]

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{
        Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, Queue, RingBuf,
        lpm_trie::Key,
    },
    macros::btf_map,
};
use podlane_abi::{
    Account, Addr, Address, Admission, Affinity, Backend, COUNTERS, ClientKey, Config, Datagram,
    DatagramKey, Denial, DenialCause, Eni, Flow, FlowKey, Frontend, FrontendKey, Holder, Hook,
    Local, MemberKey, NO_ENI, PolicySwitch, Range, RuleKey, Ruling, SlotKey, Subject, SubjectKey,
    TraceEvent, TraceFilter, Tuple, Usage,
};

use crate::{
    packet::{HeldFragment, Packet},
    shared::Lookup,
};

/// A hash table that takes memory only for what it holds, and never evicts.
pub type Table<K, V, const SIZE: usize> = HashMap<K, V, SIZE, { BPF_F_NO_PREALLOC as usize }>;
pub const HELD_FRAGMENT_SLOTS: u32 = 128;
pub type Counters = PerCpuArray<u64, COUNTERS>;

/// An IP family that has maps of its own.
pub trait Maps: Address + MapsOf<Self> {}

impl Maps for Addr {}

/// Declares the maps that each family has for itself: a function of [`MapsOf`] for each, and
/// IPv4's instances.
macro_rules! family_maps {
    ($($(#[$doc:meta])* $function:ident, $ipv4:ident: $map:ty;)+) => {
        pub trait MapsOf<A: 'static> {
            $($(#[$doc])* fn $function() -> &'static $map;)+
        }

        const _: () = {
            type A = Addr;
            $(
                #[btf_map]
                static $ipv4: $map = <$map>::new();
            )+

            impl MapsOf<A> for A {
                $(
                    #[inline(always)]
                    fn $function() -> &'static $map {
                        &$ipv4
                    }
                )+
            }
        };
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
    /// The addresses whose connections always cross the stack.
    stack_ranges, STACK_RANGES: LpmTrie<A, u8, 16_384>;
    /// The sources that pods may use besides their own address.
    pod_sources, POD_SOURCES: LpmTrie<ClientKey<A>, u8, 16_384>;

    flow_tables, FLOW_TABLES: ArrayOfMaps<Table<FlowKey<A>, Flow<A>, 1>, 2>;
    admitted, ADMITTED: Queue<Admission<A>, 1>;
    usage, USAGE: Array<Usage, 1>;
    /// How many of the admitted connections each account has.
    accounts, ACCOUNTS: Table<Account, i32, 32_768>;
    /// The SNAT port of a connection that is being opened again, by its client and its server.
    earlier_ports, EARLIER_PORTS: LruHashMap<Tuple<A>, u16, 2048>;
    /// The second in which no source port was found for a destination.
    exhausted, EXHAUSTED: LruHashMap<FlowKey<A>, u32, 2048>;
    held_fragments, HELD_FRAGMENTS: Array<HeldFragment<A>, { HELD_FRAGMENT_SLOTS as usize }>;
    datagrams, DATAGRAMS: LruHashMap<DatagramKey<A>, Datagram<A>, 4096>;

    host_ports, HOST_PORTS: Table<FrontendKey<A>, Backend<A>, 16_384>;
    frontends, FRONTENDS: Table<FrontendKey<A>, Frontend, 1>;
    backends, BACKENDS: Table<SlotKey, Backend<A>, 1>;
    members, MEMBERS: Table<MemberKey<A>, u8, 1>;
    source_ranges, SOURCE_RANGES: LpmTrie<ClientKey<A>, u8, 65_536>;
    affinity, AFFINITY: LruHashMap<ClientKey<A>, Affinity<A>, 1>;

    subjects, SUBJECTS: Table<SubjectKey, Subject<A>, 8192>;
    /// The class of each address. The group of a key is its generation.
    peers, PEERS: LpmTrie<ClientKey<A>, u32, 1_048_576>;
    /// Until when replies are expected, for the protocols that the flow table does not hold.
    exchanges, EXCHANGES: LruHashMap<FlowKey<A>, u32, 2048>;
    denials, DENIALS: LruHashMap<FlowKey<A>, Denial<A>, 2048>;

    trace_filter, TRACE_FILTER: Array<TraceFilter<A>, 1>;
    trace, TRACE: RingBuf<TraceEvent<A>, 131_072>;
}

/// No program names this map. The agent puts it, or an earlier one, into `FLOW_TABLES`.
#[btf_map]
static FLOWS: Table<FlowKey, Flow, 1> = Table::new();
/// Until this second, conntrack may know of a connection that the flow table had no room for.
#[btf_map]
pub static UNRECORDED: Array<u32, 1> = Array::new();

/// The links, by index, whose packets have no Ethernet header.
#[btf_map]
pub static RAW_LINKS: Table<u32, u8, 4096> = Table::new();
/// The second until which the agent vouches for its copy of kube-proxy's Services, or 0 if there is
/// no kube-proxy to fall back on.
#[btf_map]
pub static SERVICE_LEASE: Array<u32, 1> = Array::new();

#[btf_map]
pub static POLICY: Array<PolicySwitch, 1> = Array::new();
#[btf_map]
pub static POLICY_RULES: LpmTrie<RuleKey, Ruling, 1_048_576> = LpmTrie::new();
#[btf_map]
pub static DENIAL_COUNTS: Table<DenialCause, u64, 4096> = Table::new();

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

#[inline(always)]
pub fn is_stack_range<A: Maps>(address: A) -> bool {
    address.is_link_local() || A::stack_ranges().get(&Key::new(A::BITS, address)).is_some()
}

/// Whether the pod with this veth may stand for `address`, as a router does.
#[inline(always)]
pub fn is_routed_by<A: Maps>(veth: u32, address: A) -> bool {
    A::pod_sources().get(&Key::new(32 + A::BITS, ClientKey { group: veth, address })).is_some()
}

#[inline(always)]
pub fn eni<A: Maps>(index: u8) -> Option<Eni<A>> {
    A::enis().read(index.into()).filter(|eni| eni.ifindex != 0)
}

/// The generation of the policy maps that is in force, or 0 if no pod has any rule.
#[inline(always)]
pub fn policy_generation() -> u32 {
    POLICY.read(0).map_or(0, |switch| switch.generation)
}
