//! The flow table. While the agent moves it to another size, it is two maps that act as one.

use aya_ebpf::bindings::BPF_NOEXIST;
use podlane_abi::{CURRENT_TABLE, Flow, FlowKey, PREVIOUS_TABLE, TableEvent};

use crate::{
    kernel::{global, in_place},
    maps::{FLOW_TABLES, TABLE_EVENTS},
    observe::count,
};

#[inline(always)]
pub fn get(key: FlowKey) -> Option<&'static mut Flow> {
    search(&{ key })
}

/// As [`get`], without the copy, for a key that is on the stack already.
#[inline(never)]
pub fn search(key: &FlowKey) -> Option<&'static mut Flow> {
    let find = |slot| in_place(FLOW_TABLES.get_value_ptr_mut(slot, key));
    find(CURRENT_TABLE).or_else(|| find(PREVIOUS_TABLE))
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Insertion {
    Done,
    /// Another CPU has just taken the key.
    Taken,
    Full,
}

/// Adds an entry for a key that [`get`] did not find.
#[inline(always)]
pub fn insert(key: FlowKey, flow: &Flow) -> Insertion {
    const EEXIST: i32 = 17;
    match FLOW_TABLES.get(CURRENT_TABLE).map(|table| table.insert(key, flow, BPF_NOEXIST.into())) {
        Some(Ok(())) => {
            count(&TABLE_EVENTS, TableEvent::INSERTED.0);
            Insertion::Done
        }
        Some(Err(error)) if error == -EEXIST => Insertion::Taken,
        _ => Insertion::Full,
    }
}

#[inline(always)]
pub fn remove(key: FlowKey) -> bool {
    let remove = |slot| FLOW_TABLES.get(slot).is_some_and(|table| table.remove(key).is_ok());
    let (was_previous, was_current) = (remove(PREVIOUS_TABLE), remove(CURRENT_TABLE));
    if was_current {
        count(&TABLE_EVENTS, TableEvent::REMOVED.0);
    }
    was_previous || was_current
}

/// Whether the entry `flow`, found at the key of the replies to `key`, is its twin. It may instead
/// be part of a newer connection that took over the port.
#[inline(always)]
pub fn answers(flow: &Flow, key: &FlowKey) -> bool {
    flow.exit == key.side && flow.tuple == key.tuple.reversed()
}

global! {
    /// Removes both directions of a connection. Returns whether the other one was there.
    pub fn forget(key: &FlowKey, flow: &Flow) -> bool, else false, {
        let twin = key.twin(&flow.route());
        remove(*key);
        get(twin).is_some_and(|flow| answers(flow, key)) && remove(twin)
    }
}
