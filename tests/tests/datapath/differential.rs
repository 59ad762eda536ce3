//! The same seeded traffic through podlane, and through the kernel's own routing and SNAT.

use std::net::IpAddr;

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpNumber, LaxIpSlice};
use fastrand::Rng;
use podlane_tests::packet::{ACK, End, FIN, Kind, Packet, ends, octets, openers};
use podlane_tests::{Baseline, Context, Families, Family, PEER, Pod, Result, Spec, TestLab};

use crate::raw::Raw;
use crate::with_and_without_offloads;

/// A node's pod, whom it talks to, and all that has arrived anywhere.
struct Scene<'a> {
    node: IpAddr,
    /// The client, a pod beside it, a host in the VPC and one outside.
    hosts: [(IpAddr, &'a Raw); 4],
    arrivals: Vec<String>,
}

fn sum(parts: &[&[u8]]) -> u16 {
    parts.iter().fold(Sum16BitWords::new(), |sum, part| sum.add_slice(part)).ones_complement()
}

/// Returns the fields of the IP headers that a router has to keep or to update, and whether they
/// are sound.
fn fields(ip: &LaxIpSlice) -> (String, bool) {
    match ip {
        LaxIpSlice::Ipv4(ip) => {
            let ip = ip.header().to_header();
            let fields = (ip.total_len, ip.time_to_live, ip.dont_fragment, ip.options.as_slice());
            (format!("{fields:?}"), ip.header_checksum == ip.calc_header_checksum())
        }
        LaxIpSlice::Ipv6(ip) => {
            let (header, extensions) = (ip.header(), ip.extensions().slice());
            // Conntrack gives the fragments that it makes again a new id, which ends their header.
            let id = if ip.is_payload_fragmented() { 4 } else { 0 };
            let extensions = &extensions[..extensions.len() - id];
            (format!("{:?}", (header.payload_length(), header.hop_limit(), extensions)), true)
        }
    }
}

impl Scene<'_> {
    fn family(&self) -> Family {
        Family::of(self.node)
    }

    fn name(&self, address: IpAddr) -> String {
        let index = self.hosts.iter().position(|host| host.0 == address);
        let other = if address == self.node { "node".into() } else { address.to_string() };
        index.map_or(other, |index| format!("host {index}"))
    }

    /// All of a packet, but with names for addresses, without the node's ports, and with each
    /// checksum replaced by whether it is right.
    fn describe(&self, packet: &[u8], is_quoted: bool) -> Result<String> {
        let ip = LaxIpSlice::from_slice(packet)?.0;
        let (protocol, mut body) = (ip.payload_ip_number(), ip.payload().payload.to_vec());
        let addresses = [ip.source_addr(), ip.destination_addr()];
        let (fields, is_header_sound) = fields(&ip);
        let head = format!("{} > {}", self.name(addresses[0]), self.name(addresses[1]));
        if ip.is_fragmenting_payload() {
            return Ok(format!("{head}, a fragment, {fields}, {:02x?}", body.last_chunk::<8>()));
        }
        let length = u16::try_from(body.len())?.to_be_bytes();
        let pseudo = [&addresses.map(octets).concat()[..], &[0, protocol.0], &length].concat();
        let (pseudo, checksum, ports) = match protocol {
            IpNumber::TCP => (&pseudo[..], 16, [0, 2]),
            IpNumber::UDP => (&pseudo[..], 6, [0, 2]),
            IpNumber::ICMP => (&[][..], 2, [4, 4]),
            _ => (&pseudo[..], 2, [4, 4]),
        };
        let is_sound = is_header_sound && (ip.payload().incomplete || sum(&[pseudo, &body]) == 0);
        let head = format!("{head}, sound: {is_sound}");
        if matches!((protocol, body[0]), (IpNumber::ICMP, 3 | 11) | (IpNumber::IPV6_ICMP, 1..=4)) {
            let (quote, ttl) = (self.describe(&body[8..], true)?, packet[self.family().pick(8, 7)]);
            let (kind, detail) = (&body[..2], &body[4..8]);
            return Ok(format!("{head}, TTL {ttl}, error {kind:?} {detail:?} about {quote}"));
        }
        body[checksum..checksum + 2].fill(0);
        for (address, port) in addresses.into_iter().zip(ports) {
            if address == self.node {
                body[port..port + 2].fill(0);
            }
        }
        let body = if is_quoted { &body[..body.len().min(64)] } else { &body };
        let start = &body[..body.len().min(32)];
        Ok(format!("{head}, {protocol:?} {fields}, {start:02x?} and {:04x}", sum(&[body])))
    }

    /// Sends a packet from one host, in fragments if `cut`. Returns its source as it arrives,
    /// unless an error came back instead.
    fn send(&mut self, from: usize, packet: &Packet, cut: bool) -> Result<Option<End>> {
        let pieces = (0..packet.ip().len() - self.family().pick(20, 40))
            .step_by(1200)
            .map(|start| packet.fragment(start, start + 1200));
        let pieces = if cut { pieces.collect() } else { vec![packet.clone()] };
        pieces.iter().try_for_each(|piece| self.hosts[from].1.send(piece))?;
        let mut source = None;
        for _ in 0..self.family().pick(1, pieces.len()) {
            let (at, arrived) = Raw::first_at(&self.hosts.map(|host| host.1))
                .with_context(|| format!("{packet:?}"))?;
            self.arrivals.push(format!("at host {at}: {}", self.describe(&arrived, false)?));
            source = source
                .or_else(|| (at != from).then(|| ends(&[&[0; 14][..], &arrived].concat())[0]));
        }
        Ok(source)
    }

    /// One connection: its opening, some packets each way, and an error or a close.
    fn converse(&mut self, rng: &mut Rng, port: u16) -> Result<()> {
        let to = rng.usize(1..4);
        let server = (self.hosts[to].0, rng.u16(1..));
        let first = rng.choice(openers((self.hosts[0].0, port), server)).unwrap();
        let first = Packet { payload: vec![], ..first };
        let seen = self.send(0, &first, false)?.context("the first packet was refused")?;
        self.send(to, &first.reply().to(seen), false)?;
        let is_tcp = matches!(first.kind, Kind::Tcp { .. });
        let mut out = if is_tcp { first.reply().reply() } else { first };
        self.send(0, &out, false)?;
        for _ in 0..rng.usize(..8) {
            let (from, packet) =
                if rng.bool() { (0, out.clone()) } else { (to, out.reply().to(seen)) };
            let ttl = rng.choice([1, 2, 3, 64, 255]).unwrap();
            let (packet, cut) = match rng.u8(..5) {
                0 if !is_tcp => (packet.sized(rng.usize(1300..8000)), true),
                1 => (Packet { ip_options: vec![1; 4 * rng.usize(1..=10)], ..packet }, false),
                2 if from == 0 => (packet.sized(rng.usize(1490..1510)), false),
                _ => (
                    Packet {
                        dont_fragment: rng.bool(),
                        ..packet.sized(rng.usize(self.family().pick(40, 60)..1400)).ttl(ttl)
                    },
                    false,
                ),
            };
            if self.send(from, &packet, cut)?.is_some() && is_tcp && from == 0 {
                out = out.seq_ahead(packet.payload.len().try_into()?);
            }
        }
        if is_tcp {
            self.send(0, &out.flags(FIN | ACK), false)?;
            self.send(to, &out.flags(FIN | ACK).reply().flags(FIN | ACK).to(seen), false)?;
        } else {
            self.send(to, &out.from(seen).error(self.hosts[to].0, (3, 3), 576), false)?;
        }
        Ok(())
    }
}

fn play(
    lab: &TestLab,
    node: &str,
    pods: &[Pod; 2],
    others: [(IpAddr, &Raw); 2],
) -> Result<Vec<String>> {
    lab.netns(node)?.set_sysctl("ipv4/icmp_ratemask", "0")?;
    lab.netns(node)?.set_sysctl("ipv6/icmp/ratemask", "\n")?;
    let family = Family::of(pods[0].ip);
    let raws = [Raw::open(&pods[0].netns, family)?, Raw::open(&pods[1].netns, family)?];
    let hosts = [(pods[0].ip, &raws[0]), (pods[1].ip, &raws[1]), others[0], others[1]];
    let (mut scene, mut rng) =
        (Scene { node: lab.ip_in(family, node)?, hosts, arrivals: vec![] }, Rng::with_seed(5));
    (2000..2200)
        .try_for_each(|port| scene.converse(&mut rng, port))
        .with_context(|| format!("on {node}"))?;
    Ok(scene.arrivals)
}

#[test]
fn what_arrives_is_what_the_kernels_own_routing_and_snat_deliver() -> Result<()> {
    let samples = ["error [11, 0]", "error [3, 4]", "error [3, 3]", "node > host 3, sound: true"];
    compare(Families::Ipv4, "10.100.0.0/16 via 10.0.0.1 mtu 1500", samples)
}

#[test]
fn what_arrives_in_ipv6_is_what_the_kernels_own_routing_delivers() -> Result<()> {
    let samples = ["error [3, 0]", "error [2, 0]", "error [1, 4]", "host 0 > host 3, a fragment"];
    let outside = Family::V6.twin_range("10.100.0.0/16");
    compare(Families::Ipv6, &format!("{outside} via fe80:ec2::1 dev ens5 mtu lock 1500"), samples)
}

/// `route` gives the kernel the MTU that podlane assumes outside the VPC. Each of the `samples`
/// must be in some arrival's description.
fn compare(families: Families, route: &str, samples: [&str; 4]) -> Result<()> {
    let family = families.list()[0];
    with_and_without_offloads(&Spec::workers(3).ip_family(families).no_agent(), |lab| {
        let baseline = Baseline::install_in(family, lab, "node2")?;
        lab.sh("node2", &format!("ip route add {route}"))?;
        let theirs = [baseline.add_pod("b1")?, baseline.add_pod("b2")?];
        let open = |host| Raw::open(&lab.netns(host)?, family);
        let (inside, outside) = (open("node3")?, open("peer")?);
        let others = [(lab.ip_in(family, "node3")?, &inside), (family.twin(PEER), &outside)];

        let theirs = play(lab, "node2", &theirs, others)?;
        lab.agent("node1")?.start()?;
        let ours = [lab.add_pod("node1", "a1")?, lab.add_pod("node1", "a2")?];
        let ours = play(lab, "node1", &ours, others)?;
        let differences: Vec<_> =
            ours.iter().zip(&theirs).filter(|(ours, theirs)| ours != theirs).collect();
        assert!(
            differences.is_empty(),
            "{} differ, among them {:#?}",
            differences.len(),
            differences.chunks(6).next()
        );
        assert_eq!(ours.len(), theirs.len());
        for wanted in samples {
            assert!(
                ours.iter().any(|arrival| arrival.contains(wanted)),
                "nothing was like `{wanted}`"
            );
        }
        Ok(())
    })
}
