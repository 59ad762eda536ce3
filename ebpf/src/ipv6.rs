//! IPv6's headers (RFC 8200), and its ICMP (RFCs 4443 and 4861).

use network_types::ip::Ipv6Hdr;
use podlane_abi::{Addr6, Address, DropReason, Tuple, protocol};

use crate::{
    checksum::Checksum,
    ip::{ETHER_TYPE_IPV6, Icmp, Ip, Part, Summary},
    kernel::Skb,
    packet::ETHERNET,
};

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const DESTINATION_OPTIONS: u8 = 60;

/// Each kind may come once, and destination options twice.
const MOST_EXTENSIONS: usize = 6;
/// The header with its extensions. A byte must still hold the offset of a TCP header's end.
const LONGEST_HEADER: u32 = 216;

const SOURCE_AT: u8 = 8;
const DESTINATION_AT: u8 = 24;
/// The word that ends with the hop limit.
const HOP_LIMIT_WORD_AT: u8 = 4;

impl Ip for Addr6 {
    type Header = Ipv6Hdr;

    const ETHER_TYPE: u16 = ETHER_TYPE_IPV6;
    const HEADER_LENGTH: u8 = 40;
    const ICMP: u8 = protocol::ICMPV6;
    const PORT_UNREACHABLE: [u8; 2] = [1, 4];
    const HAS_CHECKSUM: bool = false;
    const HAS_DISCOVERY: bool = true;

    #[inline(always)]
    fn addresses(header: &Ipv6Hdr) -> [Self; 2] {
        [Self { octets: header.src_addr }, Self { octets: header.dst_addr }]
    }

    #[inline(always)]
    fn summarize(header: &Ipv6Hdr) -> Summary {
        let is_valid = header.version() == 6;
        Summary {
            protocol: header.next_hdr,
            ttl: header.hop_limit,
            id: 0,
            part: Part::Whole,
            dont_fragment: true,
            header_length: if is_valid {
                Ok(Self::HEADER_LENGTH)
            } else {
                Err(DropReason::MALFORMED)
            },
            total_length: u32::from(Self::HEADER_LENGTH) + u32::from(header.payload_len()),
        }
    }

    #[inline(always)]
    fn icmp_kind(icmp_type: u8) -> Icmp {
        match icmp_type {
            // Unreachable, packet too big, time exceeded and parameter problem.
            1..=4 => Icmp::Error,
            128 => Icmp::EchoRequest,
            129 => Icmp::EchoReply,
            // Multicast listeners' messages, the two solicitations and a neighbour's advertisement.
            130..=133 | 135 | 136 | 143 => Icmp::Discovery,
            134 | 137 => Icmp::FromRouter,
            _ => Icmp::Other,
        }
    }

    #[inline(always)]
    fn follow_extensions(skb: &Skb, start: usize, summary: Summary) -> Summary {
        if !is_extension(summary.protocol) || summary.header_length.is_err() {
            return summary;
        }
        let Chain { id, protocol, part, length } = follow_chain(skb, start, summary.protocol);
        let header_length = if length == 0 { Err(DropReason::MALFORMED) } else { Ok(length) };
        Summary { protocol, id, part, header_length, ..summary }
    }

    #[inline(always)]
    fn fragment_offset(skb: &Skb, payload: u8) -> Result<u16, DropReason> {
        // The fragment header comes last, and the id's four bytes follow this field.
        Ok(u16::from_be_bytes(skb.load(usize::from(payload).wrapping_sub(6))?) & !7)
    }

    #[inline(always)]
    fn is_link_scoped(self) -> bool {
        const LINK_SCOPE: u8 = 2;
        self.is_link_local() || (self.is_group() && self.octets[1] & 0x0f <= LINK_SCOPE)
    }

    #[inline(always)]
    fn set_addresses(
        skb: &mut Skb,
        start: u8,
        new: &Tuple<Self>,
        change: Checksum,
    ) -> Result<(), DropReason> {
        skb.set_header(start + SOURCE_AT, new.src.octets)?;
        skb.set_header(start + DESTINATION_AT, new.dst.octets)?;
        skb.add_to_sum(change);
        Ok(())
    }

    #[inline(always)]
    fn set_quoted_addresses(header: &mut Ipv6Hdr, new: &Tuple<Self>, _: Checksum) {
        (header.src_addr, header.dst_addr) = (new.src.octets, new.dst.octets);
    }

    #[inline(always)]
    fn lower_ttl(skb: &mut Skb) -> Result<(), DropReason> {
        let lower = |word: &mut [u8; 4]| word[3] = word[3].wrapping_sub(1);
        skb.change_header(ETHERNET + HOP_LIMIT_WORD_AT, lower)?;
        let mut change = Checksum::default();
        change.replace(u16::from_ne_bytes([0, 1]), 0);
        skb.add_to_sum(change);
        Ok(())
    }

    #[inline(always)]
    fn allow_fragments(_: &mut Skb) -> bool {
        false
    }
}

#[inline(always)]
fn is_extension(next_header: u8) -> bool {
    matches!(next_header, HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS)
}

/// What a chain of extension headers says. It is small enough to be returned in a register.
#[repr(C, align(8))]
struct Chain {
    id: u16,
    protocol: u8,
    part: Part,
    /// Up to the transport header, or 0 if the chain is cut short or too long.
    length: u8,
}

#[inline(never)]
fn follow_chain(skb: &Skb, start: usize, first: u8) -> Chain {
    let mut chain = Chain { id: 0, protocol: first, part: Part::Whole, length: 0 };
    let mut length = u32::from(Addr6::HEADER_LENGTH);
    for _ in 0..MOST_EXTENSIONS {
        let Ok(header) = skb.load::<[u8; 8]>(start + length as usize) else { break };
        let size = u32::from(header[1]);
        length += match chain.protocol {
            FRAGMENT => {
                (chain.id, chain.part) = read_fragment(header);
                8
            }
            AUTHENTICATION => (size + 2) * 4,
            _ => (size + 1) * 8,
        };
        chain.protocol = header[0];
        if length > LONGEST_HEADER {
            break;
        }
        if chain.part == Part::Later || !is_extension(chain.protocol) {
            chain.length = length.to_le_bytes()[0];
            break;
        }
    }
    chain
}

/// The id is folded to the 16 bits that tell IPv4's datagrams apart.
#[inline(always)]
fn read_fragment([_, _, high, low, id @ ..]: [u8; 8]) -> (u16, Part) {
    const MORE_FRAGMENTS: u16 = 1;
    let field = u16::from_be_bytes([high, low]);
    let part = match (field >> 3, field & MORE_FRAGMENTS) {
        (0, 0) => Part::Whole,
        (0, _) => Part::First,
        _ => Part::Later,
    };
    (u16::from_ne_bytes([id[0] ^ id[2], id[1] ^ id[3]]), part)
}
