//! Sending and seeing packets without the kernel's TCP or UDP.

use std::io::Read;
use std::net::SocketAddrV4;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use podlane_tests::packet::Packet;
use podlane_tests::{Netns, PATIENCE, Result, Run, ensure, tools};
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery};
use socket2::{Domain, Socket, Type};

/// The only sender in its namespace: the kernel's own resets and errors are held back.
pub struct Raw {
    sender: Socket,
    /// For ICMP, TCP and UDP. They get datagrams that the kernel has reassembled.
    receivers: Vec<Socket>,
}

impl Raw {
    pub fn open(netns: &Netns) -> Result<Self> {
        let silence = "table ip quiet { chain out { type filter hook output priority 0; meta mark != 1 drop; }; }";
        netns.enter(|| {
            Command::new(tools::find("nft")?).arg(silence).run()?;
            let open = |protocol: i32| {
                let socket = Socket::new(Domain::IPV4, Type::RAW, Some(protocol.into()))?;
                socket.set_nonblocking(true)?;
                socket.set_mark(1)?;
                sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE)?;
                Ok(socket)
            };
            let receivers = [libc::IPPROTO_ICMP, libc::IPPROTO_TCP, libc::IPPROTO_UDP].map(open);
            Ok(Self {
                sender: open(libc::IPPROTO_RAW)?,
                receivers: receivers.into_iter().collect::<Result<_>>()?,
            })
        })
    }

    pub fn send(&self, packet: &Packet) -> Result<()> {
        self.sender.send_to(&packet.ip(), &SocketAddrV4::new(packet.dst.0, 0).into())?;
        Ok(())
    }

    /// Waits for an IP packet to reach one of `ends`, and says which.
    pub fn first_at(ends: &[&Self]) -> Result<(usize, Vec<u8>)> {
        let (start, mut buffer) = (Instant::now(), vec![0; 16_384]);
        loop {
            for (index, end) in ends.iter().enumerate() {
                if let Some(length) =
                    end.receivers.iter().find_map(|mut socket| socket.read(&mut buffer).ok())
                {
                    buffer.truncate(length);
                    return Ok((index, buffer));
                }
            }
            ensure!(start.elapsed() < PATIENCE, "nothing arrived");
            sleep(Duration::from_millis(1));
        }
    }
}

/// Sees the IP packets on every link of a namespace.
pub struct Capture(Socket);

impl Capture {
    pub fn start(netns: &Netns) -> Result<Self> {
        let every_protocol = i32::from(3_u16.to_be());
        let socket = netns
            .enter(|| Ok(Socket::new(Domain::PACKET, Type::DGRAM, Some(every_protocol.into()))?))?;
        socket.set_nonblocking(true)?;
        sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20)?;
        Ok(Self(socket))
    }

    pub fn headers(&self) -> Vec<etherparse::Ipv4Header> {
        let mut start = [0; 60];
        let packets = std::iter::from_fn(|| (&self.0).read(&mut start).ok().map(|_| start));
        packets
            .filter_map(|start| Some(etherparse::Ipv4Header::from_slice(&start).ok()?.0))
            .collect()
    }
}
