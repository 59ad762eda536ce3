//! What the programs report: counters and trace events.

use crate::{Addr, Addr6, FlowKey, Side, Tuple, code, layout};

code! {
    /// Where a program is attached.
    Hook {
        /// Ingress of the host's end of a pod's veth.
        FROM_POD = 0, "from-pod";
        /// Egress of the same.
        TO_POD = 1, "to-pod";
        FROM_ENI = 2, "from-eni";
        TO_ENI = 3, "to-eni";
        /// Egress of `lo`: the only link that a packet from the node to its own address passes.
        LOOPBACK = 4, "loopback";
        /// Ingress of a link that podlane does not manage, such as a VPN's.
        FROM_LINK = 5, "from-link";
        TO_LINK = 6, "to-link";
    }
}

impl Hook {
    /// Where the packets at this hook come from.
    pub const fn side(self) -> Side {
        match self {
            Self::FROM_POD => Side::POD,
            Self::FROM_ENI | Self::FROM_LINK => Side::WIRE,
            _ => Side::STACK,
        }
    }
}

code! {
    /// The kind of way that a connection takes.
    Path {
        /// Into or out of the kernel's stack, with its addresses unchanged.
        STACK = 0, "stack";
        LOCAL_POD = 1, "local-pod";
        /// Between a pod and an ENI, with its addresses unchanged.
        DIRECT = 2, "direct";
        SNAT = 3, "snat";
        HOST_PORT = 4, "host-port";
        SERVICE = 5, "service";
    }
}

code! {
    /// Why a packet was dropped or refused. Indexes the `DROPS` counters.
    DropReason {
        MALFORMED = 1, "malformed";
        NOT_IPV4 = 2, "not-ipv4";
        SPOOFED_SOURCE = 3, "spoofed-source";
        TTL_EXPIRED = 4, "ttl-expired";
        TOO_BIG = 5, "too-big";
        TABLE_FULL = 6, "flow-table-full";
        NO_FREE_PORT = 7, "no-free-port";
        NO_FLOW = 8, "no-flow";
        UNTRANSLATABLE = 9, "untranslatable-protocol";
        FRAGMENT_ORDER = 10, "fragment-before-first";
        POD_GONE = 11, "pod-gone";
        ENI_GONE = 12, "eni-gone";
        NO_ENDPOINTS = 13, "no-endpoints";
        NO_LOCAL_ENDPOINTS = 14, "no-local-endpoints";
        SOURCE_NOT_ALLOWED = 15, "source-not-allowed";
        REWRITE_FAILED = 16, "rewrite-failed";
        NOT_CONFIGURED = 17, "not-configured";
        NO_POD = 18, "no-pod";
        NO_ROUTE = 19, "no-route";
        POLICY_DENIED = 20, "policy-denied";
        ROUTER_MESSAGE = 21, "router-message";
        UNKNOWN_BRANCH = 22, "unknown-branch";
        OUTSIDE_BRANCH = 23, "outside-branch";
        OUT_OF_MEMORY = 24, "out-of-memory";
    }
}

impl DropReason {
    /// In a [`TraceEvent`], says that the packet went on.
    pub const NONE: Self = Self(0);
}

/// The bits of a key of `POD_DROPS` that hold the index of the pod's veth. The reason is above them.
const VETH_BITS: u32 = 27;

pub const fn pod_drop_key(veth: u32, reason: DropReason) -> u32 {
    veth ^ (reason.0 as u32) << VETH_BITS
}

/// The veth and the reason in a key. A count that an earlier release has made has [`DropReason::NONE`].
pub const fn pod_drop_parts(key: u32) -> (u32, DropReason) {
    (key % (1 << VETH_BITS), DropReason((key >> VETH_BITS) as u8))
}

/// How many counters each kind of code has. It leaves room for later codes.
pub const MOST_CODES: usize = 64;

code! {
    /// What can happen in the flow table.
    TableEvent {
        INSERTED = 0, "inserted";
        REMOVED = 1, "removed";
        /// There was no room for an entry.
        OVERFLOWED = 2, "overflowed";
        /// An unanswered or closed connection gave way to a new one.
        EVICTED = 3, "evicted";
        /// The kernel had no memory for an entry.
        OUT_OF_MEMORY = 4, "out-of-memory";
    }
}

impl Path {
    /// The place in `COUNTERS` of the packets that take this path.
    pub const fn counter(self) -> u32 {
        self.0 as u32
    }
}

impl TableEvent {
    /// The place of these events in `COUNTERS`.
    #[allow(clippy::cast_possible_truncation, reason = "it is 64")]
    pub const fn counter(self) -> u32 {
        MOST_CODES as u32 + self.0 as u32
    }
}

/// The one value of the `TRACE_FILTER` map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct TraceFilter<A = Addr> {
    /// The address to report on, or [`Addr::ANY`].
    pub address: A,
    /// Tracing ends by itself at this second of the monotonic clock.
    pub until: u32,
}

/// What a program decided about one packet.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct TraceEvent<A = Addr> {
    pub arrived: FlowKey<A>,
    pub left: Tuple<A>,
    pub length: u32,
    pub hook: Hook,
    pub exit: Side,
    pub path: Path,
    pub reason: DropReason,
}

layout!(TraceFilter = 8, TraceEvent = 36);
layout!(TraceFilter<Addr6> = 20, TraceEvent<Addr6> = 84);
