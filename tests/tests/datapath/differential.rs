//! The same seeded traffic through podlane, and through the kernel's own routing and SNAT.

use std::net::Ipv4Addr;

use etherparse::checksum::Sum16BitWords;
use etherparse::{IpNumber, Ipv4Header};
use fastrand::Rng;
use podlane_tests::packet::{ACK, End, FIN, Kind, Packet, ends, openers};
use podlane_tests::{Baseline, Context, PEER, Pod, Result, Spec, TestLab};

use crate::raw::Raw;
use crate::with_and_without_offloads;

/// A node's pod, whom it talks to, and all that has arrived anywhere.
struct Scene<'a> {
    node: Ipv4Addr,
    /// The client, a pod beside it, a host in the VPC and one outside.
    hosts: [(Ipv4Addr, &'a Raw); 4],
    arrivals: Vec<String>,
}

fn sum(parts: &[&[u8]]) -> u16 {
    parts.iter().fold(Sum16BitWords::new(), |sum, part| sum.add_slice(part)).ones_complement()
}

impl Scene<'_> {
    fn name(&self, address: [u8; 4]) -> String {
        let index = self.hosts.iter().position(|host| host.0.octets() == address);
        let other =
            if address == self.node.octets() { "node".into() } else { format!("{address:?}") };
        index.map_or(other, |index| format!("host {index}"))
    }

    /// All of a packet, but with names for addresses, without the node's ports, and with each
    /// checksum replaced by whether it is right.
    fn describe(&self, packet: &[u8], is_quoted: bool) -> Result<String> {
        let (ip, body) = Ipv4Header::from_slice(packet)?;
        let length = u16::try_from(body.len())?.to_be_bytes();
        let pseudo = [&ip.source[..], &ip.destination, &[0, ip.protocol.0], &length].concat();
        let (pseudo, checksum, ports) = match ip.protocol {
            IpNumber::TCP => (&pseudo[..], 16, [0, 2]),
            IpNumber::UDP => (&pseudo[..], 6, [0, 2]),
            _ => (&[][..], 2, [4, 4]),
        };
        let is_whole = usize::from(ip.total_len) == packet.len();
        let is_sound = ip.header_checksum == ip.calc_header_checksum()
            && (!is_whole || sum(&[pseudo, body]) == 0);
        let head =
            format!("{} > {}, sound: {is_sound}", self.name(ip.source), self.name(ip.destination));
        if ip.protocol == IpNumber::ICMP && matches!(body[0], 3 | 11) {
            let quote = self.describe(&body[8..], true)?;
            return Ok(format!(
                "{head}, TTL {}, error {:?} {:?} about {quote}",
                ip.time_to_live,
                &body[..2],
                &body[4..8]
            ));
        }
        let mut body = body.to_vec();
        body[checksum..checksum + 2].fill(0);
        for (address, port) in [ip.source, ip.destination].into_iter().zip(ports) {
            if address == self.node.octets() {
                body[port..port + 2].fill(0);
            }
        }
        let fields =
            (ip.protocol, ip.total_len, ip.time_to_live, ip.dont_fragment, ip.options.as_slice());
        let body = if is_quoted { &body[..body.len().min(64)] } else { &body };
        Ok(format!(
            "{head}, {fields:?}, {:02x?} and {:04x}",
            &body[..body.len().min(32)],
            sum(&[body])
        ))
    }

    /// Sends a packet from one host, in fragments if `cut`. Returns its source as it arrives,
    /// unless an error came back instead.
    fn send(&mut self, from: usize, packet: &Packet, cut: bool) -> Result<Option<End>> {
        let pieces = (0..packet.ip().len() - 20)
            .step_by(1200)
            .map(|start| packet.fragment(start, start + 1200));
        let pieces = if cut { pieces.collect() } else { vec![packet.clone()] };
        pieces.iter().try_for_each(|piece| self.hosts[from].1.send(piece))?;
        let (at, arrived) =
            Raw::first_at(&self.hosts.map(|host| host.1)).with_context(|| format!("{packet:?}"))?;
        self.arrivals.push(format!("at host {at}: {}", self.describe(&arrived, false)?));
        Ok((at != from).then(|| ends(&[&[0; 14][..], &arrived].concat())[0]))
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
                        ..packet.sized(rng.usize(40..1400)).ttl(ttl)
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
    others: [(Ipv4Addr, &Raw); 2],
) -> Result<Vec<String>> {
    lab.netns(node)?.set_sysctl("ipv4/icmp_ratemask", "0")?;
    let raws = [Raw::open(&pods[0].netns)?, Raw::open(&pods[1].netns)?];
    let hosts = [(pods[0].ip, &raws[0]), (pods[1].ip, &raws[1]), others[0], others[1]];
    let (mut scene, mut rng) =
        (Scene { node: lab.ip(node)?, hosts, arrivals: vec![] }, Rng::with_seed(5));
    (2000..2200)
        .try_for_each(|port| scene.converse(&mut rng, port))
        .with_context(|| format!("on {node}"))?;
    Ok(scene.arrivals)
}

#[test]
fn what_arrives_is_what_the_kernels_own_routing_and_snat_deliver() -> Result<()> {
    with_and_without_offloads(&Spec::workers(3).no_agent(), |lab| {
        let baseline = Baseline::install(lab, "node2")?;
        lab.sh("node2", "ip route add 10.100.0.0/16 via 10.0.0.1 mtu 1500")?;
        let theirs = [baseline.add_pod("b1")?, baseline.add_pod("b2")?];
        let (inside, outside) = (Raw::open(&lab.netns("node3")?)?, Raw::open(&lab.netns("peer")?)?);
        let others = [(lab.ip("node3")?, &inside), (PEER, &outside)];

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
        for wanted in
            ["error [11, 0]", "error [3, 4]", "error [3, 3]", "node > host 3, sound: true"]
        {
            assert!(
                ours.iter().any(|arrival| arrival.contains(wanted)),
                "nothing was like `{wanted}`"
            );
        }
        Ok(())
    })
}
