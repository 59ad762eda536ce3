//! How large the pool gets, and how many calls that takes.

use podlane_ipam::{
    Action, Answer, Api, Cause, Failure, Limit, Policy, PoolSettings, Profiles, Target,
    capacity::standard_max_pods,
};

use crate::{
    ec2::{Ec2, limits, rows},
    simulated_node::{Fault, MINUTE, SECOND, SimulatedNode, key, start, warm_ips},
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
            let mut node = SimulatedNode::on(ec2, policy);
            for _ in 0..pods / at_once {
                node.add(at_once).unwrap();
                node.run(SECOND);
            }
            node.run(5 * MINUTE);
            let expected = (row["enis"].parse().unwrap(), row["pool_addresses"].parse().unwrap());
            assert_eq!(node.size(), expected, "{row:?}, {at_once} at once");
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
    let mut node = SimulatedNode::new("m5.large", Policy::default());
    node.add(27).unwrap();
    let answer = node.pool.allocate(&key(99), node.now);
    assert!(matches!(answer, Answer::Refuse(Cause::Limit(Limit::Enis { addresses: 27, .. }))));
    node.delete(27);
    node.run(MINUTE);
    assert_eq!(node.ec2.enis.len(), 1);
    node.run(20 * MINUTE);
    assert_eq!(node.size(), (1, 2));
}

#[test]
fn a_full_node_waits_for_a_cooling_address() {
    let mut node = SimulatedNode::new("t3.micro", Policy::default());
    node.add(2).unwrap();
    let (deleted_at, address) = (node.now, node.pods[0].1);
    node.delete(1);
    node.add(1).unwrap();
    assert_eq!((node.newest(), node.now), (address, deleted_at + 30 * SECOND));
}

#[test]
fn the_address_that_has_rested_longest_is_reused_first() {
    let mut node = SimulatedNode::new("m5.large", Policy { minimum_ips: 3, ..warm_ips(0) });
    node.add(3).unwrap();
    node.pods.reverse();
    let order: Vec<_> = node.pods.iter().map(|&(_, address)| address).collect();
    for _ in 0..3 {
        node.delete(1);
        node.run(SECOND);
    }
    node.run(MINUTE);
    node.add(3).unwrap();
    assert_eq!(node.pods.iter().map(|&(_, address)| address).collect::<Vec<_>>(), order);
}

#[test]
fn an_on_demand_pool_returns_to_nothing() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(0));
    assert_eq!((node.size(), node.mutating_calls()), ((1, 0), 0));
    assert!(node.pool.can_serve(node.now));
    node.add(12).unwrap();
    assert_eq!(node.size(), (2, 12));
    node.delete(12);
    node.run(MINUTE);
    assert_eq!((node.size(), node.ec2.enis.len()), ((1, 0), 1));
}

#[test]
fn a_burst_is_served_in_few_calls() {
    let mut node = SimulatedNode::new("m5.4xlarge", warm_ips(2));
    node.calls.clear();
    node.add(100).unwrap();
    // One call fills the primary ENI. Each of three more ENIs takes three: create, attach, and set
    // to be deleted on termination.
    assert!(node.mutating_calls() <= 10, "{:?}", node.calls);
}

#[test]
fn a_throttled_pool_makes_the_most_of_the_call_that_gets_through() {
    let mut node = SimulatedNode::new("m5.large", Policy::default());
    node.faults.push((Api::AssignPrivateIpAddresses, Fault::Fail(Failure::Throttled), 1));
    node.add(3).unwrap();
    assert_eq!(node.size(), (1, 9));
}

fn just_launched(subnet: &str, policy: Policy) -> SimulatedNode {
    let mut ec2 = Ec2::launch("m5.large", subnet);
    ec2.instance.launched_at = Some(start(0, 0).unix_seconds);
    SimulatedNode::on(ec2, policy)
}

#[test]
fn a_new_node_has_addresses_ready_for_its_first_pods_and_then_gives_the_rest_back() {
    let mut node = just_launched("10.0.0.0/18", Policy::default());
    assert_eq!(node.size(), (2, 18));
    let (calls, before) = (node.mutating_calls(), node.now);
    node.restart();
    node.run(SECOND);
    node.add(3).unwrap();
    assert_eq!((node.mutating_calls(), node.now), (calls, before + SECOND));
    node.run(30 * MINUTE);
    assert_eq!(node.size(), (1, 5));
}

#[test]
fn a_new_node_takes_no_more_than_usual_from_a_small_subnet_or_under_a_fixed_target() {
    assert_eq!(just_launched("10.0.0.0/24", Policy::default()).size(), (1, 2));
    assert_eq!(just_launched("10.0.0.0/18", warm_ips(0)).size(), (1, 0));
}

#[test]
fn addresses_are_fetched_for_bound_pods_before_their_adds_arrive() {
    let mut node = SimulatedNode::new("m5.4xlarge", Policy::default());
    node.load.expected = 20;
    node.run(SECOND);
    let before = node.now;
    node.add(20).unwrap();
    assert_eq!(node.now, before);
}

#[test]
fn new_pods_go_to_the_primary_eni_so_that_the_others_drain() {
    let mut node = SimulatedNode::new("m5.large", Policy::default());
    node.add(12).unwrap();
    node.delete(9);
    node.run(40 * SECOND);
    for _ in 0..3 {
        node.add(1).unwrap();
        node.delete(1);
    }
    node.run(MINUTE);
    assert_eq!(node.ec2.enis.len(), 1);
}

#[test]
fn a_draining_node_returns_spare_addresses_but_detaches_nothing() {
    let mut node =
        SimulatedNode::new("m5.large", Policy { target: Target::WarmEnis(1), ..Policy::default() });
    node.add(10).unwrap();
    node.run(MINUTE);
    node.load.draining = true;
    node.delete(9);
    node.run(10 * MINUTE);
    assert_eq!(node.size(), (3, 1));
    assert!(!node.calls.iter().any(|(_, action)| matches!(action, Action::Detach { .. })));
    node.add(1).unwrap();
}

#[test]
fn the_pool_stops_growing_at_kubelets_limit() {
    let mut node =
        SimulatedNode::new("m5.large", Policy { target: Target::WarmEnis(1), ..Policy::default() });
    (node.load.kubelet_max_pods, node.load.host_network) = (Some(12), 2);
    node.add(10).unwrap();
    node.run(MINUTE);
    assert_eq!(node.size(), (2, 10));
    assert!(node.pool.room(node.now).kubelet_full);
}

#[test]
fn max_pods_counts_host_network_pods_and_lowering_it_takes_nothing_away() {
    let mut node =
        SimulatedNode::new("m5.large", Policy { max_pods: Some(12), ..Policy::default() });
    node.load.host_network = 3;
    assert_eq!(node.fill(), Cause::Limit(Limit::MaxPods { pods: 12, host_network: 3 }));
    assert_eq!(node.pods.len(), 9);
    node.pool.set_policy(Policy { max_pods: Some(5), ..Policy::default() });
    node.run(MINUTE);
    let room = node.pool.room(node.now);
    assert_eq!((room.pods, room.used, room.capacity, node.size().1), (0, 9, 2, 9));
}

#[test]
fn an_idle_node_makes_at_most_one_call_in_five_minutes() {
    for policy in [Policy::default(), warm_ips(0), warm_ips(40)] {
        let mut node = SimulatedNode::new("m5.large", policy);
        node.add(7).unwrap();
        node.run(20 * MINUTE);
        node.calls.clear();
        node.run(24 * 60 * MINUTE);
        assert!(node.calls.len() > 100, "it must keep looking at EC2");
        for pair in node.calls.windows(2) {
            assert!(pair[1].0 - pair[0].0 >= 5 * MINUTE, "{pair:?}");
        }
    }
}
