//! A connection's state and expiry.
//!
//! Each direction writes only its own `sent` and `ack`. The state follows from both, and is copied
//! into both entries, at most once a second while nothing else changes.

use podlane_abi::{Config, Flow, Route, State, protocol};

use crate::{
    family::Family,
    ip::Part,
    packet::{Packet, tcp},
    shared::Entry,
    table::{self, Insertion},
};

/// A FIN or reset counts if it lies this close behind what the other end last acknowledged. That is
/// inside the other end's window, so it either acts on the segment or answers it with an ACK, which
/// revives the connection. The sender of a stray segment has no influence on this measure.
const NEAR: u32 = 1 << 16;

#[inline(always)]
pub fn note<A: Family>(flow: Entry<A>, packet: &Packet<A>, config: &Config<A>) {
    // The bare ACK that ends an exchange restores the long timeout in both entries, whatever
    // another CPU has just written to them.
    let mut ends_exchange = false;
    if packet.has_flag(tcp::ACK) && !packet.has_flag(tcp::RST) {
        ends_exchange = !packet.has_data && flow.ack() != packet.ack;
        flow.set_ack(packet.ack);
    }
    let is_routine = flow.sent() & Flow::SENT_ANY != 0
        && flow.state() != State::CLOSED
        && !packet.has_flag(tcp::SYN | tcp::FIN | tcp::RST)
        && !ends_exchange
        && (flow.expires() == packet.now + config.timeout(flow.state())
            || (packet.has_data
                && flow.expires() == packet.now + config.timeouts[Config::UNACKNOWLEDGED]));
    if !is_routine && packet.part != Part::Later {
        update(flow, packet, config);
    }
}

#[inline(never)]
fn update<A: Family>(flow: Entry<A>, packet: &Packet<A>, config: &Config<A>) {
    let Some(twin) = twin(packet, config) else { return };
    let state = if packet.key.protocol == protocol::TCP {
        let Some(state) = tcp_state(flow, twin, packet) else { return };
        state
    } else {
        datagram_state(flow, twin, packet, config)
    };
    let expires = packet.now + timeout(state, flow, twin, packet, config);
    for entry in [flow, twin] {
        entry.set_state(state);
        entry.set_expires(expires);
    }
}

#[inline(always)]
fn timeout<A: Family>(
    state: State,
    flow: Entry<A>,
    twin: Entry<A>,
    packet: &Packet<A>,
    config: &Config<A>,
) -> u32 {
    let (usual, unacknowledged) = (config.timeout(state), config.timeouts[Config::UNACKNOWLEDGED]);
    let has_sent_fin = |entry: Entry<A>| entry.sent() & Flow::SENT_EITHER_FIN != 0;
    if state == State::CLOSED
        && flow.has(Route::MASQUERADED)
        && has_sent_fin(flow)
        && has_sent_fin(twin)
    {
        usual.max(config.timeouts[Config::TIME_WAIT])
    } else if packet.has_data && unacknowledged != 0 {
        // If the peer has vanished, the last segment is one that carries data.
        usual.min(unacknowledged)
    } else {
        usual
    }
}

/// The other direction's entry. It is stored again if the agent swept it just as it was renewed.
#[inline(always)]
fn twin<A: Family>(packet: &Packet<A>, config: &Config<A>) -> Option<Entry<A>> {
    let twin = table::get_reply_entry(packet).or_else(|| {
        (table::store_reply_entry(packet, config) == Insertion::Done)
            .then(|| table::get_reply_entry(packet))?
    });
    twin.filter(|twin| table::answers(*twin, &packet.key))
}

/// Returns `None` for a segment that must change nothing.
#[inline(always)]
fn tcp_state<A: Family>(flow: Entry<A>, twin: Entry<A>, packet: &Packet<A>) -> Option<State> {
    const FINS: u8 = Flow::SENT_EITHER_FIN;
    let is_near = packet.seq.wrapping_sub(twin.ack()) < NEAR;
    if packet.has_flag(tcp::RST) {
        if !is_near && twin.sent() & Flow::SENT_ANY != 0 {
            return None;
        }
        flow.set_sent(flow.sent() | Flow::SENT_REFUSAL);
        return Some(State::CLOSED);
    }
    if packet.has_flag(tcp::SYN) {
        flow.set_sent(flow.sent() & !FINS);
    } else if packet.has_flag(tcp::FIN) {
        flow.set_sent(flow.sent() | if is_near { Flow::SENT_FIN } else { Flow::SENT_FAR_FIN });
    }
    if packet.has_flag(tcp::ACK) {
        flow.set_sent(flow.sent() | Flow::SENT_ANY);
    }
    Some(if flow.sent() & twin.sent() & Flow::SENT_ANY == 0 {
        State::OPENING
    } else if (flow.sent() | twin.sent()) & Flow::SENT_FIN == 0 {
        State::ESTABLISHED
    } else if flow.sent() & FINS == 0 || twin.sent() & FINS == 0 {
        State::HALF_CLOSED
    } else {
        State::CLOSED
    })
}

/// Whatever conntrack calls a stream is one here too, so an entry outlives conntrack's.
#[inline(always)]
fn datagram_state<A: Family>(
    flow: Entry<A>,
    twin: Entry<A>,
    packet: &Packet<A>,
    config: &Config<A>,
) -> State {
    flow.set_sent(flow.sent() | Flow::SENT_ANY);
    if flow.expires() != packet.now + config.timeout(flow.state()) {
        flow.set_sent(flow.sent() | Flow::SENT_AGAIN);
    }
    let is_answered = twin.sent() & Flow::SENT_ANY != 0;
    if is_answered && (flow.sent() | twin.sent()) & Flow::SENT_AGAIN != 0 {
        State::STREAM
    } else {
        State::DATAGRAM
    }
}
