//! Host ports and Services.
//!
//! A Service's backends form a numbered *set* that never changes. An update writes a new set and
//! then points the frontend at it, so a packet sees the old backends or the new, never a mixture.

use crate::{Addr, Addr6, layout};

/// What a client connects to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct FrontendKey<A = Addr> {
    /// [`Addr::ANY`] for a port that is open on every address of the node.
    pub address: A,
    pub port: u16,
    pub protocol: u8,
    pub reserved: u8,
}

impl<A: Copy> FrontendKey<A> {
    pub const fn new(address: A, port: u16, protocol: u8) -> Self {
        Self { address, port, protocol, reserved: 0 }
    }
}

/// What a connection is passed on to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Backend<A = Addr> {
    pub address: A,
    pub port: u16,
    pub reserved: u16,
}

impl<A: Copy> Backend<A> {
    pub const fn new(address: A, port: u16) -> Self {
        Self { address, port, reserved: 0 }
    }
}

/// Refers to a set of backends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct BackendSet {
    pub id: u32,
    pub len: u32,
}

/// One address and port of a Service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Frontend {
    /// The backends for this node and its pods.
    pub inside: BackendSet,
    /// The backends for clients that come in through an ENI.
    pub outside: BackendSet,
    /// The list in `SOURCE_RANGES` of the clients that may connect, or 0 if all may.
    pub sources: u32,
    /// Seconds for which a client keeps its backend, or 0.
    pub affinity_seconds: u32,
    /// Shared by the frontends of one Service port, which share their affinity.
    pub affinity_group: u32,
    pub flags: u32,
}

impl Frontend {
    /// A NodePort, external IP or load balancer address, and not a ClusterIP.
    pub const EXTERNAL: u32 = 1;
    /// `externalTrafficPolicy: Local`.
    pub const KEEP_CLIENT: u32 = 2;
    /// The Service has no endpoint on any node.
    pub const NO_ENDPOINTS: u32 = 4;
    /// kube-proxy serves it too, and gets whatever does not take the fast path.
    pub const SHORTCUT: u32 = 8;

    pub const fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

/// A place in a set of backends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct SlotKey {
    pub set: u32,
    pub index: u32,
}

/// The values of `MEMBERS`.
pub mod member {
    /// It gets new connections.
    pub const ACTIVE: u8 = 1;
    /// It only keeps those that it has. Its slot lies beyond the set's length.
    pub const RETAINED: u8 = 2;
}

/// Asks whether a set holds a backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct MemberKey<A = Addr> {
    pub set: u32,
    pub backend: Backend<A>,
}

/// A client in a Service's list of source ranges or its affinity group, or a source that the pod
/// with the veth `group` may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct ClientKey<A = Addr> {
    pub group: u32,
    pub address: A,
}

/// The backend that a client last connected to.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Affinity<A = Addr> {
    pub backend: Backend<A>,
    pub expires: u32,
}

layout!(
    FrontendKey = 8,
    Backend = 8,
    Frontend = 32,
    SlotKey = 8,
    MemberKey = 12,
    ClientKey = 8,
    Affinity = 12
);
layout!(FrontendKey<Addr6> = 20, Backend<Addr6> = 20, MemberKey<Addr6> = 24, ClientKey<Addr6> = 20, Affinity<Addr6> = 24);
