//! IPv6 and dual-stack nodes, without Kubernetes. A test that links to a report keeps
//! a failure that users of other CNIs have reported from happening here.

mod commands;
mod egress;
mod ledger;
mod prefix;
mod router;
mod takeover;
mod traffic;

use std::net::IpAddr;

use podlane_tests::{
    Connection, Families, Family, Netns, Protocol, Result, Spec, TestLab, ensure, eventually,
};

const PORT: u16 = 7;
const INTERNET: IpAddr = Family::V6.twin(podlane_tests::INTERNET);
const PEER: IpAddr = Family::V6.twin(podlane_tests::PEER);

fn nodes(count: usize) -> Spec {
    Spec::workers(count).ip_family(Families::Ipv6)
}

/// Checks that an echo server answers by TCP and UDP, and sees `source` as its client.
fn is_seen_as(from: &Netns, to: (IpAddr, u16), source: IpAddr) -> Result<()> {
    for protocol in Protocol::BOTH {
        let seen = Connection::once(from, protocol, to)?.source.ip();
        ensure!(seen == source, "{to:?} saw {seen} by {protocol:?}, and not {source}");
    }
    Ok(())
}

/// Waits until `podlane status` on a node contains `words`.
fn await_status(lab: &TestLab, node: &str, words: &str) -> Result<()> {
    eventually(words, || {
        let status = lab.sh(node, "podlane status 2>&1 || true")?;
        ensure!(status.contains(words), "{status}");
        Ok(())
    })
}
