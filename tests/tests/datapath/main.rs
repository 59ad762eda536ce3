//! Real traffic through nodes that the real agent has set up.

mod differential;
mod mtu;
mod nat;
mod raw;
mod reach;
mod repair;
mod upgrades;

use std::net::Ipv4Addr;

use podlane_tests::{Connection, Netns, Protocol, Result, Spec, TestLab, ensure};

const PORT: u16 = 7;

/// Runs `test` in a lab whose links hide wrong checksums, and in one whose links check them.
fn with_and_without_offloads(spec: &Spec, test: impl Fn(&TestLab) -> Result<()>) -> Result<()> {
    [true, false].into_iter().try_for_each(|offloads| {
        println!("offloads: {offloads}");
        test(&TestLab::up(spec.clone().offloads(offloads))?)
    })
}

/// Checks that an echo server answers by TCP and UDP, and sees `source` as its client.
fn is_seen_as(from: &Netns, to: (Ipv4Addr, u16), source: Ipv4Addr) -> Result<()> {
    for protocol in Protocol::BOTH {
        let seen = Connection::once(from, protocol, to)?.source;
        ensure!(*seen.ip() == source, "{to:?} saw {seen} by {protocol:?}, and not {source}");
    }
    Ok(())
}

/// One node, with room for only three pods on its primary ENI.
fn small_node() -> Spec {
    Spec::workers(1).instance_type("t3.small")
}
