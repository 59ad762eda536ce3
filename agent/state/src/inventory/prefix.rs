//! The node's IPv6 prefix as a source of addresses.

use podlane_ipam::{ImdsListing, Key, Millis, Prefix};

use super::source::{AddressSource, Ec2Answer, Ec2Call, Offer, Shortfall};
use crate::pod::Pods;

pub(super) struct Ipv6Prefix(pub Prefix);

impl AddressSource for Ipv6Prefix {
    fn offer(&mut self, _: &Key, pods: &Pods, _: Millis) -> Result<Offer, Shortfall> {
        let picked = self.0.pick(|address| pods.has_address(address.into()));
        Ok(Offer { address: picked.map_err(Shortfall::Wait)?.into(), eni: None })
    }

    fn can_serve(&self, _: Millis) -> bool {
        !self.0.prefixes().is_empty()
    }

    fn plan(&mut self, now: Millis) -> Option<Ec2Call> {
        self.0.plan(now).map(Ec2Call::Prefix)
    }

    fn complete(&mut self, answer: Ec2Answer, now: Millis) {
        if let Ec2Answer::Prefix(call, outcome) = answer {
            self.0.complete(call, outcome, now);
        }
    }

    fn schedule_describe(&mut self, now: Millis) {
        self.0.schedule_describe(now);
    }

    fn compare_with_imds(&mut self, listing: &ImdsListing, now: Millis) {
        self.0.compare_with_imds(listing, now);
    }

    fn next_wake(&self, now: Millis) -> Option<Millis> {
        // A call that is overdue is being held back, and is not worth waking for.
        self.0.next_wake().filter(|&at| at > now)
    }

    fn take_changed(&mut self) -> bool {
        self.0.take_changed()
    }
}
