//! Headers, and the summary of a packet that the rest of the pipeline works on.

use podlane_abi::{Addr, DropReason, FlowKey, Hook, Route, Side, protocol};

use crate::kernel::Skb;

pub const ETHERNET: u8 = 14;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ipv4 {
    version_and_length: u8,
    service: u8,
    total_length: u16,
    id: u16,
    pub fragment: u16,
    pub ttl: u8,
    pub protocol: u8,
    pub checksum: u16,
    pub src: Addr,
    pub dst: Addr,
}

impl Ipv4 {
    pub const DONT_FRAGMENT: u16 = 0x4000_u16.to_be();

    /// The length of the header with its options.
    pub fn length(&self) -> Result<u8, DropReason> {
        let length = (self.version_and_length & 0xf) * 4;
        if self.version_and_length >> 4 == 4 && length >= 20 {
            Ok(length)
        } else {
            Err(DropReason::MALFORMED)
        }
    }

    pub fn part(&self) -> Part {
        let field = u16::from_be(self.fragment);
        match (field & 0x1fff, field & 0x2000) {
            (0, 0) => Part::Whole,
            (0, _) => Part::First,
            _ => Part::Later,
        }
    }
}

/// How TCP, UDP and ICMP headers all begin.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Transport {
    pub words: [u16; 4],
}

impl Transport {
    pub fn icmp_type(self) -> u8 {
        self.words[0].to_ne_bytes()[0]
    }

    /// The source and destination port, if the packet has such things.
    #[inline(always)]
    pub fn ports(self, ip_protocol: u8) -> Option<(u16, u16)> {
        let word = |index: usize| u16::from_be(self.words[index]);
        match (ip_protocol, self.icmp_type()) {
            (protocol::TCP | protocol::UDP, _) => Some((word(0), word(1))),
            (protocol::ICMP, icmp::ECHO_REQUEST) => Some((word(2), 0)),
            (protocol::ICMP, icmp::ECHO_REPLY) => Some((0, word(2))),
            _ => None,
        }
    }
}

#[repr(C)]
struct Tcp {
    ports: [u16; 2],
    seq: u32,
    ack: u32,
    length: u8,
    flags: u8,
    rest: [u16; 3],
}

pub mod tcp {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
}

mod icmp {
    pub const ECHO_REPLY: u8 = 0;
    pub const UNREACHABLE: u8 = 3;
    pub const ECHO_REQUEST: u8 = 8;
    pub const TIME_EXCEEDED: u8 = 11;
    pub const PARAMETER_PROBLEM: u8 = 12;
}

/// What a packet is to its connection.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    /// It belongs to none that can be told: another protocol, or a fragment ahead of its first.
    #[default]
    Untracked,
    /// It may start one: a SYN, a UDP datagram or an echo request.
    Opens,
    /// It shows that one is under way: a TCP segment with no flag but ACK.
    Continues,
    /// It means nothing without one: a SYN-ACK, a FIN, a reset or an echo reply.
    Follows,
    /// It is an ICMP error about one.
    Reports,
}

/// Which part of its datagram a packet is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Part {
    #[default]
    Whole,
    First,
    /// A fragment with no transport header.
    Later,
}

#[derive(Default)]
#[repr(align(8))]
pub struct Packet {
    pub key: FlowKey,
    /// What is to become of it.
    pub route: Route,
    /// Whether the route is to go into the flow table.
    pub is_recorded: bool,
    pub now: u32,
    /// The epoch as it was before any map was read, so that a route never seems newer than it is.
    pub epoch: u32,
    /// The length of the IP packet, or of its largest segment.
    pub size: u32,
    pub seq: u32,
    pub ack: u32,
    pub id: u16,
    pub hook: Hook,
    pub role: Role,
    pub part: Part,
    /// The offset of the transport header.
    pub transport: u8,
    pub tcp_length: u8,
    pub tcp_flags: u8,
    pub ttl: u8,
    pub dont_fragment: bool,
    /// It carried [`podlane_abi::mark::MASQUERADE`].
    pub wants_masquerade: bool,
    /// Why it is dropped, or why the stack, to which it is handed, will answer with an error.
    pub refusal: DropReason,
}

impl Packet {
    /// Notes why a step failed, and says whether it succeeded.
    #[inline(always)]
    pub fn passes(&mut self, step: Result<(), DropReason>) -> bool {
        self.refusal = step.err().unwrap_or(DropReason::NONE);
        step.is_ok()
    }

    pub fn is_from_stack(&self) -> bool {
        self.key.side == Side::STACK
    }

    pub fn has_flag(&self, tcp_flag: u8) -> bool {
        self.tcp_flags & tcp_flag != 0
    }

    /// Reads the IP header, and the transport header if there is one.
    #[inline(always)]
    pub fn parse(&mut self, skb: &mut Skb) -> Result<(), DropReason> {
        skb.linearize(ETHERNET + 20);
        let (frame, segment) = (skb.len().wrapping_sub(ETHERNET.into()), skb.gso_size());
        let ip: &Ipv4 = skb.header(ETHERNET)?;
        self.key.tuple.src = ip.src;
        self.key.tuple.dst = ip.dst;
        self.key.protocol = ip.protocol;
        self.id = ip.id;
        self.ttl = ip.ttl;
        self.part = ip.part();
        self.dont_fragment = ip.fragment & Ipv4::DONT_FRAGMENT != 0;
        let header = ip.length()?;
        self.transport = ETHERNET + header;

        // A batch of segments may be too long for the length field.
        self.size = if segment == 0 { u16::from_be(ip.total_length).into() } else { frame };
        if self.size > frame || self.size < header.into() {
            return Err(DropReason::MALFORMED);
        }
        if self.part == Part::Later {
            return Ok(());
        }
        let headers = u32::from(header) + u32::from(self.parse_transport(skb)?);
        if self.size < headers {
            return Err(DropReason::MALFORMED);
        }
        if segment != 0 {
            self.size = self.size.min(headers + segment);
        }
        Ok(())
    }

    /// Returns the length of the transport header.
    #[inline(always)]
    fn parse_transport(&mut self, skb: &mut Skb) -> Result<u8, DropReason> {
        let ip_protocol = self.key.protocol;
        if !matches!(ip_protocol, protocol::TCP | protocol::UDP | protocol::ICMP) {
            return Ok(0);
        }
        skb.linearize(self.transport + if ip_protocol == protocol::TCP { 20 } else { 8 });
        let start: Transport = *skb.header(self.transport)?;
        if let Some(ports) = start.ports(ip_protocol) {
            (self.key.tuple.src_port, self.key.tuple.dst_port) = ports;
        }
        self.role = match (ip_protocol, start.icmp_type()) {
            (protocol::TCP, _) => return self.parse_tcp(skb.header(self.transport)?),
            (protocol::UDP, _) | (_, icmp::ECHO_REQUEST) => Role::Opens,
            (_, icmp::ECHO_REPLY) => Role::Follows,
            (_, icmp::UNREACHABLE | icmp::TIME_EXCEEDED | icmp::PARAMETER_PROBLEM) => Role::Reports,
            _ => Role::Untracked,
        };
        Ok(8)
    }

    #[inline(always)]
    fn parse_tcp(&mut self, header: &Tcp) -> Result<u8, DropReason> {
        self.seq = u32::from_be(header.seq);
        self.ack = u32::from_be(header.ack);
        self.tcp_flags = header.flags & (tcp::FIN | tcp::SYN | tcp::RST | tcp::ACK);
        self.tcp_length = (header.length >> 4) * 4;
        self.role = match self.tcp_flags {
            tcp::SYN => Role::Opens,
            tcp::ACK => Role::Continues,
            _ => Role::Follows,
        };
        if self.tcp_length < 20 { Err(DropReason::MALFORMED) } else { Ok(self.tcp_length) }
    }
}
