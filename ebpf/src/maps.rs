//! Defines the maps that [`podlane_abi::maps`] lists, and has the lookups that many steps share.
#![allow(unsafe_code, reason = "`btf_map` exports each map from a link section")]

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{
        Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, PerCpuHashMap, ProgramArray,
        RingBuf, lpm_trie::Key,
    },
    macros::btf_map,
};
use podlane_abi::{
    Account, Addr6, Address, Admissions, Affinity, Backend, Batch, BatchKey, ByteCounts, Chunk,
    ChunkKey, ClientKey, Config, Datagram, DatagramKey, Denial, DenialCause, Destination,
    DnsClient, DnsConfig, DnsPacket, DnsStreams, Eni, Flow, FlowKey, Frontend, FrontendKey, Holder,
    HostName, Local, LookupKey, MOST_CODES, MemberKey, NO_ENI, NameDigest, PolicySwitch, Range,
    RuleKey, Ruling, SlotKey, Subject, SubjectKey, TraceEvent, TraceFilter, TrafficKey, Tuple,
    maps::scalar,
};

use crate::{cpu_state::CpuState, packet::HeldFragment, shared::Lookup, workspace::Workspace};

/// The addresses of the family that this object is built for.
#[cfg(not(feature = "ipv6"))]
pub type Own = podlane_abi::Addr;
#[cfg(feature = "ipv6")]
pub type Own = podlane_abi::Addr6;

/// A hash table that takes memory only for what it holds, and never evicts.
pub type Table<K, V, const SIZE: usize> = HashMap<K, V, SIZE, { BPF_F_NO_PREALLOC as usize }>;
/// The same, with a value for each CPU.
pub type PerCpuTable<K, V, const SIZE: usize> =
    PerCpuHashMap<K, V, SIZE, { BPF_F_NO_PREALLOC as usize }>;
pub const HELD_FRAGMENT_SLOTS: u32 = 128;

/// An IP family that has maps of its own.
pub trait Maps: Address + MapsOf<Self> {}

impl<A: Address + MapsOf<A>> Maps for A {}

/// Makes each shared map a static, and each map of a family a function of [`MapsOf`].
macro_rules! define {
    (
        each_family { $($(#[$doc:meta])* $name:ident as $function:ident: $map:ty = $contents:ident;)+ }
        shared { $($(#[$shared_doc:meta])* $shared:ident: $shared_map:ty = $shared_contents:ident;)+ }
    ) => {
        $(
            $(#[$shared_doc])*
            #[btf_map]
            pub static $shared: $shared_map = <$shared_map>::new();
        )+

        #[expect(dead_code, reason = "no program names `FLOWS`")]
        pub trait MapsOf<A: 'static> {
            $($(#[$doc])* fn $function() -> &'static $map;)+
        }

        const _: () = {
            type A = Own;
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

podlane_abi::with_maps!(define);

/// The number at one of the places in [`scalar`](mod@scalar).
#[inline(always)]
pub fn scalar(place: u32) -> u32 {
    SCALARS.read(place).unwrap_or(0)
}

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

/// Whether `policy.mode` is `audit`.
#[inline(always)]
pub fn is_audit() -> bool {
    POLICY.read(0).is_some_and(|switch| switch.is_audit != 0)
}
