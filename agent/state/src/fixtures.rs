//! A node for the unit tests: an m5.large with one spare address on each of two ENIs.

use std::net::Ipv4Addr;

use podlane_ipam::{
    Action, Attachment, EniView, Instance, Ipv6Facts, Limits, Mac, Millis, PrimaryEni, Reply,
    Start, TrackingTimeouts, tags,
};

use super::{Configuration, Ec2Answer, Ec2Call, Inventory, NodeCache, PoolId, Saved};
use crate::settings::{self, Environment, Settings};

/// Long after the start, when no address is cooling.
pub const NOW: Millis = 100_000;

pub fn settings(yaml: &str) -> Settings {
    settings::parse("test".as_ref(), yaml, &Environment::default()).unwrap().settings
}

/// The ENI at a device index. Its address is 10.0.INDEX.10, and its spare one 10.0.INDEX.11.
pub fn eni(index: u8) -> EniView {
    let attachment =
        Attachment { id: "a".into(), device_index: index.into(), delete_on_termination: true };
    EniView {
        id: format!("eni-{index}").parse().unwrap(),
        mac: Mac([2, 0, 0, 0, 0, index]),
        address: Ipv4Addr::new(10, 0, index, 10),
        subnet_id: "subnet-1".parse().unwrap(),
        subnet: "10.0.0.0/20".parse().unwrap(),
        blocks: vec![Ipv4Addr::new(10, 0, index, 11).into()],
        security_groups: Vec::new(),
        tracking: TrackingTimeouts::default(),
        express: podlane_ipam::EnaExpress::Disabled,
        attachment: Some(attachment),
        tags: [(tags::INSTANCE.to_owned(), "i-1".to_owned())].into(),
        created_at: Some(0),
        kind: podlane_ipam::EniKind::Plain,
        card: 0,
        ipv6_prefixes: Vec::new(),
    }
}

pub fn configuration(yaml: &str) -> Configuration {
    let EniView { id, mac, address, subnet_id, subnet, .. } = eni(0);
    let instance = Instance {
        launched_at: None,
        features: None,
        other_cards: Vec::new(),
        id: "i-1".into(),
        instance_type: "m5.large".into(),
        region: "r".into(),
        zone: "z".into(),
        vpc_id: "vpc-1".into(),
        vpc_ranges: vec!["10.0.0.0/16".parse().unwrap()],
        primary: PrimaryEni { id, mac, address, subnet_id, subnet },
        tags: [].into(),
        ipv6: Ipv6Facts {
            addresses: vec!["2001:db8::10".parse().unwrap()],
            subnet_ranges: vec!["2001:db8::/64".parse().unwrap()],
            vpc_ranges: vec!["2001:db8::/56".parse().unwrap()],
        },
        limits: Limits {
            enis: 3,
            ips_per_eni: 10,
            network_card: 0,
            prefixes: true,
            vcpus: 2,
            memory_mib: 8192,
        },
    };
    Configuration::new(settings(yaml), NodeCache::new(instance)).unwrap()
}

/// Before EC2 has described the instance.
pub fn unconfirmed_inventory(configuration: &Configuration) -> Inventory {
    let (instance, policy) = (&configuration.cache().instance, &configuration.selection().policy);
    Inventory::new(
        Saved::default(),
        configuration.cache().addressing,
        (instance.clone(), policy.clone()),
        Start { now: 0, unix_seconds: 0, seed: 0 },
    )
}

pub fn inventory(configuration: &Configuration) -> Inventory {
    let mut inventory = unconfirmed_inventory(configuration);
    assert!(matches!(inventory.plan(NOW)[0], Ec2Call::Pool(PoolId::Main, Action::DescribeEnis)));
    let enis = Ok(Reply::Enis(vec![eni(0), eni(1)]));
    inventory.complete(Ec2Answer::Pool(PoolId::Main, Action::DescribeEnis, enis), NOW);
    inventory.set_ready(&[eni(0).id, eni(1).id]);
    inventory
}
