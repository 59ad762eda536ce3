//! Raw sockets, which stand in for the endpoints of protocols that the kernel may lack.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use etherparse::Ipv4Slice;
use podlane_lab::{Family, Netns};
use socket2::{Domain, Socket, Type};

pub struct RawEnd(UdpSocket);

impl RawEnd {
    pub fn open(netns: &Netns, family: Family, protocol: i32) -> Result<Self> {
        let domain = family.pick(Domain::IPV4, Domain::IPV6);
        let socket = netns.enter(|| Ok(Socket::new(domain, Type::RAW, Some(protocol.into()))?))?;
        socket.set_read_timeout(Some(Duration::from_secs(10)))?;
        Ok(Self(socket.into()))
    }

    /// Sends a packet that `other` must get. Returns its source and its payload as they are there.
    pub fn send(&self, payload: &[u8], to: IpAddr, other: &Self) -> Result<(IpAddr, Vec<u8>)> {
        self.0.send_to(payload, SocketAddr::new(to, 0))?;
        let mut buffer = [0; 200];
        let (length, source) =
            other.0.recv_from(&mut buffer).with_context(|| format!("nothing reached {to}"))?;
        // Only IPv4's raw sockets show the header.
        let payload = match source {
            SocketAddr::V4(_) => Ipv4Slice::from_slice(&buffer[..length])?.payload().payload,
            SocketAddr::V6(_) => &buffer[..length],
        };
        Ok((source.ip(), payload.into()))
    }

    /// Exchanges the first two packets of an SCTP association, and checks their ports and checksums.
    /// Returns the client's address as the server sees it.
    pub fn associate(
        &self,
        port: u16,
        (address, published): (IpAddr, u16),
        (server, listening): (&Self, u16),
    ) -> Result<IpAddr> {
        let (client, init) = self.send(&sctp([port, published], INIT), address, server)?;
        let seen = u16::from_be_bytes([init[0], init[1]]);
        anyhow::ensure!(init == sctp([seen, listening], INIT), "the server got {init:02x?}");
        let answer = server.send(&sctp([listening, seen], INIT_ACK), client, self)?;
        let expected = (address, sctp([published, port], INIT_ACK));
        anyhow::ensure!(answer == expected, "the client got {answer:02x?}");
        Ok(client)
    }
}

const INIT: u8 = 1;
const INIT_ACK: u8 = 2;
const INITIATORS_TAG: u32 = 0x1234_5678;

fn sctp([source, destination]: [u16; 2], chunk: u8) -> Vec<u8> {
    let tag = if chunk == INIT { 0 } else { INITIATORS_TAG };
    let ports = u32::from(source) << 16 | u32::from(destination);
    let words = [ports, tag, 0, u32::from(chunk) << 24 | 0x14, INITIATORS_TAG, 65_535, 0x1_0001, 1];
    let mut packet = words.map(u32::to_be_bytes).concat();
    let checksum = crc32c(&packet);
    packet[8..12].copy_from_slice(&checksum.to_le_bytes());
    packet
}

fn crc32c(bytes: &[u8]) -> u32 {
    let step = |sum: u32, _| (sum >> 1) ^ (0x82f6_3b78 * (sum & 1));
    !bytes.iter().fold(u32::MAX, |sum, &byte| (0..8).fold(sum ^ u32::from(byte), step))
}
