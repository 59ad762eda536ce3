//! The owner's routes, rules and links.

use podlane_tests::{
    Connection, Context, Echo, EniSpec, Fault, Protocol, Result, ensure, eventually, transfer,
    wait_for,
};
use rustix::net::sockopt;

use crate::pair::{Expectation, NOTICE, Pair, check};
use crate::site::{PORT, Site, greeting};
use crate::tunnel;

#[test]
fn routes_and_rules_that_refuse_a_destination_bind_pods() -> Result<()> {
    let pair = Pair::up("{}")?;
    #[rustfmt::skip]
    let set_ups: [(&str, &[Expectation]); 6] = [
        ("route VERB blackhole $INTERNET", &[("client > internet", "dropped")]),
        ("route VERB prohibit $NEIGHBOUR", &[("client > neighbour", "unreachable")]),
        ("route VERB unreachable 203.0.113.0/24", &[("client > internet", "unreachable")]),
        ("rule VERB from $CLIENT to $INTERNET prohibit priority 2000", &[("client > internet", "unreachable")]),
        ("rule VERB to $INTERNET dport 7 blackhole priority 32765", &[("client > internet", "dropped")]),
        ("route VERB blackhole $PEER", &[
            ("client > peer", "dropped"),
            ("peer > server", "dropped"),
            ("peer > node:8080", "dropped"),
        ]),
    ];
    for (command, changed) in set_ups {
        let command = |verb| format!("ip {}", command.replace("VERB", verb));
        pair.compare(&command("add"), changed, &command("delete"))?;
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
            wait_for(apply, NOTICE, || check(site, &[&diverted])).context(site.node)?;
        }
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
    let bridge = "LINK=docker0; ip link add docker0 type bridge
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
