//! The node's own addresses, and those that nobody holds.

use podlane_tests::{
    Connection, Context, Echo, Fault, INTERNET, Pod, Protocol, Result, Spec, TestLab, ensure,
    eventually, wait_for,
};
use rustix::net::sockopt;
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
    eventually("the pool to fill", || {
        ensure!(lab.podlane("node1", &["status"])?["pool"]["free"] == 1, "not yet");
        Ok(())
    })?;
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
fn after_a_boot_the_pool_is_still_the_pool_and_a_standbys_address_still_the_operators() -> Result<()>
{
    let spec = Spec::workers(1).instance_type("t3.small").no_agent();
    let lab = TestLab::up(spec.settings("{pool: {warmIps: 2, maxEnis: 1}, cooldownSeconds: 1}"))?;
    let (agent, eni) = (lab.agent("node1")?, lab.node("node1")?.enis.remove(0));
    lab.fault(Fault::AddAddresses { eni: eni.id, count: 1, prefixes: false })?;
    let virtual_ip = lab.node("node1")?.addresses()[0];
    lab.sh("node1", &format!("ip address add {virtual_ip} dev ens5"))?;
    agent.start()?;
    eventually("the pool to fill", || {
        ensure!(lab.podlane("node1", &["status"])?["pool"]["free"] == 2, "not yet");
        Ok(())
    })?;

    // The node comes up as the standby, and its network manager copies the ENI's other addresses.
    agent.stop()?;
    lab.sh("node1", &format!("rm -r /run/podlane; ip address delete {virtual_ip} dev ens5"))?;
    for address in lab.node("node1")?.addresses().into_iter().filter(|&it| it != virtual_ip) {
        lab.sh("node1", &format!("ip address add {address}/19 dev ens5 noprefixroute"))?;
    }
    agent.start()?;
    assert_eq!(lab.podlane("node1", &["status"])?["pool"]["reserved"], json!([virtual_ip]));
    for name in ["one", "two"] {
        assert!(lab.add_pod("node1", name)?.ip != virtual_ip);
    }
    Ok(())
}

#[test]
fn addresses_that_cloud_init_has_copied_before_the_first_start_are_the_pools() -> Result<()> {
    let spec = Spec::workers(1).no_agent().settings("{pool: {warmIps: 4}, cooldownSeconds: 1}");
    let lab = TestLab::up(spec)?;
    let eni = lab.node("node1")?.enis.remove(0).id;
    lab.fault(Fault::AddAddresses { eni, count: 4, prefixes: false })?;
    let all = lab.node("node1")?.addresses();
    let listed: Vec<_> = all.iter().map(|address| format!("{address}/19")).collect();
    let netplan = json!({"network": {"ethernets": {"ens5": {"dhcp4": true, "addresses": listed}}}});
    lab.sh(
        "node1",
        &format!("mkdir -p /etc/netplan; echo '{netplan}' >/etc/netplan/50-cloud-init.yaml"),
    )?;
    // keepalived adds the first once more, and a server is bound to the second.
    for address in listed.iter().chain([&format!("{}/32", all[0])]) {
        lab.sh("node1", &format!("ip address add {address} dev ens5"))?;
    }
    let _server = Echo::named("node", &lab.netns("node1")?, (all[1], PORT))?;
    lab.agent("node1")?.start()?;
    assert_eq!(lab.podlane("node1", &["status"])?["pool"]["reserved"], json!(all[..2]));
    eventually("the copies to leave the host", || {
        ensure!(!lab.sh("node1", "ip address")?.contains(&listed[3]));
        Ok(())
    })
}

#[test]
fn cloud_inits_rules_for_a_second_eni_leave_the_paths_mtu_in_force() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).instance_type("t3.small"))?;
    let pods = <[_; 2]>::from(lab.pods_on_two_enis("node1")?);
    let link = lab.node("node1")?.enis.remove(1).link.context("no link")?;
    // It gives them no priority, so systemd-networkd counts down from this one.
    let script = format!(
        "ip route add default via 10.0.0.1 dev {link} onlink table 101
        ip rule add from {} table 101 priority 32765",
        pods[1].ip
    );
    lab.agent("node1")?.stop()?;
    lab.sh("node1", &script)?;
    lab.agent("node1")?.start()?;
    let _server = Echo::start(&lab.netns("internet")?, PORT)?;
    for pod in pods {
        let connection = Connection::open(&pod.netns, Protocol::Udp, (INTERNET, PORT))?;
        wait_for("the pod to learn the path's MTU", NOTICE, || {
            connection.socket.send(&[0; 3000]).ok();
            ensure!(sockopt::ip_mtu(&connection.socket)? == 1500);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn an_address_that_no_pod_holds_is_unreachable_at_once() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).settings("pool: {warmIps: 3}"))?;
    lab.netns("node1")?.set_sysctl("ipv4/icmp_ratemask", "0")?;
    let (client, gone) = (lab.add_pod("node1", "client")?, lab.add_pod("node1", "gone")?);
    lab.del_pod("gone")?;
    // EC2 has a new address before the agent knows of it.
    let never_used = eventually("a spare address that the agent has taken in", || {
        let addresses = lab.node("node1")?.addresses();
        let pool = lab.podlane("node1", &["status"])?["pool"].take();
        let known: Option<u64> =
            ["used", "cooling", "free"].iter().map(|it| pool[it].as_u64()).sum();
        ensure!(
            known == Some(addresses.len() as u64),
            "EC2 has {addresses:?}, and the pool is {pool}"
        );
        addresses.into_iter().find(|it| ![client.ip, gone.ip].contains(it)).context("there is none")
    })?;
    for from in ["client", "peer", "node1"] {
        for (to, protocol) in
            [gone.ip, never_used].into_iter().flat_map(|to| Protocol::BOTH.map(|p| (to, p)))
        {
            let error = greeting(&lab.netns(from)?, protocol, (to, PORT).into()).err();
            let outcome = failure(&error.context("somebody answered")?);
            assert_eq!(outcome, "unreachable", "{protocol:?} from {from} to {to}");
        }
    }
    Ok(())
}

#[test]
fn pods_keep_working_when_a_network_manager_puts_their_addresses_on_the_host() -> Result<()> {
    let lab = TestLab::up(
        Spec::workers(1).instance_type("t3.small").settings("datapath: {fastPath: false}"),
    )?;
    let pods = <[_; 2]>::from(lab.pods_on_two_enis("node1")?);
    let serve = |pod: &Pod| Echo::named("pod", &pod.netns, (pod.ip, PORT));
    let _servers = [serve(&pods[0])?, serve(&pods[1])?];
    // This is what cloud-init and ec2-net-utils do, and the latter again every minute.
    for _ in 0..2 {
        for (table, eni) in (101..).zip(lab.node("node1")?.enis) {
            let link = eni.link.context("no link")?;
            for address in eni.addresses {
                lab.sh(
                    "node1",
                    &format!(
                        "ip address replace {address}/19 dev {link} noprefixroute
                    ip route replace default via 10.0.0.1 dev {link} onlink table {table}
                    ip rule add from {address} table {table} priority 10000 || true"
                    ),
                )?;
            }
        }
        for (from, to) in
            [("peer", 0), ("peer", 1), ("node1", 1), (&pods[0].name, 1), (&pods[1].name, 0)]
        {
            wait_for(from, NOTICE, || {
                greeting(&lab.netns(from)?, Protocol::Tcp, (pods[to].ip, PORT).into())
            })?;
        }
    }
    ensure!(lab.sh("node1", "ip address show ens5")?.contains(&format!("{}/", lab.ip("node1")?)));
    Ok(())
}

#[test]
fn the_node_reaches_its_pods_from_its_new_address() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1))?;
    let (pod, old) = (lab.add_pod("node1", "pod")?, lab.ip("node1")?);
    let _server = Echo::named("pod", &pod.netns, (pod.ip, PORT))?;
    lab.sh(
        "node1",
        &format!(
            "echo 1 >/proc/sys/net/ipv4/conf/ens5/promote_secondaries
        ip address add 10.0.9.9/19 dev ens5; ip address delete {old}/19 dev ens5"
        ),
    )?;
    wait_for("the new source", NOTICE, || {
        let routes = lab.sh("node1", &format!("ip route show table all {}", pod.ip))?;
        ensure!(routes.lines().all(|route| route.contains("src 10.0.9.9")), routes);
        let (source, _) = greeting(&lab.netns("node1")?, Protocol::Tcp, (pod.ip, PORT).into())?;
        ensure!(source.to_string() == "10.0.9.9", "the pod saw {source}");
        Ok(())
    })
}
