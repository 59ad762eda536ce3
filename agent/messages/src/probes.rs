//! What `kubectl podlane connectivity` asks an agent, and what the agent answers.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// Where a node can send probes from, and receive them.
#[derive(Serialize, Deserialize)]
pub struct ProbeSources {
    pub sources: Vec<ProbeSource>,
    /// How many pods' interfaces the node has.
    #[serde(default)]
    pub pods: usize,
    /// A rule of the node's firewall that could apply to pods.
    pub firewall_rule: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ProbeSource {
    pub address: IpAddr,
    pub eni: String,
    /// Absent for the node itself.
    pub pod: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Probe {
    pub from: IpAddr,
    pub target: ProbeTarget,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProbeTarget {
    /// Echo requests, small ones and the largest that podlane lets a pod send there.
    Ping(IpAddr),
    Tcp(SocketAddr),
    Dns(SocketAddr),
}

impl ProbeTarget {
    pub fn address(self) -> IpAddr {
        match self {
            Self::Ping(address) => address,
            Self::Tcp(address) | Self::Dns(address) => address.ip(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ProbeReply {
    Answered,
    Refused,
    Silent,
    /// Network policy does not allow it.
    Denied,
    /// Packets larger than `largest` vanish, although podlane sends up to `assumed` bytes.
    BlackHole {
        largest: u16,
        assumed: u16,
    },
    NotSent(String),
}
