//! Datagrams that a network policy or a security group forbids, sent all through the check.

use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, bail};
use podlane_lab::{Family, Netns, Pod};

const PORT: u16 = 8081;
const INTERVAL: Duration = Duration::from_millis(10);

pub struct ForbiddenTraffic {
    receiver: UdpSocket,
    /// The senders stop when this is dropped.
    stop: mpsc::Sender<()>,
    senders: JoinHandle<Result<usize>>,
}

impl ForbiddenTraffic {
    /// Checks that a datagram from `allowed` reaches `server`, and starts to send from `denied`.
    pub fn start(
        server: &Pod,
        family: Family,
        allowed: &Netns,
        denied: Vec<Netns>,
    ) -> Result<Self> {
        let address = server.ip_in(family);
        let receiver = server.netns.enter(|| Ok(UdpSocket::bind((address, PORT))?))?;
        receiver.set_read_timeout(Some(Duration::from_secs(10)))?;
        send(allowed, address)?;
        receiver.recv(&mut [0])?;
        receiver.set_nonblocking(true)?;
        let (stop, stopped) = mpsc::channel();
        let senders = thread::spawn(move || {
            let mut sent = 0;
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                denied.iter().try_for_each(|client| send(client, address))?;
                sent += denied.len();
            }
            Ok(sent)
        });
        Ok(Self { receiver, stop, senders })
    }

    /// Fails if any datagram has arrived so far.
    pub fn check(&self) -> Result<()> {
        match self.receiver.recv_from(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            arrived => bail!("a forbidden datagram from {} has arrived", arrived?.1),
        }
    }

    /// Returns how many datagrams were sent.
    pub fn finish(self) -> Result<usize> {
        self.check()?;
        drop(self.stop);
        self.senders.join().expect("sending does not panic")
    }
}

/// Each datagram has a new socket, so that it opens a connection.
fn send(client: &Netns, server: IpAddr) -> Result<()> {
    let socket = client.enter(|| Ok(UdpSocket::bind((Family::of(server).any(), 0))?))?;
    socket.send_to(b"?", (server, PORT))?;
    Ok(())
}
