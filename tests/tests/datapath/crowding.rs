//! A pod that wants more of the flow table than there is.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::IpAddr;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use podlane_abi::{DropReason, State};
use podlane_tests::packet::{ACK, FIN, syn};
use podlane_tests::{
    Connection, Echo, Family, INTERNET, Pins, Protocol, Result, Spec, Stream, TestLab, ensure,
    eventually,
};
use rustix::net::sockopt::set_socket_linger;

use crate::nat::udp_socket;
use crate::raw::{Capture, Raw};
use crate::{PORT, is_seen_as, with_and_without_offloads};

fn small_table(flows: u32) -> Spec {
    Spec::workers(1).settings(&format!("datapath: {{maxFlows: {flows}}}"))
}

#[test]
fn a_flood_of_datagrams_costs_nobody_a_connection_and_its_sender_is_named() -> Result<()> {
    let lab = TestLab::up(small_table(2000))?;
    let (greedy, neighbour) = (lab.add_pod("node1", "greedy")?, lab.add_pod("node1", "neighbour")?);
    let (flood, pins) = (udp_socket(&greedy.netns, 0)?, Pins::of(&lab, "node1")?);
    let _server = Echo::start(&lab.netns("internet")?, PORT)?;
    let send = |ports: std::ops::Range<u16>| {
        ports.into_iter().try_for_each(|port| flood.send_to(b"flood", (INTERNET, port)).map(drop))
    };
    send(1000..2300)?;
    eventually("the pod to be named while a third of the table is free", || {
        let warnings = lab.podlane("node1", &["status"])?["warnings"].to_string();
        ensure!(warnings.contains("FlowTableCrowded") && warnings.contains("default/greedy"));
        let (_, metrics) = lab.agent("node1")?.get(9712, "/metrics")?;
        ensure!(metrics.contains(r#"podlane_pod_flows{pod="default/greedy"} 1300"#), "{metrics}");
        Ok(())
    })?;
    for start in (3000..33_000).step_by(3000) {
        send(start..start + 3000)?;
        for pod in [&neighbour, &greedy] {
            is_seen_as(&pod.netns, (INTERNET, PORT), lab.ip("node1")?)?;
        }
    }
    assert_eq!(pins.drops(DropReason::TABLE_FULL)?, 0);
    Ok(())
}

#[test]
fn a_pod_at_its_share_keeps_its_connections_and_lets_nothing_out_untranslated() -> Result<()> {
    with_and_without_offloads(&small_table(256), |lab| {
        let [pod, late, neighbour] =
            ["pod", "late", "neighbour"].map(|name| lab.add_pod("node1", name).unwrap());
        let _servers = [&lab.netns("internet")?, &neighbour.netns].map(|at| Echo::start(at, PORT));
        let streams =
            Protocol::BOTH.map(|protocol| Stream::start(&pod.netns, protocol, (INTERNET, PORT)));
        let pins = Pins::of(lab, "node1")?;
        eventually("the UDP flow to count as a stream", || {
            ensure!(pins.flows()?.iter().any(|(key, flow)| {
                pod.ip == IpAddr::from(key.tuple.src) && flow.state == State::STREAM
            }));
            Ok(())
        })?;
        let capture = Capture::start(&lab.netns("fabric")?)?;

        let held: Vec<_> = pod.netns.enter(|| {
            let connect =
                || TcpStream::connect_timeout(&(INTERNET, PORT).into(), Duration::from_secs(2));
            Ok(std::iter::from_fn(|| connect().ok()).take(256).collect())
        })?;
        assert!((200..256).contains(&held.len()), "{} connections", held.len());
        assert!(pins.drops(DropReason::TABLE_FULL)? > 0);
        Raw::open(&late.netns, Family::V4)?
            .send(&syn((late.ip, 1234), (INTERNET, PORT)).flags(FIN | ACK))?;
        eventually("the FIN to be dropped", || {
            ensure!(pins.drops(DropReason::NO_FLOW)? > 0);
            Ok(())
        })?;
        is_seen_as(&pod.netns, (neighbour.ip, PORT), pod.ip)?;
        for client in [&neighbour.netns, &lab.netns("node1")?] {
            Connection::once(client, Protocol::Tcp, (INTERNET, PORT))?;
        }

        streams.into_iter().try_for_each(|stream| stream?.finish().map(drop))?;
        let outbound =
            capture.headers().into_iter().filter(|ip| INTERNET == IpAddr::from(ip.destination));
        assert_eq!(
            outbound.map(|ip| IpAddr::from(ip.source)).collect::<BTreeSet<_>>(),
            [lab.ip("node1")?].into()
        );
        assert!(
            lab.agent("node1")?.log().contains("datapath.maxFlows"),
            "the log names the setting"
        );
        Ok(())
    })
}

#[test]
fn with_the_agent_stopped_a_pod_makes_many_times_the_connections_that_fit() -> Result<()> {
    let lab = TestLab::up(small_table(500))?;
    let pod = lab.add_pod("node1", "client")?;
    let server = lab.netns("internet")?.enter(|| Ok(TcpListener::bind((INTERNET, PORT))?))?;
    lab.agent("node1")?.stop()?;
    pod.netns.enter(|| {
        (0..5000).try_for_each(|_| {
            let mut client =
                TcpStream::connect_timeout(&(INTERNET, PORT).into(), Duration::from_secs(10))?;
            client.write_all(b"?")?;
            let _accepted = server.accept()?;
            set_socket_linger(&client, Some(Duration::ZERO))?;
            drop(client);
            Ok(())
        })
    })?;
    assert_eq!(Pins::of(&lab, "node1")?.drops(DropReason::TABLE_FULL)?, 0);
    Ok(())
}
