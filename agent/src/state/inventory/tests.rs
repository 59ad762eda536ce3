use podlane_ipam::{Action, EniView, PrefixCall, Reply};

use super::*;
use crate::state::fixtures::{NOW, configuration, eni, inventory, unconfirmed_inventory};

fn add(inventory: &mut Inventory, container: &str) -> Result<Addresses, Shortfall> {
    let key = Key::new(container, "eth0");
    inventory.allocate(&key, None, Veth::default(), NOW)?;
    Ok(inventory.pods().get(&key).unwrap().1.addresses)
}

fn give_prefix(inventory: &mut Inventory) {
    let prefixes = vec!["2001:db8::1:0:0:0/80".parse().unwrap()];
    inventory.complete(Ec2Answer::Prefix(PrefixCall::Describe, Ok(prefixes)), NOW);
}

#[test]
fn an_ipv6_node_has_no_pool_and_keeps_to_the_profiles_limit() {
    let mut node = unconfirmed_inventory(&configuration("{ipFamily: ipv6, maxPods: 1}"));
    assert_eq!(node.sources().pools().count(), 0);
    assert!(matches!(node.plan(NOW)[..], [Ec2Call::Prefix(PrefixCall::Describe)]));
    give_prefix(&mut node);
    assert!(!node.can_serve(NOW), "the primary ENI's link is not ready");
    node.set_ready(&[eni(0).id]);
    assert!(node.can_serve(NOW));
    let addresses = add(&mut node, "a").unwrap();
    assert!(addresses.first.is_ipv6() && addresses.egress().is_some());
    assert!(matches!(add(&mut node, "b"), Err(Shortfall::Refuse(_))));
}

#[test]
fn a_dual_stack_pod_takes_no_ipv4_address_until_it_can_have_both() {
    let mut node = inventory(&configuration("ipFamily: dual"));
    node.take_changed();
    assert!(matches!(add(&mut node, "a"), Err(Shortfall::Wait(_))));
    assert_eq!((node.summary(NOW).used, node.take_changed()), (0, false));
    give_prefix(&mut node);
    let Addresses { first, second } = add(&mut node, "a").unwrap();
    assert!(first.is_ipv4() && second.unwrap().is_ipv6());
    assert_eq!((node.take_changed(), node.take_changed()), (true, false));
}

#[test]
fn ipv4_pods_keep_their_enis_when_the_node_changes_to_ipv6() {
    let mut before = inventory(&configuration("{}"));
    add(&mut before, "a").unwrap();
    let on_second_eni = add(&mut before, "b").unwrap().first;
    let pools = before.sources().pools().map(|(id, pool)| (id, pool.ledger().clone())).collect();
    let saved = Saved { pools, pods: before.pods, ..Saved::default() };
    let addressing = Addressing { ip_family: IpFamilies::Ipv6, other_family_egress: false };
    let start = Start { now: NOW, unix_seconds: 0, seed: 0 };
    let mut node = Inventory::new(saved, addressing, (before.instance, before.policy), start);
    let (_, interface) = node.pods().get(&Key::new("b", "eth0")).unwrap();
    assert_eq!(node.uplink_of(interface, on_second_eni), 1);
    assert!(matches!(node.plan(NOW)[..], [Ec2Call::Prefix(_)]));
}

#[test]
fn the_sweep_spares_an_eni_that_a_further_cards_pool_knows() {
    let configuration = configuration("pool: {warmIps: 2}");
    let mut instance = configuration.cache().instance.clone();
    instance.other_cards.push(podlane_ipam::NetworkCard { index: 1, enis: 2 });
    let mut node = inventory(&configuration);
    node.configure(&instance, &configuration.selection().policy, true);
    let on_card = Ok(Reply::Enis(vec![eni(0), eni(2)]));
    node.complete(Ec2Answer::Pool(PoolId::Card(1), Action::DescribeEnis, on_card), NOW);
    let strays = [2, 3].map(|index| EniView { attachment: None, ..eni(index) });
    let sweep = Action::FindStrays { tag: String::new(), value: String::new() };
    node.complete(Ec2Answer::Pool(PoolId::Main, sweep, Ok(Reply::Strays(strays.into()))), NOW);

    let main = node.sources.pool_mut(PoolId::Main).unwrap();
    let mut deleted = Vec::new();
    while let Some(action) = main.plan(NOW) {
        let reply = match &action {
            Action::DescribeSubnets => Reply::Subnets(Vec::new()),
            Action::FindStrays { .. } => Reply::Strays(Vec::new()),
            Action::Delete { eni } => {
                deleted.push(eni.clone());
                Reply::Done
            }
            other => panic!("the pool has no reason to {other}"),
        };
        main.complete(&action, Ok(reply), NOW);
    }
    assert_eq!(deleted, [eni(3).id]);
}
