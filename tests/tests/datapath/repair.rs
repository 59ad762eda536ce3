//! What others do to the node, and how it heals.

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use aya::util::KernelVersion;
use podlane_tests::{
    Connection, Context, Echo, Fault, INTERNET, Netns, PEER, Protocol, Result, Spec, TestLab,
    ensure, eventually, ipv4, wait_for,
};
use serde_json::Value;

use crate::{PORT, await_agent, is_seen_as, small_node, with_and_without_offloads};

/// Repair takes under 5 s. This allows for a busy machine, and is well short of the agent's
/// routine pass, which would mend what it had not noticed.
const HEALING: Duration = Duration::from_secs(20);

/// Whom a server sees, asked with little patience.
fn seen(from: &Netns, to: IpAddr) -> Result<String> {
    let limit = Duration::from_millis(300);
    let stream =
        from.enter(|| Ok(TcpStream::connect_timeout(&SocketAddr::from((to, PORT)), limit)?))?;
    stream.set_read_timeout(Some(limit))?;
    let greeting = BufReader::new(stream).lines().next().context("no greeting")??;
    Ok(greeting.split(':').next().unwrap_or_default().into())
}

#[test]
fn the_node_heals_whatever_is_deleted_or_flaps() -> Result<()> {
    with_and_without_offloads(&small_node(), |lab| {
        let (first, second) = lab.pods_on_two_enis("node1")?;
        let (status, node, peer) = (lab.node("node1")?, lab.netns("node1")?, lab.netns("peer")?);
        let _servers = [&lab.netns("internet")?, &second.netns].map(|at| Echo::start(at, PORT));
        let lasting = Connection::open(&second.netns, Protocol::Tcp, (INTERNET, PORT))?;
        let [primary, secondary] = [0, 1].map(|index| status.enis[index].link.clone().unwrap());
        let veth = second.host_link().context("no veth")?;
        let state = || {
            let routes = "ip rule; ip route show table 7060; ip route | grep -c 'scope link'";
            lab.sh("node1", &format!("{routes}; echo /sys/fs/bpf/podlane/links/*"))
        };
        let before = state()?;
        let flap = |link: &str| format!("ip link set {link} down; ip link set {link} up");
        for damage in [
            "for priority in 511 512 32700 32701 32800; do ip rule delete priority $priority; done"
                .into(),
            format!(
                "ip route flush table 7060; ip route flush table 7061; ip route flush dev {veth}"
            ),
            "ip neighbour flush all nud all".into(),
            format!("ip link set {secondary} down"),
            format!("ip link set {veth} address 02:00:00:00:00:99; ip address flush dev {veth}"),
            flap(veth),
            flap(&primary),
            format!(
                "rm -f /sys/fs/bpf/podlane/links/*; for link in {primary} {veth}; do tc qdisc delete dev $link clsact || true; done"
            ),
        ] {
            lab.sh("node1", &damage)?;
            let start = Instant::now();
            wait_for(&format!("repair after `{damage}`"), HEALING, || {
                // This comes first, since a link that has lost its pin carries packets for a moment longer.
                ensure!(state()? == before, "it was:\n{before}and is:\n{}", state()?);
                ensure!(seen(&second.netns, INTERNET)? == status.primary_ip.to_string());
                ensure!(seen(&peer, second.ip).context("from outside")? == PEER.to_string());
                seen(&first.netns, second.ip).context("from a pod")?;
                seen(&node, second.ip).context("from the node")?;
                seen(&node, INTERNET).context("from the node to the internet")?;
                Ok(())
            })?;
            println!("{:?} after `{damage}`", start.elapsed());
        }
        lasting.round_trip().map(drop)
    })
}

#[test]
fn snat_follows_the_node_to_another_address() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1))?;
    let (pod, status) = (lab.add_pod("node1", "client")?, lab.node("node1")?);
    let _server = Echo::start(&lab.netns("peer")?, PORT)?;
    is_seen_as(&pod.netns, (PEER, PORT), status.primary_ip)?;
    let (new, link) = (ipv4(10, 0, 31, 200), status.enis[0].link.as_ref().unwrap());
    lab.fault(Fault::Route { address: new, node: "node1".into() })?;
    lab.sh("node1", &format!("ip address flush dev {link}; ip address add {new}/19 dev {link}"))?;
    wait_for("the new address to be used", HEALING, || {
        ensure!(seen(&pod.netns, PEER)? == new.to_string());
        Ok(())
    })
}

#[test]
fn a_veths_macs_are_set_so_that_udev_leaves_them_alone() -> Result<()> {
    const SET_BY_USER: &str = "3\n";
    let lab = TestLab::up(Spec::workers(1))?;
    let pod = lab.add_pod("node1", "pod")?;
    for (target, link) in [("node1", pod.host_link().context("no veth")?), ("pod", "eth0")] {
        assert_eq!(
            lab.sh(target, &format!("cat /sys/class/net/{link}/addr_assign_type"))?,
            SET_BY_USER
        );
    }
    Ok(())
}

#[test]
fn others_filters_stay_and_see_the_traffic_that_goes_to_the_stack() -> Result<()> {
    let lab = crate::patient_lab(Spec::workers(1))?;
    let (pod, node) = (lab.add_pod("node1", "pod")?, lab.ip("node1")?);
    let veth = pod.host_link().context("no veth")?;
    let _server = Echo::named("node", &lab.netns("node1")?, (node, PORT))?;
    let mirror = "u32 match u32 0 0 action mirred egress mirror dev tap";
    let script = format!(
        "ip link add name tap up type veth peer name tapped; ip link set tapped up; tc qdisc replace dev {veth} clsact
        for hook in ingress egress; do tc filter add dev {veth} $hook priority 9 protocol ip {mirror}; done"
    );
    lab.sh("node1", &script)?;
    let mirrored = |hook: &str| {
        let filters: Value = serde_json::from_str(
            &lab.sh("node1", &format!("tc -s -j filter show dev {veth} {hook} priority 9"))?,
        )?;
        let mut filters = filters.as_array().into_iter().flatten();
        filters
            .find_map(|filter| filter["options"]["actions"][0]["stats"]["packets"].as_u64())
            .context("the filter has gone")
    };
    let agent = lab.agent("node1")?;
    agent.stop()?;
    agent.start()?;
    let before = [mirrored("ingress")?, mirrored("egress")?];
    is_seen_as(&pod.netns, (node, PORT), pod.ip)?;
    assert!(mirrored("ingress")? > before[0] && mirrored("egress")? > before[1]);
    Ok(())
}

/// Classic tc cannot share a link with one, and TCX can.
#[test]
fn an_ingress_qdisc_on_an_eni_is_harmless_or_is_named() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let (agent, status) = (lab.agent("node1")?, lab.node("node1")?);
    let link = status.enis[0].link.as_ref().context("no link")?;
    lab.sh("node1", &format!("tc qdisc add dev {link} ingress"))?;
    agent.spawn()?;
    if KernelVersion::current()? < KernelVersion::new(6, 6, 0) {
        eventually("the qdisc to be named", || {
            ensure!(agent.log().contains(&format!("{link} has an `ingress` qdisc")));
            Ok(())
        })?;
        lab.sh("node1", &format!("tc qdisc delete dev {link} ingress"))?;
    }
    await_agent(&lab)?;
    let _server = Echo::start(&lab.netns("internet")?, PORT)?;
    is_seen_as(&lab.add_pod("node1", "pod")?.netns, (INTERNET, PORT), status.primary_ip)
}
