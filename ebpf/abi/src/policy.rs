//! Network policy.
//!
//! A pod has a numbered *rule set* for each direction. A trie gives every address a *class*, which it
//! shares with all addresses that the node's rules cannot tell apart. A second trie gives the verdict
//! for a rule set, a class, a protocol and a port.
//!
//! Every key begins with a *generation*. The agent writes a whole new generation beside the one in
//! force, and then changes [`PolicySwitch`], so that a packet never meets a mixture of two.
//!
//! The rules of other nodes' pods are in the same tries, under a [`RemoteGeneration`] and a
//! [`TransitGeneration`]. Those outlive the generations of the node's own rules, each of which names
//! them in a [`Note`]. So does the generation that also has the audited policies: see
//! [`audit_generation`].

use crate::{Addr, Addr6, IpFamily, Tuple, layout};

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
    /// The length of the prefix that covers every service.
    pub const ALL_SERVICES_BITS: u32 = 104;
}

/// An entry of the `POLICY_RULES` trie whose value is a number and no verdict. Its key has a set that
/// no pod has, and covers every service. A missing note reads as 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// The [`RemoteGeneration`] that goes with the generation.
    RemoteGeneration,
    /// The [`TransitGeneration`] that goes with it.
    TransitGeneration,
    /// The [`audit_generation`] that goes with it.
    AuditGeneration,
    /// Not 0 if a cluster-wide rule gives this denial. No other keeps a pod from its own node.
    IsClusterWide(Ruling),
}

impl Note {
    /// The length of a note's prefix.
    pub const BITS: u32 = 96;
    /// The sets from this one on hold notes.
    pub const FIRST_SET: u32 = u32::MAX - 1;

    #[inline]
    pub const fn key(self, generation: u32) -> RuleKey {
        let (set, class) = match self {
            Self::RemoteGeneration => (Self::FIRST_SET, 0),
            Self::TransitGeneration => (Self::FIRST_SET, 1),
            Self::AuditGeneration => (Self::FIRST_SET, 2),
            Self::IsClusterWide(ruling) => (Self::FIRST_SET + 1, ruling.0),
        };
        RuleKey { generation, set, class, service: [0; 4] }
    }
}

/// Holds what the rules of other nodes' pods say about this node's pods. It is a generation of the
/// `POLICY_RULES` trie, and three groups of the `PEERS` trie. All have the top bit set, which no other
/// generation has.
///
/// A set's verdict for a local pod is under the pod's own class, or else under the class of its IP
/// family, or else under [`ANY_CLASS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteGeneration(pub u32);

impl RemoteGeneration {
    /// The classes below this one are [`ANY_CLASS`] and the families'.
    pub const FIRST_POD_CLASS: u32 = 3;

    /// The one that begins with this generation of the node's own rules.
    pub const fn beginning_with(generation: u32) -> Self {
        Self(1 << 31 | generation << 3)
    }

    /// Whether a group of the `PEERS` trie is part of any remote generation.
    pub const fn has_group(group: u32) -> bool {
        group >> 31 != 0 && group & 4 == 0
    }

    /// The group that gives a remote pod's address its [`RemoteSets`] for ingress.
    pub const fn ingress_group(self) -> u32 {
        self.0
    }

    /// The group that gives a remote pod's address its [`RemoteSets`] for egress.
    pub const fn egress_group(self) -> u32 {
        self.0 | 1
    }

    /// The group that gives a local pod's address its class.
    pub const fn local_group(self) -> u32 {
        self.0 | 2
    }

    #[inline]
    pub const fn family_class(family: IpFamily) -> u32 {
        match family {
            IpFamily::V4 => 1,
            IpFamily::V6 => 2,
        }
    }
}

/// Holds the cluster-wide egress rules of other nodes' pods, for the connections that this node
/// translates. Their backends can be anywhere, so it has rule sets and classes as the node's own
/// generations do. Its number has the top bit set too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransitGeneration(pub u32);

impl TransitGeneration {
    /// The one that begins with this generation of the node's own rules.
    pub const fn beginning_with(generation: u32) -> Self {
        Self(RemoteGeneration::beginning_with(generation).0 | 4)
    }

    /// The group of the `PEERS` trie that gives a remote pod's address its rule set.
    pub const fn client_group(self) -> u32 {
        self.0 | 1
    }
}

/// The number of the audit's generation that begins with this generation of the node's own rules. It has the
/// rules that the local pods would have if the audited policies were enforced too.
pub const fn audit_generation(beginning_with: u32) -> u32 {
    1 << 29 | beginning_with
}

/// The group of the `PEERS` trie that has the addresses of the local pods whose rules have domain names in
/// a generation. Its values are as `pod` in [`crate::LookupKey`].
pub const fn dns_client_group(generation: u32) -> u32 {
    1 << 30 | generation
}

/// The group of the `PEERS` trie that has the addresses of other nodes' pods, which no domain name opens.
/// It is empty in a generation without names.
pub const fn remote_pod_group(generation: u32) -> u32 {
    1 << 28 | generation
}

/// Whether a group of the `PEERS` trie takes part only in judging new connections.
pub const fn judges_only_new_connections(group: u32) -> bool {
    if group >> 31 == 0 {
        group & remote_pod_group(0) != 0
    } else {
        RemoteGeneration::has_group(group)
    }
}

/// The generation, of any kind, that a group of the `PEERS` trie is part of.
pub const fn generation_of(group: u32) -> u32 {
    let kind_bits = if group >> 31 == 0 { dns_client_group(0) | remote_pod_group(0) } else { 3 };
    group & !kind_bits
}

/// A remote pod's two rule sets for one direction, in one number so that both change in one step.
/// Set 0 decides nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteSets(pub u32);

impl RemoteSets {
    /// The numbers of cluster-wide sets are below this one, and the others' are not.
    pub const FIRST_NAMESPACED: u32 = 1 << 14;
    /// Every set's number is below this one.
    pub const END: u32 = 1 << 18;

    pub const fn new(cluster_wide: u32, namespaced: u32) -> Self {
        Self(namespaced * Self::FIRST_NAMESPACED + cluster_wide)
    }

    /// The Admin tier, and the Baseline tier unless a NetworkPolicy isolates the pod.
    pub const fn cluster_wide(self) -> u32 {
        self.0 % Self::FIRST_NAMESPACED
    }

    /// What decides where the other set says [`Ruling::UNDECIDED`]: its namespace's policies, or the
    /// mode `strict`.
    pub const fn namespaced(self) -> u32 {
        self.0 / Self::FIRST_NAMESPACED
    }
}

/// A protocol and a port as one number, so that a protocol is a range of numbers.
pub const fn service(protocol: u8, port: u16) -> u32 {
    (protocol as u32) << 16 | port as u32
}

/// What a rule says. Any value but those below denies, and is a digest of the policy's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Ruling(pub u32);

impl Ruling {
    pub const ALLOW: Self = Self(0);
    /// Denies because the rule set is missing from the map.
    pub const NO_RULES: Self = Self(1);
    /// A remote pod's cluster-wide set leaves the verdict to its other set.
    pub const UNDECIDED: Self = Self(u32::MAX);
}

/// A connection that was denied lately. Its key is that of its client's packets, with the side `POD` and a
/// [`crate::NameFinding`].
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
