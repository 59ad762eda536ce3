//! The maps. The agent pins each under its name in lower case, and sizes those of size 1.
//!
//! Linux 6.1 lets a program use 64 maps, and with IPv6 these are that many. The families therefore
//! share every map that they can.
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

impl<A: Address + MapsOf<A>> Maps for A {}

/// Declares the maps that each family has for itself: a function of [`MapsOf`] for each, and the
/// names of its two instances.
macro_rules! family_maps {
    ($($(#[$doc:meta])* $function:ident, $ipv4:ident, $ipv6:ident: $map:ty;)+) => {
        pub trait MapsOf<A: 'static> {
            $($(#[$doc])* fn $function() -> &'static $map;)+
        }

        family_maps!(@instances Addr, $($function, $ipv4: $map;)+);
        #[cfg(feature = "ipv6")]
        family_maps!(@instances podlane_abi::Addr6, $($function, $ipv6: $map;)+);
    };
    (@instances $address:ty, $($function:ident, $name:ident: $map:ty;)+) => {
        const _: () = {
            type A = $address;
            $(
                #[btf_map]
                static $name: $map = <$map>::new();
            )+

            impl MapsOf<A> for A {
                $(
                    #[inline(always)]
                    fn $function() -> &'static $map {
                        &$name
                    }
                )+
            }
        };
    };
}

family_maps! {
    config, CONFIG, CONFIG6: Array<Config<A>, 1>;
    /// The addresses of the node and of its pods.
    locals, LOCALS, LOCALS6: Table<A, Local, 16_384>;
    enis, ENIS, ENIS6: Array<Eni<A>, 256>;
    ranges, RANGES, RANGES6: LpmTrie<A, Range, 4096>;
    /// The destinations that kube-proxy may rewrite.
    proxied, PROXIED, PROXIED6: LpmTrie<A, u8, 262_144>;
    /// The addresses whose connections always cross the stack.
    stack_ranges, STACK_RANGES, STACK_RANGES6: LpmTrie<A, u8, 16_384>;
    /// The sources that pods may use besides their own address.
    pod_sources, POD_SOURCES, POD_SOURCES6: LpmTrie<ClientKey<A>, u8, 16_384>;

    flow_tables, FLOW_TABLES, FLOW_TABLES6: ArrayOfMaps<Table<FlowKey<A>, Flow<A>, 1>, 2>;
    admitted, ADMITTED, ADMITTED6: Queue<Admission<A>, 1>;
    usage, USAGE, USAGE6: Array<Usage, 1>;
    /// How many of the admitted connections each account has.
    accounts, ACCOUNTS, ACCOUNTS6: Table<Account, i32, 32_768>;
    held_fragments, HELD_FRAGMENTS, HELD_FRAGMENTS6: Array<HeldFragment<A>, { HELD_FRAGMENT_SLOTS as usize }>;
    datagrams, DATAGRAMS, DATAGRAMS6: LruHashMap<DatagramKey<A>, Datagram<A>, 4096>;

    host_ports, HOST_PORTS, HOST_PORTS6: Table<FrontendKey<A>, Backend<A>, 16_384>;
    frontends, FRONTENDS, FRONTENDS6: Table<FrontendKey<A>, Frontend, 1>;
    backends, BACKENDS, BACKENDS6: Table<SlotKey, Backend<A>, 1>;
    members, MEMBERS, MEMBERS6: Table<MemberKey<A>, u8, 1>;
    source_ranges, SOURCE_RANGES, SOURCE_RANGES6: LpmTrie<ClientKey<A>, u8, 65_536>;
    affinity, AFFINITY, AFFINITY6: LruHashMap<ClientKey<A>, Affinity<A>, 1>;

    subjects, SUBJECTS, SUBJECTS6: Table<SubjectKey, Subject<A>, 8192>;
    /// The class of each address. The group of a key is its generation.
    peers, PEERS, PEERS6: LpmTrie<ClientKey<A>, u32, 1_048_576>;
    /// Until when replies are expected, for the protocols that the flow table does not hold.
    exchanges, EXCHANGES, EXCHANGES6: LruHashMap<FlowKey<A>, u32, 2048>;
    denials, DENIALS, DENIALS6: LruHashMap<FlowKey<A>, Denial<A>, 2048>;

    trace_filter, TRACE_FILTER, TRACE_FILTER6: Array<TraceFilter<A>, 1>;
    trace, TRACE, TRACE6: RingBuf<TraceEvent<A>, 131_072>;
}

/// The larger of the addresses that the programs carry.
#[cfg(feature = "ipv6")]
type Widest = podlane_abi::Addr6;
#[cfg(not(feature = "ipv6"))]
type Widest = Addr;

/// The working state of the packet that a CPU is handling, by [`Hook`]. It has room for either family's.
/// A further slot holds the CPU's [`crate::packet::LastArrival`].
#[btf_map]
pub static SLOTS: PerCpuArray<Packet<Widest>, { Hook::ALL.len() + 1 }> = PerCpuArray::new();
/// The SNAT port of a connection that is being opened again, by a digest of its client and its server.
#[btf_map]
pub static EARLIER_PORTS: LruHashMap<u64, u16, 2048> = LruHashMap::new();
/// The second in which no source port was found, by a digest of the destination.
#[btf_map]
pub static EXHAUSTED: LruHashMap<u64, u32, 2048> = LruHashMap::new();

/// No program names this map. The agent puts it, or an earlier one, into `FLOW_TABLES`.
#[btf_map]
static FLOWS: Table<FlowKey, Flow, 1> = Table::new();
#[cfg(feature = "ipv6")]
#[btf_map]
static FLOWS6: Table<FlowKey<podlane_abi::Addr6>, Flow<podlane_abi::Addr6>, 1> = Table::new();
/// Until this second, conntrack may know of a connection that the flow table had no room for.
#[btf_map]
pub static UNRECORDED: Array<u32, 1> = Array::new();

/// The links, by index, that are of one of the kinds in [`podlane_abi::link_kind`].
#[btf_map]
pub static LINK_KINDS: Table<u32, u8, 4096> = Table::new();
/// See [`podlane_abi::lease`].
#[btf_map]
pub static SERVICE_LEASE: Array<u32, 2> = Array::new();

/// Each branch's MAC by its VLAN id, and two bytes of padding. No VLAN has the id 0, so that place
/// has the index of the trunk's link, or [`podlane_abi::NO_TRUNK`].
#[btf_map]
pub static BRANCH_MACS: Array<[u8; 8], 128> = Array::new();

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
/// How many packets have been dropped on their way from or to a pod, by the index of its veth.
#[btf_map]
pub static POD_DROPS: LruHashMap<u32, u64, 2048> = LruHashMap::new();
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
    (address.is_link_local() && !address.is_egress())
        || A::stack_ranges().get(&Key::new(A::BITS, address)).is_some()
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

/// The generation of the policy maps that is in force, or 0 if no pod has any rule, here or elsewhere.
#[inline(always)]
pub fn policy_generation() -> u32 {
    POLICY.read(0).map_or(0, |switch| switch.generation)
}
