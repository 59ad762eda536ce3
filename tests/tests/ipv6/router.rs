//! The node's own neighbour discovery and router advertisements.

use std::thread::sleep;

use podlane_tests::{Echo, Protocol, ROUTER_LIFETIME, Result, Stream, TestLab, eventually, ping};

use crate::{PEER, PORT, nodes};

/// Under Cilium, turning forwarding on cut the node off, and SNAT dropped its router discovery.
/// <https://github.com/cilium/cilium/issues/21819>
/// <https://github.com/cilium/cilium/issues/48093>
#[test]
fn the_default_route_outlives_the_agents_start_and_returns_after_a_flush() -> Result<()> {
    let lab = TestLab::up(nodes(1).no_agent())?;
    let (node, _server) = (lab.netns("node1")?, Echo::start(&lab.netns("peer")?, PORT)?);
    let stream = Stream::start(&node, Protocol::Udp, (PEER, PORT))?;
    lab.agent("node1")?.start()?;
    let pod = lab.add_pod("node1", "web")?;
    sleep(3 * ROUTER_LIFETIME);
    assert!(stream.finish()? > 0);
    ping(&pod.netns, PEER)?;

    lab.sh("node1", "ip -6 route flush proto ra; ip -6 neighbour flush dev ens5")?;
    eventually("the route and the neighbour to return", || ping(&node, PEER))?;
    eventually("the pod to have its route", || ping(&pod.netns, PEER)).map(drop)
}
