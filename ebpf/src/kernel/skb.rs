//! The socket buffer, and what a program can return for it.

use core::{arch::asm, mem, ptr};

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_CURRENT_NETNS, BPF_F_INGRESS, BPF_F_RECOMPUTE_CSUM, bpf_fib_lookup,
        bpf_redir_neigh,
    },
    btf_maps::ProgramArray,
    helpers,
    programs::TcContext,
};
use network_types::{
    ip::{Ipv4Hdr, Ipv6Hdr},
    tcp::TcpHdr,
    udp::UdpHdr,
};
use podlane_abi::{
    Address, DropReason, Hook, LOOPBACK, REDIRECTED, TRANSLATED_MARK, Tuple, protocol,
};

use super::verifier::bounded;
use crate::checksum::Checksum;

/// What a program returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Verdict(pub i32);

impl Verdict {
    /// `TC_ACT_UNSPEC`. Under TCX, `TC_ACT_OK` would skip other people's filters.
    pub const CONTINUE: Self = Self(-1);
    /// `TC_ACT_SHOT`.
    pub const DROP: Self = Self(2);
    /// No tc action: [`crate::vlan_tag`] is to run next, and gives the verdict.
    pub const NEEDS_VLAN_TAG: Self = Self(-2);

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
        // SAFETY: the helper takes only numbers.
        Self::of(unsafe { helpers::bpf_redirect(LOOPBACK, BPF_F_INGRESS.into()) })
    }

    /// Out of a link to a neighbour, whose MAC the kernel finds. The link's egress program lets it pass.
    #[inline(always)]
    pub fn out_of<A: Address>(skb: &mut Skb, ifindex: u32, neighbour: A) -> Self {
        skb.set_control_word(REDIRECTED);
        // In the middle of a rollback, that link's program may be one that goes by the mark.
        skb.replace_mark(0, TRANSLATED_MARK);
        let mut hop = [socket_family::<A>().into(), 0, 0, 0, 0];
        hop[1..].iter_mut().zip(neighbour.words()).for_each(|(slot, word)| *slot = word);
        const { assert!(size_of::<bpf_redir_neigh>() == 20) };
        // SAFETY: `hop` has the size and layout of `bpf_redir_neigh`.
        Self::of(unsafe { helpers::bpf_redirect_neigh(ifindex, hop.as_mut_ptr().cast(), 20, 0) })
    }
}

/// `AF_INET` or `AF_INET6`.
const fn socket_family<A: Address>() -> u8 {
    if A::BITS == 32 { 2 } else { 10 }
}

/// Data that any bytes are a valid value of.
///
/// # Safety
///
/// The type is made of integers alone, and has no padding.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($type:ty),+) => {$(
        // SAFETY: it is an integer, or a `repr(C)` struct of bytes.
        unsafe impl Plain for $type {}
    )+};
}
plain!(u8, u16, u32, Ipv4Hdr, Ipv6Hdr, TcpHdr, UdpHdr);

// SAFETY: an array adds no padding to its elements.
unsafe impl<T: Plain, const LENGTH: usize> Plain for [T; LENGTH] {}

/// Room for the longest fixed header, which is IPv6's.
type Words = [u32; 10];

/// The packet's buffer. Whatever may move its data takes `&mut self`.
pub struct Skb(*mut __sk_buff);

impl Skb {
    /// # Safety
    ///
    /// `context` is the one that the running program was given, and no other `Skb` is used while
    /// this one is.
    pub unsafe fn new(context: *mut __sk_buff) -> Self {
        Self(context)
    }

    pub fn raw(&mut self) -> *mut __sk_buff {
        self.0
    }

    fn context(&self) -> TcContext {
        TcContext::new(self.0)
    }

    fn fields(&self) -> &__sk_buff {
        // SAFETY: the kernel passed this pointer to the running program.
        unsafe { &*self.0 }
    }

    /// Hands the packet to the program at `index`, for good. Returns if there is none.
    #[inline(always)]
    pub fn tail_call<const SIZE: usize>(&mut self, programs: &ProgramArray<SIZE>, index: u32) {
        // SAFETY: the context is the running program's, and nothing here has a destructor to skip.
        unsafe { programs.tail_call(&self.context(), index) };
    }

    pub fn len(&self) -> u32 {
        self.fields().len
    }

    pub fn ifindex(&self) -> u32 {
        // The compiler would otherwise merge this load with one from a map, which the verifier refuses.
        // SAFETY: the pointer is made from a reference.
        unsafe { ptr::read_volatile(&raw const self.fields().ifindex) }
    }

    /// The link on which a forwarded packet arrived.
    pub fn ingress_ifindex(&self) -> u32 {
        // SAFETY: as in `ifindex`.
        unsafe { ptr::read_volatile(&raw const self.fields().ingress_ifindex) }
    }

    /// Whether one of the node's sockets has sent the packet.
    pub fn has_owner(&self) -> bool {
        // SAFETY: the context is the running program's.
        unsafe { helpers::bpf_get_socket_cookie(self.0.cast()) != 0 }
    }

    /// 16 bits that stay with the packet through the stack, unless a tc filter overwrites them.
    pub fn tc_index(&self) -> u32 {
        self.fields().tc_index
    }

    pub fn set_tc_index(&mut self, value: u32) {
        // SAFETY: as in `fields`, and a tc program may write this one.
        unsafe { ptr::write_volatile(&raw mut (*self.0).tc_index, value) };
    }

    /// Tells the next program where the packet is.
    pub fn set_hook(&mut self, hook: Hook) {
        // SAFETY: as in `set_tc_index`.
        unsafe { ptr::write_volatile(&raw mut (*self.0).cb[0], hook.0.into()) };
    }

    pub fn hook(&self) -> Hook {
        Hook(self.fields().cb[0].to_le_bytes()[0])
    }

    /// Leaves the VLAN id for the program that tags the frame.
    pub fn ask_for_vlan_tag(&mut self, vlan: u8) -> Verdict {
        // SAFETY: as in `set_tc_index`.
        unsafe { ptr::write_volatile(&raw mut (*self.0).cb[2], vlan.into()) };
        Verdict::NEEDS_VLAN_TAG
    }

    pub fn wanted_vlan(&self) -> u8 {
        self.fields().cb[2].to_le_bytes()[0]
    }

    fn set_control_word(&mut self, value: u32) {
        // SAFETY: as in `set_tc_index`.
        unsafe { ptr::write_volatile(&raw mut (*self.0).cb[1], value) };
    }

    /// Whether [`Verdict::out_of`] has sent the packet here. Only the first call says so.
    #[inline(always)]
    pub fn take_redirection(&mut self) -> bool {
        let is_redirected = self.fields().cb[1] == REDIRECTED;
        if is_redirected {
            self.set_control_word(0);
            self.replace_mark(TRANSLATED_MARK, 0);
        }
        is_redirected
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

    /// The id in the frame's VLAN tag, or 0. The kernel keeps the tag beside the frame's bytes.
    pub fn vlan(&self) -> u32 {
        if self.fields().vlan_present == 0 { 0 } else { self.fields().vlan_tci & 0xfff }
    }

    /// Returns false on failure.
    pub fn push_vlan(&mut self, id: u8) -> bool {
        const IEEE_802_1Q: u16 = 0x8100;
        // SAFETY: the context is the running program's.
        unsafe { helpers::bpf_skb_vlan_push(self.0, IEEE_802_1Q.to_be(), id.into()) == 0 }
    }

    /// Returns false on failure.
    pub fn pop_vlan(&mut self) -> bool {
        // SAFETY: the context is the running program's.
        unsafe { helpers::bpf_skb_vlan_pop(self.0) == 0 }
    }

    /// The payload of each segment, or 0 if the packet is not to be segmented.
    pub fn gso_size(&self) -> u32 {
        self.fields().gso_size
    }

    pub fn mark(&self) -> u32 {
        self.fields().mark
    }

    /// Changes the mark if it is exactly `old`, and so leaves other people's bits alone.
    #[inline(always)]
    pub fn replace_mark(&mut self, old: u32, new: u32) {
        if self.mark() == old {
            self.set_mark(new);
        }
    }

    pub fn set_mark(&mut self, mark: u32) {
        self.context().set_mark(mark);
    }

    /// Makes the first `length` bytes reachable by [`Self::header`]. Asking for even one byte beyond
    /// the headers would make the kernel copy those of every TCP segment.
    #[inline(always)]
    pub fn linearize(&mut self, length: u8) {
        let (start, end) = self.bounds();
        if end.wrapping_sub(start) < length.into() {
            core::hint::cold_path();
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

    /// Where the `T` at `offset` lies, if the packet's linear part holds all of it.
    #[inline(always)]
    fn place<T>(&self, offset: u8) -> Result<usize, DropReason> {
        const { assert!(size_of::<T>().is_multiple_of(4) && size_of::<T>() <= size_of::<Words>()) };
        let (start, end) = self.bounds();
        let place = start + usize::from(offset);
        if place + size_of::<T>() > end { Err(DropReason::MALFORMED) } else { Ok(place) }
    }

    /// The header at `offset`.
    ///
    /// A header need not be aligned. Rust would therefore read it byte by byte, although the kernel
    /// allows whole words, so the loads are written out.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "32 bits were loaded")]
    pub fn header<T: Plain>(&self, offset: u8) -> Result<T, DropReason> {
        let (place, mut words) = (self.place::<T>(offset)?, Words::default());
        for (index, word) in words.iter_mut().enumerate().take(size_of::<T>() / 4) {
            let loaded: u64;
            // SAFETY: the word is inside the packet.
            unsafe {
                asm!("{} = *(u32 *)({} + 0)", lateout(reg) loaded, in(reg) place + 4 * index, options(pure, readonly, nostack));
            }
            *word = loaded as u32;
        }
        // SAFETY: the words are at least as long as a `T`, which any bytes make.
        Ok(unsafe { mem::transmute_copy(&words) })
    }

    /// Overwrites the header at `offset`.
    #[inline(always)]
    pub fn set_header<T: Plain>(&mut self, offset: u8, header: T) -> Result<(), DropReason> {
        let (place, mut words) = (self.place::<T>(offset)?, Words::default());
        // SAFETY: the words are at least as long as a `T`, which has no padding.
        unsafe { words.as_mut_ptr().cast::<T>().write_unaligned(header) };
        for (index, &word) in words.iter().enumerate().take(size_of::<T>() / 4) {
            // SAFETY: the word is inside the packet.
            unsafe {
                asm!("*(u32 *)({} + 0) = {}", in(reg) place + 4 * index, in(reg) u64::from(word), options(nostack));
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn change_header<T: Plain>(
        &mut self,
        offset: u8,
        change: impl FnOnce(&mut T),
    ) -> Result<(), DropReason> {
        let mut header = self.header(offset)?;
        change(&mut header);
        self.set_header(offset, header)
    }

    /// A copy of the bytes at `offset`, wherever they are.
    #[inline(always)]
    pub fn load<T: Plain>(&self, offset: usize) -> Result<T, DropReason> {
        self.context().load(offset).map_err(|_| DropReason::MALFORMED)
    }

    #[inline(always)]
    pub fn store<T: Plain>(&mut self, offset: usize, value: &T) -> Result<(), DropReason> {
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

    /// Some devices hand the kernel the sum of all a packet's bytes. This keeps that sum right after a
    /// change which no checksum in the packet makes up for.
    #[inline(always)]
    pub fn add_to_sum(&mut self, change: Checksum) {
        // SAFETY: the context is the running program's. The call fails if there is no such sum.
        unsafe { helpers::bpf_csum_update(self.0, change.difference()) };
    }

    /// Copies the whole packet. Returns its length, or 0 if it does not fit.
    ///
    /// # Safety
    ///
    /// `buffer` is valid for writes.
    #[inline(always)]
    pub unsafe fn copy_to<const SIZE: usize>(&self, buffer: *mut [u8; SIZE]) -> u32 {
        let Some(length) = bounded::<SIZE>(self.len()) else { return 0 };
        // SAFETY: the caller's promise, and the length fits.
        let outcome =
            unsafe { helpers::bpf_skb_load_bytes(self.0.cast(), 0, buffer.cast(), length) };
        if outcome == 0 { length } else { 0 }
    }

    /// Copies `length` bytes from `offset` in the packet. Returns false if either has too few.
    #[inline(always)]
    pub fn load_into<const SIZE: usize>(
        &self,
        offset: u32,
        buffer: &mut [u8; SIZE],
        length: u32,
    ) -> bool {
        bounded::<SIZE>(length).is_some_and(|length| {
            let (skb, buffer) = (self.0.cast(), buffer.as_mut_ptr().cast());
            // SAFETY: the length fits.
            unsafe { helpers::bpf_skb_load_bytes(skb, offset, buffer, length) == 0 }
        })
    }

    /// Makes the packet the first `length` bytes of `buffer`. Returns false on failure.
    ///
    /// # Safety
    ///
    /// `buffer` is valid for reads.
    #[inline(always)]
    pub unsafe fn copy_from<const SIZE: usize>(
        &mut self,
        buffer: *const [u8; SIZE],
        length: u32,
    ) -> bool {
        // SAFETY: the caller's promise, and the length fits.
        unsafe {
            helpers::bpf_skb_change_tail(self.0, length, 0) == 0
                && bounded::<SIZE>(length).is_some_and(|length| {
                    let flags = BPF_F_RECOMPUTE_CSUM.into();
                    helpers::bpf_skb_store_bytes(self.0, 0, buffer.cast(), length, flags) == 0
                })
        }
    }

    /// Has the link receive a copy of the packet, after this program has returned.
    #[inline(always)]
    pub fn receive_again(&mut self) {
        // Without the copy, the datagram is lost as if the network had dropped a fragment.
        let _ = self.context().clone_redirect(self.ifindex(), BPF_F_INGRESS.into());
    }

    /// Asks the kernel's routes and rules where a packet from the link `from` would go. `None` if
    /// they would not forward it.
    #[inline(always)]
    pub fn next_hop<A: Address>(
        &self,
        from: u32,
        tuple: &Tuple<A>,
        ip_protocol: u8,
    ) -> Option<Hop<A>> {
        const SUCCESS: i64 = 0;
        const NO_NEIGHBOUR: i64 = 7;
        // SAFETY: zeros make a valid request. Each address field has room for either family, and
        // any bytes make an address.
        unsafe {
            let mut query: bpf_fib_lookup = mem::zeroed();
            (query.family, query.l4_protocol, query.ifindex) =
                (socket_family::<A>(), ip_protocol, from);
            (query.sport, query.dport) = (tuple.src_port.to_be(), tuple.dst_port.to_be());
            // With a length given, the answer does not depend on this packet's size.
            query.__bindgen_anon_1.tot_len = 1;
            (&raw mut query.__bindgen_anon_3).cast::<A>().write(tuple.src);
            (&raw mut query.__bindgen_anon_4).cast::<A>().write(tuple.dst);
            const { assert!(size_of::<bpf_fib_lookup>() == 64) };
            let outcome = helpers::bpf_fib_lookup(self.0.cast(), &raw mut query, 64, 0);
            let neighbour = (&raw const query.__bindgen_anon_4).cast::<A>().read();
            matches!(outcome, SUCCESS | NO_NEIGHBOUR)
                .then_some(Hop { ifindex: query.ifindex, neighbour })
        }
    }

    /// Whether one of the node's own sockets would receive packets with this tuple.
    #[inline(always)]
    pub fn has_socket<A: Address>(&self, tuple: &Tuple<A>, ip_protocol: u8) -> bool {
        let mut wanted =
            Tuple { src_port: tuple.src_port.to_be(), dst_port: tuple.dst_port.to_be(), ..*tuple };
        let (skb, wanted) = (self.0.cast(), (&raw mut wanted).cast());
        let namespace = i64::from(BPF_F_CURRENT_NETNS).cast_unsigned();
        let size = 2 * (A::BITS / 8 + 2);
        // SAFETY: a `Tuple` has the layout of its family's part of `bpf_sock_tuple`, which is
        // `size` bytes long, and a socket that was found is released.
        unsafe {
            let socket = match ip_protocol {
                protocol::TCP => helpers::bpf_skc_lookup_tcp(skb, wanted, size, namespace, 0),
                protocol::UDP => helpers::bpf_sk_lookup_udp(skb, wanted, size, namespace, 0),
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

/// A link, and the neighbour on it that a packet is handed to.
#[derive(Clone, Copy)]
pub struct Hop<A> {
    pub ifindex: u32,
    pub neighbour: A,
}
