//! A node's readings of the VPC's subnets and routes, which share EC2's rate limits with the pools.

use podlane_ipam::{Api, Millis, Topology};

use crate::account::Account;

/// The first reading has all of these, and a later one on the same day only the first two.
const CALLS: [Api; 4] = [
    Api::DescribeSubnets,
    Api::DescribeRouteTables,
    Api::DescribeNatGateways,
    Api::DescribePrefixLists,
];

#[derive(Default)]
pub struct Reader {
    known: Topology,
    failures: u32,
    due: Millis,
}

impl Reader {
    /// Reads if that is due, and says when to call again.
    pub fn step(&mut self, now: Millis, account: &mut Account) -> Millis {
        if now >= self.due {
            let calls = if self.known.read_at.is_some() { &CALLS[..2] } else { &CALLS };
            if calls.iter().all(|&api| account.call(api, now).is_some()) {
                (self.known.read_at, self.failures) = (Some(now), 0);
            } else {
                self.failures += 1;
            }
            self.due = now + self.known.pause(self.failures, now, account.rng.u64(..));
        }
        self.due
    }
}

#[test]
fn a_thousand_nodes_that_start_at_once_soon_know_the_routes_and_then_call_seldom() {
    use crate::{MINUTE, SECOND};
    let (mut account, mut readers) =
        (Account::new(1, 0), (0..1000).map(|_| Reader::default()).collect::<Vec<_>>());
    let mut later_readings = 0;
    for now in (0..600 * MINUTE).step_by(usize::try_from(SECOND).unwrap()) {
        for reader in readers.iter_mut().filter(|reader| now >= reader.due) {
            later_readings += u32::from(reader.known.read_at.is_some());
            reader.step(now, &mut account);
            assert!(now < 10 * MINUTE || reader.failures == 0, "a node is throttled at {now} ms");
        }
    }
    assert!(readers.iter().all(|reader| reader.known.read_at.is_some()));
    assert!(later_readings < 1000 * 10, "{later_readings} readings in ten hours");
}
