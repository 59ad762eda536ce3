//! ICMP errors, which travel against the connection of the packet that they quote.

use podlane_abi::{Config, DropReason, Flow, Route, Side, Tuple, protocol};

use crate::{
    checksum::Checksum,
    family::{Family, global},
    ip::Part,
    kernel::Skb,
    maps,
    packet::{self, Packet, Quote},
    rewrite, route,
    shared::Entry,
    table,
};

/// Routes an error like a reply on the connection it is about, and translates the quoted packet.
/// Returns false if no connection is known.
#[inline(always)]
pub fn relate<A: Family>(skb: &mut Skb, packet: &mut Packet<A>, config: &Config<A>) -> bool {
    let is_related = read_quote(skb, packet) && follow_quote(packet, config);
    is_related
        && (packet.quote.key.tuple == packet.quote.translated || translate_quote(skb, packet))
}

global! {
    /// Fills in `packet.quote`, apart from its translation.
    pub fn read_quote<A>([skb], packet: &mut Packet<A>) -> bool, else false, {
        parse_quote(skb, packet).is_some()
    }
}

/// Where the quoted IP header begins.
#[inline(always)]
fn quote_start<A>(packet: &Packet<A>) -> usize {
    usize::from(packet.transport) + 8
}

#[inline(always)]
fn parse_quote<A: Family>(skb: &Skb, packet: &mut Packet<A>) -> Option<()> {
    let header = skb.load(quote_start(packet)).ok()?;
    let (quoted, arrived) = (&mut packet.quote.key.tuple, &packet.key.tuple);
    [quoted.dst, quoted.src] = A::addresses(&header);
    // An error goes to the sender of what it quotes, and a pod reports only on what it received.
    let is_plausible =
        quoted.dst == arrived.dst && (quoted.src == arrived.src || !maps::is_pod(arrived.src));
    let ip = A::follow_extensions(skb, quote_start(packet), A::summarize(&header));
    if !is_plausible || ip.part == Part::Later || packet.part != Part::Whole {
        return None;
    }
    let transport = quote_start(packet) + usize::from(ip.header_length.ok()?);
    let key = &mut packet.quote.key;
    (key.tuple.dst_port, key.tuple.src_port) =
        packet::ports::<A>(skb.load(transport).ok()?, ip.protocol)?;
    (key.protocol, key.side) = (ip.protocol, packet.key.side);
    packet.quote.transport = transport;
    Some(())
}

global! {
    /// Routes the error by the quoted packet's connection.
    fn follow_quote<A>(packet: &mut Packet<A>, config: &Config<A>) -> bool, else false, {
        let Some(flow) = find(packet, config) else { return false };
        let (tuple, arrived) = (flow.tuple(), packet.key.tuple);
        let reporter = if tuple.src == packet.quote.key.tuple.src { arrived.src } else { tuple.src };
        packet.quote.translated = tuple;
        if packet.is_port_unreachable {
            flow.set_sent(flow.sent() | Flow::SENT_REFUSAL);
        }
        flow.copy_route(&mut packet.route);
        packet.route.tuple = Tuple { src: reporter, dst: tuple.dst, ..arrived };
        packet.route.flags &= Route::REPLY;
        route::set_eni_and_mtu(&mut packet.route);
        true
    }
}

/// The stack also reports on packets of other sides' connections that were handed to it, already
/// translated, because they were too big or too old.
#[inline(always)]
fn find<A: Family>(packet: &Packet<A>, config: &Config<A>) -> Option<Entry<A>> {
    let mut key = packet.quote.key;
    let mut flow = table::search(&key);
    for side in [Side::WIRE, Side::POD] {
        if flow.is_none() && packet.is_from_stack() {
            key.side = side;
            flow = table::search(&key);
        }
    }
    flow.filter(|flow| flow.expires() >= packet.now && !table::is_stale(&key, *flow, config))
}

global! {
    /// Rewrites the quoted packet, with all three checksums.
    fn translate_quote<A>([skb], packet: &Packet<A>) -> bool, else false, {
        translate_addresses(skb, packet).and_then(|()| translate_ports(skb, packet)).is_ok()
    }
}

#[inline(never)]
fn translate_addresses<A: Family>(skb: &mut Skb, packet: &Packet<A>) -> Result<(), DropReason> {
    let mut header = skb.load(quote_start(packet))?;
    let Quote { key, translated, .. } = &packet.quote;
    let change = Checksum::of_addresses(&key.tuple, translated);
    A::set_quoted_addresses(&mut header, &translated.reversed(), change);
    skb.store(quote_start(packet), &header)
}

#[inline(never)]
fn translate_ports<A: Family>(skb: &mut Skb, packet: &Packet<A>) -> Result<(), DropReason> {
    let Quote { key, translated, transport } = &packet.quote;
    let (mut inner, mut outer) = (Checksum::default(), Checksum::default());
    for (offset, old, new) in
        rewrite::ports(key.protocol, &key.tuple.reversed(), &translated.reversed())
    {
        if old != new {
            skb.store(transport + offset, &new)?;
            inner.replace(old, new);
            outer.replace(old, new);
        }
    }
    let addresses = Checksum::of_addresses(&key.tuple, translated);
    if rewrite::covers_addresses::<A>(key.protocol) {
        inner.add(addresses);
    }
    // Where the quoted header has a checksum, that has made up for its new addresses.
    if !A::HAS_CHECKSUM {
        outer.add(addresses);
    }
    // The quote may end before its checksum, and UDP may have none.
    let offset = transport + rewrite::checksum_offset(key.protocol);
    if let Ok(old) = skb.load::<u16>(offset)
        && (old != 0 || key.protocol != protocol::UDP)
    {
        let new = inner.apply(old);
        skb.store(offset, &new)?;
        outer.replace(old, new);
    }
    let offset = usize::from(packet.transport) + rewrite::checksum_offset(A::ICMP);
    let new = outer.apply(skb.load(offset)?);
    skb.store(offset, &new)
}
