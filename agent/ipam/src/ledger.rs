//! What the agent must remember across a crash.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use ipnet::{Ipv4AddrRange, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::{
    Action, Attachment, EnaExpress, EniId, Key, Mac, Millis, NewEni, SecurityGroupId, SubnetId,
    TrackingTimeouts, capacity::PREFIX_LENGTH, history::History,
};

/// One pool's ENIs, addresses and unfinished EC2 work. The caller stores it, and versions the format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub(crate) instance_id: String,
    pub(crate) enis: BTreeMap<EniId, Eni>,
    /// Keyed by address, so that no address can be held twice.
    pub(crate) allocations: BTreeMap<Ipv4Addr, Allocation>,
    /// When each address that a pod has left ends, or ended, its cooldown.
    pub(crate) rested_at: BTreeMap<Ipv4Addr, Millis>,
    /// Until then, an address that is new to this ledger may have had a pod a moment ago.
    pub(crate) blind_until: Millis,
    /// The mutating call that was started last and has not reported back.
    pub(crate) in_flight: Option<Action>,
    /// A create call that may have worked, to be repeated with its token.
    pub(crate) unanswered_create: Option<NewEni>,
    /// Blocks given back lately, which a stale read must not revive.
    pub(crate) returned: BTreeMap<Ipv4Net, Returned>,
    /// ENIs deleted lately, which a stale read must not revive either.
    pub(crate) deleted: BTreeMap<EniId, Millis>,
    pub(crate) subnets: BTreeMap<SubnetId, Subnet>,
    pub(crate) history: History,
    /// The blocks that podlane itself asked EC2 for, or had before the last boot.
    #[serde(default)]
    pub(crate) requested: BTreeSet<Ipv4Net>,
    /// False in a ledger from a release that did not keep `requested`.
    #[serde(default)]
    pub(crate) knows_requested: bool,
    /// Secondary addresses that the node's operator uses. No pod gets one, and none is given back.
    #[serde(default)]
    pub(crate) reserved: BTreeSet<Ipv4Addr>,
}

/// One pod's hold on an address.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub key: Key,
    /// `None` for an adopted pod, until EC2 has said where its address is.
    pub eni: Option<EniId>,
    pub since: Millis,
}

/// An address and the ENI that carries it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lease {
    pub address: Ipv4Addr,
    pub eni: EniId,
}

/// Whose an ENI is, which decides what podlane may do to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    /// The instance's own. Takes addresses, and is never detached.
    Primary,
    /// Made for this instance by podlane, or by aws-node before it.
    Podlane,
    /// Attached by somebody else. Takes addresses only if the settings say so.
    Untagged,
    /// An Elastic Fabric Adapter that carries IP too. Takes addresses, and is never detached.
    Efa,
    /// A trunk, an adapter without IP, or marked as not to be managed. It only takes up a slot.
    Foreign,
}

/// An ENI that is attached to this instance, or on its way in or out.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Eni {
    pub id: EniId,
    pub mac: Mac,
    /// The ENI's own address, which no pod gets.
    pub address: Ipv4Addr,
    pub subnet_id: SubnetId,
    pub subnet: Ipv4Net,
    pub owner: Owner,
    pub(crate) security_groups: Vec<SecurityGroupId>,
    pub tracking: TrackingTimeouts,
    #[serde(default)]
    pub express: EnaExpress,
    /// Only a network's ENI has one here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6_prefix: Option<Ipv6Net>,
    pub(crate) stage: Stage,
    /// EC2's last description left it out.
    pub(crate) missing: bool,
    /// It was attached before this ledger knew of it.
    #[serde(default)]
    pub(crate) inherited: bool,
    pub(crate) blocks: BTreeMap<Ipv4Net, Block>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    Created {
        at: Millis,
    },
    Attached(Attachment),
    /// Withdrawn from the pool. The detach call has no definite outcome yet.
    Detaching(Attachment),
    /// To be deleted.
    Detached {
        at: Millis,
    },
}

/// The state of a single address or a prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Block {
    /// Confirmed by EC2.
    Held,
    /// Not to be used until a description made after `until` lists it.
    Quarantined { until: Millis },
    /// Withdrawn from the pool. The unassign call has no definite outcome yet.
    Releasing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Returned {
    pub at: Millis,
    /// An unassign call that got no answer may still take effect until then.
    pub unsafe_until: Millis,
}

/// What is known of a subnet in the node's zone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Subnet {
    /// EC2's last count, adjusted by what happened since. `None` if there has been none.
    pub free: Option<u32>,
    pub role: SubnetRole,
    /// Set from a failed request for a prefix until one works.
    pub fragmented: Option<Fragmented>,
    /// Only a network's pool keeps them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SubnetRole {
    #[default]
    Untagged,
    Offered,
    Withheld,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fragmented {
    pub since: Millis,
    pub retry_at: Millis,
}

impl Eni {
    pub(crate) fn attachment(&self) -> Option<&Attachment> {
        match &self.stage {
            Stage::Attached(attachment) | Stage::Detaching(attachment) => Some(attachment),
            Stage::Created { .. } | Stage::Detached { .. } => None,
        }
    }

    /// `None` unless the ENI is attached; always `Some` for those of [`Pool::links`](crate::Pool::links).
    pub fn device_index(&self) -> Option<u32> {
        self.attachment().map(|attachment| attachment.device_index)
    }

    pub fn gateway(&self) -> Ipv4Addr {
        router(self.subnet)
    }

    /// Its secondary addresses, as /32s, and its prefixes.
    pub fn blocks(&self) -> impl Iterator<Item = Ipv4Net> + '_ {
        self.blocks.keys().copied()
    }

    pub(crate) fn covers(&self, address: Ipv4Addr) -> bool {
        let prefix = Ipv4Net::new_assert(address, PREFIX_LENGTH).trunc();
        self.blocks.contains_key(&address.into()) || self.blocks.contains_key(&prefix)
    }
}

/// A subnet's router, at its second address.
pub fn router(subnet: Ipv4Net) -> Ipv4Addr {
    Ipv4Addr::from_bits(subnet.network().to_bits() + 1)
}

/// Every address of a block. A prefix has no network or broadcast address to skip.
pub(crate) fn addresses(block: Ipv4Net) -> Ipv4AddrRange {
    Ipv4AddrRange::new(block.network(), block.broadcast())
}

pub(crate) fn size(block: Ipv4Net) -> u32 {
    block.hostmask().to_bits().saturating_add(1)
}

impl Ledger {
    pub(crate) fn new(instance_id: String, blind_until: Millis) -> Self {
        Self {
            instance_id,
            enis: BTreeMap::new(),
            allocations: BTreeMap::new(),
            rested_at: BTreeMap::new(),
            blind_until,
            in_flight: None,
            unanswered_create: None,
            returned: BTreeMap::new(),
            deleted: BTreeMap::new(),
            subnets: BTreeMap::new(),
            history: History::default(),
            requested: BTreeSet::new(),
            knows_requested: true,
            reserved: BTreeSet::new(),
        }
    }

    /// The secondary addresses that the node's operator uses.
    pub fn reserved(&self) -> &BTreeSet<Ipv4Addr> {
        &self.reserved
    }

    pub fn allocation(&self, address: Ipv4Addr) -> Option<&Allocation> {
        self.allocations.get(&address)
    }

    /// Every pod's address and allocation, by address.
    pub fn allocations(&self) -> impl Iterator<Item = (Ipv4Addr, &Allocation)> {
        self.allocations.iter().map(|(&address, allocation)| (address, allocation))
    }

    pub fn get(&self, key: &Key) -> Option<(Ipv4Addr, &Allocation)> {
        self.allocations().find(|(_, allocation)| allocation.key == *key)
    }

    pub fn enis(&self) -> impl Iterator<Item = &Eni> {
        self.enis.values()
    }

    pub fn eni(&self, id: &EniId) -> Option<&Eni> {
        self.enis.get(id)
    }

    pub(crate) fn has_pods(&self, id: &EniId) -> bool {
        self.allocations.values().any(|allocation| allocation.eni.as_ref() == Some(id))
    }
}
