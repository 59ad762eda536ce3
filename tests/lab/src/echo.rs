//! Echo servers that report each client's source address, and their clients.
//!
//! A server begins each TCP connection, and each UDP reply, with the line `<source> <its name>`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};

use crate::{Family, Netns};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];

    /// Binds a socket. One with a fixed port may share it with other sockets.
    fn bind(self, netns: &Netns, address: SocketAddr) -> Result<Socket> {
        let kind = if self == Self::Tcp { Type::STREAM } else { Type::DGRAM };
        let socket = netns.enter(|| Ok(Socket::new(Domain::for_address(address), kind, None)?))?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        // With `SO_REUSEADDR`, the kernel could give one ephemeral UDP port to two sockets.
        socket.set_reuse_address(address.port() != 0)?;
        socket.bind(&address.into()).with_context(|| format!("cannot bind {address}"))?;
        Ok(socket)
    }
}

/// A TCP and a UDP server on one port. They stop accepting when this is dropped.
pub struct Echo(Vec<Socket>);

impl Echo {
    /// Listens on every address, of both families.
    pub fn start(netns: &Netns, port: u16) -> Result<Self> {
        let listen = |family: Family| Self::named("echo", netns, (family.any(), port));
        let (mut both, mut ipv6) = (listen(Family::V4)?, listen(Family::V6)?);
        both.0.append(&mut ipv6.0);
        Ok(both)
    }

    /// Listens on one address. A host with several needs this, so that UDP replies come from it.
    pub fn named(name: &str, netns: &Netns, (ip, port): (IpAddr, u16)) -> Result<Self> {
        let address = SocketAddr::new(ip, port);
        let (tcp, udp) = (Protocol::Tcp.bind(netns, address)?, Protocol::Udp.bind(netns, address)?);
        tcp.listen(4096)?;
        let (listener, datagrams) =
            (TcpListener::from(tcp.try_clone()?), UdpSocket::from(udp.try_clone()?));
        let (tcp_name, udp_name) = (name.to_owned(), name.to_owned());
        thread::spawn(move || {
            while let Ok((stream, source)) = listener.accept() {
                let greeting = format!("{source} {tcp_name}\n");
                thread::spawn(move || echo_stream(&stream, &greeting).ok());
            }
        });
        thread::spawn(move || echo_datagrams(&datagrams, &udp_name));
        Ok(Self(vec![tcp, udp]))
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        for socket in &self.0 {
            // This wakes the server's thread, even though it fails for a UDP socket that is not
            // connected.
            socket.shutdown(std::net::Shutdown::Both).ok();
        }
    }
}

fn echo_stream(mut stream: &TcpStream, greeting: &str) -> io::Result<u64> {
    stream.set_nodelay(true)?;
    stream.write_all(greeting.as_bytes())?;
    io::copy(&mut { stream }, &mut stream)
}

fn echo_datagrams(socket: &UdpSocket, name: &str) {
    let mut buffer = vec![0; 65536];
    // After a shutdown there is no source.
    while let Ok((length, _, Some(source))) =
        rustix::net::recvfrom(socket, &mut buffer, rustix::net::RecvFlags::empty())
    {
        let Ok(source) = SocketAddr::try_from(source) else { continue };
        socket
            .send_to(&[format!("{source} {name}\n").as_bytes(), &buffer[..length]].concat(), source)
            .ok();
    }
}

/// The name of the server that answered, and the source address that it saw.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub source: SocketAddr,
    pub server: String,
}

impl Reply {
    fn read(from: &mut impl BufRead) -> Result<Self> {
        let mut line = String::new();
        from.read_line(&mut line).context("no greeting")?;
        let (source, server) =
            line.trim_end().split_once(' ').context("closed before the greeting")?;
        Ok(Self { source: source.parse()?, server: server.into() })
    }
}

/// A TCP connection, or a connected UDP socket, to an [`Echo`].
pub struct Connection {
    pub socket: Socket,
    /// What a TCP server said first.
    greeting: Option<Reply>,
}

impl Connection {
    pub fn open(from: &Netns, protocol: Protocol, to: (IpAddr, u16)) -> Result<Self> {
        Self::open_from(from, (Family::of(to.0).any(), 0).into(), protocol, to)
    }

    pub fn open_from(
        from: &Netns,
        source: SocketAddr,
        protocol: Protocol,
        to: (IpAddr, u16),
    ) -> Result<Self> {
        let socket = protocol.bind(from, source)?;
        let to = SocketAddr::from(to);
        socket
            .connect_timeout(&to.into(), TIMEOUT)
            .with_context(|| format!("cannot connect to {to}"))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let greeting = (protocol == Protocol::Tcp)
            .then(|| Reply::read(&mut BufReader::new(&socket)))
            .transpose()?;
        Ok(Self { socket, greeting })
    }

    /// Opens a connection, makes one round trip and closes it.
    pub fn once(from: &Netns, protocol: Protocol, to: (IpAddr, u16)) -> Result<Reply> {
        Self::open(from, protocol, to)?
            .round_trip()
            .with_context(|| format!("{protocol:?} to {to:?}"))
    }

    pub fn round_trip(&self) -> Result<Reply> {
        self.exchange(&fastrand::u64(..).to_be_bytes())
    }

    /// Sends `payload` once, and checks that it comes back. Use [`transfer`](crate::transfer) for bulk.
    pub fn exchange(&self, payload: &[u8]) -> Result<Reply> {
        let mut socket = &self.socket;
        socket.write_all(payload)?;
        let mut echoed = vec![0; payload.len()];
        let reply = if let Some(greeting) = &self.greeting {
            socket.read_exact(&mut echoed).context("no echo")?;
            greeting.clone()
        } else {
            let mut datagram = vec![0; payload.len() + 256];
            let length = socket.read(&mut datagram).context("no reply")?;
            let mut rest = &datagram[..length];
            let reply = Reply::read(&mut rest)?;
            echoed = rest.into();
            reply
        };
        ensure!(echoed == payload, "the echo differs from what was sent");
        Ok(reply)
    }
}
