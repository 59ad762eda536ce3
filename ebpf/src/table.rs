//! The flow table. While the agent moves it to another size, it is two maps that act as one.

use aya_ebpf::bindings::BPF_NOEXIST;
use podlane_abi::{
    CURRENT_TABLE, Config, Flow, FlowKey, PREVIOUS_TABLE, PeerClass, Route, Side, State,
    TableEvent, protocol,
};

use crate::{
    family::{Family, global},
    maps::{self, COUNTERS},
    observe::count,
    packet::Packet,
    shared::{Entry, Lookup},
};

/// The key is on the stack or in the packet's slot.
#[inline(always)]
pub fn find<A: Family>(key: &FlowKey<A>) -> Option<Entry<A>> {
    let find = |slot| A::flow_tables().lookup((slot, key));
    find(CURRENT_TABLE).or_else(|| find(PREVIOUS_TABLE))
}

/// Each function that builds a key is a leaf, so that no two keys are on the stack at once.
#[inline(never)]
pub fn get<A: Family>(key: &FlowKey<A>) -> Option<Entry<A>> {
    find(&{ *key })
}

/// The entry at the key that the replies to `packet` have.
#[inline(never)]
pub fn get_reply_entry<A: Family>(packet: &Packet<A>) -> Option<Entry<A>> {
    find(&packet.key.twin(&packet.route))
}

/// As [`find`], but not inlined.
#[inline(never)]
pub fn search<A: Family>(key: &FlowKey<A>) -> Option<Entry<A>> {
    find(key)
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Insertion {
    Done,
    /// Another CPU has just taken the key.
    Taken,
    Full,
    /// The table has room, but the kernel has no memory for the entry.
    NoMemory,
}

/// Adds an entry for a key that [`get`] did not find.
#[inline(always)]
pub fn insert<A: Family>(key: &FlowKey<A>, flow: &Flow<A>) -> Insertion {
    const ENOMEM: i32 = 12;
    const EEXIST: i32 = 17;
    match A::flow_tables()
        .get(CURRENT_TABLE)
        .map(|table| table.insert(key, flow, BPF_NOEXIST.into()))
    {
        Some(Ok(())) => {
            count(&COUNTERS, TableEvent::INSERTED.counter());
            Insertion::Done
        }
        Some(Err(error)) if error == -EEXIST => Insertion::Taken,
        Some(Err(error)) if error == -ENOMEM => Insertion::NoMemory,
        _ => Insertion::Full,
    }
}

/// The key is on the stack.
#[inline(always)]
pub fn remove<A: Family>(key: &FlowKey<A>) -> bool {
    let remove = |slot| A::flow_tables().get(slot).is_some_and(|table| table.remove(key).is_ok());
    let (was_previous, was_current) = (remove(PREVIOUS_TABLE), remove(CURRENT_TABLE));
    if was_current {
        count(&COUNTERS, TableEvent::REMOVED.counter());
    }
    was_previous || was_current
}

/// Whether the entry `flow`, found at the key of the replies to `key`, is its twin. It may instead
/// be part of a newer connection that took over the port.
#[inline(always)]
pub fn answers<A: Family>(flow: Entry<A>, key: &FlowKey<A>) -> bool {
    flow.exit() == key.side && flow.tuple() == key.tuple.reversed()
}

/// Removes both directions of a connection.
#[inline(always)]
pub fn forget<A: Family>(key: &FlowKey<A>, flow: Entry<A>) {
    remove_pair(key, &FlowKey::new(flow.tuple().reversed(), key.protocol, flow.exit()));
}

global! {
    /// Returns whether the twin was there.
    fn remove_pair<A>(key: &FlowKey<A>, twin: &FlowKey<A>) -> bool, else false, {
        remove(&{ *key });
        let twin = *twin;
        find(&twin).is_some_and(|flow| answers(flow, key)) && remove(&twin)
    }
}

/// Whether an address of the connection has changed hands.
#[inline(never)]
pub fn is_stale<A: Family>(key: &FlowKey<A>, flow: Entry<A>, config: &Config<A>) -> bool {
    let has_moved = |address| maps::local(address).is_some_and(|local| local.since > flow.epoch());
    let snat_address = || if flow.has(Route::REPLY) { key.tuple.dst } else { flow.tuple().src };
    (flow.has(Route::MASQUERADED) && snat_address() != config.node)
        || has_moved(key.tuple.src)
        || has_moved(flow.tuple().dst)
}

global! {
    /// Stores the entry for the replies to `packet`.
    pub fn store_reply_entry<A>(packet: &Packet<A>, config: &Config<A>) -> Insertion, else Insertion::Full, {
        let route = Route { tuple: packet.key.tuple.reversed(), exit: packet.key.side, ..packet.route };
        let mut flow = fresh(&route, packet, config);
        flow.flags = Route::with_class((flow.flags ^ Route::REPLY) & !Route::MASQUERADE_LATER, PeerClass::UNKNOWN);
        set_eni_and_mtu(&mut flow);
        insert(&packet.key.twin(&packet.route), &flow)
    }
}

/// Fills in the ENI and the path MTU of an entry.
#[inline(never)]
fn set_eni_and_mtu<A: Family>(flow: &mut Flow<A>) {
    if flow.exit == Side::WIRE {
        (flow.mtu, flow.eni) = maps::uplink(&flow.tuple);
    }
}

/// The entry of a connection that `packet` opens.
#[inline(always)]
pub fn fresh<A: Family>(route: &Route<A>, packet: &Packet<A>, config: &Config<A>) -> Flow<A> {
    let state = if packet.key.protocol == protocol::TCP { State::OPENING } else { State::DATAGRAM };
    Flow::new(route, state, packet.now + config.timeout(state), packet.epoch)
}
