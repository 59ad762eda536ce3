//! Keeps the flow table fair, and frees expired connections without the agent's help.
//!
//! Every connection has a place in one of the [`queues`]. Each new one first looks at the oldest: those that are
//! over leave the table, and the others go to the back. `podlane_abi::Account` explains the shares.

use podlane_abi::{Account, Admission, CROWDING, OVER_SHARE, Route, State, TableEvent, Usage};

use crate::{
    family::{Family, global},
    kernel,
    maps::{self, COUNTERS},
    observe::count,
    packet::Packet,
    queues,
    shared::Lookup,
    table,
};

/// Looking at two for each new one frees connections at least as fast as they expire.
const USUAL_LOOKS: u32 = 2;
/// A client that crowds the table looks further for connections that give way.
const MOST_LOOKS: u32 = 32;
/// While the queues hold less than this part of the table, a CPU looks only at its own.
const LIGHT_LOAD: i32 = 4;

#[inline(always)]
fn usage<A: Family>() -> Usage {
    A::admissions().lookup(0).map(|all| all.usage().get()).unwrap_or_default()
}

#[inline(always)]
fn account<A: Family>(client: &A) -> Account {
    Account::of(*client, maps::local(*client))
}

#[inline(always)]
pub fn is_over_share<A: Family>(client: &A) -> bool {
    holds::<A>(account(client), OVER_SHARE)
}

/// Whether an account holds at least `multiple` times the room that is free. All clients elsewhere
/// together may hold twice as much as one, which bounds a flood from forged addresses.
#[inline(never)]
fn holds<A: Family>(account: Account, multiple: i32) -> bool {
    let usage = usage::<A>();
    if usage.capacity == 0 {
        return false;
    }
    let limit = multiple * (usage.capacity - usage.total);
    // No account holds more than all do, which spares most connections the lookup.
    usage.total >= limit
        && ((account.is_outside() && usage.outside >= 2 * limit)
            || A::accounts().read(account).unwrap_or(0) >= limit)
}

#[inline(never)]
fn add<A: Family>(account: Account, amount: i32) {
    let Some([total, outside]) = A::admissions().lookup(0).map(|all| all.usage().counts()) else {
        return;
    };
    total.add(amount);
    if account.is_outside() {
        outside.add(amount);
    }
    match A::accounts().lookup(account) {
        Some(held) => held.add(amount),
        // If another CPU is opening the account too, it ends one short, which is harmless.
        None => drop(A::accounts().insert(account, amount.max(0), 0)),
    }
}

global! {
    /// Frees what it can, and returns whether the packet's client may have another connection.
    pub fn make_room<A>(packet: &mut Packet<A>) -> bool, else false, {
        let account = account(&packet.key.tuple.src);
        kernel::repeat_while(MOST_LOOKS, |round| {
            let is_crowding = holds::<A>(account, CROWDING);
            (round < USUAL_LOOKS || is_crowding) && look(packet, &round, &is_crowding.into())
        });
        !holds::<A>(account, OVER_SHARE)
    }
}

global! {
    /// Looks at the oldest connection of a queue. Returns false if further looks are of no use.
    ///
    /// A CPU that opens no more connections would keep its queue for ever. So while the table is filling, every
    /// look but the first goes round all the queues, and stays with one for as long as that frees something.
    fn look<A>(packet: &mut Packet<A>, round: &u32, evicts: &u8) -> bool, else false, {
        let (own_queue, usage) = (queues::wrap::<A>(kernel::cpu()), usage::<A>());
        let Some(own) = queues::ends::<A>(own_queue) else { return false };
        let is_light = LIGHT_LOAD * usage.total < usage.capacity;
        if is_light && own.rests_in() == packet.now {
            return false;
        }
        let helps = !is_light && *round != 0;
        let queue = if helps { queues::wrap::<A>(own.helps()) } else { own_queue };
        let outcome = if queues::pop(&queue, &mut packet.oldest) { judge(packet, *evicts != 0) } else { ReclaimOutcome::Stays };
        if helps && outcome != ReclaimOutcome::Freed {
            own.set_helps(queue + 1);
        } else if is_light && outcome == ReclaimOutcome::Young {
            own.set_rests_in(packet.now);
        }
        true
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ReclaimOutcome {
    Freed,
    /// It is a short one that has yet to expire, and so have those behind it.
    Young,
    Stays,
}

/// Frees a connection that has left its queue, or queues it again. With `evicts`, a connection also leaves the
/// table if its account crowds that, and it is unanswered or closed.
#[inline(always)]
fn judge<A: Family>(packet: &Packet<A>, evicts: bool) -> ReclaimOutcome {
    let oldest = &packet.oldest;
    if let Some(flow) = table::get(&oldest.key).filter(|flow| !flow.has(Route::REPLY)) {
        if flow.expires() >= packet.now {
            let state = flow.state();
            let is_evicted = evicts
                && matches!(state, State::OPENING | State::DATAGRAM | State::CLOSED)
                && holds::<A>(oldest.account, CROWDING);
            if !is_evicted {
                if !queues::push(oldest) {
                    add::<A>(oldest.account, -1);
                }
                return if matches!(state, State::CLOSED | State::DATAGRAM) {
                    ReclaimOutcome::Young
                } else {
                    ReclaimOutcome::Stays
                };
            }
            count(&COUNTERS, TableEvent::EVICTED.counter());
        }
        table::forget(&oldest.key, flow);
    }
    add::<A>(oldest.account, -1);
    ReclaimOutcome::Freed
}

global! {
    /// Charges the connection that `packet` has opened to its client. Returns whether a queue has
    /// taken it. If not, only the agent frees the connection.
    pub fn charge<A>(packet: &Packet<A>) -> bool, else false, {
        let account = account(&packet.key.tuple.src);
        let is_queued = queues::push(&Admission { key: packet.key, account });
        if is_queued {
            add::<A>(account, 1);
        }
        is_queued
    }
}
