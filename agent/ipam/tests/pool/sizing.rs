//! How large the pool gets, and how many calls that takes.

use podlane_ipam::{
    Action, Answer, Api, Cause, Failure, Limit, Policy, PoolSettings, Profiles, Target,
    capacity::standard_max_pods,
};

use crate::{
    ec2::{Ec2, limits, rows},
    rig::{Fault, MINUTE, Rig, SECOND, key, warm_ips},
};

#[test]
fn fixed_targets_settle_where_aws_node_does() {
    for row in rows(include_str!("../data/warm-pool.csv")) {
        let pool = PoolSettings {
            prefix_delegation: row["prefix_delegation"].parse().ok(),
            warm_enis: row["warm_eni_target"].parse().ok(),
            warm_prefixes: row["warm_prefix_target"].parse().ok(),
            warm_ips: row["warm_ip_target"].parse().ok(),
            minimum_ips: row["minimum_ip_target"].parse().ok(),
            ..PoolSettings::default()
        };
        let pods: u32 = row["pods"].parse().unwrap();
        for at_once in [1, pods.max(1)] {
            let ec2 = Ec2::launch(row["type"], "10.0.0.0/18");
            let profiles = Profiles { pool: pool.clone(), ..Profiles::default() };
            let policy = profiles.select(&ec2.instance, None, None).unwrap().policy;
            let mut rig = Rig::on(ec2, policy);
            for _ in 0..pods / at_once {
                rig.add(at_once).unwrap();
                rig.run(SECOND);
            }
            rig.run(5 * MINUTE);
            let expected = (row["enis"].parse().unwrap(), row["pool_addresses"].parse().unwrap());
            assert_eq!(rig.size(), expected, "{row:?}, {at_once} at once");
        }
    }
}

#[test]
fn the_standard_figure_is_the_one_that_aws_publishes() {
    for row in rows(include_str!("../data/instance-limits.csv")) {
        let figure = standard_max_pods(&limits(row["type"]));
        assert_eq!(figure.to_string(), row["standard_max_pods"], "{row:?}");
    }
}

#[test]
fn a_full_node_refuses_at_once_and_gives_its_enis_back_when_emptied() {
    let mut rig = Rig::new("m5.large", Policy::default());
    rig.add(27).unwrap();
    let answer = rig.pool.allocate(&key(99), (), rig.now);
    assert!(matches!(answer, Answer::Refuse(Cause::Limit(Limit::Enis { addresses: 27, .. }))));
    rig.delete(27);
    rig.run(MINUTE);
    assert_eq!(rig.ec2.enis.len(), 1);
    rig.run(20 * MINUTE);
    assert_eq!(rig.size(), (1, 2));
}

#[test]
fn a_full_node_waits_for_a_cooling_address() {
    let mut rig = Rig::new("t3.micro", Policy::default());
    rig.add(2).unwrap();
    let (deleted_at, address) = (rig.now, rig.pods[0].1);
    rig.delete(1);
    rig.add(1).unwrap();
    assert_eq!((rig.newest(), rig.now), (address, deleted_at + 30 * SECOND));
}

#[test]
fn the_address_that_has_rested_longest_is_reused_first() {
    let mut rig = Rig::new("m5.large", Policy { minimum_ips: 3, ..warm_ips(0) });
    rig.add(3).unwrap();
    rig.pods.reverse();
    let order: Vec<_> = rig.pods.iter().map(|&(_, address)| address).collect();
    for _ in 0..3 {
        rig.delete(1);
        rig.run(SECOND);
    }
    rig.run(MINUTE);
    rig.add(3).unwrap();
    assert_eq!(rig.pods.iter().map(|&(_, address)| address).collect::<Vec<_>>(), order);
}

#[test]
fn an_on_demand_pool_returns_to_nothing() {
    let mut rig = Rig::new("m5.large", warm_ips(0));
    assert_eq!((rig.size(), rig.mutating_calls()), ((1, 0), 0));
    assert!(rig.pool.can_serve(rig.now));
    rig.add(12).unwrap();
    assert_eq!(rig.size(), (2, 12));
    rig.delete(12);
    rig.run(MINUTE);
    assert_eq!((rig.size(), rig.ec2.enis.len()), ((1, 0), 1));
}

#[test]
fn a_burst_is_served_in_few_calls() {
    let mut rig = Rig::new("m5.4xlarge", warm_ips(2));
    rig.calls.clear();
    rig.add(100).unwrap();
    // One assign fills the primary ENI, and each of three more is created, attached and tied.
    assert!(rig.mutating_calls() <= 10, "{:?}", rig.calls);
}

#[test]
fn a_throttled_pool_makes_the_most_of_the_call_that_gets_through() {
    let mut rig = Rig::new("m5.large", Policy::default());
    rig.faults.push((Api::AssignPrivateIpAddresses, Fault::Fail(Failure::Throttled), 1));
    rig.add(3).unwrap();
    assert_eq!(rig.size(), (1, 9));
}

#[test]
fn addresses_are_fetched_for_bound_pods_before_their_adds_arrive() {
    let mut rig = Rig::new("m5.4xlarge", Policy::default());
    rig.load.expected = 20;
    rig.run(SECOND);
    let before = rig.now;
    rig.add(20).unwrap();
    assert_eq!(rig.now, before);
}

#[test]
fn new_pods_go_to_the_primary_eni_so_that_the_others_drain() {
    let mut rig = Rig::new("m5.large", Policy::default());
    rig.add(12).unwrap();
    rig.delete(9);
    rig.run(40 * SECOND);
    for _ in 0..3 {
        rig.add(1).unwrap();
        rig.delete(1);
    }
    rig.run(MINUTE);
    assert_eq!(rig.ec2.enis.len(), 1);
}

#[test]
fn a_draining_node_returns_spare_addresses_but_detaches_nothing() {
    let mut rig = Rig::new("m5.large", Policy { target: Target::WarmEnis(1), ..Policy::default() });
    rig.add(10).unwrap();
    rig.run(MINUTE);
    rig.load.draining = true;
    rig.delete(9);
    rig.run(10 * MINUTE);
    assert_eq!(rig.size(), (3, 1));
    assert!(!rig.calls.iter().any(|(_, action)| matches!(action, Action::Detach { .. })));
    rig.add(1).unwrap();
}

#[test]
fn the_pool_stops_growing_at_kubelets_limit() {
    let mut rig = Rig::new("m5.large", Policy { target: Target::WarmEnis(1), ..Policy::default() });
    (rig.load.kubelet_max_pods, rig.load.host_network) = (Some(12), 2);
    rig.add(10).unwrap();
    rig.run(MINUTE);
    assert_eq!(rig.size(), (2, 10));
    assert!(rig.pool.room(rig.now).kubelet_full);
}

#[test]
fn max_pods_counts_host_network_pods_and_lowering_it_takes_nothing_away() {
    let mut rig = Rig::new("m5.large", Policy { max_pods: Some(12), ..Policy::default() });
    rig.load.host_network = 3;
    assert_eq!(rig.fill(), Cause::Limit(Limit::MaxPods { pods: 12, host_network: 3 }));
    assert_eq!(rig.pods.len(), 9);
    rig.pool.set_policy(Policy { max_pods: Some(5), ..Policy::default() });
    rig.run(MINUTE);
    let room = rig.pool.room(rig.now);
    assert_eq!((room.pods, room.used, room.capacity, rig.size().1), (0, 9, 2, 9));
}

#[test]
fn an_idle_node_makes_at_most_one_call_in_five_minutes() {
    for policy in [Policy::default(), warm_ips(0), warm_ips(40)] {
        let mut rig = Rig::new("m5.large", policy);
        rig.add(7).unwrap();
        rig.run(20 * MINUTE);
        rig.calls.clear();
        rig.run(24 * 60 * MINUTE);
        assert!(rig.calls.len() > 100, "it must keep looking at EC2");
        for pair in rig.calls.windows(2) {
            assert!(pair[1].0 - pair[0].0 >= 5 * MINUTE, "{pair:?}");
        }
    }
}
