//! The node's own addresses, and those that nobody holds.

use podlane_tests::{
    Context, Echo, Fault, Protocol, Result, Spec, TestLab, ensure, eventually, wait_for,
};
use serde_json::json;

use crate::pair::NOTICE;
use crate::site::{PORT, failure, greeting};

#[test]
fn the_operators_address_is_left_alone_and_a_copy_of_a_pool_address_is_not() -> Result<()> {
    let spec = Spec::workers(1).instance_type("t3.small").no_agent();
    let lab = TestLab::up(spec.settings("{pool: {warmIps: 1, maxEnis: 1}, cooldownSeconds: 1}"))?;
    let (agent, eni) = (lab.agent("node1")?, lab.node("node1")?.enis.remove(0));
    lab.fault(Fault::AddAddresses { eni: eni.id, count: 1, prefixes: false })?;
    let (virtual_ip, link) = (lab.node("node1")?.addresses()[0], eni.link.context("no link")?);
    let change =
        |verb, address| lab.sh("node1", &format!("ip address {verb} {address} dev {link}"));
    change("add", virtual_ip)?;
    let _server = Echo::named("node", &lab.netns("node1")?, (virtual_ip, PORT))?;
    agent.start()?;

    // A network manager copies the pool's spare address to the host.
    let spare = lab.node("node1")?.addresses().into_iter().find(|&address| address != virtual_ip);
    change("add", spare.context("the pool has no address")?)?;
    let pods = [lab.add_pod("node1", "one")?, lab.add_pod("node1", "two")?];
    assert!(lab.add_pod("node1", "three").is_err(), "the ENI has room for three addresses");
    assert!(pods.iter().all(|pod| pod.ip != virtual_ip));
    assert_eq!(lab.podlane("node1", &["status"])?["pool"]["reserved"], json!([virtual_ip]));
    assert_eq!(greeting(&lab.netns("peer")?, Protocol::Tcp, (virtual_ip, PORT).into())?.1, "node");

    // The address stays the operator's while another node is the active one, and across a restart.
    change("delete", virtual_ip)?;
    pods.iter().try_for_each(|pod| lab.del_pod(&pod.name))?;
    agent.stop()?;
    agent.set_settings("{pool: {warmIps: 0}, cooldownSeconds: 1}")?;
    agent.start()?;
    wait_for("the pool to be given back", 2 * podlane_tests::PATIENCE, || {
        let left = lab.node("node1")?.addresses();
        ensure!(left == [virtual_ip], "{left:?}");
        Ok(())
    })
}

#[test]
fn an_address_that_no_pod_holds_is_unreachable_at_once() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).settings("pool: {warmIps: 3}"))?;
    lab.netns("node1")?.set_sysctl("ipv4/icmp_ratemask", "0")?;
    let (client, gone) = (lab.add_pod("node1", "client")?, lab.add_pod("node1", "gone")?);
    lab.del_pod("gone")?;
    let never_used = eventually("a spare address", || {
        let mut addresses = lab.node("node1")?.addresses().into_iter();
        addresses.find(|address| ![client.ip, gone.ip].contains(address)).context("there is none")
    })?;
    for from in ["client", "peer", "node1"] {
        for (to, protocol) in
            [gone.ip, never_used].into_iter().flat_map(|to| Protocol::BOTH.map(|p| (to, p)))
        {
            wait_for(&format!("{protocol:?} from {from} to {to}"), NOTICE, || {
                let error = greeting(&lab.netns(from)?, protocol, (to, PORT).into()).err();
                let outcome = failure(&error.context("somebody answered")?);
                ensure!(outcome == "unreachable", outcome);
                Ok(())
            })?;
        }
    }
    Ok(())
}
