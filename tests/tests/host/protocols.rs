//! GRE, ESP and SCTP across the edge of the VPC. Raw sockets stand in for their endpoints.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use etherparse::Ipv4Slice;
use podlane_tests::{Context, Netns, PodSpec, Result, ensure};
use socket2::{Domain, Socket, Type};

use crate::pair::Pair;

struct RawEnd(Socket);

impl RawEnd {
    fn open(netns: &Netns, protocol: i32) -> Result<Self> {
        let socket =
            netns.enter(|| Ok(Socket::new(Domain::IPV4, Type::RAW, Some(protocol.into()))?))?;
        socket.set_read_timeout(Some(Duration::from_secs(10)))?;
        Ok(Self(socket))
    }

    /// Sends a packet that `other` must get. Returns its source and its payload as they are there.
    fn send(&self, payload: &[u8], to: IpAddr, other: &Self) -> Result<(IpAddr, Vec<u8>)> {
        self.0.send_to(payload, &SocketAddr::new(to, 0).into())?;
        let mut buffer = [0; 200];
        let length =
            (&other.0).read(&mut buffer).with_context(|| format!("nothing reached {to}"))?;
        let packet = Ipv4Slice::from_slice(&buffer[..length])?;
        Ok((packet.header().source_addr().into(), packet.payload().payload.into()))
    }
}

#[test]
fn gre_and_esp_pass_between_a_pod_and_the_outside_whichever_speaks_first() -> Result<()> {
    let pair = Pair::up("{}")?;
    // This is a GRE header for IPv4. To ESP it is an SPI and a sequence number.
    let payload = [0, 0, 8, 0, 0, 0, 0, 1];
    for (site, protocol) in pair.sites().into_iter().flat_map(|site| [(site, 47), (site, 50)]) {
        let open = |host| RawEnd::open(site.netns(host), protocol);
        let (client, server, peer) = (open("client")?, open("server")?, open("peer")?);
        let (seen, _) = client.send(&payload, site.ip("peer"), &peer)?;
        ensure!(seen == site.ip("node"), "{} sent protocol {protocol} from {seen}", site.node);
        peer.send(&payload, seen, &client)?;

        peer.send(&payload, site.ip("server"), &server)?;
        let (seen, _) = server.send(&payload, site.ip("peer"), &peer)?;
        ensure!(
            seen == site.ip("server"),
            "{} answered protocol {protocol} from {seen}",
            site.node
        );
    }
    Ok(())
}

const INIT: u8 = 1;
const INIT_ACK: u8 = 2;
const INITIATORS_TAG: u32 = 0x1234_5678;

/// The first or the second packet of an SCTP association.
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

#[test]
fn sctp_passes_snat_and_reaches_a_host_port() -> Result<()> {
    let pair = Pair::up("{}")?;
    let site = &pair.ours;
    let pod = pair.lab.add_pod("node1", PodSpec::from("signalling").host_port("sctp", 3868, 99))?;
    let open = |netns| RawEnd::open(netns, libc::IPPROTO_SCTP);
    let (inside, peer) = (open(&pod.netns)?, open(site.netns("peer"))?);
    let (node, outside) = (site.ip("node"), site.ip("peer"));

    let (seen, init) = inside.send(&sctp([5000, 9], INIT), outside, &peer)?;
    let port = u16::from_be_bytes([init[0], init[1]]);
    assert_eq!((seen, init), (node, sctp([port, 9], INIT)));
    let answer = peer.send(&sctp([9, port], INIT_ACK), node, &inside)?;
    assert_eq!(answer, (outside, sctp([9, 5000], INIT_ACK)));

    let init = peer.send(&sctp([6000, 3868], INIT), node, &inside)?;
    assert_eq!(init, (outside, sctp([6000, 99], INIT)));
    let answer = inside.send(&sctp([99, 6000], INIT_ACK), outside, &peer)?;
    assert_eq!(answer, (node, sctp([3868, 6000], INIT_ACK)));
    Ok(())
}
