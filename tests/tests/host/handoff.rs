//! Fast connections that move to the stack, where conntrack knows another connection by the same ports.

use podlane_tests::{Connection, Context, Protocol, Result, ensure};

use crate::pair::Pair;
use crate::site::PORT;

/// A rule leads the node's own connections from this port to the echo, as kube-proxy would from a Service's.
const TRANSLATED_PORT: u16 = 9;

#[test]
fn two_connections_that_the_stack_would_give_one_port_both_go_on() -> Result<()> {
    let pair = Pair::up("{}")?;
    let (site, peer) = (&pair.ours, pair.ours.ip("peer"));
    for protocol in ["tcp", "udp"] {
        let rule = format!("-d $PEER -p {protocol} --dport {TRANSLATED_PORT} -j DNAT --to :{PORT}");
        site.sh(&pair.lab, &format!("iptables -t nat -A OUTPUT {rule}"))?;
    }
    let mut connections = Vec::new();
    for protocol in Protocol::BOTH {
        for port in [TRANSLATED_PORT, PORT] {
            let pods = Connection::open(site.netns("client"), protocol, (peer, PORT))?;
            // This is the node's address, with the port that SNAT has picked.
            let source = pods.round_trip()?.source;
            let nodes = Connection::open_from(site.netns("node"), source, protocol, (peer, port))?;
            for (owner, connection) in [("pod", pods), ("node", nodes)] {
                let case =
                    format!("the {owner}'s {protocol:?}, with the node's to the port {port}");
                connections.push((case, connection.round_trip()?, connection));
            }
        }
    }
    ensure!(site.sh(&pair.lab, "podlane flows")?.matches("snat (pod to eni)").count() >= 4);

    pair.sh("iptables -A FORWARD -m conntrack ! --ctstate ESTABLISHED -j DROP")?;
    pair.await_stack()?;
    for (case, first, connection) in connections {
        let reply = connection.round_trip().with_context(|| case.clone())?;
        ensure!(reply == first, "{case}: {first:?} has become {reply:?}");
    }
    Ok(())
}
