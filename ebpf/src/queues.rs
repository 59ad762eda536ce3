//! The queues in which admitted connections wait to be looked at.
//!
//! Each CPU has its own, so new connections on different CPUs share no lock. A CPU takes a queue for a moment
//! by swapping its flag, and goes to another if that is taken.

use aya_ebpf::bindings::BPF_ANY;
use podlane_abi::{Admission, BATCH_LENGTH, BatchKey, MOST_QUEUES, QueueEnds};

use crate::{
    family::{Family, global},
    kernel,
    shared::{Lookup, Shared},
};

/// How many queues a connection is offered to.
const TRIES: u32 = 4;

/// Makes any number that of a queue.
#[inline(always)]
pub fn wrap<A: Family>(number: u32) -> u32 {
    let count = A::admissions().lookup(0).map_or(0, |all| all.usage().queues());
    number.checked_rem(count).unwrap_or(0)
}

#[inline(always)]
pub fn ends<A: Family>(queue: u32) -> Option<Shared<QueueEnds>> {
    Some(A::admissions().lookup(0)?.queue(kernel::index::<MOST_QUEUES>(queue)))
}

#[inline(always)]
fn place<A: Family>(queue: u32, position: u64) -> Option<Shared<Admission<A>>> {
    A::admitted_batches()
        .lookup(BatchKey::at(queue, position))?
        .at(position % u64::from(BATCH_LENGTH))
}

/// Adds a connection to this CPU's queue, or else to another. Returns false if none takes it.
#[inline(always)]
pub fn push<A: Family>(admission: &Admission<A>) -> bool {
    (0..TRIES).any(|later| push_to(&(kernel::cpu() + later), admission))
}

global! {
    fn push_to<A>(number: &u32, admission: &Admission<A>) -> bool, else false, {
        let queue = wrap::<A>(*number);
        let Some((all, ends)) = A::admissions().lookup(0).zip(ends::<A>(queue)) else { return false };
        if !ends.try_take() {
            return false;
        }
        let tail = ends.tail();
        if tail.is_multiple_of(BATCH_LENGTH.into()) {
            // After a failure, there is no place.
            let _ = A::admitted_batches().insert(BatchKey::at(queue, tail), all.blank(), BPF_ANY.into());
        }
        let is_queued = place::<A>(queue, tail).map(|place| place.set(*admission)).is_some();
        ends.set_tail(tail + u64::from(is_queued));
        ends.release();
        is_queued
    }
}

global! {
    /// Moves a queue's oldest connection to `oldest`. Returns false if the queue is empty or taken.
    pub fn pop<A>(queue: &u32, oldest: &mut Admission<A>) -> bool, else false, {
        let Some(ends) = ends::<A>(*queue).filter(|ends| ends.head() != ends.tail()) else { return false };
        if !ends.try_take() {
            return false;
        }
        let head = ends.head();
        let is_found = head != ends.tail() && place::<A>(*queue, head).map(|place| *oldest = place.get()).is_some();
        if is_found {
            ends.set_head(head + 1);
            if (head + 1).is_multiple_of(BATCH_LENGTH.into()) {
                // It has just been found.
                let _ = A::admitted_batches().remove(BatchKey::at(*queue, head));
            }
        }
        ends.release();
        is_found
    }
}
