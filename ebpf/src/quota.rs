//! Keeps the flow table fair, and frees expired connections without the agent's help.
//!
//! Every connection has a place in a queue. Each new one first looks at the oldest: those that are
//! over leave the table, and the others go to the back. `podlane_abi::Account` explains the shares.

use core::ops::ControlFlow;

use podlane_abi::{Account, Admission, CROWDING, OVER_SHARE, Route, State, TableEvent};

use crate::{
    family::{Family, global},
    kernel,
    maps::{self, COUNTERS},
    observe::count,
    packet::Packet,
    shared::{Lookup, Shared},
    table,
};

/// Looking at two for each new one frees connections at least as fast as they expire.
const USUAL_LOOKS: u32 = 2;
/// A client that crowds the table looks further for connections that give way.
const MOST_LOOKS: u32 = 32;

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
    let Some(usage) = A::usage().read(0).filter(|usage| usage.capacity != 0) else { return false };
    let limit = multiple * (usage.capacity - usage.total);
    // No account holds more than all do, which spares most connections the lookup.
    usage.total >= limit
        && ((account.is_outside() && usage.outside >= 2 * limit)
            || A::accounts().read(account).unwrap_or(0) >= limit)
}

#[inline(never)]
fn add<A: Family>(account: Account, amount: i32) {
    let Some([total, outside]) = A::usage().lookup(0).map(Shared::counts) else { return };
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
    pub fn make_room<A>(packet: &Packet<A>) -> bool, else false, {
        let account = account(&packet.key.tuple.src);
        kernel::repeat(MOST_LOOKS, |round| {
            let is_crowding = holds::<A>(account, CROWDING);
            if (round < USUAL_LOOKS || is_crowding) && look_at_oldest(packet, &is_crowding.into()) {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        !holds::<A>(account, OVER_SHARE)
    }
}

global! {
    /// Returns false if the queue is empty. If `evicts` is not 0, a connection also leaves if its
    /// account crowds the table, and it is unanswered or closed.
    fn look_at_oldest<A>(packet: &Packet<A>, evicts: &u8) -> bool, else false, {
        let Ok(Some(oldest)) = A::admitted().pop() else { return false };
        if let Some(flow) = table::search(&oldest.key).filter(|flow| !flow.has(Route::REPLY)) {
            if flow.expires() >= packet.now {
                let is_evicted = *evicts != 0
                    && matches!(flow.state(), State::OPENING | State::DATAGRAM | State::CLOSED)
                    && holds::<A>(oldest.account, CROWDING);
                if !is_evicted {
                    if A::admitted().push(oldest, 0).is_err() {
                        add::<A>(oldest.account, -1);
                    }
                    return true;
                }
                count(&COUNTERS, TableEvent::EVICTED.counter());
            }
            table::forget(&oldest.key, flow);
        }
        add::<A>(oldest.account, -1);
        true
    }
}

global! {
    /// Charges the connection that `packet` has opened to its client. Returns whether the queue had
    /// room. If not, only the agent frees the connection.
    pub fn charge<A>(packet: &Packet<A>) -> bool, else false, {
        let account = account(&packet.key.tuple.src);
        let is_queued = A::admitted().push(Admission { key: packet.key, account }, 0).is_ok();
        if is_queued {
            add::<A>(account, 1);
        }
        is_queued
    }
}
