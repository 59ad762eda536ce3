//! The owner's firewall, in iptables and in nftables.

use podlane_tests::{
    Connection, Context, Protocol, Result, Run, Stream, ensure, forwarded, wait_for,
};

use crate::pair::{Expectation, NOTICE, Pair, await_outcomes, check};
use crate::site::PORT;

const NO_INTERNET: &[Expectation] = &[("client > internet", "dropped")];

/// Each rule's table, the rule, and what it changes.
#[rustfmt::skip]
const RULES: [(&str, &str, &[Expectation]); 8] = [
    ("filter", "FORWARD -d $INTERNET -j DROP", NO_INTERNET),
    ("filter", "FORWARD -s $CLIENT -d $SERVER -j REJECT", &[("client > server", "refused")]),
    ("filter", "FORWARD -s $PEER -d $SERVER -j DROP", &[("peer > server", "dropped"), ("peer > node:8080", "dropped")]),
    ("filter", "FORWARD ! -o docker0 -d $NEIGHBOUR -j REJECT", &[("client > neighbour", "refused")]),
    ("raw", "PREROUTING -i eni+ -d $INTERNET -j DROP", NO_INTERNET),
    ("mangle", "POSTROUTING -o $ENI -d $INTERNET -j DROP", NO_INTERNET),
    // This is how kube2iam and kiam guard the metadata service.
    ("nat", "PREROUTING -i eni+ -d $INTERNET -j DNAT --to $NODE", &[("client > internet", "node saw client")]),
    ("nat", "POSTROUTING -d $NEIGHBOUR -j MASQUERADE", &[("client > neighbour", "neighbour saw node")]),
];

fn rules_bind_pods(iptables: &str) -> Result<()> {
    let pair = Pair::up("{}")?;
    for (table, rule, changed) in RULES {
        let command = |verb| format!("{iptables} -w -t {table} {verb} {rule}");
        pair.compare(&command("-I"), changed, &command("-D"))?;
    }
    let compare = |apply: &str, changed, undo: &str| {
        pair.compare(
            &apply.replace("iptables", iptables),
            changed,
            &undo.replace("iptables", iptables),
        )
    };
    compare(
        "iptables -N OUTER; iptables -N INNER; iptables -I FORWARD -j OUTER
        iptables -A OUTER -g INNER; iptables -A INNER -d $INTERNET -j DROP",
        NO_INTERNET,
        "iptables -F INNER",
    )?;
    compare(
        "iptables -A FORWARD ! -d $INTERNET -j ACCEPT; iptables -P FORWARD DROP",
        NO_INTERNET,
        "iptables -P FORWARD ACCEPT",
    )?;
    compare(
        "ip rule add fwmark 1/1 blackhole priority 100
        iptables -t mangle -A PREROUTING -d $INTERNET -j MARK --set-mark 1/1",
        NO_INTERNET,
        "iptables -t mangle -D PREROUTING -d $INTERNET -j MARK --set-mark 1/1",
    )
}

#[test]
fn rules_in_iptables_nft_bind_pods() -> Result<()> {
    rules_bind_pods("iptables-nft")
}

#[test]
fn rules_in_legacy_iptables_bind_pods() -> Result<()> {
    rules_bind_pods("iptables-legacy")
}

#[test]
fn rules_in_nftables_bind_pods() -> Result<()> {
    let pair = Pair::up("{}")?;
    let chain =
        |hook: &str, rule: &str| format!("chain c {{ type {hook} priority -150; {rule}; }};");
    let redirected: &[_] = &[("client > internet", "node saw client")];
    for (family, body, changed) in [
        ("inet", chain("filter hook forward", "ip daddr $INTERNET drop"), NO_INTERNET),
        (
            "ip",
            chain("filter hook prerouting", "ip daddr { $INTERNET, 1.1.1.1 } drop"),
            NO_INTERNET,
        ),
        ("ip", chain("filter hook forward", "ip daddr vmap { $INTERNET : drop }"), NO_INTERNET),
        ("inet", chain("nat hook prerouting", "ip daddr $INTERNET dnat ip to $NODE"), redirected),
        ("inet", chain("filter hook postrouting", "ip daddr $INTERNET drop"), NO_INTERNET),
        (
            "netdev",
            chain("filter hook ingress device $ENI", "ip saddr $INTERNET drop"),
            NO_INTERNET,
        ),
    ] {
        let apply = format!("nft \"table {family} owner {{ {body} }}\"");
        pair.compare(&apply, changed, &format!("nft delete table {family} owner"))?;
    }
    Ok(())
}

/// What Docker 28 writes for its default bridge, with one published port.
const DOCKER: &str = "
    ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0
    for name in '' -BRIDGE -CT -FORWARD -ISOLATION-STAGE-1 -ISOLATION-STAGE-2 -USER; do
        iptables -N DOCKER$name
    done
    iptables -A FORWARD -j DOCKER-USER
    iptables -A FORWARD -j DOCKER-FORWARD
    iptables -A DOCKER -d 172.17.0.2 ! -i docker0 -o docker0 -p tcp --dport 80 -j ACCEPT
    iptables -A DOCKER ! -i docker0 -o docker0 -j DROP
    iptables -A DOCKER-BRIDGE -o docker0 -j DOCKER
    iptables -A DOCKER-CT -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
    for name in CT ISOLATION-STAGE-1 BRIDGE; do iptables -A DOCKER-FORWARD -j DOCKER-$name; done
    iptables -A DOCKER-FORWARD -i docker0 -j ACCEPT
    iptables -A DOCKER-ISOLATION-STAGE-1 -i docker0 ! -o docker0 -j DOCKER-ISOLATION-STAGE-2
    iptables -A DOCKER-ISOLATION-STAGE-2 -o docker0 -j DROP
    iptables -A DOCKER-USER -j RETURN
    iptables -t raw -A PREROUTING -d 172.17.0.2 ! -i docker0 -j DROP
    iptables -t nat -N DOCKER
    iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
    iptables -t nat -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
    iptables -t nat -A DOCKER -i docker0 -j RETURN
    iptables -t nat -A DOCKER ! -i docker0 -p tcp --dport 8888 -j DNAT --to 172.17.0.2:80";

#[test]
fn dockers_rules_and_rules_for_the_node_itself_keep_the_fast_path() -> Result<()> {
    for iptables in ["iptables-nft", "iptables-legacy"] {
        let pair = Pair::up("{}")?;
        let others = "iptables -A INPUT -p tcp --dport 23 -j DROP
            iptables -A OUTPUT -d 198.18.0.1 -j REJECT
            iptables -A FORWARD -d 169.254.77.1 -j DROP
            iptables -A FORWARD -m comment --comment counted
            nft 'table ip6 owner { chain c { type filter hook forward priority 0; drop; }; }'";
        pair.sh(&format!("{DOCKER}\n{others}").replace("iptables", iptables))?;
        // Once this rule has been noticed, so have those before it.
        let command = |verb| format!("{iptables} {verb} DOCKER-USER -d $INTERNET -j DROP");
        pair.compare(&command("-I"), NO_INTERNET, &command("-D"))?;
    }
    Ok(())
}

/// What Istio's ambient mode, Tailscale and CRI-O write on a node.
const ORDINARY_PROGRAMS: &str = "
    iptables -t nat -N ISTIO_POSTRT; iptables -t nat -A POSTROUTING -j ISTIO_POSTRT
    iptables -t nat -A ISTIO_POSTRT -p tcp -m owner --socket-exists -d 198.18.0.0/24 -j SNAT --to 169.254.7.127
    iptables -N ts-forward; iptables -I FORWARD -j ts-forward
    iptables -A ts-forward -i tailscale0 -j MARK --set-xmark 0x40000/0xff0000
    iptables -A ts-forward -m mark --mark 0x40000/0xff0000 -j ACCEPT
    iptables -A ts-forward -s 100.64.0.0/10 -o tailscale0 -j DROP
    iptables -t nat -N ts-postrouting; iptables -t nat -I POSTROUTING -j ts-postrouting
    iptables -t nat -A ts-postrouting -m mark --mark 0x40000/0xff0000 -j MASQUERADE
    for chain in KUBE-HOSTPORTS CRIO-HOSTPORTS-MASQ; do iptables -t nat -N $chain; done
    iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j KUBE-HOSTPORTS
    iptables -t nat -A KUBE-HOSTPORTS -p tcp --dport 8888 -j DNAT --to $CLIENT:7
    iptables -t nat -A POSTROUTING -m conntrack --ctstate DNAT -j CRIO-HOSTPORTS-MASQ
    iptables -t nat -A CRIO-HOSTPORTS-MASQ -s $CLIENT -d $CLIENT -j MASQUERADE
    nft 'table inet vpn {
        chain in { type filter hook forward priority 0; iifname vpn0 meta mark set meta mark or 0x400; }
        chain out { type nat hook postrouting priority 100; meta mark and 0xff00 == 0x400 masquerade
            meta skuid 1337 masquerade; }; }'";

#[test]
fn rules_that_cannot_match_a_forwarded_packet_of_a_pod_keep_the_fast_path() -> Result<()> {
    for iptables in ["iptables-nft", "iptables-legacy"] {
        let pair = Pair::up("{}")?;
        pair.sh(&ORDINARY_PROGRAMS.replace("iptables", iptables))?;
        // Once one of these has been noticed, so have those before it. No rule sets the second's mark,
        // so a tc filter may.
        for rule in ["-m owner ! --socket-exists", "-m mark --mark 0x2/0x2"] {
            let command = |verb| {
                format!("{iptables} -t mangle {verb} POSTROUTING {rule} -d 198.18.0.1 -j DROP")
            };
            pair.sh(&command("-A"))?;
            pair.await_stack()?;
            pair.sh(&command("-D"))?;
            pair.expect_fast_path()?;
        }
    }
    Ok(())
}

/// Its rules do apply to pods, so they cost the fast path.
#[test]
fn ip_masq_agents_rules_bind_pods() -> Result<()> {
    let rules = "iptables -t nat -N IP-MASQ-AGENT
        iptables -t nat -A IP-MASQ-AGENT -d $SERVER -j RETURN; iptables -t nat -A IP-MASQ-AGENT -j MASQUERADE
        iptables -t nat -A POSTROUTING -m addrtype ! --dst-type LOCAL -j IP-MASQ-AGENT";
    let changed = [("client > neighbour", "neighbour saw node")];
    Pair::up("{}")?.compare(rules, &changed, "iptables -t nat -F IP-MASQ-AGENT")
}

#[test]
fn a_rule_inside_a_chain_of_kube_proxys_binds_pods() -> Result<()> {
    let pair = Pair::up("{}")?;
    for iptables in ["iptables-nft", "iptables-legacy"] {
        let kube_proxys = "iptables -N KUBE-FORWARD; iptables -I FORWARD -j KUBE-FORWARD
            iptables -A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
            iptables -N KUBE-SERVICES; iptables -I FORWARD -j KUBE-SERVICES
            iptables -A KUBE-SERVICES -d 172.20.0.9 -m comment --comment 'a/b has no endpoints' -j REJECT";
        pair.sh(&kube_proxys.replace("iptables", iptables))?;
        for chain in ["KUBE-FORWARD", "KUBE-SERVICES"] {
            let rule =
                "-d $INTERNET -m comment --comment 'kubernetes has no business there' -j DROP";
            let command = |verb| format!("{iptables} {verb} {chain} {rule}");
            pair.compare(&command("-I"), NO_INTERNET, &command("-D"))?;
        }
    }
    Ok(())
}

/// The suite `services` does this with the real kube-proxy, which uses iptables-nft there.
#[test]
fn a_rule_inside_a_services_chain_in_legacy_iptables_costs_the_fast_path() -> Result<()> {
    let pair = Pair::up("{}")?;
    let kube_proxys = "nat -N KUBE-MARK-MASQ; nat -N KUBE-SVC-A
        nat -A KUBE-SVC-A ! -s 10.0.0.0/16 -d 172.20.0.9 -p tcp --dport 80 -j KUBE-MARK-MASQ
        for chain in KUBE-SEP-A KUBE-SEP-B; do
            nat -N $chain; nat -A $chain -s $SERVER -j KUBE-MARK-MASQ; nat -A $chain -p tcp -j DNAT --to $SERVER:7
        done
        nat -A KUBE-SVC-A -m statistic --mode random --probability 0.5 -j KUBE-SEP-A
        nat -A KUBE-SVC-A -j KUBE-SEP-B";
    let change = |script: &str| {
        pair.ours.sh(&pair.lab, &format!("nat() {{ iptables-legacy -w -t nat \"$@\"; }}\n{script}"))
    };
    change(kube_proxys)?;
    for rule in ["KUBE-SVC-A -s $CLIENT -j RETURN", "KUBE-SEP-B -p tcp -j DNAT --to $PEER"] {
        change(&format!("nat -I {rule}"))?;
        pair.await_stack()?;
        change(&format!("nat -D {rule}"))?;
        pair.expect_fast_path()?;
    }
    Ok(())
}

#[test]
fn a_new_rule_stops_open_connections_unless_it_spares_established_ones() -> Result<()> {
    let pair = Pair::up("{}")?;
    let open = |(path, protocol)| {
        let (client, server) = pair.ours.ends(path);
        let connection =
            Connection::open(pair.ours.netns(client), protocol, (server.ip(), server.port()))?;
        connection.round_trip().map(|reply| (connection, reply))
    };
    let paths = ["client > server", "client > peer", "peer > server", "peer > node:8080"];
    let cases = paths.map(|path| Protocol::BOTH.map(|protocol| (path, protocol))).concat();
    let connections = cases.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    pair.sh("iptables -A FORWARD -m conntrack ! --ctstate ESTABLISHED -j DROP")?;
    pair.await_stack()?;
    for (connection, first) in &connections {
        ensure!(connection.exchange(&[7; 1000])? == *first);
    }
    pair.sh("iptables -A FORWARD -j DROP")?;
    for (connection, first) in &connections {
        connection.socket.set_read_timeout(Some(std::time::Duration::from_millis(200)))?;
        ensure!(connection.round_trip().is_err(), "{first:?} goes on");
    }
    Ok(())
}

#[test]
fn aws_nodes_and_portmaps_rules_keep_the_fast_path() -> Result<()> {
    let pair = Pair::up("{}")?;
    let rules = pair.theirs.sh(&pair.lab, "iptables-save")?;
    let rules =
        rules.replace(&pair.theirs.ip("node").to_string(), &pair.ours.ip("node").to_string());
    let rules = rules.replace("8080", "8081");
    pair.lab.command("node1", "iptables-restore")?.feed(&rules)?;
    let command = |verb| format!("iptables {verb} FORWARD -d $INTERNET -j DROP");
    pair.compare(&command("-I"), NO_INTERNET, &command("-D"))
}

#[test]
fn the_rule_that_costs_the_fast_path_is_named_and_open_connections_go_on() -> Result<()> {
    let pair = Pair::up("{}")?;
    let (lab, to) = (&pair.lab, (pair.ours.ip("peer"), PORT));
    let stream = Stream::start(pair.ours.netns("client"), Protocol::Tcp, to)?;
    pair.sh(
        "iptables -N GUARD; iptables -A GUARD -d $INTERNET -j DROP; iptables -I FORWARD -j GUARD",
    )?;
    pair.expect(NO_INTERNET)?;
    let later = Connection::open(pair.ours.netns("client"), Protocol::Tcp, to)?;
    for command in ["status", "doctor"] {
        let output = lab.sh("node1", &format!("podlane {command} || true"))?;
        ensure!(output.contains(r#"the chain "GUARD""#), output);
    }
    ensure!(lab.agent("node1")?.get(9712, "/metrics")?.1.contains("podlane_fast_path 0"));
    pair.sh("iptables -F GUARD")?;
    stream.finish()?;
    pair.expect_fast_path()?;
    later.round_trip().map(drop)
}

#[test]
fn the_settings_decide_what_takes_the_stack_and_link_local_addresses_always_do() -> Result<()> {
    let pair = Pair::up("datapath: {fastPath: true}")?;
    let with = |settings: &str, expectations: &[&Expectation]| {
        pair.lab.agent("node1")?.set_settings(settings)?;
        await_outcomes(&pair.ours, expectations).with_context(|| settings.to_owned())
    };
    // The link-local address is one of the lab's own.
    pair.sh("iptables -t nat -I PREROUTING -i eni+ -d 169.254.77.1 -j DNAT --to $NODE
        iptables -I FORWARD -d $INTERNET -j DROP")?;
    let (guarded, blocked) = (("client > 169.254.77.1", "node saw client"), NO_INTERNET[0]);
    with("datapath: {fastPath: auto}", &[&guarded, &blocked])?;
    with("datapath: {fastPath: true}", &[&guarded, &("client > internet", "internet saw node")])?;
    with("datapath: {stackRanges: [203.0.113.0/24]}", &[&guarded, &blocked])?;
    // The rule names a range that takes the stack anyway, so the rest stays fast.
    wait_for("the fast path", NOTICE, || {
        let before = forwarded(pair.ours.netns("node"))?;
        check(&pair.ours, &[&("client > peer", "peer saw node")])?;
        ensure!(forwarded(pair.ours.netns("node"))? == before);
        Ok(())
    })
}
