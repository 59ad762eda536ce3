//! The one form that every kind of policy is read into.

use std::{fmt, ops::RangeInclusive};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::labels::{Labels, Selector};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    NetworkPolicy,
    ClusterNetworkPolicy,
    /// EKS's kind of the same name.
    EksClusterNetworkPolicy,
    /// EKS's NetworkPolicy with domain names.
    ApplicationNetworkPolicy,
}

impl Kind {
    pub const ALL: [Self; 4] = [
        Self::NetworkPolicy,
        Self::ClusterNetworkPolicy,
        Self::EksClusterNetworkPolicy,
        Self::ApplicationNetworkPolicy,
    ];

    pub fn group(self) -> &'static str {
        match self {
            Self::NetworkPolicy => "networking.k8s.io",
            Self::ClusterNetworkPolicy => "policy.networking.k8s.io",
            Self::EksClusterNetworkPolicy | Self::ApplicationNetworkPolicy => "networking.k8s.aws",
        }
    }

    pub fn version(self) -> &'static str {
        match self {
            Self::NetworkPolicy => "v1",
            Self::ClusterNetworkPolicy => "v1alpha2",
            Self::EksClusterNetworkPolicy | Self::ApplicationNetworkPolicy => "v1alpha1",
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::NetworkPolicy => "NetworkPolicy",
            Self::ClusterNetworkPolicy | Self::EksClusterNetworkPolicy => "ClusterNetworkPolicy",
            Self::ApplicationNetworkPolicy => "ApplicationNetworkPolicy",
        }
    }
}

/// Which object a policy is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub kind: Kind,
    /// Absent for a policy of the whole cluster.
    pub namespace: Option<String>,
    pub name: String,
    pub uid: String,
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = (self.kind.name(), &self.name);
        match &self.namespace {
            Some(namespace) => write!(formatter, "{kind} {namespace}/{name}"),
            None => write!(formatter, "{kind} {name}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

/// In the order in which they are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tier {
    Admin,
    NetworkPolicy,
    Baseline,
    /// What the mode `strict` adds.
    Strict,
}

/// In the order in which EKS tries the rules of one priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Action {
    Deny,
    Accept,
    /// Skips the rest of its tier.
    Pass,
}

macro_rules! display_as_serialized {
    ($($type:ty),+) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(formatter)
            }
        }
    )+};
}
display_as_serialized!(Direction, Tier, Action);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub identity: Identity,
    /// What of it cannot be enforced as it is written, and what is done instead.
    pub flaw: Option<String>,
    pub(crate) spec: Spec,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub tier: Tier,
    pub priority: u32,
    pub subject: PodSelector,
    /// `None` if the policy says nothing about that direction.
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
}

impl Spec {
    pub fn rules(&self, direction: Direction) -> Option<&[Rule]> {
        match direction {
            Direction::Ingress => self.ingress.as_deref(),
            Direction::Egress => self.egress.as_deref(),
        }
    }
}

/// It matches a connection that has one of its peers and one of its ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub name: Option<String>,
    pub action: Action,
    /// `None` stands for every peer.
    pub peers: Option<Vec<Peer>>,
    /// `None` stands for every port of every protocol.
    pub ports: Option<Vec<Ports>>,
}

impl Rule {
    pub const DENY_ALL: Self = Self { name: None, action: Action::Deny, peers: None, ports: None };

    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().flatten()
    }

    pub fn port_names(&self) -> impl Iterator<Item = &str> {
        self.ports.iter().flatten().filter_map(|ports| match ports {
            Ports::Named { name, .. } => Some(name.as_str()),
            Ports::Range { .. } => None,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Pods(PodSelector),
    Nodes(Selector),
    Block { range: IpNet, except: Vec<IpNet> },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodSelector {
    pub namespaces: Namespaces,
    pub pods: Selector,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Namespaces {
    Named(String),
    Matching(Selector),
}

impl Namespaces {
    /// `labels` are the namespace's. While those are unknown, only the empty selector matches.
    pub fn include(&self, namespace: &str, labels: Option<&Labels>) -> bool {
        match self {
            Self::Named(name) => name == namespace,
            Self::Matching(selector) => {
                selector.is_empty() || labels.is_some_and(|labels| selector.matches(labels))
            }
        }
    }

    pub fn depend_on_labels(&self) -> bool {
        matches!(self, Self::Matching(selector) if !selector.is_empty())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ports {
    Range {
        protocol: u8,
        numbers: RangeInclusive<u16>,
    },
    /// The port that the destination pod has by this name. With no protocol, any will do.
    Named {
        protocol: Option<u8>,
        name: String,
    },
}
