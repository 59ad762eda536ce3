//! What the pipeline needs to know about the headers of an IP family.

use podlane_abi::{Address, DropReason, Tuple};

use crate::{
    checksum::Checksum,
    kernel::{Plain, Skb},
};

pub const ETHER_TYPE_IPV6: u16 = 0x86dd;

/// An IP family, named by the type of its addresses.
pub trait Ip: Address {
    type Header: Plain;

    const ETHER_TYPE: u16;
    /// The length of the header without options.
    const HEADER_LENGTH: u8;
    /// The protocol number of the family's ICMP.
    const ICMP: u8;
    /// The type and the code of that ICMP error.
    const PORT_UNREACHABLE: [u8; 2];
    /// Whether the header has a checksum. If it has none, ICMP's covers the addresses, as those of
    /// TCP and UDP do.
    const HAS_CHECKSUM: bool;
    /// Whether neighbours and routers are found by ICMP, and not by ARP.
    const HAS_DISCOVERY: bool;

    /// The source and the destination.
    fn addresses(header: &Self::Header) -> [Self; 2];
    fn summarize(header: &Self::Header) -> Summary;
    fn icmp_kind(icmp_type: u8) -> Icmp;
    /// The offset in its datagram of a later fragment, whose payload begins at `payload` in the frame.
    fn fragment_offset(skb: &Skb, payload: u8) -> Result<u16, DropReason>;

    /// Adds what the extension headers say to the summary of the header at `start`.
    #[inline(always)]
    fn follow_extensions(_skb: &Skb, _start: usize, summary: Summary) -> Summary {
        summary
    }

    /// Whether only the link's other end can receive a packet for this address.
    #[inline(always)]
    fn is_link_scoped(self) -> bool {
        self.is_link_local()
    }

    /// These keep the header's own checksum right, if it has one. `change` is what the new addresses
    /// do to a sum.
    fn set_addresses(
        skb: &mut Skb,
        start: u8,
        new: &Tuple<Self>,
        change: Checksum,
    ) -> Result<(), DropReason>;
    fn set_quoted_addresses(header: &mut Self::Header, new: &Tuple<Self>, change: Checksum);
    fn lower_ttl(skb: &mut Skb) -> Result<(), DropReason>;
    /// Returns false if only a sender may fragment.
    fn allow_fragments(skb: &mut Skb) -> bool;
}

/// What an IP header says, besides its addresses.
#[derive(Clone, Copy)]
pub struct Summary {
    pub protocol: u8,
    pub ttl: u8,
    pub id: u16,
    pub part: Part,
    pub dont_fragment: bool,
    /// The length of the header with its options or extensions.
    pub header_length: Result<u8, DropReason>,
    /// The length of the whole packet.
    pub total_length: u32,
}

/// Which part of its datagram a packet is.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Part {
    Whole = 0,
    First,
    /// A fragment with no transport header.
    Later,
}

/// The kinds of ICMP message that the pipeline tells apart.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Icmp {
    Other = 0,
    EchoRequest,
    EchoReply,
    /// It quotes the packet that it is about.
    Error,
    /// Any host sends these, to find its neighbours, its routers and its multicast groups.
    Discovery,
    /// Only a router sends these: advertisements and redirects.
    FromRouter,
}
