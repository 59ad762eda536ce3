//! What `kubectl podlane explain` asks an agent, and what the agent answers.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
        }
    }
}

/// The first packet of a connection, as it reaches a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: SocketAddr,
    pub protocol: Protocol,
}

/// What an agent is asked about.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    #[serde(flatten)]
    pub packet: Packet,
    /// The client is taken to have just found its server by these names: the one it asked for, and its aliases.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
}

/// What a trusted resolver says of a host name.
#[derive(Clone, Serialize, Deserialize)]
pub struct Resolution {
    pub resolver: IpAddr,
    /// As in [`Trial`].
    pub names: Vec<String>,
    pub addresses: Vec<IpAddr>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Prediction {
    /// For each packet that was asked about, the ways that it could take through the node.
    pub passages: Vec<Vec<Passage>>,
    /// The security groups of each ENI that the passages name.
    pub groups: BTreeMap<String, Vec<SecurityGroup>>,
    /// Why those are not known.
    pub groups_error: Option<String>,
    /// The node of each address in the cluster that a packet leaves for.
    pub nodes: BTreeMap<IpAddr, String>,
    /// Whether Nitro encrypts the node's traffic with other such nodes, if that is known.
    #[serde(default)]
    pub encrypts: Option<bool>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Passage {
    pub steps: Vec<Step>,
    /// The ENI that a packet from another host comes in by.
    pub entered_by: Option<String>,
    pub end: End,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    pub topic: String,
    pub text: String,
}

impl Step {
    pub fn new(topic: &str, text: impl Into<String>) -> Self {
        Self { topic: topic.to_owned(), text: text.into() }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum End {
    /// `hairpin_enis` has the ENIs between which strict security groups send it through the VPC.
    Delivered {
        packet: Packet,
        hairpin_enis: Option<[String; 2]>,
    },
    /// `eni` is absent if no security group applies.
    Leaves {
        packet: Packet,
        eni: Option<String>,
    },
    Refused,
    Dropped,
    /// It leaves the node, and the routes that decide its fate cannot be read.
    Unknown,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SecurityGroup {
    pub id: String,
    pub ingress: Vec<GroupRule>,
    pub egress: Vec<GroupRule>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GroupRule {
    /// Absent if any will do.
    pub protocol: Option<u8>,
    pub ports: RangeInclusive<u16>,
    pub ranges: Vec<IpNet>,
    pub groups: Vec<String>,
    pub has_prefix_list: bool,
}
