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

/// A connection in one of the queues that the programs go round to free what has expired.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Admission<A = Addr> {
    /// The key of the direction that opened it.
    pub key: FlowKey<A>,
    pub account: Account,
}

/// Each CPU has a queue of its own, up to this many.
pub const MOST_QUEUES: usize = 64;
/// So many connections of either family nearly fill one of the sizes that the kernel allocates.
pub const BATCH_LENGTH: u32 = 90;

/// A stretch of a queue. Memory is taken only for the stretches that are in use.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Batch<A = Addr>(pub [Admission<A>; BATCH_LENGTH as usize]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct BatchKey {
    pub queue: u32,
    pub number: u32,
}

impl BatchKey {
    /// The batch that holds the connection at one of a queue's positions.
    #[allow(clippy::cast_possible_truncation, reason = "a queue is far shorter than 2^32 batches")]
    pub const fn at(queue: u32, position: u64) -> Self {
        Self { queue, number: (position / BATCH_LENGTH as u64) as u32 }
    }
}

/// It fills a cache line, so that CPUs do not take each other's.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct QueueEnds {
    /// The position of the oldest connection.
    pub head: u64,
    /// The position that the next one gets.
    pub tail: u64,
    /// Not 0 while a CPU works on the queue. Nobody waits for that: another CPU takes another queue.
    pub is_taken: u32,
    /// In this second, the queue has shown that none of its connections can have expired.
    pub rests_in: u32,
    /// The queue that this one's CPU looks at next, when it has to free more than its own gives.
    pub helps: u32,
    pub reserved: [u32; 9],
}

/// Counts the connections in the queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Usage {
    pub capacity: i32,
    pub total: i32,
    /// Those of all clients elsewhere.
    pub outside: i32,
    /// How many queues are in use.
    pub queues: u32,
}

/// The one value of the `ADMISSIONS` map.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Admissions<A = Addr> {
    pub queues: [QueueEnds; MOST_QUEUES],
    /// What a new batch is made from, since a program's stack has no room for one.
    pub blank: Batch<A>,
    pub usage: Usage,
}

impl<A: Copy + Default> Admissions<A> {
    /// With every queue empty.
    pub fn new(usage: Usage) -> Self {
        let blank = Batch([Admission::default(); BATCH_LENGTH as usize]);
        Self { queues: [QueueEnds::default(); MOST_QUEUES], blank, usage }
    }
}

layout!(Account = 4, BatchKey = 8, QueueEnds = 64, Usage = 16);
layout!(Admission = 20, Batch = 1800, Admissions = 5912);
layout!(Admission<Addr6> = 44, Batch<Addr6> = 3960, Admissions<Addr6> = 8072);
