//! Fabric adapters and trunks.

use podlane_ipam::EniKind;

use crate::{
    ec2::Ec2,
    simulated_node::{MINUTE, SimulatedNode, warm_ips},
};

#[test]
fn an_adapter_with_ip_carries_pods_and_is_neither_detached_nor_regrouped() {
    let mut ec2 = Ec2::launch("t3.micro", "10.0.0.0/22");
    let adapter = ec2.add_eni(&[]).unwrap();
    ec2.attach(&adapter, 1).unwrap();
    let groups = vec!["sg-fabric".parse().unwrap()];
    let eni = ec2.eni(&adapter).unwrap();
    (eni.kind, eni.security_groups) = (EniKind::Efa, groups.clone());
    let mut node = SimulatedNode::on(ec2, warm_ips(0));
    node.add(2).unwrap();
    node.delete(2);
    node.run(10 * MINUTE);
    assert_eq!((node.size(), &node.ec2.enis[&adapter].security_groups), ((2, 0), &groups));
}

#[test]
fn some_nitro_types_take_no_trunk() {
    for (name, takes_one) in [
        ("m5.large", true),
        ("i4i.xlarge", true),
        ("i4i.large", false),
        ("u-6tb1.56xlarge", false),
        ("t3.large", false),
    ] {
        let mut instance = Ec2::launch("m5.large", "10.0.0.0/22").instance;
        instance.instance_type = name.into();
        assert_eq!(instance.can_have_trunk(), takes_one, "{name}");
    }
}
