//! Flows that are busy in both directions while nodes change hands.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use podlane_tests::*;

const NODES: [&str; 6] = ["node1", "node2", "node3", "node4", "node5", "node6"];

/// Two sockets that hear only each other, so that a changed port silences them.
fn flow(pods: [&Pod; 2]) -> Result<[UdpSocket; 2]> {
    let bind = |pod: &Pod| pod.netns.enter(|| Ok(UdpSocket::bind((pod.ip, 0))?));
    let ends = [bind(pods[0])?, bind(pods[1])?];
    for (end, other) in [(0, 1), (1, 0)] {
        ends[end].connect(ends[other].local_addr()?)?;
        ends[end].set_nonblocking(true)?;
    }
    Ok(ends)
}

#[test]
fn udp_flows_between_pods_keep_their_ports_through_six_takeovers() -> Result<()> {
    let lab = TestLab::up(Spec::workers(NODES.len()).no_agent())?;
    let mut pods = Vec::new();
    for node in NODES {
        let baseline = Baseline::install(&lab, node)?;
        lab.sh(node, "mkdir -p /etc/cni/net.d; echo {} >/etc/cni/net.d/10-aws.conflist")?;
        for number in 0..3 {
            pods.push(baseline.add_pod(&format!("{node}-{number}"))?);
        }
    }
    // Each pod talks to its neighbour in the list, which is on the same node or on the next.
    let flows = (0..pods.len()).map(|at| flow([&pods[at], &pods[(at + 1) % pods.len()]]));
    let sockets: Vec<_> = flows.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                for socket in &sockets {
                    socket.send(b"during").ok();
                    while socket.recv(&mut [0; 8]).is_ok() {}
                }
                thread::sleep(Duration::from_millis(2));
            }
        });
        // Neighbours change hands at once and in turn. All six at once would starve in the verifier.
        let started: Result<()> = NODES
            .chunks(2)
            .flat_map(|pair| in_parallel(pair, |node| lab.agent(node)?.start()))
            .collect();
        is_over.store(true, Ordering::Relaxed);
        started
    })?;
    for ends in sockets.chunks(2) {
        for (from, to) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
            wait_for(
                &format!("{} to be heard", from.local_addr()?),
                Duration::from_secs(20),
                || {
                    from.send(b"after")?;
                    let mut heard = [0; 8];
                    while !heard.starts_with(b"after") {
                        to.recv(&mut heard)?;
                    }
                    Ok(())
                },
            )?;
        }
    }
    Ok(())
}
