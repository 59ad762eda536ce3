//! The owner's routes, rules and links.

use podlane_tests::{
    Connection, Context, Echo, EniSpec, Fault, NodeSpec, PEER, Protocol, Result, Spec, SubnetSpec,
    TestLab, ensure, eventually, subnet_id, transfer, wait_for,
};
use rustix::net::sockopt;

use crate::pair::{Expectation, NOTICE, Pair, await_outcomes, with_unchanged};
use crate::site::{PORT, Site, greeting};
use crate::{explain, tunnel};

#[test]
fn routes_and_rules_that_refuse_a_destination_bind_pods() -> Result<()> {
    let pair = Pair::up("{}")?;
    #[rustfmt::skip]
    let set_ups: [(&str, &[Expectation]); 6] = [
        ("route VERB blackhole $INTERNET", &[("client > internet", "dropped")]),
        ("route VERB prohibit $NEIGHBOUR", &[("client > neighbour", "unreachable")]),
        ("route VERB unreachable 203.0.113.0/24", &[("client > internet", "unreachable")]),
        ("rule VERB from $CLIENT to $INTERNET prohibit priority 1000", &[("client > internet", "unreachable")]),
        ("rule VERB to $INTERNET dport 7 blackhole priority 32765", &[("client > internet", "dropped")]),
        ("route VERB blackhole $PEER", &[
            ("client > peer", "dropped"),
            ("peer > server", "dropped"),
            ("peer > node:8080", "dropped"),
        ]),
    ];
    for (command, changed) in set_ups {
        let command = |verb| format!("ip {}", command.replace("VERB", verb));
        pair.sh(&command("add"))?;
        pair.expect(changed)?;
        explain::check(&pair, &with_unchanged(changed))?;
        pair.sh(&command("delete"))?;
        pair.expect_fast_path()?;
    }
    Ok(())
}

/// Gives the node's link `$LINK` and the guest's `vpn0` their addresses.
const ADDRESSES: &str = "
    ip address add 172.31.0.1/24 dev $LINK; ip link set $LINK up
    ip -n $GUEST_NETNS address add $GUEST/24 dev vpn0; ip -n $GUEST_NETNS link set vpn0 up
    ip -n $GUEST_NETNS route add default via 172.31.0.1";

const OVER_THE_LINK: [Expectation; 4] = [
    ("client > guest", "guest saw node"),
    ("guest > server", "server saw guest"),
    ("guest > 172.31.0.1:8080", "server saw guest"),
    ("guest > node:8080", "server saw guest"),
];

fn routes_lead_over_the_link(pair: &Pair) -> Result<()> {
    pair.expect(&OVER_THE_LINK)?;
    // The kernel serves a new address before the agent has heard of it.
    wait_for("explain", NOTICE, || explain::check(pair, &with_unchanged(&OVER_THE_LINK)))?;
    for site in pair.sites() {
        transfer(site.netns("client"), (site.ip("guest"), PORT), 1 << 20)?;
        transfer(site.netns("guest"), (site.ip("node"), 8080), 1 << 20)?;
    }
    // The guest now also answers for the internet host's address.
    pair.sh("ip -n $GUEST_NETNS address add $INTERNET dev lo")?;
    let serve =
        |site: &Site| Echo::named("guest", site.netns("guest"), (site.ip("internet"), PORT + 1));
    let _servers = [serve(&pair.ours)?, serve(&pair.theirs)?];
    let diverted = ("client > internet:8", "guest saw node");
    for (apply, undo) in [
        ("ip route add $INTERNET via $GUEST", "ip route delete $INTERNET"),
        (
            "ip route add default via $GUEST table 100; ip rule add from $CLIENT to $INTERNET table 100",
            "ip rule delete table 100",
        ),
    ] {
        pair.sh(apply)?;
        for site in pair.sites() {
            await_outcomes(site, &[&diverted]).with_context(|| format!("after `{apply}`"))?;
        }
        explain::check(pair, &[&diverted])?;
        pair.sh(undo)?;
        pair.expect_fast_path()?;
    }
    Ok(())
}

#[test]
fn pods_and_host_ports_are_reached_over_a_veth() -> Result<()> {
    let pair = Pair::up("{}")?;
    pair.sh(&format!(
        "LINK=vpn0; ip link add vpn0 type veth peer vpn0 netns $GUEST_NETNS {ADDRESSES}"
    ))?;
    routes_lead_over_the_link(&pair)
}

#[test]
fn pods_and_host_ports_are_reached_over_a_bridge() -> Result<()> {
    let pair = Pair::up("{}")?;
    // Conntrack then sees packets at the bridge's ports, and kube-proxy drops those it cannot place.
    let bridge = "echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
        iptables -A FORWARD -i docker0 -m conntrack --ctstate INVALID -j DROP
        LINK=docker0; ip link add docker0 type bridge
        ip link add port0 master docker0 up type veth peer vpn0 netns $GUEST_NETNS";
    pair.sh(&format!("{bridge} {ADDRESSES}"))?;
    routes_lead_over_the_link(&pair)
}

#[test]
fn pods_and_host_ports_are_reached_over_a_tunnel() -> Result<()> {
    let pair = Pair::up("{}")?;
    for site in pair.sites() {
        tunnel::join([site.netns("node"), site.netns("guest")])?;
    }
    pair.sh(&format!("LINK=vpn0 {ADDRESSES}"))?;
    routes_lead_over_the_link(&pair)?;
    pair.sh("ip link delete vpn0; ip -n $GUEST_NETNS link delete vpn0")
}

#[test]
fn a_routes_mtu_is_the_paths() -> Result<()> {
    let pair = Pair::up("{}")?;
    pair.sh("ip route add 10.100.0.0/16 via 10.0.0.1 mtu 1300
        ip route add $NEIGHBOUR dev $ENI mtu 4000
        ip route add default via 10.0.0.1 mtu 1200 table 100; ip rule add to $INTERNET table 100")?;
    for site in pair.sites() {
        for (host, mtu) in [("peer", 1300), ("neighbour", 4000), ("internet", 1200)] {
            let to = (site.ip(host), PORT);
            wait_for(&format!("the MTU from {} to {host}", site.node), NOTICE, || {
                let connection = Connection::open(site.netns("client"), Protocol::Udp, to)?;
                connection.socket.send(&vec![0; mtu as usize]).ok();
                ensure!(sockopt::ip_mtu(&connection.socket)? == mtu);
                Ok(())
            })?;
            transfer(site.netns("client"), to, 1 << 20)?;
        }
    }
    Ok(())
}

#[test]
fn the_users_own_eni_is_reached_by_pods_and_has_the_host_ports() -> Result<()> {
    let pair = Pair::up("{}")?;
    for site in pair.sites() {
        let id = pair.lab.fault(Fault::AddEni(EniSpec::on(site.node)))?;
        let (ip, link) = eventually("the ENI's link", || {
            let mut enis = pair.lab.node(site.node)?.enis.into_iter();
            let eni =
                enis.find(|eni| Some(&eni.id) == id.as_ref()).context("it is not attached")?;
            Ok((eni.primary_ip, eni.link.context("it has no link")?))
        })?;
        site.sh(
            &pair.lab,
            &format!(
                "ip address add {ip}/19 dev {link} noprefixroute; ip link set {link} up
            echo 2 >/proc/sys/net/ipv4/conf/{link}/rp_filter
            ip route add default via 10.0.0.1 dev {link} onlink table 200
            ip rule add from {ip} table 200 priority 10001"
            ),
        )?;
        let _server = Echo::named("own", site.netns("node"), (ip, PORT))?;
        let mut cases =
            vec![("client", PORT, "own"), ("peer", PORT, "own"), ("client", 8080, "server")];
        // Under aws-node this reply leaves by the primary ENI, and the VPC drops it.
        cases.extend((site.node == pair.ours.node).then_some(("peer", 8080, "server")));
        for ((from, port, server), protocol) in
            cases.into_iter().flat_map(|case| Protocol::BOTH.map(|protocol| (case, protocol)))
        {
            wait_for(&format!("{protocol:?} from {from} to {}:{port}", site.node), NOTICE, || {
                let seen = greeting(site.netns(from), protocol, (ip, port).into())?;
                ensure!(seen == (site.ip(from), server.into()), "{seen:?}");
                Ok(())
            })?;
        }
    }
    pair.expect_fast_path()
}

#[test]
fn a_users_eni_in_another_subnet_does_not_cut_pods_off_from_that_subnet() -> Result<()> {
    let spec = Spec::workers(1).subnet(SubnetSpec::new("other", "10.0.64.0/24"));
    let lab = TestLab::up(spec.node(NodeSpec::new("far").subnet("other")))?;
    let pod = lab.add_pod("node1", "pod")?;
    lab.fault(Fault::AddEni(EniSpec { subnet: "other".into(), ..EniSpec::on("node1") }))?;
    let eni = lab.node("node1")?.enis.into_iter().find(|eni| eni.subnet_id == subnet_id("other"));
    let (ip, link) = eni.and_then(|eni| Some((eni.primary_ip, eni.link?))).context("no ENI")?;
    lab.sh("node1", &format!("ip address add {ip}/24 dev {link}; ip link set {link} up"))?;
    let _server = Echo::named("far", &lab.netns("far")?, (lab.ip("far")?, PORT))?;
    for (from, source) in [("pod", pod.ip), ("node1", ip)] {
        wait_for(from, NOTICE, || {
            let (seen, _) =
                greeting(&lab.netns(from)?, Protocol::Tcp, (lab.ip("far")?, PORT).into())?;
            ensure!(seen == source, "the server saw {seen}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_nodes_own_marked_packets_are_routed_as_before() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1))?;
    // wg-quick gives this mark to a tunnel's encrypted packets.
    lab.sh("node1", &format!("ping -c 1 -W 20 -m 51820 {PEER}")).map(drop)
}

#[test]
fn ipsec_policies_bind_pods() -> Result<()> {
    let policy = |verb| format!("ip xfrm policy {verb} dst $INTERNET dir out");
    let block = policy("add") + " action block";
    Pair::up("{}")?.compare(&block, &[("client > internet", "dropped")], &policy("delete"))
}
