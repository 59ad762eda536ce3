//! Tries many connections at once, and compares what gets through with what should.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use podlane_tests::{
    Connection, Context, Family, Netns, Protocol, Result, ensure, eventually, explain, settles,
};
use socket2::{Domain, Socket, Type};

use crate::site::{Member, PORTS, Site};

/// How long the allowed connections may take, once the nodes have their rules.
const ANSWER_WAIT: Duration = Duration::from_secs(20);
/// How long a connection may take before the table has settled.
/// Each attempt gets twice the time of the last, within these bounds.
const SETTLING_WAIT: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(4)];
/// How many times in a row verdicts must be right after they first were.
const HOLDS: usize = 2;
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

/// A connection to try, and whether it should be answered.
#[derive(Clone)]
pub struct Probe<'a> {
    pub label: String,
    pub client: &'a Netns,
    /// The address to send from, if the client's routes should not choose it.
    pub source: Option<IpAddr>,
    pub protocol: Protocol,
    pub to: (IpAddr, u16),
    pub is_allowed: bool,
}

impl<'a> Probe<'a> {
    /// The call over TCP and over UDP.
    pub fn both(label: &str, (client, to, is_allowed): Call<'a>) -> [Self; 2] {
        Protocol::BOTH.map(|protocol| {
            let label = format!("{label}, {protocol:?} to {to:?}");
            Self { label, client, source: None, protocol, to, is_allowed }
        })
    }
}

struct Attempt<'a> {
    probe: &'a Probe<'a>,
    socket: Socket,
    is_answered: bool,
}

impl<'a> Attempt<'a> {
    /// Sends the first packet from the calling thread's namespace.
    fn start(probe: &'a Probe<'a>) -> Result<Self> {
        let (to, is_tcp) = (SocketAddr::from(probe.to), probe.protocol == Protocol::Tcp);
        let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(to), kind, None)?;
        socket.set_nonblocking(true)?;
        socket.set_linger(Some(Duration::ZERO))?;
        if let Some(source) = probe.source {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        // A failure of either shows as no answer. TCP's handshake is under way in any case.
        let _ = socket.connect(&to.into());
        if !is_tcp {
            let _ = (&socket).write(b"hello");
        }
        Ok(Self { probe, socket, is_answered: false })
    }

    fn poll(&mut self) -> bool {
        self.is_answered |= match self.probe.protocol {
            Protocol::Tcp => self.socket.peer_addr().is_ok(),
            Protocol::Udp => (&self.socket).read(&mut [0; 64]).is_ok(),
        };
        self.is_answered
    }
}

fn judge(probes: &[Probe<'_>], answer_wait: Duration) -> Result<()> {
    let mut attempts = Vec::new();
    for group in probes.chunk_by(|a, b| a.client == b.client) {
        let start_all = || group.iter().map(Attempt::start).collect::<Result<Vec<_>>>();
        attempts.extend(group[0].client.enter(start_all)?);
    }
    let start = Instant::now();
    while start.elapsed() < answer_wait
        && !attempts.iter_mut().filter(|attempt| attempt.probe.is_allowed).all(Attempt::poll)
    {
        sleep(Duration::from_millis(10));
    }
    sleep(SILENCE);
    attempts.retain_mut(|attempt| attempt.poll() != attempt.probe.is_allowed);
    attempts.sort_by_key(|attempt| attempt.probe.is_allowed);
    let describe = |Attempt { probe, .. }: &Attempt<'_>| {
        format!(
            "{} {}",
            probe.label,
            if probe.is_allowed { "got no answer" } else { "got through" }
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

/// Tries each once, with no second chance.
pub fn check_probes(probes: &[Probe<'_>]) -> Result<()> {
    judge(probes, ANSWER_WAIT)
}

/// Waits until all verdicts are right. From then on they must stay right.
pub fn await_probes(probes: &[Probe<'_>]) -> Result<()> {
    let [mut wait, longest] = SETTLING_WAIT;
    eventually("the verdicts to settle", || {
        judge(probes, wait).inspect_err(|_| wait = longest.min(2 * wait))
    })?;
    (0..HOLDS).try_for_each(|_| check_probes(probes)).context("after the verdicts had settled")
}

/// Runs `work`, and meanwhile tries the probes over and over. One wrong verdict is a failure.
pub fn while_probing<T>(probes: &[Probe<'_>], work: impl FnOnce() -> Result<T>) -> Result<T> {
    while_repeating(|| check_probes(probes), work)
}

/// Runs `work`, and meanwhile repeats `check`, which runs once more afterwards and must never fail.
pub fn while_repeating<T>(
    check: impl Fn() -> Result<()> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (working, end) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let probing = scope.spawn(move || {
            while end.recv_timeout(SILENCE) == Err(RecvTimeoutError::Timeout) {
                check()?;
            }
            check()
        });
        let outcome = work();
        drop(working);
        probing.join().expect("it does not panic").and(outcome)
    })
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

fn table<'a>(site: &'a Site, allows: &dyn Fn(Cell) -> bool) -> Vec<Probe<'a>> {
    let of_client = |client: &'a Member| {
        calls_of(site, client).into_iter().map(move |(cell, to)| Probe {
            label: format!("{cell:?} at {to:?}"),
            client: &client.netns,
            source: None,
            protocol: cell.protocol,
            to,
            is_allowed: allows(cell),
        })
    };
    site.members.iter().flat_map(of_client).collect()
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
    await_probes(&table(site, allows))?;
    let cases = site.members.iter().flat_map(|client| {
        let case =
            |(cell, to): (Cell, (_, _))| ((client.ip, to.into(), cell.protocol), allows(cell));
        calls_of(site, client).into_iter().map(case)
    });
    if site.asks_explain.get() { check_explanations(site, cases, &["arrives"]) } else { Ok(()) }
}

/// A client, where it calls, and whether it should be answered.
pub type Call<'a> = (&'a Netns, (IpAddr, u16), bool);

pub fn probes_of<'a>(calls: &[Call<'a>]) -> Vec<Probe<'a>> {
    let numbered = calls.iter().enumerate();
    numbered.flat_map(|(number, &call)| Probe::both(&format!("call {number}"), call)).collect()
}

/// Tries each call over TCP and over UDP.
pub fn check_calls(calls: &[Call<'_>]) -> Result<()> {
    check_probes(&probes_of(calls))
}

pub fn await_calls(calls: &[Call<'_>]) -> Result<()> {
    await_probes(&probes_of(calls))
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
    settles("the connection to be cut", || {
        ensure!(connection.round_trip().is_err());
        Ok(())
    })
}
