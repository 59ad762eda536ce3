//! Stores the addresses that a pod has looked up, within its share.
//!
//! A pod's look-ups form a list. A new one that the pod has no room for replaces its own oldest, so no pod
//! loses one for another's sake, and no agent has to sweep them.

use core::net::IpAddr;

use podlane_abi::{Addr6, DnsClient, Grant, Lookup, LookupKey, maps::scalar};

use super::{client, message};
use crate::{
    family::global,
    kernel::{self, index},
    maps::{self, LOOKUPS, SCALARS},
    shared::Lookup as _,
    workspace::Workspace,
};

/// Looking at two for each new one frees look-ups at least as fast as they expire.
const USUAL_LOOKS: u32 = 2;
/// A pod without room looks further for one that it has not renewed.
const MOST_LOOKS: u32 = 16;

/// Gives the last record's address the answer's grants. Returns false if there is no room for it.
#[inline(always)]
pub fn store_address(work: &mut Workspace, client: &mut DnsClient, expires: u32) -> bool {
    let is_known = find_lookup(work);
    if !is_known {
        kernel::repeat_while(MOST_LOOKS, |round| look_at_oldest_lookup(work, client, &round));
    }
    (is_known || add_lookup(work, client)) && grant_lookup(work, &[expires, is_known.into()])
}

#[inline(always)]
fn key(work: &Workspace) -> LookupKey {
    LookupKey { pod: work.packet.pod, address: work.answer.address }
}

global! {
    /// Reads the last record's address. Returns whether the pod has looked it up before.
    fn find_lookup(work: &mut Workspace) -> bool, else false, {
        let (kind, data) = (work.reader.record.kind, work.reader.record.data);
        work.answer.address = match kind {
            message::A => Addr6::mapped(IpAddr::V4(work.message.read::<4>(data).into())),
            _ => Addr6 { octets: work.message.read(data) },
        };
        LOOKUPS.get_ptr(key(work)).is_some()
    }
}

global! {
    /// `terms` are when the grants expire, and whether the look-up has been there before.
    fn grant_lookup(work: &mut Workspace, terms: &[u32; 2]) -> bool, else false, {
        let [expires, is_known] = *terms;
        let Some(lookup) = client::value(&LOOKUPS, key(work)) else { return false };
        (lookup.host, lookup.is_renewed) = (work.reader.asked, (is_known != 0).into());
        lookup.expires = lookup.expires.max(expires);
        let mut written = 0;
        for grant in work.answer.grants.iter().take(work.answer.grant_count as usize) {
            place_grant(lookup, &Grant { expires, ..*grant }, &mut written);
        }
        true
    }
}

global! {
    /// Renews a grant, or puts it in the place of the one that matters least. `written` has a bit for each
    /// place that this answer has filled. Returns false if all that are there matter more.
    fn place_grant(lookup: &mut Lookup, new: &Grant, written: &mut u32) -> bool, else false, {
        let (mut place, mut least) = (0, u64::MAX);
        for (at, old) in (0..).zip(&mut lookup.grants) {
            if old.name == new.name {
                (old.expires, old.priority) = (old.expires.max(new.expires), new.priority);
                *written |= 1 << at;
                return true;
            }
            let is_written = u64::from(*written >> at & 1);
            let weight = is_written << 63 | u64::from(old.priority) << 32 | u64::from(old.expires);
            if weight < least {
                (place, least) = (at, weight);
            }
        }
        let fits = least >> 32 <= new.priority.into();
        if fits {
            lookup.grants[index::<{ Lookup::GRANTS }>(place)] = *new;
            *written |= 1 << place;
        }
        fits
    }
}

global! {
    /// Makes an empty look-up the pod's newest.
    fn add_lookup(work: &mut Workspace, client: &mut DnsClient) -> bool, else false, {
        let key = &key(work);
        // The map itself is full only with more pods than it is made for.
        if !(client::add(&LOOKUPS, *key) || (remove_oldest(work, client) && client::add(&LOOKUPS, *key))) {
            return false;
        }
        append(client, key);
        client.lookups += 1;
        if client.lookups > Lookup::GUARANTEED {
            borrow(1);
        }
        true
    }
}

global! {
    /// Removes the pod's oldest look-up if it has expired or must give way, or gives one that has been
    /// renewed another turn. Returns whether the next should be looked at too.
    fn look_at_oldest_lookup(work: &mut Workspace, client: &mut DnsClient, round: &u32) -> bool, else false, {
        let has_room = has_room(client.lookups);
        if client.lookups < Lookup::GUARANTEED || (has_room && *round >= USUAL_LOOKS) {
            return false;
        }
        let key = LookupKey { pod: work.packet.pod, address: client.oldest };
        let Some(oldest) = client::value(&LOOKUPS, key) else { return false };
        let has_expired = oldest.expires < work.now;
        if oldest.is_renewed != 0 && !has_expired && *round + 1 < MOST_LOOKS {
            (oldest.is_renewed, client.oldest) = (0, oldest.next);
            append(client, &key);
            return true;
        }
        (has_expired || !has_room) && remove_oldest(work, client)
    }
}

#[inline(always)]
fn has_room(held: u32) -> bool {
    let in_use =
        maps::scalar(scalar::LOOKUPS_BORROWED).wrapping_sub(maps::scalar(scalar::LOOKUPS_RETURNED));
    let free = i64::from(Lookup::POOL) - i64::from(in_use.cast_signed());
    held < Lookup::MOST && i64::from(held) - i64::from(Lookup::GUARANTEED) < free
}

#[inline(never)]
fn borrow(count: i32) {
    if let Some(borrowed) = SCALARS.lookup(scalar::LOOKUPS_BORROWED) {
        borrowed.add(count.cast_unsigned());
    }
}

#[inline(never)]
fn append(client: &mut DnsClient, key: &LookupKey) {
    if client.lookups == 0 {
        client.oldest = key.address;
    } else if let Some(newest) =
        client::value(&LOOKUPS, LookupKey { pod: key.pod, address: client.newest })
    {
        newest.next = key.address;
    }
    client.newest = key.address;
}

/// Returns false if the pod has none.
#[inline(never)]
fn remove_oldest(work: &Workspace, client: &mut DnsClient) -> bool {
    let key = LookupKey { pod: work.packet.pod, address: client.oldest };
    let Some(oldest) = client::value(&LOOKUPS, key) else { return false };
    client.oldest = oldest.next;
    let _ = LOOKUPS.remove(key);
    if client.lookups > Lookup::GUARANTEED {
        borrow(-1);
    }
    client.lookups -= 1;
    true
}
