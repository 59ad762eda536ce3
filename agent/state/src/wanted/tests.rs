use podlane_abi::{
    protocol,
    wide::{Backend, FrontendKey},
};
use podlane_cni_types::protocol::{HostPort, Transport};
use podlane_ipam::Key;

use super::*;
use crate::{
    fixtures::{NOW, configuration, eni, inventory, unconfirmed_inventory},
    pod::Veth,
};

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// The links are numbered from 1, and the first two have the ENIs' MACs.
fn snapshot(links: &[(&str, &[&str])]) -> Snapshot {
    let mut snapshot = Snapshot::default();
    for (number, (name, addresses)) in (0..).zip(links) {
        let link = Link {
            index: u32::from(number) + 1,
            name: (*name).to_owned(),
            mac: eni(number).mac.0,
            mtu: 9001,
            addresses: addresses.iter().copied().map(address).collect(),
            ..Link::default()
        };
        snapshot.links.insert(link.name.clone(), link);
    }
    snapshot
}

fn adopt(inventory: &mut Inventory, at: &str, veth: Veth) {
    let interface = Interface {
        key: Key::new(at, "eth0"),
        addresses: address(at).into(),
        since: NOW,
        veth,
        carrier: crate::pod::Carrier::Shared,
    };
    inventory.adopt(None, interface, NOW).unwrap();
}

fn owner(wanted: &Wanted<'_>, of: &str) -> Option<(Holder, u8)> {
    wanted.locals.get(&address(of)).map(|local| (local.holder, local.eni))
}

#[test]
fn each_address_leads_to_its_holder_and_leaves_by_its_own_eni() {
    let configuration = configuration("{}");
    let mut inventory = inventory(&configuration);
    adopt(&mut inventory, "10.0.1.11", Veth { link: "pod".into(), ..Veth::default() });
    let snapshot = snapshot(&[
        ("eth0", &["10.0.0.10"]),
        ("eth1", &[]),
        ("pod", &[]),
        ("vpn", &["172.31.0.1"]),
    ]);
    let wanted = Wanted::of(
        &configuration,
        &inventory,
        &snapshot,
        &Ruleset::default(),
        inventory.families(),
    )
    .unwrap();
    assert_eq!(owner(&wanted, "10.0.0.10"), Some((Holder::NODE, 0)));
    assert_eq!(owner(&wanted, "10.0.1.10"), Some((Holder::NODE, 1)));
    assert_eq!(owner(&wanted, "172.31.0.1"), Some((Holder::NODE, NO_ENI)));
    assert_eq!(owner(&wanted, "10.0.1.11"), Some((Holder::POD, 1)));
    assert_eq!(wanted.locals[&address("10.0.1.11")].ifindex, 3);
    assert_eq!(owner(&wanted, "10.0.0.11"), Some((Holder::VACANT, 0)));
    let uplinks: Vec<_> = wanted.uplinks.iter().map(|up| (up.kind, up.link.index)).collect();
    assert_eq!(uplinks, [(UplinkKind::PrimaryEni, 1), (UplinkKind::SecondaryEni, 2)]);
}

#[test]
fn the_primary_is_wanted_before_ec2_answers_and_snat_follows_its_address() {
    let configuration = configuration("{}");
    let inventory = unconfirmed_inventory(&configuration);
    let snapshot = snapshot(&[("eth0", &["192.168.0.1", "10.0.0.99"]), ("eth1", &[])]);
    let wanted = Wanted::of(
        &configuration,
        &inventory,
        &snapshot,
        &Ruleset::default(),
        inventory.families(),
    )
    .unwrap();
    assert_eq!((wanted.uplinks.len(), wanted.knows_every_uplink), (1, false));
    assert_eq!(wanted.options.ways_out[0].node, address("10.0.0.99"));
}

#[test]
fn an_eni_whose_link_has_not_appeared_is_left_out_but_the_primary_must_be_there() {
    let configuration = configuration("{}");
    let (inventory, one, none) =
        (inventory(&configuration), snapshot(&[("eth0", &[])]), snapshot(&[]));
    assert_eq!(
        Wanted::of(&configuration, &inventory, &one, &Ruleset::default(), inventory.families())
            .unwrap()
            .uplinks
            .len(),
        1
    );
    let error =
        Wanted::of(&configuration, &inventory, &none, &Ruleset::default(), inventory.families())
            .err()
            .unwrap();
    assert_eq!(error.to_string(), "no link has the primary ENI's MAC 02:00:00:00:00:00");
}

#[test]
fn ipv4_host_ports_lead_to_their_pod() {
    let mut inventory = inventory(&configuration("{}"));
    let port = |host_ip: Option<&str>, host_port| HostPort {
        host_ip: host_ip.map(|text| text.parse().unwrap()),
        host_port,
        pod_port: 53,
        protocol: Transport::Udp,
    };
    let ports = vec![port(None, 1), port(Some("127.0.0.1"), 2), port(Some("::1"), 3)];
    adopt(&mut inventory, "10.0.0.11", Veth { host_ports: ports, ..Veth::default() });
    let entry = |host: &str, port| {
        let key = FrontendKey::new(address(host), port, protocol::UDP);
        (key, Backend::new(address("10.0.0.11"), 53))
    };
    assert_eq!(
        crate::nat::host_ports(inventory.pods()),
        [entry("0.0.0.0", 1), entry("127.0.0.1", 2)].into()
    );
}

#[test]
fn an_eni_without_pods_has_a_table_and_no_rule_that_would_jump_nowhere() {
    let configuration = configuration("{}");
    let inventory = inventory(&configuration);
    let snapshot = snapshot(&[("ens5", &[]), ("ens6", &[])]);
    let wanted =
        Wanted::of(&configuration, &inventory, &snapshot, &Ruleset::default(), &[IpFamily::V4]);
    let routing = crate::UplinkRouting::of(&wanted.unwrap());
    assert!(!routing.routes.is_empty() && routing.rules.is_empty(), "{:?}", routing.rules);
}
