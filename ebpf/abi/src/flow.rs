//! The flow table.
//!
//! The programs join three [`Side`]s. A connection enters from one and leaves by another, maybe
//! rewritten, and has one entry for each direction. Either entry tells all about its *twin*. A
//! connection that crosses the kernel's stack is two such connections, one into it and one out.

use crate::{Addr, Addr6, Path, PeerClass, code, layout};

/// The slot of `FLOW_TABLES` that holds the table in use.
pub const CURRENT_TABLE: u32 = 0;
/// The slot that holds the table which is being emptied into the current one, if there is one.
pub const PREVIOUS_TABLE: u32 = 1;

code! {
    /// Where a packet comes from or goes to.
    Side {
        /// A pod on this node.
        POD = 0, "pod";
        /// An ENI, or another link that leads off the node.
        WIRE = 1, "eni";
        /// The node's own network stack.
        STACK = 2, "stack";
    }
}

code! {
    /// How far a connection has come, which decides its timeout.
    State {
        /// TCP, until both ends have acknowledged something.
        OPENING = 0, "opening";
        ESTABLISHED = 1, "established";
        /// One end has sent its FIN.
        HALF_CLOSED = 2, "half-closed";
        /// Both ends have, or one has reset the connection.
        CLOSED = 3, "closed";
        /// UDP or ICMP echo that is unanswered, or was over within a second.
        DATAGRAM = 4, "datagram";
        STREAM = 5, "stream";
    }
}

/// Addresses and ports. An ICMP echo has its identifier as the client's port, and 0 as the
/// server's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Tuple<A = Addr> {
    pub src: A,
    pub dst: A,
    pub src_port: u16,
    pub dst_port: u16,
}

impl<A: Copy> Tuple<A> {
    #[must_use]
    pub const fn reversed(&self) -> Self {
        Self { src: self.dst, dst: self.src, src_port: self.dst_port, dst_port: self.src_port }
    }
}

/// A packet as it arrives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct FlowKey<A = Addr> {
    pub tuple: Tuple<A>,
    pub protocol: u8,
    pub side: Side,
    pub reserved: u16,
}

impl<A: Copy> FlowKey<A> {
    pub const fn new(tuple: Tuple<A>, protocol: u8, side: Side) -> Self {
        Self { tuple, protocol, side, reserved: 0 }
    }

    /// The key of the replies, if packets with this key take `route`.
    #[must_use]
    pub const fn twin(&self, route: &Route<A>) -> Self {
        Self::new(route.tuple.reversed(), self.protocol, route.exit)
    }
}

/// A packet as it leaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route<A = Addr> {
    pub tuple: Tuple<A>,
    /// The path MTU, if the exit is an ENI.
    pub mtu: u16,
    pub exit: Side,
    /// The device index of the ENI that owns the source address, or [`crate::NO_ENI`].
    pub eni: u8,
    pub path: Path,
    pub flags: u8,
}

impl Route {
    /// This is the direction that did not open the connection.
    pub const REPLY: u8 = 1;
    /// The client's address is replaced by the node's.
    pub const MASQUERADED: u8 = 2;
    /// It is to be replaced once the packet has crossed the stack.
    pub const MASQUERADE_LATER: u8 = 4;
    /// A reply made the entries, so it is the client's direction that has [`Self::REPLY`]. That
    /// happens where the stack has translated the reply, or the request was not recorded.
    pub const INVERTED: u8 = 8;
    /// The bits above these flags hold the [`PeerClass`] under which this direction's bytes are counted.
    const CLASS_SHIFT: u32 = 4;

    pub const fn with_class(flags: u8, class: PeerClass) -> u8 {
        (flags % (1 << Self::CLASS_SHIFT)) | (class.0 << Self::CLASS_SHIFT)
    }
}

impl<A> Route<A> {
    pub const fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub const fn class(&self) -> PeerClass {
        PeerClass(self.flags >> Route::CLASS_SHIFT)
    }

    pub const fn is_from_server(&self) -> bool {
        self.has(Route::REPLY) != self.has(Route::INVERTED)
    }
}

/// One direction of a connection. Its [`Route`] is stored field by field, which saves the
/// padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Flow<A = Addr> {
    pub tuple: Tuple<A>,
    /// In the replies' entry, unless they leave by an ENI, this and `eni` hold the tag of the domain name
    /// that has allowed the connection. See [`crate::NameDigest::tag`].
    pub mtu: u16,
    pub exit: Side,
    pub eni: u8,
    pub path: Path,
    pub flags: u8,
    pub state: State,
    /// What this direction has sent so far: the `SENT_` bits.
    pub sent: u8,
    /// When the connection is forgotten, in seconds of the monotonic clock.
    pub expires: u32,
    /// The [`crate::Config::epoch`] at which the route was last known to be right.
    pub epoch: u32,
    /// The last TCP acknowledgement that this direction sent.
    pub ack: u32,
}

impl Flow {
    /// A datagram, or a TCP segment with an acknowledgement.
    pub const SENT_ANY: u8 = 1;
    /// A datagram in a later second than the connection's first.
    pub const SENT_AGAIN: u8 = 2;
    /// A FIN that the other end will accept.
    pub const SENT_FIN: u8 = 4;
    /// A FIN too far ahead to be sure of.
    pub const SENT_FAR_FIN: u8 = 8;
    pub const SENT_EITHER_FIN: u8 = Self::SENT_FIN | Self::SENT_FAR_FIN;
    /// A reset that the other end will accept, or the ICMP error "port unreachable".
    pub const SENT_REFUSAL: u8 = 16;
}

impl<A: Copy> Flow<A> {
    #[inline]
    pub const fn new(route: &Route<A>, state: State, expires: u32, epoch: u32) -> Self {
        let &Route { tuple, mtu, exit, eni, path, flags } = route;
        Self { tuple, mtu, exit, eni, path, flags, state, sent: 0, expires, epoch, ack: 0 }
    }

    pub const fn route(&self) -> Route<A> {
        let &Self { tuple, mtu, exit, eni, path, flags, .. } = self;
        Route { tuple, mtu, exit, eni, path, flags }
    }

    pub const fn is_reply(&self) -> bool {
        self.flags & Route::REPLY != 0
    }
}

/// Names a fragmented datagram.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct DatagramKey<A = Addr> {
    pub src: A,
    pub dst: A,
    pub id: u16,
    pub protocol: u8,
    pub side: Side,
}

/// What one fragment leaves behind for the others.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Datagram<A = Addr> {
    /// If the first fragment is still to come, how many of the others are being held.
    pub src_port: u16,
    pub dst_port: u16,
    /// If the first fragment is still to come, the source with which the others left.
    pub early_src: A,
    pub expires: u32,
}

layout!(Tuple = 12, FlowKey = 16, Flow = 32, DatagramKey = 12, Datagram = 12);
layout!(Tuple<Addr6> = 36, FlowKey<Addr6> = 40, Flow<Addr6> = 56, DatagramKey<Addr6> = 36, Datagram<Addr6> = 24);
