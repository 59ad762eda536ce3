//! An IPv4 pool as a source of addresses.

use std::net::IpAddr;

use podlane_ipam::{AddressTaken, Answer, ImdsListing, Key, Lease, Millis, Pool};

use super::source::{AddressSource, Ec2Answer, Ec2Call, Offer, PoolId, Shortfall};
use crate::pod::Pods;

pub(super) struct Ipv4Pool {
    pub id: PoolId,
    pub pool: Pool,
    pub activity: Activity,
}

/// When a pool calls EC2.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Activity {
    Always,
    /// Only while it has an ENI of its own, or a pod wants one.
    OnDemand,
    /// Never. `ipFamily` has changed to `ipv6`, and the pool only keeps the ENIs of earlier pods up.
    Retired,
}

impl Ipv4Pool {
    fn calls_ec2(&self) -> bool {
        match self.activity {
            Activity::Always => true,
            Activity::OnDemand => !self.pool.is_dormant(),
            Activity::Retired => false,
        }
    }
}

impl AddressSource for Ipv4Pool {
    fn offer(&mut self, key: &Key, _: &Pods, now: Millis) -> Result<Offer, Shortfall> {
        match self.pool.offer(key, now) {
            Answer::Lease(lease) => {
                Ok(Offer { address: lease.address.into(), eni: Some(lease.eni) })
            }
            Answer::Wait(cause) => Err(Shortfall::Wait(cause)),
            Answer::Refuse(cause) => Err(Shortfall::Refuse(cause)),
        }
    }

    fn accept(&mut self, key: &Key, offer: Offer, now: Millis) {
        if let Offer { address: IpAddr::V4(address), eni: Some(eni) } = offer {
            self.pool.accept(key, Lease { address, eni }, now);
        }
    }

    fn adopt(&mut self, key: &Key, address: IpAddr, now: Millis) -> Result<(), AddressTaken> {
        let IpAddr::V4(address) = address else { return Ok(()) };
        self.pool.adopt(key, address, now)
    }

    fn release(&mut self, key: &Key, now: Millis) {
        self.pool.release(key, now);
    }

    fn can_serve(&self, now: Millis) -> bool {
        self.pool.can_serve(now)
    }

    fn plan(&mut self, now: Millis) -> Option<Ec2Call> {
        let action = self.calls_ec2().then(|| self.pool.plan(now))??;
        Some(Ec2Call::Pool(self.id, action))
    }

    fn complete(&mut self, answer: Ec2Answer, now: Millis) {
        if let Ec2Answer::Pool(_, action, outcome) = answer {
            self.pool.complete(&action, outcome, now);
        }
    }

    fn schedule_describe(&mut self, now: Millis) {
        self.pool.schedule_describe(now);
    }

    fn compare_with_imds(&mut self, listing: &ImdsListing, now: Millis) {
        self.pool.compare_with_imds(listing, now);
    }

    fn next_wake(&self, now: Millis) -> Option<Millis> {
        self.calls_ec2().then(|| self.pool.next_wake(now))
    }

    fn take_changed(&mut self) -> bool {
        self.pool.take_changed()
    }
}
