//! On the stack, netfilter translates and the kernel routes, so the owner's rules see what they would
//! see under aws-node.

use std::net::SocketAddr;

use podlane_tests::{Connection, Family, Protocol, Result, ensure, wait_for};

use crate::pair::{Expectation, NOTICE, Pair, check};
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
        let is_kept = |usual: &&Expectation| changed.iter().all(|other| other.0 != usual.0);
        let all: Vec<_> = changed.iter().chain(AS_USUAL.iter().filter(is_kept)).copied().collect();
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
    wait_for("the exemption", NOTICE, || check(&pair.ours, &expected))?;
    let rules = saved("iptables-legacy-save")?;
    ensure!(rules.matches("podlane: not exempt from SNAT").count() == 1, rules);
    pair.lab.agent("node1")?.stop()?;
    pair.lab.sh("node1", "podlane uninstall --force --keep-enis")?;
    let rules = saved("iptables-legacy-save")?;
    ensure!(rules.contains("10.100.0.0/16") && !rules.contains("podlane"), rules);
    Ok(())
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

#[test]
fn flushed_rules_leak_no_pods_address_and_come_back() -> Result<()> {
    let pair = Pair::up("datapath: {fastPath: false}")?;
    let rules = || pair.lab.sh("node1", "nft list ruleset");
    let before = rules()?;
    for damage in ["nft flush ruleset", "nft flush chain ip podlane node-source"] {
        pair.lab.agent("node1")?.signal("STOP")?;
        pair.lab.sh("node1", damage)?;
        let meanwhile = Connection::once(
            pair.ours.netns("client"),
            Protocol::Tcp,
            (pair.ours.ip("peer"), PORT),
        );
        pair.lab.agent("node1")?.signal("CONT")?;
        ensure!(meanwhile?.source.ip() == pair.ours.ip("node"));
        wait_for(damage, NOTICE, || {
            ensure!(rules()? == before, "the rules are not back");
            Ok(())
        })?;
    }
    pair.expect(&[])
}
