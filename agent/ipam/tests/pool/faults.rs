//! Failed calls, restarts, leaks and changes from outside.

use podlane_ipam::{Action, Amount, Answer, Api, Cause, Failure, Policy, Pool, tags};

use crate::{
    ec2::Ec2,
    simulated_node::{Fault, MINUTE, SECOND, SimulatedNode, UNIX_AT_BOOT, key, start, warm_ips},
};

#[test]
fn each_failure_of_ec2_names_itself_and_passes() {
    let api = Api::AssignPrivateIpAddresses;
    for (failure, reason) in [
        (Failure::Throttled, "Ec2Throttled"),
        (Failure::Denied("no".into()), "IamDenied"),
        (Failure::Unreachable("timeout".into()), "Ec2Unreachable"),
        (Failure::Credentials("expired".into()), "CredentialsFailed"),
        (Failure::Rejected("no".into()), "Ec2Rejected"),
        (Failure::SubnetFull, "SubnetFull"),
        (Failure::LedgerNotSaved("no space".into()), "LedgerNotSaved"),
    ] {
        let mut node = SimulatedNode::new("m5.large", warm_ips(0));
        node.fail(Api::CreateNetworkInterface, failure.clone());
        node.fail(api, failure);
        assert_eq!(node.add(1).unwrap_err().reason().to_string(), reason);
        assert!(node.calls.len() < 70, "{reason}: {} calls", node.calls.len());
        node.faults.clear();
        node.run(5 * SECOND);
        node.add(1).unwrap();
    }
}

#[test]
fn a_denial_is_reported_without_waiting_and_names_the_action() {
    let mut node = SimulatedNode::new("t3.micro", warm_ips(0));
    node.fail(Api::AttachNetworkInterface, Failure::Denied("no".into()));
    let before = node.now;
    let cause = node.fill();
    assert!(cause.to_string().contains("ec2:AttachNetworkInterface"), "{cause}");
    assert!(node.now < before + SECOND);
}

#[test]
fn a_lost_reply_neither_doubles_nor_leaks_anything() {
    for api in
        [Api::AssignPrivateIpAddresses, Api::CreateNetworkInterface, Api::AttachNetworkInterface]
    {
        let mut node = SimulatedNode::new("m5.large", warm_ips(0));
        node.faults.push((api, Fault::LoseReply, 1));
        node.add(12).unwrap();
        assert_eq!((node.size(), node.ec2.enis.len()), ((2, 12), 2), "{api}");
    }
}

#[test]
fn a_denied_release_leaves_the_addresses_usable() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(0));
    node.fail(Api::UnassignPrivateIpAddresses, Failure::Denied("no".into()));
    node.fail(Api::DetachNetworkInterface, Failure::Denied("no".into()));
    node.add(27).unwrap();
    node.delete(27);
    node.run(5 * MINUTE);
    node.add(27).unwrap();
}

#[test]
fn a_restart_makes_no_mutating_call_and_keeps_the_cooldown() {
    let mut node = SimulatedNode::new("m5.large", Policy::default());
    node.add(12).unwrap();
    node.run(MINUTE);
    let cooling = node.pods[0].1;
    node.delete(1);
    node.calls.clear();
    node.restart();
    node.run(10 * SECOND);
    assert_eq!(node.mutating_calls(), 0);
    node.add(10).unwrap();
    assert!(node.pods.iter().all(|&(_, address)| address != cooling));
}

#[test]
fn an_address_taken_back_while_the_agent_was_down_is_not_handed_out() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(2));
    let primary = node.ec2.instance.primary.clone();
    let taken = node.ec2.eni(&primary.id).unwrap().blocks.remove(0).addr();
    node.ec2.subnets.get_mut(&primary.subnet_id).unwrap().foreign.insert(taken);
    node.restart();
    node.add(9).unwrap();
    assert!(node.pods.iter().all(|&(_, address)| address != taken));
}

#[test]
fn with_ec2_down_a_restarted_pool_serves_what_it_holds() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(2));
    node.fail(Api::DescribeNetworkInterfaces, Failure::Unreachable("refused".into()));
    node.restart();
    node.add(2).unwrap();
    assert!(matches!(node.add(1), Err(Cause::Unreachable { .. })));
}

#[test]
fn without_a_ledger_running_pods_are_kept_and_other_addresses_cool_first() {
    let mut node = SimulatedNode::new("t3.small", warm_ips(0));
    node.add(9).unwrap();
    let (deleted_at, address) = (node.now, node.pods[0].1);
    node.delete(1);
    node.restart_from(None);
    node.add(1).unwrap();
    assert_eq!(node.newest(), address);
    assert!(node.now >= deleted_at + 30 * SECOND);
    assert!(node.pool.ledger().allocations().all(|(_, allocation)| allocation.eni.is_some()));
}

#[test]
fn repeated_adds_and_dels_change_nothing() {
    let mut node = SimulatedNode::new("t3.micro", warm_ips(0));
    node.add(1).unwrap();
    let again = node.pool.allocate(&key(0), node.now);
    assert!(matches!(again, Answer::Lease(lease) if lease.address == node.newest()));
    node.delete(1);
    node.add(2).unwrap();
    assert!(node.pool.release(&key(0), node.now).is_none());
    assert_eq!(node.pool.ledger().allocations().count(), 2);
    assert!(node.pool.adopt(&key(7), node.newest(), node.now).is_err());
}

#[test]
fn ownership_is_listed_when_ec2_has_answered_and_not_for_an_add() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(2));
    let before = node.pool.take_ownership().unwrap();
    assert!(matches!(node.pool.allocate(&key(0), node.now), Answer::Lease(_)));
    assert_eq!(node.pool.take_ownership(), None);
    node.run(MINUTE);
    assert_ne!(node.pool.take_ownership().unwrap(), before);
}

#[test]
fn an_auxiliary_pool_leaves_the_primary_enis_addresses_and_the_sweeps_to_the_main_one() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(2));
    let (instance, of_main) = (node.ec2.instance.clone(), node.ec2.pool().collect::<Vec<_>>());
    let policy = node.pool.policy().for_other_card();
    node.pool = Pool::auxiliary(None, instance, policy, start(node.now, 2));
    node.calls.clear();
    node.add(1).unwrap();
    node.run(180 * MINUTE);
    assert!(!of_main.contains(&node.newest()));
    assert_eq!(node.pool.summary(node.now).total, 1);
    assert_eq!(node.size(), (2, 3));
    assert!(!node.calls.iter().any(|(_, call)| matches!(call, Action::FindStrays { .. })));
}

#[test]
fn the_sweep_deletes_only_old_leaks_of_this_cluster_or_instance() {
    for cluster in [Some("prod"), None] {
        let mut ec2 = Ec2::launch("m5.large", "10.0.0.0/22");
        let (other, prod) = ((tags::INSTANCE, "i-2"), (tags::CLUSTER, "prod"));
        let own = ec2.add_eni(&[(tags::INSTANCE, "i-1")]).unwrap();
        let abandoned = ec2.add_eni(&[other, prod]).unwrap();
        let young = ec2.add_eni(&[other, prod]).unwrap();
        ec2.eni(&young).unwrap().created_at = Some(UNIX_AT_BOOT + 2 * 3600);
        let kept = [
            young,
            ec2.add_eni(&[other, (tags::CLUSTER, "test")]).unwrap(),
            ec2.add_eni(&[other]).unwrap(),
            ec2.add_eni(&[prod]).unwrap(),
            ec2.add_eni(&[other, prod, (tags::NO_MANAGE, "true")]).unwrap(),
        ];
        let mut policy = warm_ips(0);
        policy.housekeeping.cluster_name = cluster.map(str::to_owned);
        let mut node = SimulatedNode::on(ec2, policy);
        node.run(90 * MINUTE);
        assert!(kept.iter().all(|id| node.ec2.enis.contains_key(id)));
        assert!(!node.ec2.enis.contains_key(&own));
        assert_eq!(node.ec2.enis.contains_key(&abandoned), cluster.is_none());
    }
}

#[test]
fn a_pod_whose_address_was_taken_away_is_reported() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(0));
    node.add(1).unwrap();
    let eni = node.ec2.instance.primary.id.clone();
    let blocks = vec![node.newest().into()];
    node.ec2.apply(&Action::Unassign { eni, blocks }, node.now).unwrap();
    node.run(15 * MINUTE);
    assert_eq!(node.pool.summary(node.now).lost, [node.newest()]);
}

#[test]
fn addresses_added_from_outside_are_found_when_the_eni_proves_full() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(0));
    let eni = node.ec2.instance.primary.id.clone();
    node.ec2.assign(&eni, Amount::Addresses(9)).unwrap();
    node.add(9).unwrap();
    assert_eq!(node.size(), (1, 9));
}

#[test]
fn pods_do_not_wait_for_the_link_of_an_eni_that_was_removed_from_outside() {
    // In the second case, descriptions that omit the ENI are first taken for stale.
    for age in [MINUTE, SECOND] {
        let mut node = SimulatedNode::new("t3.small", warm_ips(0));
        node.add(3).unwrap();
        node.pool.set_policy(Policy { minimum_ips: 6, ..warm_ips(0) });
        node.run(age);
        assert_eq!(node.size(), (2, 6));
        node.ec2.enis.retain(|id, _| *id == node.ec2.instance.primary.id);
        node.add(1).unwrap();
    }
}

#[test]
fn after_a_lost_ledger_an_unanswered_assign_does_not_vouch_for_other_addresses() {
    let mut node = SimulatedNode::new("m5.large", warm_ips(0));
    node.add(1).unwrap();
    let (deleted_at, cooling) = (node.now, node.newest());
    node.delete(1);
    // The first description is stale, and leaves the cooling address out.
    let primary = node.ec2.instance.primary.clone();
    let hidden = std::mem::take(&mut node.ec2.eni(&primary.id).unwrap().blocks);
    node.restart_from(None);
    node.run(SECOND);
    node.ec2.eni(&primary.id).unwrap().blocks = hidden;
    node.faults.push((Api::AssignPrivateIpAddresses, Fault::LoseReply, 1));
    node.add(1).unwrap();
    assert!(node.newest() != cooling || node.now >= deleted_at + 30 * SECOND);
}

#[test]
fn after_an_upgrade_a_copy_of_the_pool_on_the_host_is_not_taken_for_the_operators() {
    let mut node =
        SimulatedNode::new("m5.large", Policy { prefix_delegation: true, ..warm_ips(3) });
    let mut stored = serde_json::to_value(node.pool.ledger()).unwrap();
    stored.as_object_mut().unwrap().retain(|key, _| !key.contains("requested"));
    node.restart_from(serde_json::from_value(stored).unwrap());
    node.pool.set_host_addresses(node.ec2.pool().collect());
    assert_eq!((node.size(), node.pool.ledger().reserved().len()), ((1, 16), 0));
}

#[test]
fn an_unknown_refusal_that_repeats_leads_to_the_other_ways_of_getting_an_address() {
    let unknown = Failure::Rejected("NovelCode: no".into());
    let mut node = SimulatedNode::new("m5.large", warm_ips(0));
    node.fail(Api::AssignPrivateIpAddresses, unknown.clone());
    node.add(1).unwrap();
    assert_eq!(node.size(), (2, 1), "a new ENI brings the address");

    let mut node =
        SimulatedNode::new("m5.large", Policy { prefix_delegation: true, ..warm_ips(0) });
    for api in [Api::AssignPrivateIpAddresses, Api::CreateNetworkInterface] {
        node.faults.push((api, Fault::Fail(unknown.clone()), 2));
    }
    node.add(1).unwrap();
    assert_eq!(node.size(), (1, 1), "a single address stands in for a prefix");
}
