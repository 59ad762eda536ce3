//! Nodes that wait for a full subnet: how many calls they make, and how soon they find a new one.

use std::{cmp::Reverse, collections::BinaryHeap};

use podlane_ipam::{Answer, Failure, Key, Load, Millis, Policy, Pool, Start, tags};
use serde::Serialize;

use crate::{MINUTE, SECOND, account::Account, ec2::Ec2};

/// The calls are counted between these, and then the subnet is added.
const SETTLED: Millis = 5 * MINUTE;
const SUBNET_ADDED: Millis = 25 * MINUTE;
/// Each kind of Describe call may be made this often in a second.
const BUDGET: u64 = 20;

#[derive(Serialize)]
pub struct Wait {
    pub nodes: u32,
    /// All Describe calls, as a share of the budget for one kind.
    pub describe_budget_percent: u64,
    /// From the new subnet until the last node has room.
    pub slowest_ms: Millis,
}

/// Each node has used up its subnet, apart from one address that it keeps for critical pods.
pub fn simulate(nodes: u32, seed: u64) -> Wait {
    let mut account = Account::new(seed, 2 * MINUTE);
    let load = Load { reserve: 1, waiting_nodes: Some(nodes), ..Load::default() };
    let launch = |_| {
        let ec2 = Ec2::launch("m5.large", "10.0.0.0/28");
        let start = Start { now: 0, unix_seconds: 3600, seed: account.rng.u64(..) };
        let mut pool = Pool::new(None, ec2.instance.clone(), Policy::default(), start);
        pool.set_load(load);
        (ec2, pool)
    };
    let mut fleet: Vec<_> = (0..nodes).map(launch).collect();
    let mut queue: BinaryHeap<_> = (0..fleet.len()).map(|index| Reverse((0, index))).collect();
    let (mut describes, mut slowest_ms) = (0, 0);
    while let Some(Reverse((now, index))) = queue.pop() {
        let (ec2, pool) = &mut fleet[index];
        pool.set_ready(ec2.attached().map(|eni| eni.id.clone()));
        if now >= SUBNET_ADDED {
            ec2.add_subnet("subnet-new", "10.0.1.0/24", &[(tags::SUBNET_ROLE, "1")]);
        }
        if now < SETTLED {
            fill(pool, now);
        }
        let wake = if let Some(action) = pool.plan(now) {
            describes +=
                u64::from((SETTLED..SUBNET_ADDED).contains(&now) && !action.api().mutates());
            let latency = account.call(action.api(), now);
            let outcome = latency.map_or(Err(Failure::Throttled), |_| ec2.apply(&action, now));
            let answered = now + latency.unwrap_or(50);
            pool.complete(&action, outcome, answered);
            answered
        } else {
            pool.next_wake(now)
        };
        if now >= SUBNET_ADDED && pool.room(now).pods > load.reserve {
            slowest_ms = slowest_ms.max(wake - SUBNET_ADDED);
        } else {
            queue.push(Reverse((wake, index)));
        }
    }
    let budget = BUDGET * (SUBNET_ADDED - SETTLED) / SECOND;
    Wait { nodes, describe_budget_percent: (100 * describes).div_ceil(budget), slowest_ms }
}

fn fill(pool: &mut Pool, now: Millis) {
    while let room = pool.room(now)
        && room.pods > 1
        && let Answer::Lease(_) = pool.allocate(&Key::new(room.used.to_string(), "eth0"), now)
    {}
}

#[test]
fn few_nodes_find_a_new_subnet_soon_and_many_keep_to_half_the_budget() {
    assert!(simulate(50, 1).slowest_ms <= 45 * SECOND);
    assert!((25..=50).contains(&simulate(1000, 1).describe_budget_percent));
}
