//! Each client's share of the flow table.
//!
//! Every connection is charged to an *account*: a pod's, the node's, or that of a client elsewhere.
//! An account may hold a multiple of the room that is still free. One client alone can therefore use
//! most of the table, and yet some room is always left for those that hold little.

use crate::{Addr, Addr6, Address, FlowKey, Holder, Local, layout};

/// From this multiple of the free room on, an account's unanswered connections give way.
pub const CROWDING: i32 = 8;
/// At this multiple, it gets no further connection.
pub const OVER_SHARE: i32 = 16;

/// Whom a connection is charged to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Account(pub u32);

impl Account {
    const OUTSIDE: u32 = 1 << 31;

    /// `local` is the client's entry in the map of the node's addresses. Clients elsewhere share
    /// 1,024 accounts, so that forged addresses cannot make more.
    #[inline]
    pub fn of<A: Address>(client: A, local: Option<Local>) -> Self {
        match local {
            Some(local) if local.holder != Holder::VACANT => Self::of_local(local),
            _ => {
                let hash = client
                    .words()
                    .fold(0, |hash: u32, word| (hash ^ word).wrapping_mul(0x9e37_79b1));
                Self(Self::OUTSIDE | hash >> 22)
            }
        }
    }

    /// That of a pod, or of the node.
    pub const fn of_local(local: Local) -> Self {
        Self(local.ifindex)
    }

    pub const fn is_outside(self) -> bool {
        self.0 & Self::OUTSIDE != 0
    }
}

/// A connection in the `ADMITTED` queue, which the programs go round to free what has expired.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Admission<A = Addr> {
    /// The key of the direction that opened it.
    pub key: FlowKey<A>,
    pub account: Account,
}

/// The one value of the `USAGE` map. It counts the connections in `ADMITTED`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Usage {
    pub capacity: i32,
    pub total: i32,
    /// Those of all clients elsewhere.
    pub outside: i32,
}

layout!(Account = 4, Admission = 20, Usage = 12);
layout!(Admission<Addr6> = 44);
