//! Network policy.
//!
//! A pod has a numbered *rule set* for each direction. A trie gives every address a *class*, which it
//! shares with all addresses that the node's rules cannot tell apart. A second trie gives the verdict
//! for a rule set, a class, a protocol and a port.
//!
//! Every key begins with a *generation*. The agent writes a whole new generation beside the one in
//! force, and then changes [`PolicySwitch`], so that a packet never meets a mixture of two.

use crate::{Addr, Addr6, Tuple, layout};

/// The one value of the `POLICY` map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct PolicySwitch {
    /// 0 if no rule applies to any pod of the node.
    pub generation: u32,
    /// Not 0 if what the rules deny is only recorded.
    pub is_audit: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct SubjectKey {
    pub generation: u32,
    /// The host's end of the pod's veth.
    pub veth: u32,
}

/// A pod of this node, and its rule sets. Set 0 allows everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Subject<A = Addr> {
    pub address: A,
    pub ingress: u32,
    pub egress: u32,
}

/// The class of the addresses that no rule names. Its verdicts also hold wherever another class has
/// none of its own.
pub const ANY_CLASS: u32 = 0;

/// A key of the `POLICY_RULES` trie. A prefix covers a range of ports or of protocols.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct RuleKey {
    pub generation: u32,
    pub set: u32,
    pub class: u32,
    /// A [`service`] in network order.
    pub service: [u8; 4],
}

impl RuleKey {
    pub const BITS: u32 = 128;
}

/// A protocol and a port as one number, so that a protocol is a range of numbers.
pub const fn service(protocol: u8, port: u16) -> u32 {
    (protocol as u32) << 16 | port as u32
}

/// What a rule says. Any value but the two below denies, and is a digest of the policy's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Ruling(pub u32);

impl Ruling {
    pub const ALLOW: Self = Self(0);
    /// Denies because the rule set is missing from the map.
    pub const NO_RULES: Self = Self(1);
}

/// A connection that was denied lately. Its key is that of its packets, with the side `POD`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Denial<A = Addr> {
    /// From the client to the server, as it was judged.
    pub connection: Tuple<A>,
    pub cause: DenialCause,
    /// When its last packet came, in seconds of the monotonic clock.
    pub at: u32,
}

impl Denial {
    /// For how many seconds after its last packet a connection counts as the same.
    pub const LIFETIME: u32 = 120;
}

/// The key of the `DENIAL_COUNTS` map, which counts connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct DenialCause {
    pub ruling: Ruling,
    /// Not 0 if the connection was let through.
    pub is_audit: u32,
}

layout!(
    PolicySwitch = 8,
    SubjectKey = 8,
    Subject = 12,
    RuleKey = 16,
    Ruling = 4,
    Denial = 24,
    DenialCause = 8
);
layout!(Subject<Addr6> = 24, Denial<Addr6> = 48);
