use podlane_abi::{FIRST_CARD_ENI, PRIMARY_ENI, TRUNK_ENI};
use podlane_ipam::{Action, EniView, PrefixCall, Reply};

use super::*;
use crate::{
    fixtures::{NOW, configuration, eni, inventory, unconfirmed_inventory},
    pod::Branch,
};

fn add(inventory: &mut Inventory, container: &str) -> Result<Addresses, Shortfall> {
    let key = Key::new(container, "eth0");
    inventory.allocate(&key, None, Veth::default(), NOW)?;
    Ok(inventory.pods().get(&key).unwrap().1.addresses)
}

fn give_prefix(inventory: &mut Inventory) {
    let prefixes = vec![("2001:db8::1:0:0:0/80".parse().unwrap(), None)];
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

/// A node whose second network card has `eni(2)`.
fn node_with_a_card() -> Inventory {
    let configuration = configuration("pool: {warmIps: 2}");
    let mut instance = configuration.cache().instance.clone();
    instance.other_cards.push(podlane_ipam::NetworkCard { index: 1, enis: 2 });
    let mut node = inventory(&configuration);
    node.configure(&instance, &configuration.selection().policy, true);
    let on_card = Ok(Reply::Enis(vec![eni(0), eni(2)]));
    node.complete(Ec2Answer::Pool(PoolId::Card(1), Action::DescribeEnis, on_card), NOW);
    node
}

#[test]
fn an_interface_on_a_further_card_has_that_cards_address_and_uplink() {
    let (mut node, first) = (node_with_a_card(), Key::new("a", "eth0"));
    assert!(matches!(node.check_cards(&first, NOW), Err((1, Shortfall::Wait(_)))));
    node.set_ready(&[0, 1, 2].map(|index| eni(index).id));
    node.check_cards(&first, NOW).unwrap();
    let (card, key) = node.card_keys(&first).remove(0);
    node.allocate_on_card(card, (&key, None, Veth::default()), NOW);
    let (_, interface) = node.pods().get(&key).unwrap();
    assert_eq!(interface.addresses, [10, 0, 2, 11].into());
    assert_eq!(node.uplink_of(interface, interface.addresses.first), FIRST_CARD_ENI + 2);
    let uplinks: Vec<_> = node.sources().secondary_enis().map(|(_, index)| index).collect();
    assert_eq!(uplinks, [1, FIRST_CARD_ENI + 2]);
    assert_eq!((node.summary(NOW).used, node.card_summaries(NOW)[&1].used), (0, 1));
    node.release(&key, NOW);
    assert_eq!(node.card_summaries(NOW)[&1].cooling, 1);
}

#[test]
fn a_branchs_own_addresses_leave_by_the_trunk_and_its_egress_address_by_the_primary_eni() {
    let (ipv4, ipv6) = ([10, 0, 9, 9].into(), "2001:db8::9".parse().unwrap());
    for (settings, second, uplinks) in [
        ("ipFamily: dual", Some(ipv6), [TRUNK_ENI + 7, TRUNK_ENI + 7]),
        ("otherFamilyEgress: true", None, [TRUNK_ENI + 7, PRIMARY_ENI]),
    ] {
        let (mut node, key) = (inventory(&configuration(settings)), Key::new("db", "eth0"));
        let branch =
            Branch { eni: None, mac: eni(9).mac, vlan: 7, is_strict: true, in_subnet: None };
        let addresses = Addresses { first: ipv4, second };
        node.allocate_branch((&key, None, Veth::default()), branch, addresses, NOW).unwrap();
        let (_, interface) = node.pods().get(&key).unwrap();
        let found = interface.addresses.all().map(|address| node.uplink_of(interface, address));
        assert_eq!(found.collect::<Vec<_>>(), uplinks);
        assert_eq!(node.summary(NOW).used, 0);
    }
}

#[test]
fn the_sweep_spares_an_eni_that_a_further_cards_pool_knows() {
    let mut node = node_with_a_card();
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
