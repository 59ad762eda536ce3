//! Changes addresses, ports and the TTL, and keeps the checksums right.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use podlane_abi::{Addr, DropReason, Tuple, protocol};

use crate::{
    kernel::Skb,
    packet::{ETHERNET, Ipv4, Packet, Part, Role},
};

/// Collects changes to the data under an Internet checksum (RFC 1624). The sum is the same in
/// either byte order, so words are taken as they lie in the packet.
#[derive(Clone, Copy, Default)]
pub struct Checksum(u32);

impl Checksum {
    #[inline(always)]
    pub fn replace(&mut self, old: u16, new: u16) {
        self.0 += u32::from(!old) + u32::from(new);
    }

    #[inline(always)]
    fn replace_address(&mut self, old: Addr, new: Addr) {
        let (old, new) = (!old.word(), new.word());
        self.0 += (old >> 16) + (old & 0xffff) + (new >> 16) + (new & 0xffff);
    }

    #[inline(always)]
    pub fn replace_addresses(&mut self, old: &Tuple, new: &Tuple) {
        self.replace_address(old.src, new.src);
        self.replace_address(old.dst, new.dst);
    }

    /// The checksum after the changes.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "the carries have been folded in")]
    pub fn apply(self, checksum: u16) -> u16 {
        let sum = self.0 + u32::from(!checksum);
        let sum = (sum >> 16) + (sum & 0xffff);
        !((sum + (sum >> 16)) as u16)
    }
}

#[inline(always)]
pub fn set_addresses(ip: &mut Ipv4, new: &Tuple) {
    let mut change = Checksum::default();
    change.replace_address(ip.src, new.src);
    change.replace_address(ip.dst, new.dst);
    (ip.src, ip.dst, ip.checksum) = (new.src, new.dst, change.apply(ip.checksum));
}

#[inline(always)]
pub fn lower_ttl(skb: &mut Skb) -> Result<(), DropReason> {
    let ip: &mut Ipv4 = skb.header(ETHERNET)?;
    let mut change = Checksum::default();
    change.replace(u16::from_ne_bytes([1, 0]), 0);
    (ip.ttl, ip.checksum) = (ip.ttl.wrapping_sub(1), change.apply(ip.checksum));
    Ok(())
}

#[inline(always)]
pub fn allow_fragments(skb: &mut Skb) -> Result<(), DropReason> {
    let ip: &mut Ipv4 = skb.header(ETHERNET)?;
    let mut change = Checksum::default();
    change.replace(ip.fragment & Ipv4::DONT_FRAGMENT, 0);
    (ip.fragment, ip.checksum) = (ip.fragment & !Ipv4::DONT_FRAGMENT, change.apply(ip.checksum));
    Ok(())
}

/// For each port: its offset in the transport header, and its old and new bytes. Of an echo's two
/// ports, only the one that stands for the identifier ever changes.
#[inline(always)]
pub fn ports(ip_protocol: u8, old: &Tuple, new: &Tuple) -> [(usize, u16, u16); 2] {
    let (src, dst) = if ip_protocol == protocol::ICMP { (4, 4) } else { (0, 2) };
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

/// Makes the packet's headers say what its route does.
#[inline(never)]
pub fn translate(skb: &mut Skb, packet: &Packet) -> Result<(), DropReason> {
    let (old, new, ip_protocol) = (&packet.key.tuple, &packet.route.tuple, packet.key.protocol);
    set_addresses(skb.header(ETHERNET)?, new);
    if packet.part == Part::Later || packet.role == Role::Reports {
        return Ok(());
    }
    let checksum = usize::from(packet.transport) + checksum_offset(ip_protocol);
    let optional = if ip_protocol == protocol::UDP { BPF_F_MARK_MANGLED_0 } else { 0 };
    for (old, new) in [(old.src, new.src), (old.dst, new.dst)] {
        if old != new && ip_protocol != protocol::ICMP {
            skb.mend_checksum(checksum, old.word(), new.word(), 4 | BPF_F_PSEUDO_HDR | optional)?;
        }
    }
    for (offset, old, new) in ports(ip_protocol, old, new) {
        if old != new {
            skb.mend_checksum(checksum, old.into(), new.into(), 2 | optional)?;
            skb.store(usize::from(packet.transport) + offset, &new)?;
        }
    }
    Ok(())
}
