//! On the stack, netfilter translates and the kernel routes, so the owner's rules see what they would
//! see under aws-node.

use std::net::SocketAddr;

use podlane_tests::{Connection, Context, Family, Protocol, Result, ensure, wait_for};

use crate::pair::{Expectation, NOTICE, Pair, await_outcomes, with_rest};
use crate::site::PORT;

const NO_HOST_PORT: &[Expectation] = &[("peer > node:8080", "dropped")];

#[test]
fn rules_see_a_host_port_before_and_after_its_translation() -> Result<()> {
    let pair = Pair::up("{}")?;
    // This is how firewalld lets published ports in.
    let only_translated = "nft 'table inet owner { chain c { type filter hook forward priority 0;
        ct state established accept; ct status dnat accept; ip saddr 10.0.0.0/16 accept; drop; }; }'";
    pair.compare(only_translated, &[("peer > server", "dropped")], "nft delete table inet owner")?;
    for rule in [
        "-t raw VERB PREROUTING -d $NODE -p PROTOCOL --dport 8080 -j DROP",
        "VERB FORWARD -p PROTOCOL -m conntrack --ctorigdstport 8080 -j DROP",
    ] {
        let script = |verb| {
            let rule = rule.replace("VERB", verb).replace("PROTOCOL", "$protocol");
            format!("for protocol in tcp udp; do iptables {rule}; done")
        };
        pair.compare(&script("-I"), NO_HOST_PORT, &script("-D"))?;
    }
    Ok(())
}

#[test]
fn rules_see_the_eni_that_has_a_pods_address() -> Result<()> {
    const AS_USUAL: [Expectation; 5] = [
        ("second > neighbour", "neighbour saw second"),
        ("second > peer", "peer saw node"),
        ("neighbour > second", "second saw neighbour"),
        ("peer > second", "second saw peer"),
        ("peer > node:8081", "second saw peer"),
    ];
    let pair = Pair::with_second_enis(Family::V4)?;
    pair.expect(&AS_USUAL)?;
    #[rustfmt::skip]
    let set_ups: [(&str, &[Expectation]); 3] = [
        // NixOS has this rule.
        ("-t mangle VERB PREROUTING -m rpfilter --validmark --invert -j DROP", &[]),
        ("-t nat VERB POSTROUTING -o $ENI -j MASQUERADE", &[("client > neighbour", "neighbour saw node")]),
        ("VERB FORWARD -o $SECOND_ENI -j DROP", &[
            ("second > neighbour", "dropped"),
            ("neighbour > second", "dropped"),
            ("peer > second", "dropped"),
        ]),
    ];
    for (rule, changed) in set_ups {
        let all: Vec<_> = with_rest(changed, &AS_USUAL).into_iter().copied().collect();
        let command = |verb| format!("iptables {}", rule.replace("VERB", verb));
        pair.sh(&command("-A"))?;
        pair.await_stack()?;
        pair.expect(&all)?;
        pair.sh(&command("-D"))?;
        pair.expect_fast_path()?;
    }
    Ok(())
}

#[test]
fn an_exemption_in_iptables_spares_a_connection_snat() -> Result<()> {
    const EXEMPT: Expectation = ("client > peer", "peer saw client");
    let pair = Pair::up("{}")?;
    let rule = |verb| format!("-t nat {verb} POSTROUTING -d 10.100.0.0/16 -j ACCEPT");
    let saved = |save: &str| pair.lab.sh("node1", &format!("{save} -t nat"));
    pair.compare(
        &format!("iptables {}", rule("-I")),
        &[EXEMPT],
        &format!("iptables {}", rule("-D")),
    )?;
    ensure!(!saved("iptables-save")?.contains("podlane"));

    // aws-node's rules are in the other iptables here, so this has no counterpart.
    pair.lab.sh("node1", &format!("iptables-legacy {}", rule("-I")))?;
    let expected = [&EXEMPT, &("client > internet", "internet saw node")];
    await_outcomes(&pair.ours, &expected)?;
    let rules = saved("iptables-legacy-save")?;
    ensure!(rules.matches("podlane: ").count() == 2, rules);
    pair.lab.agent("node1")?.stop()?;
    pair.lab.sh("node1", "podlane uninstall --force --keep-enis")?;
    let rules = saved("iptables-legacy-save")?;
    ensure!(rules.contains("10.100.0.0/16") && !rules.contains("podlane"), rules);
    Ok(())
}

/// The second rule comes while podlane's markers are there, and stands before them.
#[test]
fn an_exemption_in_iptables_keeps_a_connection_from_host_ports() -> Result<()> {
    const REFUSED: [Expectation; 2] =
        [("peer > node:8080", "refused"), ("client > node:8080", "refused")];
    let pair = Pair::up("{}")?;
    let exempt = |client| format!("-t nat -I PREROUTING -s {client} -j ACCEPT");
    pair.sh(&format!("iptables {}", exempt("$PEER")))?;
    pair.expect(&[REFUSED[0], ("client > node:8080", "server saw client")])?;
    let undo =
        "for client in $PEER $CLIENT; do iptables -t nat -D PREROUTING -s $client -j ACCEPT; done";
    pair.compare(&format!("iptables {}", exempt("$CLIENT")), &REFUSED, undo)?;

    // portmap's rules are in the other iptables here, so this has no counterpart.
    let expected = [&REFUSED[0], &("neighbour > node:8080", "server saw neighbour")];
    pair.ours.sh(&pair.lab, &format!("iptables-legacy {}", exempt("$PEER")))?;
    await_outcomes(&pair.ours, &expected)
}

/// No key has been agreed, so nothing that the policy selects can leave.
#[test]
fn an_ipsec_policy_for_the_nodes_address_binds_its_pods() -> Result<()> {
    let selector = "src $NODE dst 10.100.0.0/24 dir out";
    let template = "tmpl src $NODE dst $INTERNET proto esp mode tunnel";
    Pair::up("{}")?.compare(
        &format!("ip xfrm policy add {selector} {template}"),
        &[("client > peer", "dropped"), ("peer > node:8080", "dropped")],
        &format!("ip xfrm policy delete {selector}"),
    )
}

/// An NFS server accepts only a client's port that is below 1024.
#[test]
fn a_privileged_source_port_stays_privileged_on_both_paths() -> Result<()> {
    let pair = Pair::up("snat: {portRange: 40000-49999}")?;
    let (client, peer) = (pair.ours.netns("client"), (pair.ours.ip("peer"), PORT));
    for offset in [0, 1] {
        for (port, range) in [(100, 1..=511), (700, 600..=1023), (2000, 40_000..=49_999)] {
            for protocol in Protocol::BOTH {
                let source = SocketAddr::new(Family::V4.any(), port + offset);
                let seen =
                    Connection::open_from(client, source, protocol, peer)?.round_trip()?.source;
                ensure!(
                    range.contains(&seen.port()),
                    "{protocol:?} from {source} came from {seen}"
                );
            }
        }
        pair.sh("iptables -A FORWARD -d 198.18.0.1 -j DROP")?;
        pair.await_stack()?;
    }
    Ok(())
}

/// Whom `peer` sees as the client while the agent cannot repair what `damage` does.
fn seen_after(pair: &Pair, damage: &str) -> Result<String> {
    let (agent, peer) = (pair.lab.agent("node1")?, (pair.ours.ip("peer"), PORT));
    agent.signal("STOP")?;
    pair.ours.sh(&pair.lab, damage)?;
    let meanwhile = Connection::once(pair.ours.netns("client"), Protocol::Tcp, peer);
    agent.signal("CONT")?;
    Ok(pair.ours.name_of(meanwhile?.source.ip()))
}

#[test]
fn flushed_rules_leak_no_pods_address_on_a_node_with_exemptions() -> Result<()> {
    let pair = Pair::up("{}")?;
    let accept = "iptables -t nat -I POSTROUTING -d $INTERNET -j ACCEPT";
    let untrack = "iptables -t raw -I PREROUTING -d $INTERNET -j NOTRACK";
    for (exemption, damage) in [
        (accept, "iptables -t nat -F"),
        (accept, "nft flush chain ip podlane node-source"),
        (accept, "nft flush ruleset"),
        (untrack, "nft delete table ip podlane"),
    ] {
        pair.ours.sh(&pair.lab, exemption)?;
        let expected = [&("client > internet", "dropped"), &("client > peer", "peer saw node")];
        await_outcomes(&pair.ours, &expected).with_context(|| exemption.to_owned())?;
        ensure!(seen_after(&pair, damage)? == "node", "{damage}");
    }
    Ok(())
}

/// The reload comes before the agent's next look, which therefore finds the rules that it found last time.
#[test]
fn an_exemption_holds_after_a_reload_that_has_just_removed_podlanes_markers() -> Result<()> {
    let pair = Pair::up("{}")?;
    let accept = "iptables -t nat -I POSTROUTING -d $INTERNET -j ACCEPT";
    let await_markers =
        "until [ $(iptables -t nat -S | grep -c podlane:) = 2 ]; do sleep 0.02; done";
    let reload =
        format!("{accept}; timeout 60 sh -c '{await_markers}'; iptables -t nat -F; {accept}");
    pair.ours.sh(&pair.lab, &reload)?;
    await_outcomes(&pair.ours, &[&("client > internet", "dropped")])
}

#[test]
fn flushed_rules_leak_no_pods_address_and_come_back() -> Result<()> {
    let pair = Pair::up("datapath: {fastPath: false}")?;
    let rules = || pair.lab.sh("node1", "nft list ruleset");
    let before = rules()?;
    for damage in ["nft flush ruleset", "nft flush chain ip podlane node-source"] {
        ensure!(seen_after(&pair, damage)? == "node", "{damage}");
        wait_for(damage, NOTICE, || {
            ensure!(rules()? == before, "the rules are not back");
            Ok(())
        })?;
    }
    pair.expect(&[])
}
