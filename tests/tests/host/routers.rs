//! Pods that send from other addresses or MACs.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use podlane_abi::DropReason;
use podlane_tests::{
    Connection, Context, Echo, INTERNET, Pins, Pod, PodSpec, Protocol, Result, Spec, TestLab,
    ensure, eventually, ipv4,
};

use crate::site::PORT;

const BEHIND: IpAddr = ipv4(192, 168, 7, 5);

fn lab_with_gateway() -> Result<(TestLab, Pod)> {
    let settings =
        "datapath: {routers: [{namespace: vpn, sources: [192.168.7.0/24, 10.0.0.0/16]}]}";
    let lab = TestLab::up(Spec::workers(1).settings(settings))?;
    let gateway = lab.add_pod("node1", PodSpec { namespace: "vpn".into(), .."gateway".into() })?;
    Ok((lab, gateway))
}

#[test]
fn a_chosen_pod_routes_for_its_ranges_and_no_other_pod_does() -> Result<()> {
    let (lab, gateway) = lab_with_gateway()?;
    let (other, node) = (lab.add_pod("node1", "other")?, lab.ip("node1")?);
    let veth = gateway.host_link().context("no veth")?;
    lab.sh("node1", &format!("ip route add 192.168.7.0/24 via {} dev {veth} onlink", gateway.ip))?;
    lab.sh("gateway", &format!("ip address add {BEHIND} dev lo"))?;
    let _servers = [
        Echo::start(&other.netns, PORT)?,
        Echo::start(&lab.netns("internet")?, PORT)?,
        Echo::named("behind", &gateway.netns, (BEHIND, PORT))?,
    ];
    for protocol in Protocol::BOTH {
        for (to, seen) in [(other.ip, BEHIND), (INTERNET, node)] {
            let source = SocketAddr::new(BEHIND, 0);
            let connection = Connection::open_from(&gateway.netns, source, protocol, (to, PORT))?;
            assert_eq!(connection.round_trip()?.source.ip(), seen);
        }
        assert_eq!(Connection::once(&other.netns, protocol, (BEHIND, PORT))?.source.ip(), other.ip);
    }

    // Even inside its ranges, a router may not speak for the node or for another pod.
    let forgeries = [
        (&other, BEHIND),
        (&gateway, [192, 168, 8, 5].into()),
        (&gateway, other.ip),
        (&gateway, node),
    ];
    for (count, (pod, source)) in (1..).zip(forgeries) {
        lab.sh(&pod.name, &format!("ip address add {source} dev lo"))?;
        pod.netns.enter(|| Ok(UdpSocket::bind((source, 0))?.send_to(b"?", (INTERNET, PORT))?))?;
        eventually(&format!("{} to be stopped from sending as {source}", pod.name), || {
            ensure!(Pins::of(&lab, "node1")?.drops(DropReason::SPOOFED_SOURCE)? == count);
            Ok(())
        })?;
    }
    Ok(())
}

/// `KubeVirt` bridges the pod's link to a virtual machine, which takes the pod's address.
#[test]
fn a_bridged_virtual_machine_uses_the_pods_address_from_its_own_mac() -> Result<()> {
    let (lab, pod) = lab_with_gateway()?;
    let machine = lab.add_sandbox("node1", "machine")?;
    lab.sh(
        "node1",
        &format!(
            "ip -n gateway address flush dev eth0
        ip -n gateway link add name bridge0 up type bridge
        ip -n gateway link set eth0 master bridge0
        ip -n gateway link add tap0 master bridge0 up type veth peer eth0 netns machine
        ip -n machine link set eth0 up
        ip -n machine address add {} dev eth0
        ip -n machine route add default via 169.254.1.1 dev eth0 onlink",
            pod.ip
        ),
    )?;
    let _servers = [&machine.netns, &lab.netns("internet")?].map(|at| Echo::start(at, PORT));
    for protocol in Protocol::BOTH {
        Connection::once(&machine.netns, protocol, (INTERNET, PORT))?;
        Connection::once(&lab.netns("peer")?, protocol, (pod.ip, PORT))?;
    }
    Ok(())
}
