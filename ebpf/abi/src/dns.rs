//! The program that reads pods' DNS messages, and what it keeps between their packets.

use crate::{Addr6, MOST_CODES, NameKey, code, layout};

pub const DNS_PORT: u16 = 53;

/// The one value of the `DNS_CONFIG` map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct DnsConfig {
    pub key: NameKey,
    /// For how many seconds a grant outlasts its TTL.
    pub grace: u32,
    pub reserved: u32,
}

code! {
    /// What has become of a trusted resolver's answer.
    AnswerOutcome {
        READ = 0, "read";
        MALFORMED = 1, "malformed";
        /// No query of the pod has asked for it.
        UNASKED = 2, "unasked";
        /// There was no room to put it together, or to store one of its addresses.
        LOST = 3, "lost";
    }
}

impl AnswerOutcome {
    /// The place of these answers in `COUNTERS`, after the events of the flow table.
    #[allow(clippy::cast_possible_truncation, reason = "it is 96")]
    pub const fn counter(self) -> u32 {
        (MOST_CODES + MOST_CODES / 2) as u32 + self.0 as u32
    }
}

code! {
    /// How a packet carries DNS.
    Carrier {
        DATAGRAM = 0, "datagram";
        /// A fragment of a datagram. The first begins with the UDP header.
        FRAGMENT = 1, "fragment";
        SEGMENT = 2, "segment";
    }
}

/// What the pipeline tells the DNS program about a packet. During an upgrade the two are of different
/// releases, so this layout is kept like that of any pinned map.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct DnsPacket {
    /// What the program is to return.
    pub verdict: i32,
    /// As in [`crate::LookupKey`].
    pub pod: u32,
    /// The pod's enforced rule set for egress, and its audited one, each after its generation.
    pub sets: [[u32; 2]; 2],
    /// The resolver's address as the pod sees it, mapped if it is IPv4.
    pub server: Addr6,
    /// Where the payload begins in the frame.
    pub start: u32,
    pub length: u32,
    /// The sequence number of the payload's first byte, or its offset in the datagram.
    pub position: u32,
    pub client_port: u16,
    pub datagram_id: u16,
    pub carrier: Carrier,
    /// Not 0 if the packet is for the pod.
    pub is_answer: u8,
    pub tcp_flags: u8,
    pub reserved: u8,
}

/// A pod whose DNS messages are read. Only the CPU that holds its lock touches its queries, look-ups,
/// streams and chunks.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DnsClient {
    pub lock: u64,
    /// How many look-ups it has. They form a list, from the oldest to the newest.
    pub lookups: u32,
    /// How many chunks its streams have.
    pub chunks: u32,
    pub oldest: Addr6,
    pub newest: Addr6,
    /// The digests of its unanswered queries. In each row the newest comes first, and 0 is none.
    pub queries: [[u32; 30]; 32],
}

/// One direction of a TCP connection, or a fragmented datagram. Its positions count from `origin`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct DnsStream {
    /// A digest of its ends, or 0 if this place is free.
    pub id: u32,
    pub used_at: u32,
    /// The sequence number of its first byte.
    pub origin: u32,
    /// Where its next message begins.
    pub start: u32,
    /// It has no gap before this position.
    pub end: u32,
    /// The ranges that have arrived beyond a gap. One that ends at 0 is unused.
    pub ahead: [[u32; 2]; 2],
}

/// A pod's streams. With the entry's header, they fill a page.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DnsStreams(pub [DnsStream; 112]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct ChunkKey {
    pub pod: u32,
    pub stream: u32,
    /// The position of its first byte, in chunks.
    pub number: u32,
}

/// Some bytes of a message that is not whole yet. With the entry's header, they fill half a page.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Chunk(pub [u64; Self::BYTES as usize / 8]);

impl Chunk {
    pub const BYTES: u32 = 1984;
}

layout!(DnsConfig = 24, DnsPacket = 60, DnsClient = 3888, DnsStreams = 4032);
layout!(ChunkKey = 12, Chunk = 1984);
