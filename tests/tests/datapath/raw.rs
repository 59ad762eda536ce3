//! Sending and seeing packets without the kernel's TCP or UDP.

use std::io::Read;
use std::net::SocketAddr;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use etherparse::{IpNumber, IpSlice};
use podlane_tests::packet::Packet;
use podlane_tests::{Family, Netns, PATIENCE, Result, Run, ensure, tools};
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use socket2::{Domain, Socket, Type};

/// The only sender in its namespace: the kernel's own resets and errors are held back.
pub struct Raw {
    sender: Socket,
    /// In IPv4, these get datagrams that the kernel has reassembled. A raw IPv6 socket never shows
    /// the header, so a packet socket takes their place.
    receivers: Vec<Socket>,
}

impl Raw {
    pub fn open(netns: &Netns, family: Family) -> Result<Self> {
        let silence = "table inet quiet { chain out { type filter hook output priority 0;
            icmpv6 type 130-143 accept; meta mark != 1 drop; }; }";
        netns.enter(|| {
            Command::new(tools::find("nft")?).arg(silence).run()?;
            let open = |domain, kind, protocol: i32| {
                let socket = Socket::new(domain, kind, Some(protocol.into()))?;
                socket.set_nonblocking(true)?;
                socket.set_mark(1)?;
                Ok(socket)
            };
            let sender =
                open(family.pick(Domain::IPV4, Domain::IPV6), Type::RAW, libc::IPPROTO_RAW)?;
            let receivers = if family == Family::V4 {
                sockopt::set_ip_mtu_discover(&sender, Ipv4PathMtuDiscovery::PROBE)?;
                let protocols = [libc::IPPROTO_ICMP, libc::IPPROTO_TCP, libc::IPPROTO_UDP];
                protocols.map(|protocol| open(Domain::IPV4, Type::RAW, protocol)).into()
            } else {
                sockopt::set_ipv6_mtu_discover(&sender, Ipv6PathMtuDiscovery::PROBE)?;
                vec![open(Domain::PACKET, Type::DGRAM, 0x86dd_u16.to_be().into())]
            };
            Ok(Self { sender, receivers: receivers.into_iter().collect::<Result<_>>()? })
        })
    }

    pub fn send(&self, packet: &Packet) -> Result<()> {
        self.sender.send_to(&packet.ip(), &SocketAddr::new(packet.dst.0, 0).into())?;
        Ok(())
    }

    /// Waits for an IP packet to reach one of `ends`, and says which.
    pub fn first_at(ends: &[&Self]) -> Result<(usize, Vec<u8>)> {
        let (start, mut buffer) = (Instant::now(), vec![0; 16_384]);
        loop {
            for (index, end) in ends.iter().enumerate() {
                let read =
                    end.receivers.iter().find_map(|mut socket| socket.read(&mut buffer).ok());
                if let Some(length) = read.filter(|&length| !is_discovery(&buffer[..length])) {
                    buffer.truncate(length);
                    return Ok((index, buffer));
                }
            }
            ensure!(start.elapsed() < PATIENCE, "nothing arrived");
            sleep(Duration::from_millis(1));
        }
    }
}

/// Whether it is of the messages by which IPv6 hosts find their neighbours and routers.
fn is_discovery(packet: &[u8]) -> bool {
    IpSlice::from_slice(packet).is_ok_and(|ip| {
        ip.payload_ip_number() == IpNumber::IPV6_ICMP
            && !ip.is_fragmenting_payload()
            && (130..=143).contains(&ip.payload().payload[0])
    })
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
