//! The one form that every kind of policy is read into.

use std::{fmt, net::IpAddr, ops::RangeInclusive, sync::Arc};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{domain::DomainName, labels::Labels, selector::Selector};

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

    /// Whether its policies belong to a namespace, and are judged in NetworkPolicy's tier.
    pub fn is_namespaced(self) -> bool {
        matches!(self, Self::NetworkPolicy | Self::ApplicationNetworkPolicy)
    }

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
    /// It changes no verdict, and what it would deny is reported.
    pub is_audited: bool,
    pub(crate) spec: Spec,
    /// What it counts as towards its namespace's limit.
    pub(crate) items: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub tier: Tier,
    pub priority: u32,
    pub subject: PodSelector,
    /// `None` if the policy says nothing about that direction.
    pub ingress: Option<Vec<Arc<Rule>>>,
    pub egress: Option<Vec<Arc<Rule>>>,
}

impl Spec {
    pub fn rules(&self, direction: Direction) -> Option<&[Arc<Rule>]> {
        match direction {
            Direction::Ingress => self.ingress.as_deref(),
            Direction::Egress => self.egress.as_deref(),
        }
    }

    pub fn all_rules(&self) -> impl Iterator<Item = &Arc<Rule>> {
        self.ingress.iter().chain(&self.egress).flatten()
    }

    pub fn selects_nodes(&self) -> bool {
        self.all_rules().flat_map(|rule| rule.peers()).any(|peer| matches!(peer, Peer::Nodes(_)))
    }

    pub fn depends_on_namespace_labels(&self) -> bool {
        let mut peers = self.all_rules().flat_map(|rule| rule.peers());
        self.subject.namespaces.depend_on_labels()
            || peers
                .any(|peer| matches!(peer, Peer::Pods(pods) if pods.namespaces.depend_on_labels()))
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
    /// Nobody has written it: see [`crate::resolvers`].
    pub is_implied: bool,
}

impl Rule {
    pub const DENY_ALL: Self =
        Self { name: None, action: Action::Deny, peers: None, ports: None, is_implied: false };

    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().flatten()
    }

    pub fn domain_names(&self) -> impl Iterator<Item = &DomainName> {
        self.peers()
            .filter_map(|peer| if let Peer::Domain(name) = peer { Some(name) } else { None })
    }

    /// Whether it names ports of destinations that no selector picks, which any pod can be.
    pub fn names_ports_of_any_pod(&self, direction: Direction) -> bool {
        direction == Direction::Egress
            && self.port_names().next().is_some()
            && (self.peers.is_none() || self.peers().any(|peer| matches!(peer, Peer::Block { .. })))
    }

    pub fn port_names(&self) -> impl Iterator<Item = &str> {
        self.ports.iter().flatten().filter_map(|ports| match ports {
            Ports::Named { name, .. } => Some(name.as_str()),
            Ports::Range { .. } => None,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peer {
    Pods(PodSelector),
    Nodes(Selector),
    Block {
        range: IpNet,
        except: Vec<IpNet>,
    },
    /// It is in no class of addresses: see [`crate::name_rules`].
    Domain(DomainName),
}

impl Peer {
    pub fn is_block_with(&self, address: &IpAddr) -> bool {
        matches!(self, Self::Block { range, except } if range.contains(address) && !except.iter().any(|hole| hole.contains(address)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodSelector {
    pub namespaces: Namespaces,
    pub pods: Selector,
}

impl PodSelector {
    pub fn items(&self) -> usize {
        match &self.namespaces {
            Namespaces::Named(_) => self.pods.items(),
            Namespaces::Matching(namespaces) => namespaces.items() + self.pods.items(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Namespaces {
    Named(String),
    Matching(Selector),
}

impl Namespaces {
    /// `labels` are the namespace's. `None` means that the answer depends on them, and they are not
    /// known. A pod of such a namespace matches every Deny, and no Accept or Pass.
    pub fn include(&self, namespace: &str, labels: Option<&Labels>) -> Option<bool> {
        match self {
            Self::Named(name) => Some(name == namespace),
            Self::Matching(all) if all.is_empty() => Some(true),
            Self::Matching(selector) => labels.map(|labels| selector.matches(labels)),
        }
    }

    pub fn depend_on_labels(&self) -> bool {
        matches!(self, Self::Matching(selector) if !selector.is_empty())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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
