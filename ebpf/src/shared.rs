//! Values in maps, which other CPUs and the agent may change at any moment.
//!
//! No reference to such a value is ever made. It is copied out, or changed one field at a time.
#![allow(unsafe_code)]

use core::{
    intrinsics::{self, AtomicOrdering},
    ptr::{self, NonNull},
};

use aya_ebpf::{
    btf_maps::{Array, ArrayOfMaps, HashMap, LruHashMap, PerCpuArray, PerCpuHashMap},
    helpers::bpf_map_lookup_percpu_elem,
};
use podlane_abi::{
    Admission, Admissions, Affinity, BATCH_LENGTH, Backend, Batch, ByteCounts, DatagramKey, Denial,
    DenialCause, Flow, Grant, Hook, Path, QueueEnds, Route, Side, State, Tuple, Usage,
};

use crate::{
    cpu_state::{ARRIVALS, CpuState, HOOKS},
    kernel::{self, Skb},
    packet::{Arrival, HeldFragment, Packet},
    recent::RecentPods,
};

/// A value that lies in a map. The kernel keeps its memory mapped while the program runs. Once the value
/// is deleted, though, another of the same map may take its place, so it is not held for long. Only this module makes one.
pub struct Shared<T>(NonNull<T>);

/// One direction of a connection, in the flow table.
pub type Entry<A> = Shared<Flow<A>>;

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Shared<T> {}

impl<T> Shared<T> {
    #[inline(always)]
    fn found(value: Option<*mut T>) -> Option<Self> {
        value.and_then(NonNull::new).map(Self)
    }
}

impl<T: Copy> Shared<T> {
    #[inline(always)]
    pub fn get(self) -> T {
        // SAFETY: the kernel returned this pointer for a value of type `T`. The maps' values are
        // made of integers, so any mixture of two writes is valid.
        unsafe { self.0.read() }
    }

    #[inline(always)]
    pub fn set(self, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.0.write(value) }
    }
}

/// A number that the kernel can add to in one step.
pub trait Count: Copy {}

impl Count for i32 {}
impl Count for u32 {}
impl Count for u64 {}

impl<T: Count> Shared<T> {
    /// Adds in one step, so that no other CPU's change is lost.
    #[inline(always)]
    pub fn add(self, amount: T) {
        // SAFETY: as in `get`.
        unsafe {
            intrinsics::atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(self.0.as_ptr(), amount)
        };
    }
}

impl<A> Shared<CpuState<A>> {
    #[inline(always)]
    pub fn of_this_cpu(map: &PerCpuArray<CpuState<A>, 1>) -> Option<Self> {
        Self::found(map.get_ptr_mut(0))
    }

    #[inline(always)]
    pub fn of_cpu(map: &PerCpuArray<CpuState<A>, 1>, cpu: u32) -> Option<Self> {
        let (map, key) = (ptr::from_ref(map).cast_mut().cast(), 0_u32);
        // SAFETY: the array is a map, and its keys are `u32`s.
        let value = unsafe { bpf_map_lookup_percpu_elem(map, (&raw const key).cast(), cpu) };
        Self::found(Some(value.cast()))
    }

    #[inline(always)]
    pub fn packet(self, hook: Hook) -> Option<*mut Packet<A>> {
        let index = kernel::below::<HOOKS>(hook.0.into())?;
        // SAFETY: the index is within the array.
        Some(unsafe { (&raw mut (*self.0.as_ptr()).packets).cast::<Packet<A>>().add(index) })
    }

    #[inline(always)]
    pub fn recent_pods(self) -> *mut RecentPods<A> {
        // SAFETY: the field lies in the same value.
        unsafe { &raw mut (*self.0.as_ptr()).recent_pods }
    }

    #[inline(always)]
    pub fn arrival(self, place: u32) -> Shared<Arrival<A>> {
        let index = kernel::index::<{ ARRIVALS as usize }>(place);
        // SAFETY: the element lies in the same value, and so is not null.
        unsafe { Shared(NonNull::new_unchecked(&raw mut (*self.0.as_ptr()).arrivals[index])) }
    }
}

impl<A: Copy + 'static> Shared<Admissions<A>> {
    #[inline(always)]
    pub fn usage(self) -> Shared<Usage> {
        // SAFETY: the field lies in the same value, and so is not null.
        unsafe { Shared(NonNull::new_unchecked(&raw mut (*self.0.as_ptr()).usage)) }
    }

    #[inline(always)]
    pub fn queue(self, index: usize) -> Shared<QueueEnds> {
        // SAFETY: as in `usage`.
        unsafe { Shared(NonNull::new_unchecked(&raw mut (*self.0.as_ptr()).queues[index])) }
    }

    #[inline(always)]
    pub fn blank(self) -> &'static Batch<A> {
        // SAFETY: an array's value lives as long as the program, and nothing writes this field.
        unsafe { &(*self.0.as_ptr()).blank }
    }
}

impl<A: Copy> Shared<Batch<A>> {
    #[inline(always)]
    pub fn at(self, index: u64) -> Option<Shared<Admission<A>>> {
        let index = kernel::below::<{ BATCH_LENGTH as usize }>(index)?;
        // SAFETY: the index is within the batch.
        Some(Shared(unsafe { self.0.cast::<Admission<A>>().add(index) }))
    }
}

impl Shared<QueueEnds> {
    /// Returns whether this CPU now has the queue to itself.
    #[inline(always)]
    pub fn try_take(self) -> bool {
        self.swap_flag(1) == 0
    }

    #[inline(always)]
    pub fn release(self) {
        self.swap_flag(0);
    }

    /// The kernel orders a swap with every access before and after it.
    #[inline(always)]
    fn swap_flag(self, value: u32) -> u32 {
        // SAFETY: as in `get`.
        unsafe {
            intrinsics::atomic_xchg::<_, { AtomicOrdering::SeqCst }>(
                &raw mut (*self.0.as_ptr()).is_taken,
                value,
            )
        }
    }
}

impl Shared<Usage> {
    /// The counts of all connections, and of those from elsewhere.
    #[inline(always)]
    pub fn counts(self) -> [Shared<i32>; 2] {
        let usage = self.0.as_ptr();
        // SAFETY: the fields lie in the same value, and so are not null.
        unsafe {
            [&raw mut (*usage).total, &raw mut (*usage).outside]
                .map(|at| Shared(NonNull::new_unchecked(at)))
        }
    }
}

impl Shared<ByteCounts> {
    /// The count of the bytes that were sent, or else of those that were received.
    #[inline(always)]
    pub fn count(self, of_sent: bool) -> Shared<u64> {
        let counts = self.0.as_ptr();
        // SAFETY: the fields lie in the same value, and so are not null.
        unsafe {
            let field = if of_sent { &raw mut (*counts).sent } else { &raw mut (*counts).received };
            Shared(NonNull::new_unchecked(field))
        }
    }
}

impl Shared<podlane_abi::Lookup> {
    #[inline(always)]
    pub fn grant(self, index: u32) -> Grant {
        // SAFETY: as in `get`.
        unsafe {
            (*self.0.as_ptr()).grants[kernel::index::<{ podlane_abi::Lookup::GRANTS }>(index)]
        }
    }
}

impl<A: Copy> Shared<HeldFragment<A>> {
    /// Copies the packet into the slot. Returns false if it does not fit.
    #[inline(always)]
    pub fn hold(self, skb: &Skb, key: DatagramKey<A>) -> bool {
        let slot = self.0.as_ptr();
        // SAFETY: as in `get`.
        unsafe {
            (*slot).key = key;
            (*slot).length = skb.copy_to(&raw mut (*slot).frame);
            (*slot).length != 0
        }
    }

    /// Makes the packet a copy of the one in the slot. Returns false on failure.
    #[inline(always)]
    pub fn restore(self, skb: &mut Skb) -> bool {
        let slot = self.0.as_ptr();
        // SAFETY: as in `get`.
        unsafe { skb.copy_from(&raw const (*slot).frame, (*slot).length) }
    }
}

/// Gives a shared struct a getter for each listed field, and a setter where one is named.
macro_rules! fields {
    ([$($family:ident)?] $struct:ty { $($field:ident: $type:ty $(=> $setter:ident)?),+ $(,)? }) => {
        impl$(<$family: Copy>)? Shared<$struct> {$(
            #[inline(always)]
            pub fn $field(self) -> $type {
                // SAFETY: as in `get`.
                unsafe { (*self.0.as_ptr()).$field }
            }

            $(
                #[inline(always)]
                pub fn $setter(self, value: $type) {
                    // SAFETY: as in `get`.
                    unsafe { (*self.0.as_ptr()).$field = value }
                }
            )?
        )+}
    };
}

fields!([A] Flow<A> {
    tuple: Tuple<A>,
    mtu: u16,
    eni: u8,
    exit: Side,
    path: Path,
    flags: u8 => set_flags,
    state: State => set_state,
    sent: u8 => set_sent,
    expires: u32 => set_expires,
    epoch: u32 => set_epoch,
    ack: u32 => set_ack,
});
fields!([] Usage { queues: u32 });
fields!([] QueueEnds {
    head: u64 => set_head,
    tail: u64 => set_tail,
    rests_in: u32 => set_rests_in,
    helps: u32 => set_helps,
});
fields!([A] HeldFragment<A> { key: DatagramKey<A> });
fields!([A] CpuState<A> { newest_arrival: u32 => set_newest_arrival });
fields!([A] Arrival<A> {
    link: u32,
    now: u32,
    length_or_seq: u32,
    id: u16,
    protocol: u8,
    flags: u8,
    client: A,
    server: A,
    server_port: u16,
});
fields!([A] Denial<A> { cause: DenialCause, at: u32 => set_at });
fields!([A] Affinity<A> { backend: Backend<A>, expires: u32 => set_expires });

impl<A: Copy> Entry<A> {
    #[inline(always)]
    pub fn copy_route(self, to: &mut Route<A>) {
        to.tuple = self.tuple();
        (to.mtu, to.exit, to.eni) = (self.mtu(), self.exit(), self.eni());
        (to.path, to.flags) = (self.path(), self.flags());
    }

    /// Whether its route has one of [`Route`]'s flags.
    #[inline(always)]
    pub fn has(self, flag: u8) -> bool {
        self.flags() & flag != 0
    }

    #[inline(always)]
    pub fn set_uplink(self, route: &Route<A>) {
        // SAFETY: as in `get`.
        unsafe { ((*self.0.as_ptr()).eni, (*self.0.as_ptr()).mtu) = (route.eni, route.mtu) }
    }

    /// Only an entry whose packets leave by no ENI has this.
    #[inline(always)]
    pub fn name_tag(self) -> u32 {
        u32::from(self.eni()) << 16 | u32::from(self.mtu())
    }

    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "a tag has 24 bits")]
    pub fn set_name_tag(self, tag: u32) {
        let entry = self.0.as_ptr();
        // SAFETY: as in `get`.
        unsafe { ((*entry).eni, (*entry).mtu) = ((tag >> 16) as u8, tag as u16) }
    }
}

/// Finds a map's value.
///
/// Keys are passed by value. Linux 6.1 accepts a key on the stack, but not one that lies in the
/// argument of a global function.
pub trait Lookup<K, V: Copy> {
    fn lookup(&self, key: K) -> Option<Shared<V>>;

    /// A copy of the value.
    #[inline(always)]
    fn read(&self, key: K) -> Option<V> {
        self.lookup(key).map(Shared::get)
    }
}

macro_rules! lookup {
    ($([$($generics:tt)*] $map:ty, $key:ty;)+) => {$(
        impl<$($generics)*> Lookup<$key, V> for $map {
            #[inline(always)]
            fn lookup(&self, key: $key) -> Option<Shared<V>> {
                Shared::found(self.get_ptr_mut(key))
            }
        }
    )+};
}

lookup! {
    [K, V: Copy, const SIZE: usize, const FLAGS: usize] HashMap<K, V, SIZE, FLAGS>, K;
    [K, V: Copy, const SIZE: usize] LruHashMap<K, V, SIZE>, K;
    [V: Copy, const SIZE: usize] Array<V, SIZE>, u32;
    [V: Copy, const SIZE: usize] PerCpuArray<V, SIZE>, u32;
}

/// The key is on the stack.
impl<K, V: Copy, const SIZE: usize, const FLAGS: usize> Lookup<&K, V>
    for PerCpuHashMap<K, V, SIZE, FLAGS>
{
    #[inline(always)]
    fn lookup(&self, key: &K) -> Option<Shared<V>> {
        Shared::found(self.get_ptr_mut(key))
    }
}

/// The key is a slot of the array, and a key of the hash table in that slot.
impl<K, V: Copy, const SIZE: usize, const FLAGS: usize, const SLOTS: usize> Lookup<(u32, &K), V>
    for ArrayOfMaps<HashMap<K, V, SIZE, FLAGS>, SLOTS>
{
    #[inline(always)]
    fn lookup(&self, (slot, key): (u32, &K)) -> Option<Shared<V>> {
        Shared::found(self.get_value_ptr_mut(slot, key))
    }
}
