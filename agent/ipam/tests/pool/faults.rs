//! Failed calls, restarts, leaks and changes from outside.

use podlane_ipam::{Action, Amount, Answer, Api, Cause, Failure, Ledger, Policy, tags};

use crate::{
    ec2::Ec2,
    rig::{Fault, MINUTE, Rig, SECOND, UNIX_AT_BOOT, key, warm_ips},
};

#[test]
fn each_failure_of_ec2_names_itself_and_passes() {
    let api = Api::AssignPrivateIpAddresses;
    for (failure, reason) in [
        (Failure::Throttled, "Ec2Throttled"),
        (Failure::Denied("no".into()), "IamDenied"),
        (Failure::Unreachable("timeout".into()), "Ec2Unreachable"),
        (Failure::Rejected("no".into()), "Ec2Rejected"),
        (Failure::SubnetFull, "SubnetFull"),
    ] {
        let mut rig = Rig::new("m5.large", warm_ips(0));
        rig.fail(api, failure);
        assert_eq!(rig.add(1).unwrap_err().reason(), reason);
        assert!(rig.calls.len() < 50, "{reason}: {} calls", rig.calls.len());
        rig.faults.clear();
        rig.run(5 * SECOND);
        rig.add(1).unwrap();
    }
}

#[test]
fn a_denial_is_reported_without_waiting_and_names_the_action() {
    let mut rig = Rig::new("t3.micro", warm_ips(0));
    rig.fail(Api::AttachNetworkInterface, Failure::Denied("no".into()));
    let before = rig.now;
    let cause = rig.fill();
    assert!(cause.to_string().contains("ec2:AttachNetworkInterface"), "{cause}");
    assert!(rig.now < before + SECOND);
}

#[test]
fn a_lost_reply_neither_doubles_nor_leaks_anything() {
    for api in
        [Api::AssignPrivateIpAddresses, Api::CreateNetworkInterface, Api::AttachNetworkInterface]
    {
        let mut rig = Rig::new("m5.large", warm_ips(0));
        rig.faults.push((api, Fault::LoseReply, 1));
        rig.add(12).unwrap();
        assert_eq!((rig.size(), rig.ec2.enis.len()), ((2, 12), 2), "{api}");
    }
}

#[test]
fn a_denied_release_leaves_the_addresses_usable() {
    let mut rig = Rig::new("m5.large", warm_ips(0));
    rig.fail(Api::UnassignPrivateIpAddresses, Failure::Denied("no".into()));
    rig.fail(Api::DetachNetworkInterface, Failure::Denied("no".into()));
    rig.add(27).unwrap();
    rig.delete(27);
    rig.run(5 * MINUTE);
    rig.add(27).unwrap();
}

#[test]
fn a_restart_makes_no_mutating_call_and_keeps_the_cooldown() {
    let mut rig = Rig::new("m5.large", Policy::default());
    rig.add(12).unwrap();
    rig.run(MINUTE);
    let cooling = rig.pods[0].1;
    rig.delete(1);
    rig.calls.clear();
    rig.restart();
    rig.run(10 * SECOND);
    assert_eq!(rig.mutating_calls(), 0);
    rig.add(10).unwrap();
    assert!(rig.pods.iter().all(|&(_, address)| address != cooling));
}

#[test]
fn an_address_taken_back_while_the_agent_was_down_is_not_handed_out() {
    let mut rig = Rig::new("m5.large", warm_ips(2));
    let primary = rig.ec2.instance.primary.clone();
    let taken = rig.ec2.eni(&primary.id).unwrap().blocks.remove(0).addr();
    rig.ec2.subnets.get_mut(&primary.subnet_id).unwrap().foreign.insert(taken);
    rig.restart();
    rig.add(9).unwrap();
    assert!(rig.pods.iter().all(|&(_, address)| address != taken));
}

#[test]
fn with_ec2_down_a_restarted_pool_serves_what_it_holds() {
    let mut rig = Rig::new("m5.large", warm_ips(2));
    rig.fail(Api::DescribeNetworkInterfaces, Failure::Unreachable("refused".into()));
    rig.restart();
    rig.add(2).unwrap();
    assert!(matches!(rig.add(1), Err(Cause::Unreachable { .. })));
}

#[test]
fn without_a_ledger_running_pods_are_kept_and_other_addresses_cool_first() {
    let mut rig = Rig::new("t3.small", warm_ips(0));
    rig.add(9).unwrap();
    let (deleted_at, address) = (rig.now, rig.pods[0].1);
    rig.delete(1);
    rig.restart_from(None);
    rig.add(1).unwrap();
    assert_eq!(rig.newest(), address);
    assert!(rig.now >= deleted_at + 30 * SECOND);
    assert!(rig.pool.ledger().allocations().all(|(_, allocation)| allocation.eni.is_some()));
}

#[test]
fn repeated_adds_and_dels_change_nothing() {
    let mut rig = Rig::new("t3.micro", warm_ips(0));
    rig.add(1).unwrap();
    let again = rig.pool.allocate(&key(0), (), rig.now);
    assert!(matches!(again, Answer::Lease(lease) if lease.address == rig.newest()));
    rig.delete(1);
    rig.add(2).unwrap();
    assert!(rig.pool.release(&key(0), rig.now).is_none());
    assert_eq!(rig.pool.ledger().allocations().count(), 2);
    assert!(rig.pool.adopt(&key(7), rig.newest(), (), rig.now).is_err());
}

#[test]
fn a_ledger_of_another_format_is_refused() {
    let rig = Rig::new("t3.micro", warm_ips(0));
    let mut stored = serde_json::to_value(rig.pool.ledger()).unwrap();
    stored["version"] = 2.into();
    let error = serde_json::from_value::<Ledger<()>>(stored).unwrap_err();
    assert!(error.to_string().contains("format 2"), "{error}");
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
        let mut rig = Rig::on(ec2, policy);
        rig.run(90 * MINUTE);
        assert!(kept.iter().all(|id| rig.ec2.enis.contains_key(id)));
        assert!(!rig.ec2.enis.contains_key(&own));
        assert_eq!(rig.ec2.enis.contains_key(&abandoned), cluster.is_none());
    }
}

#[test]
fn a_pod_whose_address_was_taken_away_is_reported() {
    let mut rig = Rig::new("m5.large", warm_ips(0));
    rig.add(1).unwrap();
    let eni = rig.ec2.instance.primary.id.clone();
    let blocks = vec![rig.newest().into()];
    rig.ec2.apply(&Action::Unassign { eni, blocks }, rig.now).unwrap();
    rig.run(15 * MINUTE);
    assert_eq!(rig.pool.summary(rig.now).lost, [rig.newest()]);
}

#[test]
fn addresses_added_from_outside_are_found_when_the_eni_proves_full() {
    let mut rig = Rig::new("m5.large", warm_ips(0));
    let eni = rig.ec2.instance.primary.id.clone();
    rig.ec2.assign(&eni, Amount::Addresses(9)).unwrap();
    rig.add(9).unwrap();
    assert_eq!(rig.size(), (1, 9));
}

#[test]
fn pods_do_not_wait_for_the_link_of_an_eni_that_was_removed_from_outside() {
    // In the second case, descriptions that omit the ENI are first taken for stale.
    for age in [MINUTE, SECOND] {
        let mut rig = Rig::new("t3.small", warm_ips(0));
        rig.add(3).unwrap();
        rig.pool.set_policy(Policy { minimum_ips: 6, ..warm_ips(0) });
        rig.run(age);
        assert_eq!(rig.size(), (2, 6));
        rig.ec2.enis.retain(|id, _| *id == rig.ec2.instance.primary.id);
        rig.add(1).unwrap();
    }
}

#[test]
fn after_a_lost_ledger_an_unanswered_assign_does_not_vouch_for_other_addresses() {
    let mut rig = Rig::new("m5.large", warm_ips(0));
    rig.add(1).unwrap();
    let (deleted_at, cooling) = (rig.now, rig.newest());
    rig.delete(1);
    // The first description is stale, and leaves the cooling address out.
    let primary = rig.ec2.instance.primary.clone();
    let hidden = std::mem::take(&mut rig.ec2.eni(&primary.id).unwrap().blocks);
    rig.restart_from(None);
    rig.run(SECOND);
    rig.ec2.eni(&primary.id).unwrap().blocks = hidden;
    rig.faults.push((Api::AssignPrivateIpAddresses, Fault::LoseReply, 1));
    rig.add(1).unwrap();
    assert!(rig.newest() != cooling || rig.now >= deleted_at + 30 * SECOND);
}
