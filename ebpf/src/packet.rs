//! The summary of a packet that the rest of the pipeline works on.

use network_types::{tcp::TcpHdr, udp::UdpHdr};
use podlane_abi::{
    Addr, Admission, Backend, DatagramKey, DropReason, FlowKey, Frontend, Hook, NameFinding,
    NameRanks, Path, Route, Side, Tuple, protocol,
};

use crate::{
    ip::{Icmp, Ip, Part},
    kernel::Skb,
};

pub const ETHERNET: u8 = 14;

/// The first eight bytes of a TCP, UDP or ICMP header. An ICMP error quotes at least these.
pub type TransportStart = UdpHdr;

/// The source and destination port, if the packet has such things.
#[inline(always)]
pub fn ports<A: Ip>(start: TransportStart, ip_protocol: u8) -> Option<(u16, u16)> {
    // An echo has its identifier where UDP has its length.
    let (icmp_type, identifier) = (start.src[0], u16::from_be_bytes(start.len));
    match (ip_protocol, A::icmp_kind(icmp_type)) {
        (protocol::TCP | protocol::UDP, _) => Some((start.src_port(), start.dst_port())),
        (_, Icmp::EchoRequest) if ip_protocol == A::ICMP => Some((identifier, 0)),
        (_, Icmp::EchoReply) if ip_protocol == A::ICMP => Some((0, identifier)),
        _ => None,
    }
}

/// Whether the flow table can tell this protocol's connections apart.
#[inline(always)]
pub fn has_ports<A: Ip>(ip_protocol: u8) -> bool {
    matches!(ip_protocol, protocol::TCP | protocol::UDP) || ip_protocol == A::ICMP
}

pub mod tcp {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
}

/// What a packet means to connection tracking.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum CtClass {
    /// The flow table cannot tell its connection: it is of another protocol, or a fragment ahead of its first.
    Untracked = 0,
    /// It may start a connection: a SYN, a UDP datagram or an echo request.
    New,
    /// It shows that a connection is under way: a TCP segment with no flag but ACK.
    MidStream,
    /// It means nothing without a connection: a SYN-ACK, a FIN, a reset or an echo reply.
    NeedsEntry,
    /// It is an ICMP error that quotes a packet of a connection.
    IcmpError,
}

/// The working state of one packet. It lies in a per-CPU slot, which spares the stack.
/// It starts as zeros, which must be a valid value of every field.
#[repr(align(8))]
pub struct Packet<A> {
    pub key: FlowKey<A>,
    /// What is to become of it.
    pub route: Route<A>,
    /// Whether the route is to go into the flow table.
    pub is_recorded: bool,
    /// It replaces an entry with the same key, and takes over that one's place in the queue.
    pub is_reopened: bool,
    /// Its connection has an entry, and has not crossed the stack so far.
    pub is_on_fast_path: bool,
    /// The programs have given its connection the node's address so far.
    pub has_had_snat: bool,
    /// Its destination is in the node's pool, and no pod has it.
    pub is_unreachable: bool,
    /// It has been given a backend in netfilter's place, which holds only if it takes the fast path.
    pub is_shortcut: bool,
    pub now: u32,
    /// The epoch as it was before any map was read, so that a route never seems newer than it is.
    pub epoch: u32,
    /// The length of the IP packet, or of its largest segment.
    pub size: u32,
    /// Its length on the wire, with the headers of every segment and without the link's.
    pub bytes: u32,
    /// The veth of the pod that a program has sent it to, or 0.
    pub receiver: u32,
    pub seq: u32,
    pub ack: u32,
    pub id: u16,
    pub hook: Hook,
    pub ct_class: CtClass,
    pub part: Part,
    pub icmp: Icmp,
    pub is_port_unreachable: bool,
    /// The offset of the IP header.
    pub network: u8,
    /// The offset of the transport header.
    pub transport: u8,
    /// It is a TCP segment with a payload.
    pub has_data: bool,
    pub tcp_length: u8,
    pub tcp_flags: u8,
    pub ttl: u8,
    pub dont_fragment: bool,
    /// It has crossed the stack with [`Route::MASQUERADE_LATER`].
    pub wants_masquerade: bool,
    /// Why it is dropped, or why the stack, to which it is handed, will answer with an error.
    pub refusal: DropReason,
    /// The backend of a connection that is being checked against new rules. It is kept if it can be.
    pub current: Backend<A>,
    /// A copy of the frontend that it is for.
    pub frontend: Frontend,
    pub origin: Origin<A>,
    pub confinement: Confinement,
    pub quote: Quote<A>,
    pub search: PortSearch,
    /// The connection that has been taken out of a queue, to make room for this packet's.
    pub oldest: Admission<A>,
    pub parties: Parties<A>,
}

/// The two ends of a connection, as network policy sees them.
#[expect(clippy::struct_excessive_bools, reason = "they are independent findings")]
pub struct Parties<A> {
    /// From the client before SNAT, to the server after DNAT.
    pub tuple: Tuple<A>,
    /// The generation of the rules that apply.
    pub generation: u32,
    /// The client's rule set for egress, or 0.
    pub egress: u32,
    /// The server's rule set for ingress, or 0.
    pub ingress: u32,
    /// Masquerade has hidden the client, and its note is lost. No rule allows such a client.
    pub is_client_lost: bool,
    /// The packet goes from the server to the client.
    pub is_reply: bool,
    /// One end has rules in some direction, so replies must be known as such.
    pub is_guarded: bool,
    /// The packet has no entry yet.
    pub is_new: bool,
    /// It is a reply by some other evidence than its entry, such as its [`Arrival`].
    pub is_known_reply: bool,
    /// The stack has given the client's packet the node's address.
    pub is_masqueraded: bool,
    /// The packet is back from a hairpin through the VPC, so only its addresses tell who sent it.
    pub is_hairpinned: bool,
    /// The server is the client's own node, which only a cluster-wide rule can keep it from.
    pub is_for_own_node: bool,
    /// One end would have rules if the audited policies were enforced.
    pub is_audited: bool,
    /// The packet passes, and is reported as one that would be denied.
    pub has_audited_denial: bool,
    /// Why no domain name has allowed the connection.
    pub finding: NameFinding,
    /// How far the client's rules with domain names reach for this server.
    pub reach: NameRanks,
    /// The tag of the domain name that has allowed the connection, or 0.
    pub name_tag: u32,
}

/// The note of a packet that has entered the stack.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Arrival<A> {
    pub link: u32,
    pub now: u32,
    /// TCP's sequence number, or else the length of the packet.
    pub length_or_seq: u32,
    pub id: u16,
    pub protocol: u8,
    /// The flags of [`Origin`].
    pub flags: u8,
    pub client: A,
    pub server: A,
    pub server_port: u16,
}

/// What is known of where a packet that comes out of the stack has come from.
pub struct Origin<A = Addr> {
    /// The link by which it has reached the node, or 0 if it is the node's own.
    pub link: u32,
    /// Its source when it entered the stack. It is unspecified if that is not known.
    pub client: A,
    /// Its destination then.
    pub server: A,
    pub server_port: u16,
    pub flags: u8,
    /// Its [`Arrival`] has been found.
    pub is_noted: bool,
}

impl Origin {
    /// The packet is not the node's own, and nothing tells its link.
    pub const UNKNOWN_LINK: u32 = u32::MAX;

    pub const REPLY: u8 = 1;
    /// It is a local pod's reply. The stack may give it addresses that no entry of the flow table has.
    pub const PODS_REPLY: u8 = 2;
    pub const FRAGMENT: u8 = 4;
    /// Its connection had an entry where it came in.
    pub const UNDER_WAY: u8 = 8;
    /// An audit has reported its connection where it came in.
    pub const AUDITED: u8 = 16;
    /// Its link is a pod's veth.
    pub const OF_POD: u8 = 32;
    /// Its link is one that podlane does not manage.
    pub const BY_OTHER_LINK: u8 = 64;
}

impl<A> Origin<A> {
    pub fn is_pods_reply(&self) -> bool {
        self.flags & Origin::PODS_REPLY != 0
    }
}

/// How far the search for a source port has come.
pub struct PortSearch {
    /// The place in the range of the last port that was tried.
    pub offset: u32,
    /// The second from which the best port so far is free.
    pub best_from: u32,
    pub best: u16,
}

/// What the strict mode of security groups for pods means for a new connection.
#[derive(Clone, Copy)]
pub struct Confinement {
    /// The client is a strict pod, and keeps its address wherever it connects to.
    pub keeps_source: bool,
    /// The last hop leads through the VPC.
    pub hairpins: bool,
    /// The client's address is not the node's to send from, so the hairpin needs another.
    pub needs_masquerade: bool,
}

/// A fragment that came before the first of its datagram.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct HeldFragment<A> {
    pub key: DatagramKey<A>,
    pub length: u32,
    /// Room for the largest frame that a VPC carries.
    pub frame: [u8; 9016],
}

/// The packet that an ICMP error quotes.
pub struct Quote<A> {
    /// The key that a reply to it would have.
    pub key: FlowKey<A>,
    /// What such a reply would be rewritten to.
    pub translated: Tuple<A>,
    /// The offset of its transport header.
    pub transport: usize,
}

impl<A: Ip> Packet<A> {
    /// Notes why a step failed, and says whether it succeeded.
    #[inline(always)]
    pub fn passes(&mut self, step: Result<(), DropReason>) -> bool {
        self.refusal = step.err().unwrap_or(DropReason::NONE);
        step.is_ok()
    }

    pub fn is_from_stack(&self) -> bool {
        self.key.side == Side::STACK
    }

    /// Whether it is on a link that podlane does not manage.
    pub fn is_on_other_link(&self) -> bool {
        matches!(self.hook, Hook::FROM_LINK | Hook::TO_LINK)
    }

    /// Whether its connection has had an entry on this side, which has not ended.
    pub fn has_had_entry(&self) -> bool {
        !self.parties.is_new || self.current.address != A::ANY
    }

    /// Whether its connection was admitted at an earlier packet.
    pub fn is_under_way(&self) -> bool {
        self.tcp_flags != tcp::SYN
            && (self.has_had_entry() || self.origin.flags & Origin::UNDER_WAY != 0)
    }

    /// Takes back a shortcut's translation.
    #[inline(never)]
    pub fn leave_to_netfilter(&mut self) {
        let route = &mut self.route;
        (route.tuple, route.exit, route.path, route.flags) =
            (self.key.tuple, Side::STACK, Path::STACK, 0);
    }

    pub fn has_flag(&self, tcp_flag: u8) -> bool {
        self.tcp_flags & tcp_flag != 0
    }

    /// Reads the IP header, and the transport header if there is one.
    #[cfg_attr(feature = "ipv6", inline(never))]
    #[cfg_attr(not(feature = "ipv6"), inline(always))]
    pub fn parse(&mut self, skb: &mut Skb) -> Result<(), DropReason> {
        skb.linearize(self.network + A::HEADER_LENGTH);
        let (frame, segment) = (skb.len().wrapping_sub(self.network.into()), skb.gso_size());
        let header = skb.header(self.network)?;
        [self.key.tuple.src, self.key.tuple.dst] = A::addresses(&header);
        let ip = A::follow_extensions(skb, self.network.into(), A::summarize(&header));
        self.key.protocol = ip.protocol;
        self.id = ip.id;
        self.ttl = ip.ttl;
        self.part = ip.part;
        self.dont_fragment = ip.dont_fragment;
        let header = ip.header_length?;
        self.transport = self.network + header;

        // A batch of segments may be too long for the length field.
        self.size = if segment == 0 { ip.total_length } else { frame };
        if self.size > frame || self.size < header.into() {
            return Err(DropReason::MALFORMED);
        }
        self.bytes = self.size;
        if self.part == Part::Later {
            return Ok(());
        }
        let headers = u32::from(header) + u32::from(self.parse_transport(skb)?);
        if self.size < headers {
            return Err(DropReason::MALFORMED);
        }
        self.has_data = self.key.protocol == protocol::TCP && self.size > headers;
        if let Some(further) = (self.size - headers).saturating_sub(1).checked_div(segment) {
            self.bytes += further * headers;
            self.size = self.size.min(headers + segment);
        }
        Ok(())
    }

    /// Returns the length of the transport header.
    #[inline(always)]
    fn parse_transport(&mut self, skb: &mut Skb) -> Result<u8, DropReason> {
        let ip_protocol = self.key.protocol;
        if !has_ports::<A>(ip_protocol) && ip_protocol != protocol::SCTP {
            return Ok(0);
        }
        skb.linearize(self.transport + if ip_protocol == protocol::TCP { 20 } else { 8 });
        let start: TransportStart = skb.header(self.transport)?;
        if ip_protocol == protocol::SCTP {
            // Only network policy looks at these.
            (self.key.tuple.src_port, self.key.tuple.dst_port) =
                (start.src_port(), start.dst_port());
            return Ok(8);
        }
        if let Some(ports) = ports::<A>(start, ip_protocol) {
            (self.key.tuple.src_port, self.key.tuple.dst_port) = ports;
        }
        if ip_protocol == A::ICMP {
            self.icmp = A::icmp_kind(start.src[0]);
            self.is_port_unreachable = start.src_port() == u16::from_be_bytes(A::PORT_UNREACHABLE);
        }
        self.ct_class = match (ip_protocol, self.icmp) {
            (protocol::TCP, _) => return self.parse_tcp(&skb.header(self.transport)?),
            (protocol::UDP, _) | (_, Icmp::EchoRequest) => CtClass::New,
            (_, Icmp::EchoReply) => CtClass::NeedsEntry,
            (_, Icmp::Error) => CtClass::IcmpError,
            (_, Icmp::Other | Icmp::Discovery | Icmp::FromRouter) => CtClass::Untracked,
        };
        Ok(8)
    }

    #[inline(always)]
    fn parse_tcp(&mut self, header: &TcpHdr) -> Result<u8, DropReason> {
        self.seq = u32::from_be_bytes(header.seq);
        self.ack = u32::from_be_bytes(header.ack_seq);
        let flag = |bit: u16, flag: u8| u8::from(bit != 0) * flag;
        self.tcp_flags = flag(header.fin(), tcp::FIN)
            | flag(header.syn(), tcp::SYN)
            | flag(header.rst(), tcp::RST)
            | flag(header.ack(), tcp::ACK);
        self.tcp_length = header.doff().to_le_bytes()[0] * 4;
        self.ct_class = match self.tcp_flags {
            tcp::SYN => CtClass::New,
            tcp::ACK => CtClass::MidStream,
            _ => CtClass::NeedsEntry,
        };
        if self.tcp_length < 20 { Err(DropReason::MALFORMED) } else { Ok(self.tcp_length) }
    }
}
