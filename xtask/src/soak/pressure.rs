//! What presses on the flow table during the soak: a greedy pod, and a long absence of the agent.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use podlane_abi::{DropReason, TableEvent};
use podlane_lab::{Family, INTERNET, Lab, Pod};
use podlane_tests::Pins;
use rustix::net::sockopt::set_socket_linger;

use super::PATIENCE;

/// A flow that nobody answers is kept for 35 s, so this is more than the table holds.
const DATAGRAMS_A_SECOND: u32 = 10_000;
const CONNECTIONS_A_SECOND: u32 = 2000;

/// Sleeps until step `number` of a steady pace is due.
fn keep_pace(start: Instant, number: u32, each_second: u32) {
    sleep((Duration::from_secs(1) * number / each_second).saturating_sub(start.elapsed()));
}

/// Runs `work` while a pod opens a new UDP flow with every datagram.
pub fn beside_a_flood(pod: &Pod, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let bind = |_| pod.netns.enter(|| Ok(UdpSocket::bind((Family::V4.any(), 0))?));
    let sockets = (0..10).map(bind).collect::<Result<Vec<_>>>()?;
    let flows = sockets.iter().flat_map(|socket| (1024..=u16::MAX).map(move |port| (socket, port)));
    thread::scope(|scope| {
        let (working, start, mut sent) = (scope.spawn(work), Instant::now(), 0);
        for (socket, port) in flows.cycle().take_while(|_| !working.is_finished()) {
            socket.send_to(b"flood", (INTERNET, port))?;
            sent += 1;
            if sent % 100 == 0 {
                keep_pace(start, sent, DATAGRAMS_A_SECOND);
            }
        }
        println!("The greedy pod opened {sent} flows");
        working.join().expect("the soak does not panic")
    })
}

/// Stops node1's agent, and makes connections through SNAT from its pod `client` meanwhile.
pub fn connect_without_agent(lab: &Lab, duration: Duration) -> Result<()> {
    let (agent, pins) = (lab.agent("node1")?, Pins::of(lab, "node1")?);
    let server = lab.netns("internet")?.enter(|| Ok(TcpListener::bind((INTERNET, 0))?))?;
    let (to, start) = (server.local_addr()?, Instant::now());
    eprintln!("Stopping the agent for {} s", duration.as_secs());
    agent.stop()?;
    let made = lab.netns("client")?.enter(|| {
        let mut made = 0;
        while start.elapsed() < duration {
            let client = TcpStream::connect_timeout(&to, PATIENCE)
                .with_context(|| format!("a connection failed after {:?}", start.elapsed()))?;
            set_socket_linger(&client, Some(Duration::ZERO))?;
            drop((client, server.accept()?));
            made += 1;
            keep_pace(start, made, CONNECTIONS_A_SECOND);
        }
        Ok(made)
    })?;
    let refused = pins.drops(DropReason::TABLE_FULL)?;
    let evicted = pins.counter(TableEvent::EVICTED.counter())?;
    println!(
        "With no agent: {made} connections. In all, {evicted} flows gave way and {refused} were refused"
    );
    ensure!(evicted > 0 || duration < Duration::from_mins(1), "the table was never crowded");
    agent.start()
}
