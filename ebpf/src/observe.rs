//! Counters, trace events and log lines.

use core::mem::replace;

use aya_log_ebpf::warn;
use podlane_abi::{Addr, DropReason, Hook, Path, Side, TableEvent, TraceEvent};

use crate::{
    kernel::{global, in_place},
    maps::{Counters, DROPS, PACKETS, TABLE_EVENTS, TRACE, TRACE_FILTER, UNRECORDED},
    packet::Packet,
};

#[inline(always)]
pub fn count(counters: &Counters, index: u8) {
    if let Some(counter) = in_place(counters.get_ptr_mut(index.into())) {
        *counter += 1;
    }
}

/// Accounts for a packet that has been through the pipeline.
#[inline(always)]
pub fn record(packet: &Packet) {
    if packet.refusal != DropReason::NONE {
        count(&DROPS, packet.refusal.0);
    } else if packet.hook == Hook::LOOPBACK
        && packet.route.exit == Side::STACK
        && packet.route.path == Path::STACK
    {
        // The node is talking to itself.
        return;
    } else {
        count(&PACKETS, packet.route.path.0);
    }
    if let Some(filter) = TRACE_FILTER.get(0)
        && packet.now < filter.until
    {
        trace(packet, filter.address);
    }
}

#[inline(never)]
fn trace(packet: &Packet, address: Addr) {
    let (arrived, left) = (&packet.key.tuple, &packet.route.tuple);
    if address == Addr::ANY || [arrived.src, arrived.dst, left.src, left.dst].contains(&address) {
        let event = TraceEvent {
            arrived: packet.key,
            left: *left,
            length: packet.size,
            hook: packet.hook,
            exit: packet.route.exit,
            path: packet.route.path,
            reason: packet.refusal,
        };
        // A reader that falls behind loses events, and the packet is not held up.
        let _ = TRACE.output(event, 0);
    }
}

global! {
    /// Notes that a connection had to go without an entry, and that conntrack may know of it
    /// `until` then. Returns whether that was logged, as it is once a second.
    pub fn table_overflowed(until: &u32) -> bool, else false, {
        count(&TABLE_EVENTS, TableEvent::OVERFLOWED.0);
        let is_news = in_place(UNRECORDED.get_ptr_mut(0)).is_some_and(|last| replace(last, *until) != *until);
        if is_news {
            warn!(&(), "the flow table is full, so new NAT connections are refused: raise datapath.maxFlows");
        }
        is_news
    }
}
