//! The one interface behind which every source of addresses stands.

use std::net::IpAddr;

use podlane_ipam::{
    Action, AddressTaken, Cause, EniId, ImdsListing, Key, Millis, NetworkName, Outcome, PrefixCall,
    PrefixOutcome,
};
use serde::{Deserialize, Serialize};

use crate::pod::{AddressOrigin, Carrier, Pods};

/// Names one of the node's IPv4 pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolId {
    /// The pool of the default network card, from which ordinary pods have their addresses.
    Main,
    /// The pool of a further network card.
    Card(u32),
    Network(NetworkName),
}

impl PoolId {
    /// A branch's addresses are EKS's VPC resource controller's, and from no pool.
    pub(super) fn of(carrier: &Carrier) -> Option<Self> {
        match carrier {
            Carrier::Shared => Some(Self::Main),
            Carrier::Card(card) => Some(Self::Card(*card)),
            Carrier::Network(name) => Some(Self::Network(*name)),
            Carrier::Branch(_) => None,
        }
    }

    pub fn card(self) -> Option<u32> {
        if let Self::Card(card) = self { Some(card) } else { None }
    }

    pub fn network(self) -> Option<NetworkName> {
        if let Self::Network(name) = self { Some(name) } else { None }
    }
}

/// Names one of the node's sources of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SourceId {
    Pool(PoolId),
    Ipv6Prefix,
    EgressRange,
}

impl SourceId {
    /// The source of an address that an interface on `carrier` has. A branch's own have none.
    pub fn of(carrier: &Carrier, address: IpAddr) -> Option<Self> {
        match AddressOrigin::of(address) {
            AddressOrigin::Ipv4Pool => PoolId::of(carrier).map(Self::Pool),
            AddressOrigin::Ipv6Prefix if carrier.network().is_some() => {
                PoolId::of(carrier).map(Self::Pool)
            }
            AddressOrigin::Ipv6Prefix => carrier.is_shared().then_some(Self::Ipv6Prefix),
            AddressOrigin::EgressRange => Some(Self::EgressRange),
        }
    }
}

/// An address that a source would give, and has not given yet.
pub(super) struct Offer {
    pub address: IpAddr,
    /// The ENI that has it, if the source has several.
    pub eni: Option<EniId>,
}

/// Why an interface gets no addresses now.
#[derive(Debug)]
pub enum Shortfall {
    /// Ask again after the next event.
    Wait(Cause),
    Refuse(Cause),
}

/// A call to EC2, on behalf of one source of addresses.
pub enum Ec2Call {
    Pool(PoolId, Action),
    Prefix(PrefixCall),
}

/// An [`Ec2Call`] with its outcome.
pub enum Ec2Answer {
    Pool(PoolId, Action, Outcome),
    Prefix(PrefixCall, PrefixOutcome),
}

impl Ec2Answer {
    pub(super) fn source(&self) -> SourceId {
        match self {
            Self::Pool(pool, ..) => SourceId::Pool(*pool),
            Self::Prefix(..) => SourceId::Ipv6Prefix,
        }
    }
}

/// Gives pods addresses, and plans the calls to EC2 that it needs for that.
///
/// An interface gets all its addresses or none, so each of its sources makes an offer before any offer
/// is accepted. The defaults suit a source that keeps no record of pods and needs nothing from EC2.
pub(super) trait AddressSource {
    /// The address that `key` would get now. `pods` are those that have addresses already.
    fn offer(&mut self, key: &Key, pods: &Pods, now: Millis) -> Result<Offer, Shortfall>;

    /// Gives `key` the address that has just been offered.
    fn accept(&mut self, _key: &Key, _offer: Offer, _now: Millis) {}

    /// Records an address that a running pod already has.
    fn adopt(&mut self, _key: &Key, _address: IpAddr, _now: Millis) -> Result<(), AddressTaken> {
        Ok(())
    }

    /// Takes back the address of `key`, if it has one from here.
    fn release(&mut self, _key: &Key, _now: Millis) {}

    /// Whether an ADD can succeed, as far as this source goes.
    fn can_serve(&self, _now: Millis) -> bool {
        true
    }

    /// The call to start now, once the ledger is saved. Each source has at most one in flight.
    fn plan(&mut self, _now: Millis) -> Option<Ec2Call> {
        None
    }

    /// Takes the answer to the call that was planned last.
    fn complete(&mut self, _answer: Ec2Answer, _now: Millis) {}

    /// Has EC2 asked again, because somebody else has changed the instance's ENIs.
    fn schedule_describe(&mut self, _now: Millis) {}

    /// Takes what IMDS lists of the ENIs' addresses.
    fn compare_with_imds(&mut self, _listing: &ImdsListing, _now: Millis) {}

    /// The next moment after `now` at which an offer or a plan may differ without any event.
    fn next_wake(&self, _now: Millis) -> Option<Millis> {
        None
    }

    /// Whether its part of the ledger has changed since the last call.
    fn take_changed(&mut self) -> bool {
        false
    }
}
