//! The CPU time of traffic.
//!
//! One pinned thread holds both ends, each socket in its own namespace. The kernel carries a packet
//! all the way within the call that sends it, so the thread's CPU time is the whole cost, and the
//! scheduler has no part in it.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::Result;
use podlane_lab::{Family, Netns, PEER, dns_exchange};
use rustix::net::sockopt::set_socket_linger;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use super::arena::PORT;

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(10));

/// A client, and the addresses at which it reaches one server.
pub struct Path {
    pub client: Netns,
    pub server: Netns,
    pub addresses: Vec<IpAddr>,
}

/// The CPUs that this process may use.
pub fn cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(Some(rustix::process::getpid()))?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect())
}

/// The CPU on which a single thread is measured.
pub fn cpu() -> Result<usize> {
    Ok(cpus()?.pop().unwrap_or(0))
}

pub fn pin(cpu: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu);
    Ok(sched_setaffinity(None, &only)?)
}

/// Microseconds for each call, after a tenth as many to warm up.
fn time(calls: u32, operation: impl FnMut() -> Result<()>) -> Result<f64> {
    time_on(cpu()?, calls, operation)
}

pub fn time_on(cpu: usize, calls: u32, mut operation: impl FnMut() -> Result<()>) -> Result<f64> {
    pin(cpu)?;
    let spent = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    (0..calls / 10).try_for_each(|_| operation())?;
    let start = spent()?;
    (0..calls).try_for_each(|_| operation())?;
    Ok(spent()?.saturating_sub(start).as_secs_f64() * 1e6 / f64::from(calls))
}

pub fn exchange((client, server): &mut (TcpStream, TcpStream)) -> Result<()> {
    client.write_all(b"?")?;
    server.read_exact(&mut [0])?;
    server.write_all(b"!")?;
    Ok(client.read_exact(&mut [0])?)
}

/// The client resets the connection when it is dropped, which leaves no socket in `TIME_WAIT`.
pub fn connect(listener: &TcpListener, address: IpAddr) -> Result<(TcpStream, TcpStream)> {
    let client = TcpStream::connect((address, listener.local_addr()?.port()))?;
    set_socket_linger(&client, Some(Duration::ZERO))?;
    Ok((client, listener.accept()?.0))
}

impl Path {
    fn any(&self) -> IpAddr {
        Family::of(self.addresses[0]).any()
    }

    pub fn listen(&self, port: u16) -> Result<TcpListener> {
        self.server.enter(|| Ok(TcpListener::bind((self.any(), port))?))
    }

    /// One byte each way.
    pub fn round_trip(&self) -> Result<f64> {
        let listener = self.listen(PORT)?;
        self.client.enter(|| {
            let mut ends = connect(&listener, self.addresses[0])?;
            time(700, || exchange(&mut ends))
        })
    }

    /// Connecting, a round trip and a reset.
    pub fn connection(&self) -> Result<f64> {
        self.connection_to(PORT)
    }

    pub fn connection_to(&self, port: u16) -> Result<f64> {
        let (listener, mut addresses) = (self.listen(port)?, self.addresses.iter().cycle());
        self.client.enter(|| {
            time(190, || {
                exchange(&mut connect(&listener, *addresses.next().expect("a cycle is endless"))?)
            })
        })
    }

    /// A query from a new socket, as resolvers send it, and an answer that costs its server nothing.
    pub fn lookup(&self, host: &str, server_address: IpAddr) -> Result<f64> {
        let (query, answer) = dns_exchange(host, PEER)?;
        let server = self.server.enter(|| Ok(UdpSocket::bind((server_address, 53))?))?;
        server.set_read_timeout(TIMEOUT)?;
        let mut buffer = [0; 512];
        self.client.enter(|| {
            time(300, || {
                let client = UdpSocket::bind((self.any(), 0))?;
                client.set_read_timeout(TIMEOUT)?;
                client.send_to(&query, (self.addresses[0], 53))?;
                server.send_to(&answer, server.recv_from(&mut buffer)?.1)?;
                Ok(client.recv(&mut buffer).map(drop)?)
            })
        })
    }

    /// Thousands of 64-byte datagrams that a second of CPU sends and receives.
    pub fn datagrams(&self) -> Result<f64> {
        let server = self.server.enter(|| Ok(UdpSocket::bind((self.any(), PORT))?))?;
        server.set_read_timeout(TIMEOUT)?;
        self.client.enter(|| {
            let client = UdpSocket::bind((self.any(), 0))?;
            client.connect((self.addresses[0], PORT))?;
            let each = time(1700, || {
                Ok(client.send(&[0; 64]).and_then(|_| server.recv(&mut [0; 64])).map(drop)?)
            })?;
            Ok(1000.0 / each)
        })
    }
}
