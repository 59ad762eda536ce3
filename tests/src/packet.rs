//! Packets, described by their fields.

#![allow(clippy::return_self_not_must_use)]

use std::net::IpAddr;

use etherparse::{
    IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, IpNumber, IpSlice,
    Ipv4Header, Ipv6Header, TcpHeader, UdpHeader,
};
use podlane_abi::protocol;
use podlane_lab::Family;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;
/// The two MACs that a frame has until a program rewrites them.
pub const MACS: [u8; 12] = [0xee; 12];

pub type End = (IpAddr, u16);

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
    /// Quotes the first `length` bytes of a packet. Its kind and its length are given as for IPv4.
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
    /// In IPv6, a header of destination options that is at least as long stands for them.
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

pub fn ping(src: End, dst: IpAddr) -> Packet {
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
    pub fn error(&self, reporter: IpAddr, kind: (u8, u8), length: usize) -> Self {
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

    pub fn family(&self) -> Family {
        Family::of(self.src.0)
    }

    pub fn protocol(&self) -> u8 {
        match self.kind {
            Kind::Tcp { .. } => protocol::TCP,
            Kind::Udp { .. } => protocol::UDP,
            Kind::Echo { .. } | Kind::Error { .. } => {
                self.family().pick(protocol::ICMP, protocol::ICMPV6)
            }
            Kind::Other(number) => number,
        }
    }

    pub fn frame(&self) -> Vec<u8> {
        [&MACS[..], &self.family().pick([0x08, 0x00], [0x86, 0xdd]), &self.ip()].concat()
    }

    pub fn ip(&self) -> Vec<u8> {
        let whole = self.transport();
        let (start, end) =
            self.part.map_or((0, whole.len()), |(start, end)| (start, end.min(whole.len())));
        let piece = Piece {
            offset: u16::try_from(start / 8).unwrap(),
            length: end - start,
            is_last: end == whole.len(),
        };
        let headers = self.by_family(
            |src, dst| self.ipv4_header([src, dst], piece),
            |src, dst| self.ipv6_headers([src, dst], piece),
        );
        [&headers, &whole[start..end]].concat()
    }

    fn ipv4_header(&self, [src, dst]: [[u8; 4]; 2], piece: Piece) -> Vec<u8> {
        let mut ip = Ipv4Header::new(0, self.ttl, IpNumber(self.protocol()), src, dst).unwrap();
        ip.options = self.ip_options.as_slice().try_into().unwrap();
        ip.identification = self.id;
        ip.dont_fragment = self.dont_fragment;
        ip.more_fragments = !piece.is_last;
        ip.fragment_offset = piece.offset.try_into().unwrap();
        ip.set_payload_len(piece.length).unwrap();
        ip.header_checksum = ip.calc_header_checksum();
        ip.to_bytes().to_vec()
    }

    fn ipv6_headers(&self, [source, destination]: [[u8; 16]; 2], piece: Piece) -> Vec<u8> {
        // An option that is set aside for experiments, and that every node skips.
        const EXPERIMENT: u8 = 0x1e;
        let (mut next_header, mut extensions) = (IpNumber(self.protocol()), Vec::new());
        if self.part.is_some() {
            // etherparse 0.19 puts the offset and the flag into the wrong bits.
            let place = (piece.offset << 3 | u16::from(!piece.is_last)).to_be_bytes();
            extensions = [[next_header.0, 0], place, [0, 0], self.id.to_be_bytes()].concat();
            next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
        }
        if !self.ip_options.is_empty() {
            let length = u8::try_from(self.ip_options.len().next_multiple_of(8)).unwrap();
            let mut options = vec![next_header.0, length / 8 - 1, EXPERIMENT, length - 4];
            options.resize(length.into(), 0);
            (next_header, extensions) =
                (IpNumber::IPV6_DESTINATION_OPTIONS, [options, extensions].concat());
        }
        let payload_length = (extensions.len() + piece.length).try_into().unwrap();
        let ip = Ipv6Header {
            payload_length,
            next_header,
            hop_limit: self.ttl,
            source,
            destination,
            ..Ipv6Header::default()
        };
        [&ip.to_bytes()[..], &extensions].concat()
    }

    fn transport(&self) -> Vec<u8> {
        let (src, dst, payload) = (self.src.1, self.dst.1, &self.payload[..]);
        match &self.kind {
            Kind::Tcp { flags, seq, ack, options } => {
                let mut tcp = TcpHeader::new(src, dst, *seq, 65_535);
                [tcp.fin, tcp.syn, tcp.rst, tcp.ack] =
                    [FIN, SYN, RST, ACK].map(|flag| flags & flag != 0);
                tcp.acknowledgment_number = *ack;
                tcp.set_options_raw(options).unwrap();
                tcp.checksum = self.by_family(
                    |src, dst| tcp.calc_checksum_ipv4_raw(src, dst, payload).unwrap(),
                    |src, dst| tcp.calc_checksum_ipv6_raw(src, dst, payload).unwrap(),
                );
                [&tcp.to_bytes(), payload].concat()
            }
            Kind::Udp { has_checksum } => {
                let mut udp = UdpHeader::without_ipv4_checksum(src, dst, payload.len()).unwrap();
                let checksum = self.by_family(
                    |src, dst| udp.calc_checksum_ipv4_raw(src, dst, payload).unwrap(),
                    |src, dst| udp.calc_checksum_ipv6_raw(src, dst, payload).unwrap(),
                );
                udp.checksum = checksum * u16::from(*has_checksum);
                [&udp.to_bytes(), payload].concat()
            }
            &Kind::Echo { is_reply } => {
                let echo = IcmpEchoHeader { id: if is_reply { dst } else { src }, seq: 7 };
                let kinds = if is_reply {
                    (Icmpv4Type::EchoReply(echo), Icmpv6Type::EchoReply(echo))
                } else {
                    (Icmpv4Type::EchoRequest(echo), Icmpv6Type::EchoRequest(echo))
                };
                self.icmp(kinds, payload)
            }
            &Kind::Error { kind, ref about, length } => {
                let (quote, bytes5to8) = (about.ip(), [0, 0, 5, 120]);
                let ipv4 = Icmpv4Type::Unknown { type_u8: kind.0, code_u8: kind.1, bytes5to8 };
                let (type_u8, code_u8) = error_in_ipv6(kind);
                let length = quote.len().min(length + self.family().pick(0, 20));
                self.icmp(
                    (ipv4, Icmpv6Type::Unknown { type_u8, code_u8, bytes5to8 }),
                    &quote[..length],
                )
            }
            Kind::Other(protocol::SCTP) => {
                [&src.to_be_bytes()[..], &dst.to_be_bytes(), &[0; 8], payload].concat()
            }
            Kind::Other(_) => payload.into(),
        }
    }

    fn icmp(&self, (ipv4, ipv6): (Icmpv4Type, Icmpv6Type), body: &[u8]) -> Vec<u8> {
        let header = self.by_family(
            |_, _| Icmpv4Header::with_checksum(ipv4, body).to_bytes().to_vec(),
            |src, dst| {
                Icmpv6Header::with_checksum(ipv6, src, dst, body).unwrap().to_bytes().to_vec()
            },
        );
        [&header, body].concat()
    }

    /// Calls the function of its family with its source and its destination.
    fn by_family<T>(
        &self,
        ipv4: impl FnOnce([u8; 4], [u8; 4]) -> T,
        ipv6: impl FnOnce([u8; 16], [u8; 16]) -> T,
    ) -> T {
        match (self.src.0, self.dst.0) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => ipv4(src.octets(), dst.octets()),
            (IpAddr::V6(src), IpAddr::V6(dst)) => ipv6(src.octets(), dst.octets()),
            ends => panic!("{ends:?} are of two families"),
        }
    }
}

/// The part of its IP payload that a packet carries.
#[derive(Clone, Copy)]
struct Piece {
    /// In units of eight bytes.
    offset: u16,
    length: usize,
    is_last: bool,
}

/// The type and code that mean in IPv6 what these mean in IPv4.
pub fn error_in_ipv6(kind: (u8, u8)) -> (u8, u8) {
    match kind {
        (3, 3) => (1, 4),
        (3, 4) => (2, 0),
        (3, code) => (1, code),
        (5, _) => (137, 0),
        (11, code) => (3, code),
        (12, code) => (4, code),
        other => other,
    }
}

/// An address as it is on the wire.
pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// The source and destination of a frame that begins a datagram. An echo has its identifier as
/// both ports.
pub fn ends(frame: &[u8]) -> [End; 2] {
    let ip = IpSlice::from_slice(&frame[14..]).unwrap();
    let (protocol, rest) = (ip.payload_ip_number(), ip.payload().payload);
    let port = |at: usize| u16::from_be_bytes([rest[at], rest[at + 1]]);
    let is_icmp = [IpNumber::ICMP, IpNumber::IPV6_ICMP].contains(&protocol);
    let (src, dst) = if is_icmp { (4, 4) } else { (0, 2) };
    [(ip.source_addr(), port(src)), (ip.destination_addr(), port(dst))]
}
