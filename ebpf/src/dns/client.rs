//! A CPU's workspace, a pod's lock, and the values in maps that only its holder changes.
#![allow(unsafe_code)]

use core::intrinsics::{self, AtomicOrdering::SeqCst};

use aya_ebpf::bindings::BPF_NOEXIST;
use podlane_abi::{DnsClient, NameDigest};

use crate::{
    kernel,
    maps::{DNS_CLIENTS, DNS_WORKSPACES, HOST_NAMES, Table},
    workspace::Workspace,
};

/// The most that `bpf_loop` allows. The holder cannot be preempted, and the largest answer takes it milliseconds.
const MOST_SPINS: u32 = 1 << 23;

/// The value of every new entry. The largest would not fit on the stack.
static ZEROS: [u64; 512] = [0; 512];

/// Runs `work` while no other CPU reads this pod's messages. Returns false if it could not.
#[inline(always)]
pub fn with_lock(pod: u32, work: impl FnOnce(&mut DnsClient)) -> bool {
    let Some(client) = find_or_add(&DNS_CLIENTS, pod) else { return false };
    // SAFETY: the pointer is to a value of the map. The lock is touched only atomically.
    unsafe {
        let lock = &raw mut (*client).lock;
        let try_lock = move || intrinsics::atomic_cxchg::<_, { SeqCst }, { SeqCst }>(lock, 0, 1).1;
        let mut is_held = try_lock();
        if !is_held {
            kernel::repeat_while(MOST_SPINS, |_| {
                is_held = try_lock();
                !is_held
            });
        }
        if is_held {
            work(&mut *client);
            intrinsics::atomic_xchg::<_, { SeqCst }>(lock, 0);
        }
        is_held
    }
}

#[inline(always)]
fn find_or_add<K: Copy, V, const SIZE: usize>(map: &Table<K, V, SIZE>, key: K) -> Option<*mut V> {
    map.get_ptr_mut(key).or_else(|| {
        add(map, key);
        map.get_ptr_mut(key)
    })
}

/// Adds an entry whose value is all zeros. Returns false if the key has one, or there is no room.
#[inline(always)]
pub fn add<K, V, const SIZE: usize>(map: &Table<K, V, SIZE>, key: K) -> bool {
    const { assert!(size_of::<V>() <= size_of::<[u64; 512]>()) };
    // SAFETY: there are enough zeros, and the maps' values are made of integers.
    map.insert(key, unsafe { &*ZEROS.as_ptr().cast::<V>() }, BPF_NOEXIST.into()).is_ok()
}

/// One of the locked pod's values. The caller holds it only until it asks for the same key again, or deletes that.
#[inline(always)]
pub fn value<K, V, const SIZE: usize>(map: &Table<K, V, SIZE>, key: K) -> Option<&'static mut V> {
    // SAFETY: only the holder of the lock writes it. Other programs only copy from it.
    map.get_ptr_mut(key).map(|value| unsafe { &mut *value })
}

/// Copies word by word. The compiler would copy so many one byte at a time.
#[inline(never)]
pub fn copy_words<const WORDS: usize>(from: &[u64; WORDS], to: &mut [u64; WORDS]) {
    for (from, to) in from.iter().zip(to) {
        // SAFETY: the pointer is made from a reference.
        unsafe { core::ptr::write_volatile(to, *from) };
    }
}

/// Stores the text of the name that the answer's question has.
#[inline(always)]
pub fn store_host_name(asked: NameDigest) {
    // Linux 6.1 takes a value from a map, but not from a global function's argument.
    if let Some(work) = DNS_WORKSPACES.get_ptr(kernel::cpu()) {
        // SAFETY: the kernel copies the value before the call returns. Without it, reports lack the name.
        let text = unsafe { &(*work).answer.host };
        let _ = HOST_NAMES.insert(asked, text, 0);
    }
}

/// This CPU's workspace. Only the DNS program calls this, once for each packet.
#[inline(always)]
pub fn workspace() -> Option<&'static mut Workspace> {
    // SAFETY: tc programs run with soft interrupts off, so nothing else runs on this CPU until this one
    // returns. Zeros make a valid `Workspace`.
    DNS_WORKSPACES.get_ptr_mut(kernel::cpu()).map(|work| unsafe { &mut *work })
}
