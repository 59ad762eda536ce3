//! Tries many connections at once, and compares what gets through with what should.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use podlane_tests::{Connection, Family, Netns, Protocol, Result, ensure, eventually, explain};
use socket2::{Domain, Socket, Type};

use crate::site::{Member, PORTS, Site};

/// How long the allowed connections may take before the attempt is repeated.
const ANSWER_WAIT: Duration = Duration::from_secs(3);
/// How much longer the denied ones get, once the last allowed one has been answered.
const SILENCE: Duration = Duration::from_millis(100);

/// One cell of a truth table.
#[derive(Clone, Copy, Debug)]
pub struct Cell {
    pub from: &'static str,
    pub to: &'static str,
    pub protocol: Protocol,
    pub port: u16,
}

pub struct Attempt {
    label: String,
    protocol: Protocol,
    socket: Socket,
    is_allowed: bool,
    is_answered: bool,
}

impl Attempt {
    /// Sends the first packet from the calling thread's namespace.
    fn start(
        label: String,
        protocol: Protocol,
        to: (IpAddr, u16),
        is_allowed: bool,
    ) -> Result<Self> {
        let socket = Socket::new(
            Domain::for_address(to.into()),
            if protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM },
            None,
        )?;
        socket.set_nonblocking(true)?;
        socket.set_linger(Some(Duration::ZERO))?;
        // A failure of either shows as no answer. TCP's handshake is under way in any case.
        let _ = socket.connect(&SocketAddr::new(to.0, to.1).into());
        if protocol == Protocol::Udp {
            let _ = (&socket).write(b"hello");
        }
        Ok(Self { label, protocol, socket, is_allowed, is_answered: false })
    }

    fn poll(&mut self) -> bool {
        self.is_answered |= match self.protocol {
            Protocol::Tcp => self.socket.peer_addr().is_ok(),
            Protocol::Udp => (&self.socket).read(&mut [0; 64]).is_ok(),
        };
        self.is_answered
    }
}

fn judge(mut attempts: Vec<Attempt>) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < ANSWER_WAIT
        && !attempts.iter_mut().filter(|attempt| attempt.is_allowed).all(Attempt::poll)
    {
        sleep(Duration::from_millis(10));
    }
    sleep(SILENCE);
    attempts.retain_mut(|attempt| attempt.poll() != attempt.is_allowed);
    let describe = |attempt: &Attempt| {
        format!(
            "{} {}",
            attempt.label,
            if attempt.is_allowed { "got no answer" } else { "got through" }
        )
    };
    ensure!(
        attempts.is_empty(),
        "{} are wrong: {:#?}",
        attempts.len(),
        attempts.iter().take(8).map(describe).collect::<Vec<_>>()
    );
    Ok(())
}

/// A client's connections: to every pod, on both ports and protocols, directly and through a Service.
/// A pod calls itself only through its Service.
fn calls_of(site: &Site, client: &Member) -> Vec<(Cell, (IpAddr, u16))> {
    let mut calls = Vec::new();
    for server in &site.members {
        for (protocol, port) in Protocol::BOTH.map(|it| PORTS.map(|port| (it, port))).concat() {
            let cell = Cell { from: client.name, to: server.name, protocol, port };
            calls.extend((client.name != server.name).then_some((cell, (server.ip, port))));
            calls.push((cell, server.through_service(port)));
        }
    }
    calls
}

pub fn check_table(site: &Site, allows: &(dyn Fn(Cell) -> bool + Sync)) -> Result<()> {
    let mut attempts = Vec::new();
    for client in &site.members {
        let calls = calls_of(site, client);
        client.netns.enter(|| {
            for &(cell, to) in &calls {
                attempts.push(Attempt::start(
                    format!("{cell:?} at {to:?}"),
                    cell.protocol,
                    to,
                    allows(cell),
                )?);
            }
            Ok(())
        })?;
    }
    judge(attempts)
}

/// Compares what `kubectl podlane explain` says of each connection with whether it is allowed.
/// An allowed one must get one of the verdicts in `passes`.
fn check_explanations(
    site: &Site,
    cases: impl Iterator<Item = ((IpAddr, SocketAddr, Protocol), bool)>,
    passes: &[&str],
) -> Result<()> {
    let (connections, table): (Vec<_>, Vec<_>) = cases.unzip();
    let said = explain(&site.cluster, &connections)?;
    for ((connection, is_allowed), outcomes) in connections.iter().zip(table).zip(said) {
        let expected: &[_] = if is_allowed { passes } else { &["dropped"] };
        ensure!(
            matches!(&outcomes[..], [it] if expected.contains(&it.verdict.as_str())),
            "explain says of {connection:?}: {outcomes:?}"
        );
    }
    Ok(())
}

pub fn await_table(site: &Site, allows: &(dyn Fn(Cell) -> bool + Sync)) -> Result<()> {
    eventually("the table to hold", || check_table(site, allows))?;
    let cases = site.members.iter().flat_map(|client| {
        let case =
            |(cell, to): (Cell, (_, _))| ((client.ip, to.into(), cell.protocol), allows(cell));
        calls_of(site, client).into_iter().map(case)
    });
    if site.asks_explain.get() { check_explanations(site, cases, &["arrives"]) } else { Ok(()) }
}

/// A client, where it calls, and whether it should be answered.
pub type Call<'a> = (&'a Netns, (IpAddr, u16), bool);

/// Tries each call over TCP and over UDP.
pub fn check_calls(calls: &[Call<'_>]) -> Result<()> {
    let mut attempts = Vec::new();
    for (number, &(client, to, is_allowed)) in calls.iter().enumerate() {
        for protocol in Protocol::BOTH {
            attempts.push(client.enter(|| {
                Attempt::start(
                    format!("call {number}, {protocol:?} to {to:?}"),
                    protocol,
                    to,
                    is_allowed,
                )
            })?);
        }
    }
    judge(attempts)
}

pub fn await_calls(calls: &[Call<'_>]) -> Result<()> {
    eventually("the calls to end as they should", || check_calls(calls))
}

/// Does the same as [`await_calls`], and then asks `kubectl podlane explain` about each.
pub fn await_explained_calls(site: &Site, calls: &[Call<'_>]) -> Result<()> {
    await_calls(calls)?;
    let mut cases = Vec::new();
    for &(client, to, is_allowed) in calls {
        let socket = client.enter(|| Ok(UdpSocket::bind((Family::of(to.0).any(), 0))?))?;
        socket.connect(to)?;
        let from = socket.local_addr()?.ip();
        cases.extend(Protocol::BOTH.map(|protocol| ((from, to.into(), protocol), is_allowed)));
    }
    check_explanations(site, cases.into_iter(), &["arrives", "leaves"])
}

/// Waits until an open connection gets no answer.
pub fn await_cut(connection: &Connection) -> Result<()> {
    connection.socket.set_read_timeout(Some(Duration::from_millis(200)))?;
    eventually("the connection to be cut", || {
        ensure!(connection.round_trip().is_err());
        Ok(())
    })
}
