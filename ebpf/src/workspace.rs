//! The DNS program's working state. Each step of a loop is a global function that finds its state here, so
//! the verifier checks it once.

use podlane_abi::{Addr6, Chunk, DnsConfig, DnsPacket, Grant, HostName, Lookup, NameDigest};

/// How many CNAME records of an answer count.
pub const ALIASES: usize = 16;
/// A name has at most 127 labels, and no more words than that.
pub const WORDS: usize = 128;
/// A message's buffer is made of chunks of so many words.
pub const CHUNK_WORDS: usize = Chunk::BYTES as usize / 8;
/// So many hold the longest message wherever it begins in the first, and what a read at its end takes.
pub const CHUNKS: usize = 35;

/// It starts as zeros, and then holds whatever the last packet has left.
#[repr(C)]
pub struct Workspace {
    pub packet: DnsPacket,
    pub now: u32,
    /// How many more messages of the packet's stream may be read.
    pub messages_left: u32,
    pub config: DnsConfig,
    pub search: StreamSearch,
    pub reader: Reader,
    pub answer: Answer,
    pub name: Name,
    /// It comes last, because an instruction reaches only 32 KiB from a pointer.
    pub message: Message,
}

/// The search for the packet's stream among the pod's.
pub struct StreamSearch {
    pub id: u32,
    /// The stream's place, or else that of the one that has been idle longest.
    pub place: u32,
    pub used_at: u32,
    /// The positions of the packet's bytes that are still to be stored.
    pub from: u32,
    pub to: u32,
}

#[repr(C)]
pub struct Message {
    /// Where it begins in the buffer.
    pub base: u32,
    pub length: u32,
    pub buffer: [[u64; CHUNK_WORDS]; CHUNKS],
}

/// What has been read of a message.
pub struct Reader {
    /// Where the next record begins.
    pub cursor: u32,
    /// How many records the message has in all, and in its answer section.
    pub records: u32,
    pub answers: u32,
    /// The header's third and fourth byte.
    pub flags: u16,
    /// The name in the question.
    pub asked: NameDigest,
    /// The message's id, and the question's type and class.
    pub details: u64,
    /// The record that was read last.
    pub record: Record,
    /// The last owner that was written as only a pointer, and that pointer. Most records repeat it.
    pub last_owner: NameDigest,
    pub last_pointer: u16,
}

pub struct Record {
    pub owner: NameDigest,
    /// Its type, or 0 if it is of another class than the Internet's.
    pub kind: u16,
    pub ttl: u32,
    /// Where its data begin.
    pub data: u32,
}

/// The name that was read last.
#[repr(C)]
pub struct Name {
    /// As `podlane_abi::words_of` gives them.
    pub words: [u64; WORDS],
    /// The digest of the words from each one on.
    pub digests: [NameDigest; WORDS],
    pub begins_label: [bool; WORDS],
    pub word_count: u32,
    /// The offset after it in the message, or 0 until that is known.
    pub end: u32,
    /// Where its next part is.
    pub at: u32,
    /// Where the present run of labels has begun. A pointer must lead before that, so none can loop.
    pub run_start: u32,
    /// The present run must end before this offset.
    pub limit: u32,
    pub length: u32,
    pub budget: u32,
    pub is_whole: bool,
}

#[repr(C)]
pub struct Answer {
    pub aliases: [Alias; ALIASES],
    /// What each of its addresses is granted for, in the order of their priorities. They have no expiry yet.
    pub grants: [Grant; Lookup::GRANTS],
    pub host: HostName,
    /// The address that is being opened.
    pub address: Addr6,
    /// The last name so far of the chain of aliases that begins with the question.
    pub target: Alias,
    pub alias_count: u32,
    pub grant_count: u32,
    /// How many records of the answer section are still to be opened.
    pub records_left: u32,
    pub has_addresses: bool,
    pub is_chain_whole: bool,
    /// One of its addresses could not be stored.
    pub has_lost_address: bool,
}

#[derive(Clone, Copy)]
pub struct Alias {
    pub owner: NameDigest,
    /// Where the name that it leads to is written.
    pub offset: u32,
    pub ttl: u32,
}
