//! IPv4's headers.

use core::mem::offset_of;

use network_types::ip::Ipv4Hdr;
use podlane_abi::{Addr, DropReason, Tuple, protocol};

use crate::{
    checksum::Checksum,
    ip::{Icmp, Ip, Part, Summary},
    kernel::Skb,
    packet::ETHERNET,
};

const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS: u16 = 0x2000;

const ECHO_REPLY: u8 = 0;
const UNREACHABLE: u8 = 3;
const ECHO_REQUEST: u8 = 8;
const TIME_EXCEEDED: u8 = 11;
const PARAMETER_PROBLEM: u8 = 12;

impl Ip for Addr {
    type Header = Ipv4Hdr;

    const ETHER_TYPE: u16 = 0x0800;
    const HEADER_LENGTH: u8 = 20;
    const ICMP: u8 = protocol::ICMP;
    const PORT_UNREACHABLE: [u8; 2] = [3, 3];
    const HAS_CHECKSUM: bool = true;
    const HAS_DISCOVERY: bool = false;

    #[inline(always)]
    fn addresses(header: &Ipv4Hdr) -> [Self; 2] {
        [Self { octets: header.src_addr }, Self { octets: header.dst_addr }]
    }

    #[inline(always)]
    fn summarize(header: &Ipv4Hdr) -> Summary {
        let flags = u16::from_be_bytes(header.frags);
        let is_valid = header.version() == 4 && header.ihl() >= Self::HEADER_LENGTH;
        Summary {
            protocol: header.proto,
            ttl: header.ttl,
            id: u16::from_ne_bytes(header.id),
            part: match (header.frag_offset(), flags & MORE_FRAGMENTS) {
                (0, 0) => Part::Whole,
                (0, _) => Part::First,
                _ => Part::Later,
            },
            dont_fragment: flags & DONT_FRAGMENT != 0,
            header_length: if is_valid { Ok(header.ihl()) } else { Err(DropReason::MALFORMED) },
            total_length: header.tot_len().into(),
        }
    }

    #[inline(always)]
    fn icmp_kind(icmp_type: u8) -> Icmp {
        match icmp_type {
            ECHO_REQUEST => Icmp::EchoRequest,
            ECHO_REPLY => Icmp::EchoReply,
            UNREACHABLE | TIME_EXCEEDED | PARAMETER_PROBLEM => Icmp::Error,
            _ => Icmp::Other,
        }
    }

    #[inline(always)]
    fn fragment_offset(skb: &Skb, _: u8) -> Result<u16, DropReason> {
        let field = skb.load(usize::from(ETHERNET) + offset_of!(Ipv4Hdr, frags))?;
        // The offset is in units of eight bytes, and the three flags are shifted out.
        Ok(u16::from_be_bytes(field) << 3)
    }

    #[inline(always)]
    fn set_addresses(
        skb: &mut Skb,
        start: u8,
        new: &Tuple,
        change: Checksum,
    ) -> Result<(), DropReason> {
        skb.change_header(start, |header| Self::set_quoted_addresses(header, new, change))
    }

    #[inline(always)]
    fn set_quoted_addresses(header: &mut Ipv4Hdr, new: &Tuple, change: Checksum) {
        (header.src_addr, header.dst_addr) = (new.src.octets, new.dst.octets);
        update_checksum(header, change);
    }

    #[inline(always)]
    fn lower_ttl(skb: &mut Skb) -> Result<(), DropReason> {
        skb.change_header(ETHERNET, |header: &mut Ipv4Hdr| {
            let mut change = Checksum::default();
            change.replace(u16::from_ne_bytes([1, 0]), 0);
            header.ttl = header.ttl.wrapping_sub(1);
            update_checksum(header, change);
        })
    }

    #[inline(always)]
    fn allow_fragments(skb: &mut Skb) -> bool {
        let changed = skb.change_header(ETHERNET, |header: &mut Ipv4Hdr| {
            let (flags, mut change) = (u16::from_be_bytes(header.frags), Checksum::default());
            change.replace((flags & DONT_FRAGMENT).to_be(), 0);
            header.frags = (flags & !DONT_FRAGMENT).to_be_bytes();
            update_checksum(header, change);
        });
        changed.is_ok()
    }
}

#[inline(always)]
fn update_checksum(header: &mut Ipv4Hdr, change: Checksum) {
    header.check = change.apply(u16::from_ne_bytes(header.check)).to_ne_bytes();
}
