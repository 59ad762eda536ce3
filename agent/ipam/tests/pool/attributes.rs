//! ENIs' tags and security groups, and the mode in which nothing in EC2 is changed.

use podlane_ipam::{Action, Amount, Api, Failure, Placement, Policy, SecurityGroupId, tags};

use crate::{
    ec2::Ec2,
    simulated_node::{MINUTE, SECOND, SimulatedNode, start, warm_ips},
};

fn in_cluster(spare: u32) -> Policy {
    let mut policy = warm_ips(spare);
    policy.housekeeping.cluster_name = Some("prod".into());
    policy
}

fn groups(names: &[&str]) -> Vec<SecurityGroupId> {
    names.iter().map(|name| name.parse().unwrap()).collect()
}

#[test]
fn the_primary_is_tagged_before_it_is_asked_for_addresses_and_only_once() {
    let mut node = SimulatedNode::new("t3.small", in_cluster(4));
    let mut changes = node.calls.iter().map(|(_, action)| action.api()).filter(|api| api.mutates());
    assert_eq!(changes.next(), Some(Api::CreateTags));
    node.restart();
    node.run(60 * MINUTE);
    assert_eq!(node.calls.iter().filter(|(_, action)| action.api() == Api::CreateTags).count(), 1);
    assert_eq!(node.size(), (2, 4));
    for eni in node.ec2.attached() {
        assert_eq!(
            [&eni.tags[tags::CLUSTER], &eni.tags["eks:eni:owner"]],
            ["prod", "amazon-vpc-cni"]
        );
    }
}

#[test]
fn a_role_that_may_not_tag_still_gets_addresses() {
    let mut node = SimulatedNode::new("t3.small", warm_ips(0));
    node.fail(Api::CreateTags, Failure::Denied("no".into()));
    node.pool.set_policy(in_cluster(0));
    node.add(3).unwrap();
}

#[test]
fn a_ledger_that_is_saved_during_a_tag_call_names_no_call_that_the_last_release_lacks() {
    let mut ec2 = Ec2::launch("t3.small", "10.0.0.0/22");
    let mut pool = podlane_ipam::Pool::new(None, ec2.instance.clone(), in_cluster(0), start(0, 1));
    loop {
        match pool.plan(0).unwrap() {
            Action::Tag { .. } => break,
            action => pool.complete(&action, ec2.apply(&action, 0), 0),
        }
    }
    assert!(serde_json::to_value(pool.ledger()).unwrap()["in_flight"].is_null());
}

#[test]
fn enis_follow_the_primarys_security_groups_unless_the_settings_name_theirs() {
    let own = Placement::Custom { subnets: Vec::new(), security_groups: groups(&["sg-pods"]) };
    for (placement, expected) in [(Policy::default().placement, "sg-new"), (own, "sg-pods")] {
        let mut node = SimulatedNode::new("t3.small", Policy { placement, ..warm_ips(4) });
        let primary = node.ec2.instance.primary.id.clone();
        node.ec2.eni(&primary).unwrap().security_groups = groups(&["sg-new"]);
        node.pool.schedule_describe(node.now);
        node.run(2 * SECOND);
        let secondary = node.ec2.attached().find(|eni| eni.id != primary).unwrap();
        assert_eq!(secondary.security_groups, groups(&[expected]));
    }
}

#[test]
fn without_provisioning_the_pool_is_what_others_have_attached() {
    let mut ec2 = Ec2::launch("m5.large", "10.0.0.0/22");
    let theirs = ec2.add_eni(&[]).unwrap();
    ec2.attach(&theirs, 1).unwrap();
    ec2.assign(&theirs, Amount::Addresses(3)).unwrap();
    ec2.add_eni(&[(tags::INSTANCE, "i-1")]).unwrap();
    let mut policy = in_cluster(0);
    policy.housekeeping.provisions = false;
    let mut node = SimulatedNode::on(ec2, policy);
    assert!(node.fill().to_string().contains("the node has 3 pod addresses"));
    node.delete(3);
    node.run(120 * MINUTE);
    assert_eq!((node.mutating_calls(), node.pool.room(node.now).pods), (0, 3));
}
