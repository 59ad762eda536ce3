//! Lowers the segment size that a SYN or SYN-ACK offers to what the path can carry.

use core::ops::ControlFlow;

use podlane_abi::{DropReason, Side, protocol};

use crate::{
    family::Family,
    kernel::{self, Skb},
    maps,
    packet::Packet,
    rewrite,
};

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const MSS: u8 = 2;
/// The length of a TCP header without options.
const TCP_HEADER: u8 = 20;

/// Clamps a segment that comes from an ENI or goes to one, whoever it is for. Each end thus learns
/// the limit on the node where its connection meets the narrow path.
#[inline(never)]
pub fn clamp<A: Family>(skb: &mut Skb, packet: &Packet<A>) -> Result<(), DropReason> {
    let mut mtu = if packet.route.exit == Side::WIRE { packet.route.mtu } else { u16::MAX };
    if packet.key.side == Side::WIRE {
        mtu = mtu.min(maps::range(packet.key.tuple.src).mtu);
    }
    if mtu == u16::MAX {
        return Ok(());
    }
    let limit = mtu.saturating_sub((A::HEADER_LENGTH + TCP_HEADER).into());
    let Some(offset) = find_option(skb, packet) else { return Ok(()) };
    let old: u16 = skb.load(offset)?;
    if u16::from_be(old) <= limit {
        return Ok(());
    }
    let new = limit.to_be();
    skb.store(offset, &new)?;
    // At an odd offset, the value straddles two of the checksum's words.
    let aligned = |word: u16| u32::from(if offset % 2 == 0 { word } else { word.swap_bytes() });
    let checksum = usize::from(packet.transport) + rewrite::checksum_offset(protocol::TCP);
    skb.mend_checksum(checksum, aligned(old), aligned(new), 2)
}

/// The offset of the option's value.
#[inline(always)]
fn find_option<A: Family>(skb: &Skb, packet: &Packet<A>) -> Option<usize> {
    let end = usize::from(packet.transport) + usize::from(packet.tcp_length);
    let mut offset = usize::from(packet.transport) + usize::from(TCP_HEADER);
    let mut is_found = false;
    kernel::repeat(40, |_| {
        match skb.load::<[u8; 2]>(offset) {
            _ if offset + 4 > end => return ControlFlow::Break(()),
            Ok([NO_OPERATION, _]) => offset += 1,
            Ok([MSS, 4]) => {
                is_found = true;
                return ControlFlow::Break(());
            }
            Ok([END, _] | [_, 0 | 1]) | Err(_) => return ControlFlow::Break(()),
            Ok([_, length]) => offset += usize::from(length),
        }
        ControlFlow::Continue(())
    });
    is_found.then_some(offset + 2)
}
