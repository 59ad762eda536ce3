//! Real traffic through nodes that the real agent has set up.

mod branches;
mod crowding;
mod differential;
mod ipsec;
mod memory;
mod mtu;
mod nat;
mod raw;
mod reach;
mod repair;
mod upgrades;

use std::net::IpAddr;
use std::time::Duration;

use podlane_tests::{Connection, Netns, Protocol, Result, Spec, TestLab, ensure, wait_for};

const PORT: u16 = 7;

/// Runs `test` in a lab whose links hide wrong checksums, and in one whose links check them.
fn with_and_without_offloads(spec: &Spec, test: impl Fn(&TestLab) -> Result<()>) -> Result<()> {
    [true, false].into_iter().try_for_each(|offloads| {
        println!("offloads: {offloads}");
        test(&TestLab::up(spec.clone().offloads(offloads))?)
    })
}

/// Waits longer than the lab does, since the verifier may be running on an emulated CPU.
fn await_agent(lab: &TestLab) -> Result<()> {
    wait_for("the agent", Duration::from_mins(4), || lab.agent("node1")?.wait_until_ready())
}

/// A lab of one node, for the tests that also run in QEMU.
fn patient_lab(spec: Spec) -> Result<TestLab> {
    let lab = TestLab::up(spec.no_agent())?;
    lab.agent("node1")?.spawn()?;
    await_agent(&lab).map(|()| lab)
}

/// Checks that an echo server answers by TCP and UDP, and sees `source` as its client.
fn is_seen_as(from: &Netns, to: (IpAddr, u16), source: IpAddr) -> Result<()> {
    for protocol in Protocol::BOTH {
        let seen = Connection::once(from, protocol, to)?.source;
        ensure!(seen.ip() == source, "{to:?} saw {seen} by {protocol:?}, and not {source}");
    }
    Ok(())
}

/// One node, with room for only three pods on its primary ENI.
fn small_node() -> Spec {
    Spec::workers(1).instance_type("t3.small")
}
