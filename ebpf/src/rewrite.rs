//! Changes addresses and ports, and keeps the checksums right.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use podlane_abi::{DropReason, Tuple, protocol};

use crate::{checksum::Checksum, family::Family, ip::Part, kernel::Skb, packet::Packet};

/// For each port: its offset in the transport header, and its old and new bytes. Of an echo's two
/// ports, only the one that stands for the identifier ever changes.
#[inline(always)]
pub fn ports<A: Family>(ip_protocol: u8, old: &Tuple<A>, new: &Tuple<A>) -> [(usize, u16, u16); 2] {
    let (src, dst) = if ip_protocol == A::ICMP { (4, 4) } else { (0, 2) };
    [
        (src, old.src_port.to_be(), new.src_port.to_be()),
        (dst, old.dst_port.to_be(), new.dst_port.to_be()),
    ]
}

#[inline(always)]
pub fn checksum_offset(ip_protocol: u8) -> usize {
    match ip_protocol {
        protocol::TCP => 16,
        protocol::UDP => 6,
        _ => 2,
    }
}

/// Whether the protocol's checksum covers the IP addresses.
#[inline(always)]
pub fn covers_addresses<A: Family>(ip_protocol: u8) -> bool {
    ip_protocol != A::ICMP || !A::HAS_CHECKSUM
}

/// Makes the packet's headers say what its route does.
#[inline(never)]
pub fn translate<A: Family>(skb: &mut Skb, packet: &Packet<A>) -> Result<(), DropReason> {
    let (old, new, ip_protocol) = (&packet.key.tuple, &packet.route.tuple, packet.key.protocol);
    let change = Checksum::of_addresses(old, new);
    A::set_addresses(skb, packet.network, new, change)?;
    if packet.part == Part::Later {
        return Ok(());
    }
    let checksum = usize::from(packet.transport) + checksum_offset(ip_protocol);
    let optional = if ip_protocol == protocol::UDP { BPF_F_MARK_MANGLED_0 } else { 0 };
    if covers_addresses::<A>(ip_protocol) {
        skb.mend_checksum(checksum, 0, change.difference(), 4 | BPF_F_PSEUDO_HDR | optional)?;
    }
    for (offset, old, new) in ports(ip_protocol, old, new) {
        if old != new {
            skb.mend_checksum(checksum, old.into(), new.into(), 2 | optional)?;
            skb.store(usize::from(packet.transport) + offset, &new)?;
        }
    }
    Ok(())
}
