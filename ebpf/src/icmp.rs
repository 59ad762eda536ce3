//! ICMP errors, which travel against the connection of the packet that they quote.

use podlane_abi::{Config, DropReason, Flow, FlowKey, Route, Side, Tuple, protocol};

use crate::{
    flow::is_stale,
    kernel::{Skb, global},
    packet::{Ipv4, Packet, Part, Transport},
    rewrite::{self, Checksum},
    route, table,
};

global! {
    /// Routes an error like a reply on the connection it is about, and translates the quoted
    /// packet. Returns false if no connection is known.
    pub fn relate([skb], packet: &mut Packet, config: &Config) -> bool, else false, {
        follow_quote(skb, packet, config)
    }
}

#[inline(always)]
fn follow_quote(skb: &mut Skb, packet: &mut Packet, config: &Config) -> bool {
    let Some(key) = quoted_key(skb, packet) else { return false };
    let Some(flow) = find(key, packet, config) else { return false };
    if flow.tuple != key.tuple && translate_quote(skb, packet, &key.tuple, &flow.tuple).is_err() {
        return false;
    }
    let reporter =
        if flow.tuple.src == key.tuple.src { packet.key.tuple.src } else { flow.tuple.src };
    let tuple = Tuple { src: reporter, dst: flow.tuple.dst, ..packet.key.tuple };
    packet.route = Route { tuple, flags: flow.flags & Route::REPLY, ..flow.route() };
    route::locate(&mut packet.route);
    true
}

/// The key that a reply to the quoted packet would have.
#[inline(always)]
fn quoted_key(skb: &Skb, packet: &Packet) -> Option<FlowKey> {
    let start = usize::from(packet.transport) + 8;
    let ip: Ipv4 = skb.load(start).ok()?;
    // An error goes to the sender of what it quotes, and a pod reports only on what it received.
    let is_plausible = ip.src == packet.key.tuple.dst
        && (ip.dst == packet.key.tuple.src || !route::is_pod(packet.key.tuple.src));
    if !is_plausible || ip.part() == Part::Later || packet.part != Part::Whole {
        return None;
    }
    let transport: Transport = skb.load(start + usize::from(ip.length().ok()?)).ok()?;
    let (src_port, dst_port) = transport.ports(ip.protocol)?;
    let quoted = Tuple { src: ip.src, dst: ip.dst, src_port, dst_port };
    Some(FlowKey::new(quoted.reversed(), ip.protocol, packet.key.side))
}

/// The stack also reports on packets of other sides' connections that were handed to it, already
/// translated, because they were too big or too old.
#[inline(always)]
fn find(mut key: FlowKey, packet: &Packet, config: &Config) -> Option<&'static mut Flow> {
    let mut flow = table::get(key);
    for side in [Side::WIRE, Side::POD] {
        if flow.is_none() && packet.is_from_stack() {
            key.side = side;
            flow = table::get(key);
        }
    }
    flow.filter(|flow| flow.expires >= packet.now && !is_stale(&key, flow, config))
}

/// Rewrites the quoted packet, whose replies go from `old` to `new`, with all three checksums.
#[inline(never)]
fn translate_quote(
    skb: &mut Skb,
    packet: &Packet,
    old: &Tuple,
    new: &Tuple,
) -> Result<(), DropReason> {
    let (old, new) = (old.reversed(), new.reversed());
    let start = usize::from(packet.transport) + 8;
    let mut ip: Ipv4 = skb.load(start)?;
    let transport = start + usize::from(ip.length()?);
    // These changes cancel out in the error's own checksum.
    rewrite::set_addresses(&mut ip, &new);
    skb.store(start, &ip)?;

    let (mut inner, mut outer) = (Checksum::default(), Checksum::default());
    for (offset, old, new) in rewrite::ports(ip.protocol, &old, &new) {
        if old != new {
            skb.store(transport + offset, &new)?;
            inner.replace(old, new);
            outer.replace(old, new);
        }
    }
    if ip.protocol != protocol::ICMP {
        inner.replace_addresses(&old, &new);
    }
    // The quote may end before its checksum, and UDP may have none.
    let offset = transport + rewrite::checksum_offset(ip.protocol);
    if let Ok(old) = skb.load::<u16>(offset)
        && (old != 0 || ip.protocol != protocol::UDP)
    {
        let new = inner.apply(old);
        skb.store(offset, &new)?;
        outer.replace(old, new);
    }
    let offset = usize::from(packet.transport) + rewrite::checksum_offset(protocol::ICMP);
    let new = outer.apply(skb.load(offset)?);
    skb.store(offset, &new)
}
