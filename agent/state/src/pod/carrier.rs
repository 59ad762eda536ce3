//! Which of the instance's ENIs carry an interface.

use std::fmt;

use ipnet::Ipv4Net;
use podlane_ipam::{EniId, Mac, NetworkName};
use serde::{Deserialize, Serialize};

/// Inside a pod, the interfaces on further network cards are named this, followed by 1, 2 and so on.
pub const CARD_INTERFACE: &str = "mNicIf";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Carrier {
    /// The ENIs that the node's pods share, on the default network card.
    #[default]
    Shared,
    /// A branch ENI of its own, with security groups of its own.
    Branch(Branch),
    /// The ENIs on this further network card.
    Card(u32),
    /// The ENIs that the node's pods of this network share.
    Network(NetworkName),
}

/// An ENI that is reached as a VLAN on the node's trunk ENI.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    /// Absent for an inherited pod that the API server no longer has.
    pub eni: Option<EniId>,
    pub mac: Mac,
    pub vlan: u8,
    /// Its groups also apply within the node, and outside the VPC.
    pub is_strict: bool,
    /// Its IPv4 address, with the length of its subnet's prefix. A veth's alias does not have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_subnet: Option<Ipv4Net>,
}

impl Carrier {
    pub fn is_shared(&self) -> bool {
        *self == Self::Shared
    }

    pub fn branch(&self) -> Option<&Branch> {
        if let Self::Branch(branch) = self { Some(branch) } else { None }
    }

    pub fn card(&self) -> Option<u32> {
        if let Self::Card(card) = self { Some(*card) } else { None }
    }

    pub fn network(&self) -> Option<NetworkName> {
        if let Self::Network(name) = self { Some(*name) } else { None }
    }

    /// Reads what [`fmt::Display`] writes.
    pub(super) fn parse(word: &str) -> Option<Self> {
        Some(match word.split(',').collect::<Vec<_>>()[..] {
            ["podlane"] => Self::Shared,
            ["podlane", "card", card] => Self::Card(card.parse().ok()?),
            ["podlane", "network", name] => Self::Network(name.parse().ok()?),
            ["podlane", mode @ ("strict" | "standard"), eni, mac, vlan] => Self::Branch(Branch {
                eni: eni.parse().ok(),
                mac: mac.parse().ok()?,
                vlan: vlan.parse().ok()?,
                is_strict: mode == "strict",
                in_subnet: None,
            }),
            _ => return None,
        })
    }
}

/// The first word of a veth's alias. A release that knows only the shared ENIs cannot read the
/// others, and so deletes the veth instead of running its pod without its groups.
impl fmt::Display for Carrier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shared => write!(formatter, "podlane"),
            Self::Card(card) => write!(formatter, "podlane,card,{card}"),
            Self::Network(name) => write!(formatter, "podlane,network,{name}"),
            Self::Branch(Branch { eni, mac, vlan, is_strict, .. }) => {
                let mode = if *is_strict { "strict" } else { "standard" };
                let eni = eni.as_ref().map(EniId::as_str).unwrap_or_default();
                write!(formatter, "podlane,{mode},{eni},{mac},{vlan}")
            }
        }
    }
}
