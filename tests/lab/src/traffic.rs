//! Bulk transfers, steady streams, pings, and the kernel's counters.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::{Connection, Netns, Protocol, Reply, Run};

/// Sends `bytes` of random data to an [`Echo`](crate::Echo) over TCP, and checks what comes back.
pub fn transfer(from: &Netns, to: (IpAddr, u16), bytes: usize) -> Result<Reply> {
    let connection = Connection::open(from, Protocol::Tcp, to)?;
    let (mut sent, mut received) = (vec![0; bytes], vec![0; bytes]);
    fastrand::Rng::with_seed(bytes as u64).fill(&mut sent);
    thread::scope(|scope| {
        let writer = scope.spawn(|| (&connection.socket).write_all(&sent));
        (&connection.socket).read_exact(&mut received).context("the transfer stalled")?;
        anyhow::Ok(writer.join().expect("writing does not panic")?)
    })?;
    ensure!(sent == received, "the data was damaged on its way");
    connection.round_trip()
}

/// Round trips on one connection, every few milliseconds. Over UDP, one lost packet fails it.
pub struct Stream {
    stop: Sender<()>,
    /// This is `None` once the failure has been reported.
    thread: Option<JoinHandle<Result<usize>>>,
}

impl Stream {
    pub fn start(from: &Netns, protocol: Protocol, to: (IpAddr, u16)) -> Result<Self> {
        Self::with_pause(from, protocol, to, Duration::from_millis(5))
    }

    /// Starts a stream that waits for `pause` between two round trips.
    pub fn with_pause(
        from: &Netns,
        protocol: Protocol,
        to: (IpAddr, u16),
        pause: Duration,
    ) -> Result<Self> {
        let connection = Connection::open(from, protocol, to)?;
        let first = connection.round_trip()?;
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let mut count = 1;
            loop {
                let last = stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout);
                let reply = connection
                    .round_trip()
                    .with_context(|| format!("{protocol:?} to {to:?}, trip {count}"))?;
                ensure!(
                    reply == first,
                    "{protocol:?} to {to:?} began as {first:?} and became {reply:?}"
                );
                count += 1;
                if last {
                    return Ok(count);
                }
            }
        });
        Ok(Self { stop, thread: Some(thread) })
    }

    /// Returns the failure if a round trip has failed so far. A working stream goes on.
    pub fn check(&mut self) -> Result<()> {
        match self.thread.take_if(|thread| thread.is_finished()) {
            Some(thread) => thread.join().expect("a stream does not panic").map(drop),
            None => self.thread.as_ref().map(drop).context("the stream has failed"),
        }
    }

    /// Makes one last round trip. Returns how many there were, or the first failure.
    pub fn finish(self) -> Result<usize> {
        drop(self.stop);
        self.thread.context("the stream has failed")?.join().expect("a stream does not panic")
    }
}

/// The status and the body of an HTTP GET.
pub fn http_get(from: &Netns, to: (IpAddr, u16), path: &str) -> Result<(u16, String)> {
    let timeout = Duration::from_secs(20);
    let mut stream = from.enter(|| Ok(TcpStream::connect_timeout(&to.into(), timeout)?))?;
    stream.set_read_timeout(Some(timeout))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").context("the response has no body")?;
    Ok((head.split(' ').nth(1).context("the response has no status")?.parse()?, body.into()))
}

/// Sends one echo request, and returns the TTL of the reply.
pub fn ping(from: &Netns, to: IpAddr) -> Result<u8> {
    let output =
        from.enter(|| Command::new("ping").args(["-n", "-c1", "-W5", &to.to_string()]).run())?;
    let ttl = output.split_whitespace().find_map(|word| word.strip_prefix("ttl="));
    Ok(ttl.context("ping printed no TTL")?.parse()?)
}

/// A counter of `/proc/net/snmp`, such as `Tcp` and `RetransSegs`.
pub fn snmp(netns: &Netns, group: &str, counter: &str) -> Result<u64> {
    let table = netns.enter(|| Ok(std::fs::read_to_string("/proc/thread-self/net/snmp")?))?;
    let mut rows = table.lines().filter_map(|line| line.strip_prefix(group)?.strip_prefix(": "));
    let (names, values) =
        rows.next().zip(rows.next()).with_context(|| format!("no counters for {group}"))?;
    let (_, value) = names
        .split(' ')
        .zip(values.split(' '))
        .find(|(name, _)| *name == counter)
        .context("no such counter")?;
    Ok(value.parse()?)
}

/// How many packets a namespace's own stack has forwarded.
pub fn forwarded(netns: &Netns) -> Result<u64> {
    let table = netns.enter(|| Ok(std::fs::read_to_string("/proc/thread-self/net/snmp6")?))?;
    let ipv6 = table.lines().find_map(|line| line.strip_prefix("Ip6OutForwDatagrams"));
    Ok(snmp(netns, "Ip", "ForwDatagrams")?
        + ipv6.context("no such counter")?.trim().parse::<u64>()?)
}
