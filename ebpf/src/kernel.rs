//! Safe wrappers around the kernel's helpers and the socket buffer.
#![allow(unsafe_code)]

use core::{ffi::c_void, ops::ControlFlow, ptr};

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_CURRENT_NETNS, BPF_F_INGRESS, bpf_redir_neigh},
    helpers,
    programs::TcContext,
};
use podlane_abi::{Addr, DropReason, Tuple, protocol};

/// What a program returns.
#[derive(Clone, Copy)]
pub struct Verdict(pub i32);

impl Verdict {
    /// `TC_ACT_UNSPEC`. Under TCX, `TC_ACT_OK` would skip other people's filters.
    pub const CONTINUE: Self = Self(-1);
    /// `TC_ACT_SHOT`.
    pub const DROP: Self = Self(2);

    #[allow(clippy::cast_possible_truncation, reason = "the redirect helpers return a tc action")]
    const fn of(action: i64) -> Self {
        Self(action as i32)
    }

    /// Straight into the namespace at the other end of a veth. Only for ingress hooks.
    pub fn into_peer(ifindex: u32) -> Self {
        // SAFETY: the helper takes only numbers.
        Self::of(unsafe { helpers::bpf_redirect_peer(ifindex, 0) })
    }

    /// Into the stack, as if `lo` had received the packet.
    pub fn into_loopback() -> Self {
        // SAFETY: the helper takes only numbers. `lo` is link 1 in every namespace.
        Self::of(unsafe { helpers::bpf_redirect(1, BPF_F_INGRESS.into()) })
    }

    /// Out of a link to a neighbour, whose MAC the kernel finds.
    pub fn out_of(ifindex: u32, neighbour: Addr) -> Self {
        const AF_INET: u32 = 2;
        let mut hop = [AF_INET, neighbour.word(), 0, 0, 0];
        const { assert!(size_of::<bpf_redir_neigh>() == 20) };
        // SAFETY: `hop` has the size and layout of `bpf_redir_neigh`.
        Self::of(unsafe { helpers::bpf_redirect_neigh(ifindex, hop.as_mut_ptr().cast(), 20, 0) })
    }
}

/// Defines a global BPF function. The verifier checks one of those once, on its own, where it
/// walks a static function again for each way that leads to it. That keeps a program's cost at a
/// few percent of the verifier's limit. In return, an argument is a reference to plain data, which
/// the verifier takes to be possibly null, and the result is a number: `$null` if one is null.
macro_rules! global {
    (
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident($([$skb:ident],)? $($argument:ident: $type:ty),*) -> $result:ty,
        else $null:expr, $body:block
    ) => {
        $(#[$doc])*
        #[inline(always)]
        #[allow(unsafe_code)]
        $visibility fn $name($($skb: &mut $crate::kernel::Skb,)? $($argument: $type),*) -> $result {
            use $crate::kernel::Reference;

            #[inline(never)]
            #[unsafe(no_mangle)]
            extern "C" fn $name(
                $($skb: *mut aya_ebpf::bindings::__sk_buff,)? $($argument: <$type as Reference>::Raw),*
            ) -> $result {
                $(let $skb = &mut $crate::kernel::Skb::new($skb);)?
                $(
                    // SAFETY: the only caller is below, and passes a reference of this type.
                    let Some($argument) = (unsafe { <$type>::from_raw($argument) }) else { return $null };
                )*
                $body
            }
            $name($($skb.raw(),)? $($argument),*)
        }
    };
}
pub(crate) use global;

/// An argument of a [`global`] function, which the verifier wants to see as a pointer.
pub trait Reference: Sized {
    type Raw;

    /// # Safety
    ///
    /// `raw` is null, or was made from a `Self` that still lives.
    unsafe fn from_raw(raw: Self::Raw) -> Option<Self>;
}

impl<T> Reference for &T {
    type Raw = *const T;

    unsafe fn from_raw(raw: *const T) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { raw.as_ref() }
    }
}

impl<T> Reference for &mut T {
    type Raw = *mut T;

    unsafe fn from_raw(raw: *mut T) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { raw.as_mut() }
    }
}

/// The packet's buffer. Whatever may move its data takes `&mut self`.
pub struct Skb(*mut __sk_buff);

impl Skb {
    /// `context` must be the one that the running program was given. The verifier sees to that.
    pub fn new(context: *mut __sk_buff) -> Self {
        Self(context)
    }

    pub fn raw(&self) -> *mut __sk_buff {
        self.0
    }

    fn context(&self) -> TcContext {
        TcContext::new(self.0)
    }

    fn fields(&self) -> &__sk_buff {
        // SAFETY: the kernel passed this pointer to the running program.
        unsafe { &*self.0 }
    }

    pub fn len(&self) -> u32 {
        self.fields().len
    }

    pub fn ifindex(&self) -> u32 {
        self.fields().ifindex
    }

    pub fn has_ether_type(&self, ether_type: u16) -> bool {
        self.fields().protocol == u32::from(ether_type.to_be())
    }

    /// Takes a frame that is addressed to another MAC as addressed to this host.
    pub fn accept_any_mac(&mut self) {
        const PACKET_HOST: u32 = 0;
        const PACKET_OTHERHOST: u32 = 3;
        if self.fields().pkt_type == PACKET_OTHERHOST {
            // It fails only for types other than these.
            let _ = self.context().change_type(PACKET_HOST);
        }
    }

    /// The payload of each segment, or 0 if the packet is not to be segmented.
    pub fn gso_size(&self) -> u32 {
        self.fields().gso_size
    }

    pub fn add_mark(&mut self, bit: u32) {
        self.context().set_mark(self.fields().mark | bit);
    }

    /// Clears a bit of the mark, and says whether it was set.
    pub fn take_mark(&mut self, bit: u32) -> bool {
        let mark = self.fields().mark;
        self.context().set_mark(mark & !bit);
        mark & bit != 0
    }

    /// Makes the first `length` bytes reachable by [`Self::header`]. Asking for even one byte beyond
    /// the headers would make the kernel copy those of every TCP segment.
    #[inline(always)]
    pub fn linearize(&mut self, length: u8) {
        let (start, end) = self.bounds();
        if end.wrapping_sub(start) < length.into() {
            // After a failure `header` finds too few bytes, and reports it.
            let _ = self.context().pull_data(length.into());
        }
    }

    #[inline(always)]
    fn bounds(&self) -> (usize, usize) {
        // SAFETY: as in `fields`. The reads are volatile because a pointer that was read before
        // a helper moved the data is no longer accepted.
        unsafe {
            let start = ptr::read_volatile(&raw const (*self.0).data);
            let end = ptr::read_volatile(&raw const (*self.0).data_end);
            (start as usize, end as usize)
        }
    }

    /// The header at `offset`, in place. `T` must be made of integers.
    #[inline(always)]
    pub fn header<T>(&mut self, offset: u8) -> Result<&mut T, DropReason> {
        let (start, end) = self.bounds();
        let header = start + usize::from(offset);
        if header + size_of::<T>() > end {
            return Err(DropReason::MALFORMED);
        }
        // SAFETY: the bytes are inside the packet, and the borrow ends before they can move.
        Ok(unsafe { &mut *(header as *mut T) })
    }

    /// A copy of the bytes at `offset`, wherever they are. `T` must be made of integers.
    #[inline(always)]
    pub fn load<T>(&self, offset: usize) -> Result<T, DropReason> {
        self.context().load(offset).map_err(|_| DropReason::MALFORMED)
    }

    #[inline(always)]
    pub fn store<T>(&mut self, offset: usize, value: &T) -> Result<(), DropReason> {
        self.context().store(offset, value, 0).map_err(|_| DropReason::REWRITE_FAILED)
    }

    /// Mends the transport checksum at `offset` for a field that changed. Only the kernel knows
    /// whether the checksum is complete or is left to the hardware.
    #[inline(always)]
    pub fn mend_checksum(
        &mut self,
        offset: usize,
        old: u32,
        new: u32,
        flags: u32,
    ) -> Result<(), DropReason> {
        self.context()
            .l4_csum_replace(offset, old.into(), new.into(), flags.into())
            .map_err(|_| DropReason::REWRITE_FAILED)
    }

    /// Whether one of the node's own sockets would receive packets with this tuple.
    #[inline(always)]
    pub fn has_socket(&self, tuple: &Tuple, ip_protocol: u8) -> bool {
        let mut wanted =
            Tuple { src_port: tuple.src_port.to_be(), dst_port: tuple.dst_port.to_be(), ..*tuple };
        let (skb, wanted) = (self.0.cast(), (&raw mut wanted).cast());
        let namespace = i64::from(BPF_F_CURRENT_NETNS).cast_unsigned();
        // SAFETY: `Tuple` has the layout of the IPv4 part of `bpf_sock_tuple`, which is 12 bytes
        // long, and a socket that was found is released.
        unsafe {
            let socket = match ip_protocol {
                protocol::TCP => helpers::bpf_skc_lookup_tcp(skb, wanted, 12, namespace, 0),
                protocol::UDP => helpers::bpf_sk_lookup_udp(skb, wanted, 12, namespace, 0),
                _ => return false,
            };
            if socket.is_null() {
                return false;
            }
            helpers::bpf_sk_release(socket.cast());
        }
        true
    }
}

/// Seconds of the monotonic clock.
pub fn now() -> u32 {
    // SAFETY: the helper takes nothing.
    podlane_abi::second(unsafe { helpers::bpf_ktime_get_coarse_ns() })
}

pub fn random() -> u32 {
    // SAFETY: the helper takes nothing.
    unsafe { helpers::bpf_get_prandom_u32() }
}

/// Calls `step` with 0, 1, 2 and so on until it breaks, at most `limit` times. The verifier checks
/// the body once, where it would walk through every round of a plain loop.
#[inline(always)]
pub fn repeat<F: FnMut(u32) -> ControlFlow<()>>(limit: u32, mut step: F) {
    extern "C" fn round<F: FnMut(u32) -> ControlFlow<()>>(index: u32, step: &mut F) -> i64 {
        step(index).is_break().into()
    }
    // SAFETY: the kernel calls `round` with the pointer to `step`, and only during this call.
    unsafe { helpers::bpf_loop(limit, round::<F> as *mut c_void, (&raw mut step).cast(), 0) };
}

/// A map's value, for changing in place.
#[inline(always)]
pub fn in_place<'a, T>(value: Option<*mut T>) -> Option<&'a mut T> {
    // SAFETY: the kernel keeps a value's memory mapped while a program runs. Another CPU may write
    // the same value; the fields are integers that are stored whole, so any mixture is valid.
    value.map(|value| unsafe { &mut *value })
}
