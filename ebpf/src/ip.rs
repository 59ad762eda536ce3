//! What the pipeline needs to know about the headers of an IP family.

use podlane_abi::{Address, DropReason, Tuple};

use crate::kernel::Plain;

/// An IP family, named by the type of its addresses.
pub trait Ip: Address {
    type Header: Plain;

    const ETHER_TYPE: u16;
    /// The length of the header without options.
    const HEADER_LENGTH: u8;
    /// The protocol number of the family's ICMP.
    const ICMP: u8;
    /// Whether ICMP's checksum covers the addresses, as those of TCP and UDP do.
    const ICMP_COVERS_ADDRESSES: bool;

    fn summarize(header: &Self::Header) -> Summary<Self>;
    fn icmp_kind(icmp_type: u8) -> Icmp;

    /// These three keep the header's own checksum right, if it has one.
    fn set_addresses(header: &mut Self::Header, new: &Tuple<Self>);
    fn lower_ttl(header: &mut Self::Header);
    fn allow_fragments(header: &mut Self::Header);
}

/// What an IP header says.
pub struct Summary<A> {
    pub src: A,
    pub dst: A,
    pub protocol: u8,
    pub ttl: u8,
    pub id: u16,
    pub part: Part,
    pub dont_fragment: bool,
    /// The length of the header with its options.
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
#[derive(Clone, Copy)]
pub enum Icmp {
    EchoRequest,
    EchoReply,
    /// It quotes the packet that it is about.
    Error,
    Other,
}
