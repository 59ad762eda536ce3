//! What policy can see of the cluster's pods and nodes.

use std::{net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::labels::Labels;

/// `namespace/name`, or the name alone for an object of the whole cluster.
pub type Name = Arc<str>;

/// What a rule can see of a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pod {
    pub namespace: Box<str>,
    pub labels: Labels,
    pub ports: Box<[NamedPort]>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NamedPort {
    pub name: Box<str>,
    pub protocol: u8,
    pub number: u16,
}

/// A pod of this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalPod {
    pub pod: Pod,
    /// The index of the host's end of its veth.
    pub veth: u32,
    /// The greatest such index among the pod's interfaces. They all share the look-ups under it.
    pub last_veth: u32,
}

/// A pod of another node that is not on the host's network, and has not finished.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemotePod {
    pub pod: Pod,
    /// One of each family, and one for each further network card. A pod that is starting may have none.
    pub addresses: Box<[IpAddr]>,
    /// Of two pods that list one address, the later has it, and on a tie the published one.
    pub created: i64,
    /// Its node's agent has published it, and so enforces its rules.
    pub is_published: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SelectableNode {
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
}
