//! Egress addresses, from which a pod opens connections in the family that it has no address of.

use std::net::IpAddr;

use podlane_abi::IpFamily;
use podlane_ipam::{Cause, Key, Limit, Millis, capacity::IPV6_PODS};

use super::source::{AddressSource, Offer, Shortfall};
use crate::pod::{Pods, egress_range};

/// Gives out its addresses in turn, so that each rests for as long as it can.
pub(super) struct EgressRange {
    family: IpFamily,
    last_given: Option<IpAddr>,
}

impl EgressRange {
    pub fn new(family: IpFamily) -> Self {
        Self { family, last_given: None }
    }
}

impl AddressSource for EgressRange {
    fn offer(&mut self, _: &Key, pods: &Pods, _: Millis) -> Result<Offer, Shortfall> {
        let range = egress_range(self.family);
        // The first two addresses of the range are its own and, under aws-node, the pods' gateway's.
        let usable = range.hosts().filter(|&address| address != range.network()).skip(1);
        let usable = usable.take(IPV6_PODS as usize);
        let later = usable.clone().filter(|&address| Some(address) > self.last_given);
        let free = later.chain(usable).find(|&address| !pods.has_address(address));
        free.map(|address| Offer { address, eni: None })
            .ok_or(Shortfall::Refuse(Cause::Limit(Limit::Ipv6Pods { pods: IPV6_PODS })))
    }

    fn accept(&mut self, _: &Key, offer: Offer, _: Millis) {
        self.last_given = Some(offer.address);
    }
}
