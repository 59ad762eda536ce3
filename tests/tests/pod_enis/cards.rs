//! Pods with an interface on each network card.

use std::collections::BTreeSet;

use podlane_tests::{
    Connection, Context, Echo, EniSpec, Fault, Protocol, Result, connects, ensure, eventually,
};
use serde_json::json;

use crate::site::Site;

#[test]
fn a_pod_that_asks_has_an_interface_on_each_card_and_the_cards_are_otherwise_empty() -> Result<()> {
    let site = Site::up("p4d.24xlarge")?;
    let lab = &site.lab;
    let efa = EniSpec { card: 2, ..EniSpec::on("node1").interface_type("efa-only") };
    let with_ip = EniSpec { card: 3, ..EniSpec::on("node1").interface_type("efa") };
    let adapters = [efa, with_ip].map(|spec| lab.fault(Fault::AddEni(spec)).ok().flatten());
    let adapters = adapters.into_iter().collect::<Option<Vec<_>>>().context("one has no id")?;
    site.restart_with(&json!({}))?;
    let on_other_cards = || {
        let enis = lab.node("node1")?.enis.into_iter().filter(|eni| eni.network_card != Some(0));
        anyhow::Ok(enis.map(|eni| eni.id).collect::<Vec<_>>())
    };
    site.start("node1", "plain", &json!({}))?;
    assert_eq!(on_other_cards()?, adapters);

    let annotation =
        json!({"annotations": {"k8s.amazonaws.com/nicConfig": "multi-nic-attachment"}});
    let (pod, node) = (site.start("node1", "trainer", &annotation)?, lab.node("node1")?);
    let addresses: Vec<_> = pod.ips.iter().copied().filter(std::net::IpAddr::is_ipv4).collect();
    let cards: Vec<_> = addresses.iter().filter_map(|&ip| node.eni_of(ip)?.network_card).collect();
    assert_eq!(cards, [0, 1, 3]);
    assert!(node.eni_of(addresses[2]).is_some_and(|eni| eni.id == adapters[1]));
    assert_eq!(node.eni_of(addresses[1]).and_then(|eni| eni.device_index), Some(0));
    for (name, address) in ["eth0", "mNicIf1", "mNicIf2"].into_iter().zip(&addresses) {
        assert!(
            lab.sh("trainer", &format!("ip address show {name}"))?
                .contains(&format!("{address}/32"))
        );
    }
    let (other, to) = (lab.netns("node2")?, (lab.ip("node2")?, 7));
    let _servers = [Echo::start(&other, 7)?, Echo::start(&pod.netns, 7)?];
    // The VPC drops a packet that leaves by an ENI which does not have its source.
    let each_works = || {
        addresses.iter().try_for_each(|&address| {
            let connection =
                Connection::open_from(&pod.netns, (address, 0).into(), Protocol::Tcp, to)?;
            ensure!(
                connection.round_trip()?.source.ip() == address && connects(&other, (address, 7))?
            );
            Ok(())
        })
    };
    each_works()?;
    site.lab.await_output("status", &["3: 1 used"])?;
    site.lab.await_output("doctor", &["and EC2 agree"])?;

    // An agent looks for leaks soon after its start, and has to find the cards' ENIs again.
    let before: BTreeSet<_> = on_other_cards()?.into_iter().collect();
    lab.agent("node1")?.kill()?;
    lab.sh("node1", "rm /run/podlane/ledger.json")?;
    let tag = "node.k8s.amazonaws.com/instance_id";
    let leak = EniSpec::detached().tag("node.k8s.amazonaws.com/createdAt", "2020-01-01T00:00:00Z");
    lab.fault(Fault::AddEni(leak.tag(tag, &node.instance_id)))?;
    lab.agent("node1")?.start()?;
    each_works()?;
    eventually("the leak to be swept", || {
        lab.status()?.detached_enis.is_empty().then_some(()).context("not yet")
    })?;
    assert_eq!(on_other_cards()?.into_iter().collect::<BTreeSet<_>>(), before);

    site.delete(&["trainer"])?;
    assert_eq!(lab.held_addresses("node1")?.len(), 1);
    eventually("the cards' ENIs to go", || {
        ensure!(on_other_cards()? == adapters && lab.status()?.detached_enis.is_empty());
        Ok(())
    })
}
