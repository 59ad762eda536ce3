//! Packets, described by their fields.

#![allow(clippy::return_self_not_must_use)]

use std::net::Ipv4Addr;

use etherparse::{
    IcmpEchoHeader, Icmpv4Header, Icmpv4Type, IpNumber, Ipv4Header, TcpHeader, UdpHeader,
};
use podlane_abi::protocol;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;
/// The two MACs that a frame has until a program rewrites them.
pub const MACS: [u8; 12] = [0xee; 12];

pub type End = (Ipv4Addr, u16);

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Tcp {
        flags: u8,
        seq: u32,
        ack: u32,
        options: Vec<u8>,
    },
    Udp {
        has_checksum: bool,
    },
    /// An ICMP echo, whose identifier is taken from the client's port.
    Echo {
        is_reply: bool,
    },
    /// Quotes the first `length` bytes of a packet.
    Error {
        kind: (u8, u8),
        about: Box<Packet>,
        length: usize,
    },
    Other(u8),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub src: End,
    pub dst: End,
    pub kind: Kind,
    /// What tells the fragments of one datagram from those of another.
    pub id: u16,
    pub ttl: u8,
    pub dont_fragment: bool,
    pub ip_options: Vec<u8>,
    pub payload: Vec<u8>,
    /// If this is a fragment: which bytes of the IP payload it carries.
    pub part: Option<(usize, usize)>,
}

pub fn packet(src: End, dst: End, kind: Kind) -> Packet {
    let payload = b"an odd payload.".to_vec();
    Packet {
        src,
        dst,
        kind,
        id: 0x1d1d,
        ttl: 64,
        dont_fragment: true,
        ip_options: vec![],
        payload,
        part: None,
    }
}

pub fn syn(src: End, dst: End) -> Packet {
    packet(src, dst, Kind::Tcp { flags: SYN, seq: 1000, ack: 0, options: vec![] })
}

pub fn udp(src: End, dst: End) -> Packet {
    packet(src, dst, Kind::Udp { has_checksum: true })
}

pub fn ping(src: End, dst: Ipv4Addr) -> Packet {
    packet(src, (dst, 0), Kind::Echo { is_reply: false })
}

/// The first packet of a connection in each protocol that has connections.
pub fn openers(src: End, dst: End) -> [Packet; 3] {
    [syn(src, dst), udp(src, dst), ping(src, dst.0)]
}

impl Packet {
    /// What the other end answers: a SYN-ACK to a SYN, and an ACK to any other segment.
    pub fn reply(&self) -> Self {
        let kind = match self.kind.clone() {
            Kind::Tcp { flags: SYN, seq, options, .. } => {
                Kind::Tcp { flags: SYN | ACK, seq: 5_000_000, ack: seq + 1, options }
            }
            Kind::Tcp { flags, seq, ack, .. } => {
                let ack_of = seq + u32::from(flags & (SYN | FIN) != 0);
                Kind::Tcp { flags: ACK, seq: ack, ack: ack_of, options: vec![] }
            }
            Kind::Echo { .. } => Kind::Echo { is_reply: true },
            other => other,
        };
        Self { src: self.dst, dst: self.src, kind, ttl: 64, ..self.clone() }
    }

    /// The ICMP error of this type and code that `reporter` sends about it.
    pub fn error(&self, reporter: Ipv4Addr, kind: (u8, u8), length: usize) -> Self {
        packet(
            (reporter, 0),
            (self.src.0, 0),
            Kind::Error { kind, about: self.clone().into(), length },
        )
    }

    /// Returns the packet with its TTL lowered by one, as a router forwards it.
    pub fn hop(&self) -> Self {
        self.ttl(self.ttl - 1)
    }

    pub fn ttl(&self, ttl: u8) -> Self {
        Self { ttl, ..self.clone() }
    }

    pub fn from(&self, src: End) -> Self {
        Self { src, ..self.clone() }
    }

    pub fn to(&self, dst: End) -> Self {
        Self { dst, ..self.clone() }
    }

    /// Returns the packet with a payload that makes it `length` bytes long at the IP layer.
    pub fn sized(&self, length: usize) -> Self {
        let headers = self.ip().len() - self.payload.len();
        Self { payload: (0..=250).cycle().take(length - headers).collect(), ..self.clone() }
    }

    pub fn fragment(&self, start: usize, end: usize) -> Self {
        Self { part: Some((start, end)), dont_fragment: false, ..self.clone() }
    }

    pub fn flags(&self, new: u8) -> Self {
        self.segment(|flags, _, _| *flags = new)
    }

    pub fn seq_ahead(&self, distance: u32) -> Self {
        self.segment(|_, seq, _| *seq = seq.wrapping_add(distance))
    }

    pub fn tcp_options(&self, new: &[u8]) -> Self {
        self.segment(|_, _, options| *options = new.into())
    }

    fn segment(&self, change: impl FnOnce(&mut u8, &mut u32, &mut Vec<u8>)) -> Self {
        let mut changed = self.clone();
        let Kind::Tcp { flags, seq, options, .. } = &mut changed.kind else { panic!("not TCP") };
        change(flags, seq, options);
        changed
    }

    pub fn protocol(&self) -> u8 {
        match self.kind {
            Kind::Tcp { .. } => protocol::TCP,
            Kind::Udp { .. } => protocol::UDP,
            Kind::Echo { .. } | Kind::Error { .. } => protocol::ICMP,
            Kind::Other(number) => number,
        }
    }

    pub fn frame(&self) -> Vec<u8> {
        [&MACS[..], &[0x08, 0x00], &self.ip()].concat()
    }

    pub fn ip(&self) -> Vec<u8> {
        let (src, dst) = (self.src.0.octets(), self.dst.0.octets());
        let mut ip = Ipv4Header::new(0, self.ttl, IpNumber(self.protocol()), src, dst).unwrap();
        let whole = self.transport(&ip);
        let (start, end) =
            self.part.map_or((0, whole.len()), |(start, end)| (start, end.min(whole.len())));
        ip.options = self.ip_options.as_slice().try_into().unwrap();
        ip.identification = self.id;
        ip.dont_fragment = self.dont_fragment;
        ip.more_fragments = end < whole.len();
        ip.fragment_offset = u16::try_from(start / 8).unwrap().try_into().unwrap();
        ip.set_payload_len(end - start).unwrap();
        ip.header_checksum = ip.calc_header_checksum();
        [&ip.to_bytes(), &whole[start..end]].concat()
    }

    fn transport(&self, ip: &Ipv4Header) -> Vec<u8> {
        let (src, dst, payload) = (self.src.1, self.dst.1, &self.payload[..]);
        let icmp = |kind, body: &[u8]| {
            [&Icmpv4Header::with_checksum(kind, body).to_bytes(), body].concat()
        };
        match &self.kind {
            Kind::Tcp { flags, seq, ack, options } => {
                let mut tcp = TcpHeader::new(src, dst, *seq, 65_535);
                [tcp.fin, tcp.syn, tcp.rst, tcp.ack] =
                    [FIN, SYN, RST, ACK].map(|flag| flags & flag != 0);
                tcp.acknowledgment_number = *ack;
                tcp.set_options_raw(options).unwrap();
                tcp.checksum = tcp.calc_checksum_ipv4(ip, payload).unwrap();
                [&tcp.to_bytes(), payload].concat()
            }
            Kind::Udp { has_checksum } => {
                let mut udp = UdpHeader::with_ipv4_checksum(src, dst, ip, payload).unwrap();
                udp.checksum *= u16::from(*has_checksum);
                [&udp.to_bytes(), payload].concat()
            }
            Kind::Echo { is_reply: false } => {
                icmp(Icmpv4Type::EchoRequest(IcmpEchoHeader { id: src, seq: 7 }), payload)
            }
            Kind::Echo { is_reply: true } => {
                icmp(Icmpv4Type::EchoReply(IcmpEchoHeader { id: dst, seq: 7 }), payload)
            }
            &Kind::Error { kind: (type_u8, code_u8), ref about, length } => {
                let quote = about.ip();
                let kind = Icmpv4Type::Unknown { type_u8, code_u8, bytes5to8: [0, 0, 5, 120] };
                icmp(kind, &quote[..length.min(quote.len())])
            }
            Kind::Other(protocol::SCTP) => {
                [&src.to_be_bytes()[..], &dst.to_be_bytes(), &[0; 8], payload].concat()
            }
            Kind::Other(_) => payload.into(),
        }
    }
}

/// The source and destination of a frame that begins a datagram. An echo has its identifier as
/// both ports.
pub fn ends(frame: &[u8]) -> [End; 2] {
    let (ip, rest) = Ipv4Header::from_slice(&frame[14..]).unwrap();
    let port = |at: usize| u16::from_be_bytes([rest[at], rest[at + 1]]);
    let (src, dst) = if ip.protocol == IpNumber::ICMP { (4, 4) } else { (0, 2) };
    [(ip.source.into(), port(src)), (ip.destination.into(), port(dst))]
}
