//! What others do in the account: unassigning addresses, filling subnets, and making branch ENIs.

use podlane_ipam::{Action, Api, ImdsListing, Profiles, tags};

use crate::{
    ec2::Ec2,
    simulated_node::{MINUTE, SECOND, SimulatedNode, warm_ips},
};

fn listing(node: &SimulatedNode) -> ImdsListing {
    let blocks =
        node.ec2.attached().flat_map(|eni| eni.blocks.iter().map(|&it| (eni.mac, it.into())));
    blocks.collect()
}

/// Runs for some time, during which IMDS always says the same. Returns how often the ENIs were described.
fn run_with_imds(node: &mut SimulatedNode, listing: &ImdsListing, seconds: u64) -> usize {
    node.calls.clear();
    for _ in 0..seconds / 5 {
        node.pool.compare_with_imds(listing, node.now);
        node.run(5 * SECOND);
    }
    node.calls.iter().filter(|(_, call)| *call == Action::DescribeEnis).count()
}

#[test]
fn an_address_that_vanishes_from_imds_goes_to_no_pod_even_while_ec2_is_silent() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(2));
    let before = listing(&node);
    assert_eq!(run_with_imds(&mut node, &before, 120), 0);
    let primary = node.ec2.instance.primary.clone();
    let taken = node.ec2.eni(&primary.id).unwrap().blocks.remove(0).addr();
    node.fail(Api::DescribeNetworkInterfaces, podlane_ipam::Failure::Throttled);
    let after = listing(&node);
    run_with_imds(&mut node, &after, 60);
    node.add(1).unwrap();
    assert!(node.newest() != taken && node.add(1).is_err());
}

#[test]
fn an_imds_that_wrongly_lacks_addresses_costs_a_few_calls_and_no_address() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(2));
    let (whole, held) = (listing(&node), node.ec2.pool().collect::<Vec<_>>());
    run_with_imds(&mut node, &whole, 10);
    let calls = run_with_imds(&mut node, &ImdsListing::new(), 60);
    // Two settle the doubt, and two follow the addresses that stand in meanwhile.
    assert!((1..=4).contains(&calls), "{:?}", node.calls);
    assert_eq!(run_with_imds(&mut node, &ImdsListing::new(), 120), 0);
    node.add(2).unwrap();
    assert!(held.iter().any(|address| node.pods.iter().any(|(_, it)| it == address)));
}

#[test]
fn a_node_with_only_its_reserve_left_finds_a_new_subnet_within_45_seconds() {
    for waited in (0..600).step_by(23) {
        let mut node = SimulatedNode::on(Ec2::launch("m5.large", "10.0.0.0/28"), warm_ips(2));
        (node.load.reserve, node.load.waiting_nodes) = (1, Some(50));
        while node.pool.room(node.now).pods > 1 {
            node.add(1).unwrap();
        }
        node.run(waited * SECOND);
        node.ec2.add_subnet("subnet-new", "10.0.1.0/24", &[(tags::SUBNET_ROLE, "1")]);
        node.run(45 * SECOND);
        assert!(node.pool.room(node.now).pods > 1, "after {waited} s");
    }
}

#[test]
fn the_sweep_spares_a_branch_that_has_not_joined_its_trunk_yet() {
    let mut ec2 = Ec2::launch("m5.large", "10.0.0.0/22");
    let branch = ec2.add_eni(&[(tags::INSTANCE, "i-1")]).unwrap();
    ec2.eni(&branch).unwrap().created_at = None;
    let mut node = SimulatedNode::on(ec2, warm_ips(0));
    node.run(90 * MINUTE);
    assert!(node.ec2.enis.contains_key(&branch));
}

#[test]
fn without_a_name_the_sweep_covers_the_one_cluster_that_the_instances_tags_name() {
    let owned = ("kubernetes.io/cluster/prod", "owned");
    for (of_instance, is_swept) in [
        (vec![owned], true),
        (vec![("eks:cluster-name", "prod"), owned], true),
        (vec![owned, ("kubernetes.io/cluster/test", "shared")], false),
        (vec![owned, ("eks:cluster-name", "test")], false),
        (vec![], false),
    ] {
        let mut ec2 = Ec2::launch("m5.large", "10.0.0.0/22");
        ec2.instance.tags =
            of_instance.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let leak = ec2.add_eni(&[(tags::INSTANCE, "i-2"), (tags::CLUSTER, "prod")]).unwrap();
        let own_leak = ec2.add_eni(&[(tags::INSTANCE, &ec2.instance.id.clone())]).unwrap();
        let policy = Profiles::default().select(&ec2.instance, None, None).unwrap().policy;
        let mut node = SimulatedNode::on(ec2, policy);
        node.add(12).unwrap();
        assert_eq!(!node.ec2.enis.contains_key(&leak), is_swept, "{of_instance:?}");
        assert!(!node.ec2.enis.contains_key(&own_leak), "{of_instance:?}");
        let new = node.ec2.attached().last().unwrap();
        assert_eq!(new.tags.contains_key(tags::CLUSTER), is_swept, "{of_instance:?}");
    }
}
