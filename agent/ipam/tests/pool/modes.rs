//! Secondary addresses, prefixes, custom networking, discovered subnets and other people's ENIs.

use podlane_ipam::{Cause, Limit, Placement, Policy, SubnetId, capacity::Mode, tags};

use crate::{
    ec2::Ec2,
    simulated_node::{MINUTE, SECOND, SimulatedNode, warm_ips},
};

fn main_subnet() -> SubnetId {
    "subnet-main".parse().unwrap()
}

/// Lets the rest of the VPC take the main subnet's free addresses that `pick` picks.
pub fn occupy(ec2: &mut Ec2, pick: impl Fn(usize, u32) -> bool) {
    let free = ec2.free(&main_subnet()).enumerate();
    let taken = free.filter(|&(n, address)| pick(n, address.to_bits())).map(|(_, address)| address);
    ec2.subnets.get_mut(&main_subnet()).unwrap().foreign.extend(taken);
}

pub fn vacate(ec2: &mut Ec2) {
    ec2.subnets.get_mut(&main_subnet()).unwrap().foreign.clear();
}

fn with_prefixes(policy: Policy) -> Policy {
    Policy { prefix_delegation: true, ..policy }
}

fn custom(subnet: &str) -> Placement {
    Placement::Custom {
        subnets: vec![subnet.parse().unwrap()],
        security_groups: vec!["sg-pods".parse().unwrap()],
    }
}

/// The single addresses and the prefixes that EC2 has on the node.
fn kinds(node: &SimulatedNode) -> (usize, usize) {
    let blocks = || node.ec2.attached().flat_map(|eni| &eni.blocks);
    let singles = blocks().filter(|block| block.prefix_len() == 32).count();
    (singles, blocks().count() - singles)
}

#[test]
fn the_allocator_serves_exactly_what_the_calculator_says_in_every_mode() {
    for instance_type in ["t2.medium", "t3.micro", "t3.small", "p5.48xlarge"] {
        for choice in 0..32 {
            let on = |bit: u32| choice >> bit & 1 == 1;
            if instance_type == "p5.48xlarge" && on(0) && !on(3) {
                continue;
            }
            let mut ec2 = Ec2::launch(instance_type, "10.0.0.0/22");
            ec2.add_subnet("subnet-pods", "100.64.0.0/22", &[]);
            let mut policy = Policy {
                prefix_delegation: on(0),
                max_enis: on(2).then_some(2),
                max_ips: on(3).then_some(40),
                ..Policy::default()
            };
            if on(1) {
                policy.placement = custom("subnet-pods");
            }
            if on(4) {
                let foreign = ec2.add_eni(&[(tags::NO_MANAGE, "true")]).unwrap();
                ec2.attach(&foreign, 1).unwrap();
            }
            let mode = Mode { reserved_enis: on(4).into(), ..policy.mode() };
            let calculated = mode.addresses(&ec2.instance.limits);
            let mut node = SimulatedNode::on(ec2, policy);
            let room = node.pool.room(node.now);
            let cause = node.fill();
            let served = u32::try_from(node.pods.len()).unwrap();
            let context = format!("{instance_type} {mode:?}: {cause}");
            assert_eq!([served, room.pods, room.capacity], [calculated; 3], "{context}");
            assert!(matches!(cause, Cause::Limit(_)), "{context}");
        }
    }
}

#[test]
fn a_fragmented_subnet_gives_single_addresses_until_prefixes_are_free_again() {
    let mut ec2 = Ec2::launch("m5.large", "10.0.0.0/22");
    occupy(&mut ec2, |_, address| address % 16 == 9);
    let mut node = SimulatedNode::on(ec2, with_prefixes(warm_ips(2)));
    node.add(3).unwrap();
    node.run(MINUTE);
    assert_eq!(kinds(&node), (5, 0));
    vacate(&mut node.ec2);
    node.run(5 * MINUTE);
    node.add(1).unwrap();
    node.run(MINUTE);
    assert_eq!(kinds(&node), (4, 1));
}

#[test]
fn a_prefix_in_another_subnet_is_preferred_to_single_addresses() {
    let mut ec2 = Ec2::launch("m5.large", "10.0.0.0/22");
    ec2.add_subnet("subnet-more", "10.1.0.0/24", &[(tags::SUBNET_ROLE, "1")]);
    occupy(&mut ec2, |_, address| address % 16 == 9);
    let node = SimulatedNode::on(ec2, with_prefixes(warm_ips(2)));
    assert_eq!(kinds(&node), (0, 1));
}

#[test]
fn prefix_delegation_can_be_switched_while_pods_run() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(2));
    node.add(3).unwrap();
    node.pool.set_policy(with_prefixes(warm_ips(2)));
    node.run(MINUTE);
    assert_eq!(kinds(&node), (3, 1));
    node.add(1).unwrap();
    node.pool.set_policy(warm_ips(2));
    node.run(MINUTE);
    assert_eq!(kinds(&node), (3, 1));
    node.delete(4);
    node.run(2 * MINUTE);
    assert_eq!(kinds(&node), (2, 0));
}

#[test]
fn custom_networking_keeps_pods_off_the_primary_eni() {
    let mut ec2 = Ec2::launch("m5.large", "10.0.0.0/22");
    ec2.add_subnet("subnet-pods", "100.64.0.0/22", &[]);
    let mut node = SimulatedNode::on(ec2, warm_ips(2));
    node.pool.set_policy(Policy { placement: custom("subnet-pods"), ..warm_ips(2) });
    node.add(1).unwrap();
    node.run(MINUTE);
    assert!(node.ec2.pool().all(|address| address.octets()[0] == 100));
    let eni = node.ec2.attached().last().unwrap();
    assert_eq!(eni.security_groups[0].as_str(), "sg-pods");
}

#[test]
fn a_missing_eni_config_or_a_subnet_in_another_zone_names_itself() {
    let mut node = SimulatedNode::new(
        "m5.large",
        Policy { placement: Placement::AwaitingEniConfig, ..warm_ips(2) },
    );
    assert!(!node.pool.can_serve(node.now));
    assert_eq!(node.add(1), Err(Cause::Limit(Limit::NoEniConfig)));
    node.pool.set_policy(Policy { placement: custom("subnet-elsewhere"), ..warm_ips(2) });
    assert!(matches!(node.add(1), Err(Cause::Limit(Limit::NoSubnet { .. }))));
    assert_eq!(node.mutating_calls(), 0);
}

#[test]
fn discovery_takes_the_emptiest_subnet_that_is_offered_to_this_cluster() {
    let mut ec2 = Ec2::launch("t3.small", "10.0.0.0/24");
    let reserved = |cluster| format!("{}{cluster}", tags::SUBNET_CLUSTER);
    let offered = (tags::SUBNET_ROLE, "1");
    ec2.add_subnet("subnet-untagged", "10.1.0.0/18", &[]);
    ec2.add_subnet("subnet-withheld", "10.2.0.0/18", &[(tags::SUBNET_ROLE, "0")]);
    ec2.add_subnet("subnet-theirs", "10.3.0.0/18", &[offered, (&reserved("other"), "shared")]);
    ec2.add_subnet("subnet-ours", "10.4.0.0/20", &[offered, (&reserved("prod"), "shared")]);
    ec2.add_subnet("subnet-small", "10.5.0.0/23", &[offered]);
    let mut policy = warm_ips(0);
    policy.housekeeping.cluster_name = Some("prod".to_owned());
    let mut node = SimulatedNode::on(ec2, policy);
    node.add(4).unwrap();
    assert_eq!(node.newest().octets()[..2], [10, 4]);
}

#[test]
fn the_nodes_own_subnet_can_be_withheld() {
    let mut ec2 = Ec2::launch("t3.small", "10.0.0.0/24");
    ec2.add_subnet("subnet-main", "10.0.0.0/24", &[(tags::SUBNET_ROLE, "0")]);
    ec2.add_subnet("subnet-pods", "10.1.0.0/24", &[(tags::SUBNET_ROLE, "1")]);
    let mut node = SimulatedNode::on(ec2, Policy::default());
    node.fill();
    assert_eq!(node.pods.len(), 6);
    assert!(node.ec2.pool().all(|address| address.octets()[1] == 1));
}

#[test]
fn a_subnets_last_addresses_are_used_and_its_recovery_is_noticed() {
    let mut node = SimulatedNode::on(Ec2::launch("m5.4xlarge", "10.0.0.0/22"), Policy::default());
    occupy(&mut node.ec2, |n, _| n >= 5);
    let full = Limit::SubnetFull { subnets: vec![main_subnet()] };
    assert_eq!(node.add(20), Err(Cause::Limit(full.clone())));
    assert_eq!(node.pods.len(), 7);
    let room = node.pool.room(node.now);
    assert_eq!((room.pods, room.limit, room.capacity), (0, full, 232));
    vacate(&mut node.ec2);
    node.run(2 * MINUTE + SECOND);
    assert_eq!(node.pool.room(node.now).pods, 225);
}

#[test]
fn the_adaptive_pool_is_frugal_in_a_small_subnet() {
    let mut node = SimulatedNode::on(Ec2::launch("m5.large", "10.0.0.0/26"), Policy::default());
    node.add(17).unwrap();
    node.run(MINUTE);
    assert!(node.size() <= (3, 19), "{:?}", node.size());
}

#[test]
fn an_untagged_eni_carries_pods_only_if_asked_and_is_never_detached() {
    for (use_untagged_enis, capacity) in [(false, 6), (true, 9)] {
        let mut ec2 = Ec2::launch("t3.small", "10.0.0.0/24");
        let untagged = ec2.add_eni(&[]).unwrap();
        ec2.attach(&untagged, 1).unwrap();
        let mut policy = warm_ips(0);
        policy.housekeeping.use_untagged_enis = use_untagged_enis;
        let mut node = SimulatedNode::on(ec2, policy);
        node.fill();
        assert_eq!(node.pods.len(), capacity);
        node.delete(capacity);
        node.run(2 * MINUTE);
        assert_eq!(node.size(), (2, 0));
        assert!(node.ec2.enis[&untagged].attachment.is_some());
    }
}

#[test]
fn an_idle_node_notices_that_others_have_drained_its_subnet() {
    let mut node = SimulatedNode::on(Ec2::launch("m5.large", "10.0.0.0/24"), Policy::default());
    assert_eq!(node.size(), (1, 2));
    occupy(&mut node.ec2, |_, _| true);
    node.run(40 * MINUTE);
    assert_eq!(node.size(), (1, 1));
}
