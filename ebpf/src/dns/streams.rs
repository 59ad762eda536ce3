//! Puts together the messages of TCP connections, and fragmented datagrams.
//!
//! A connection is followed from its SYN. Guessing where a message begins would let a record's data pass
//! for an answer. Bytes wait in chunks until their message is whole, while the packets go on at once.

use podlane_abi::{
    AnswerOutcome, Carrier, Chunk, ChunkKey, DNS_PORT, DnsClient, DnsStream, DnsStreams, NameDigest,
};

use super::{client, count, queries};
use crate::{
    family::global,
    kernel::{self, index},
    maps::{DNS_CHUNKS, DNS_STREAMS},
    packet::tcp,
    workspace::{StreamSearch, Workspace},
};

/// A pod's chunks hold two of the longest messages.
const MOST_CHUNKS: u32 = 80;
/// For how many seconds the rest of a message is waited for.
const PATIENCE: u32 = 10;
/// After so many seconds, a fragment is taken to be of another datagram with the same id.
const DATAGRAM_LIFETIME: u32 = 3;
#[allow(clippy::cast_possible_truncation, reason = "there are 112")]
const PLACES: u32 = (size_of::<DnsStreams>() / size_of::<DnsStream>()) as u32;

#[inline(always)]
fn stream_at(work: &Workspace, place: u32) -> Option<&'static mut DnsStream> {
    client::value(&DNS_STREAMS, work.packet.pod)?.0.get_mut(index::<128>(place))
}

/// The position after the last byte that has arrived.
#[inline(always)]
fn furthest(stream: &DnsStream) -> u32 {
    stream.end.max(stream.ahead[0][1]).max(stream.ahead[1][1])
}

global! {
    /// Stores the bytes of a segment or a fragment. Returns whether it is part of a stream that is followed.
    pub fn receive_part([skb], work: &mut Workspace, client: &mut DnsClient) -> bool, else false, {
        if !find_stream(work, client) {
            return false;
        }
        let Some(stream) = stream_at(work, work.search.place) else { return false };
        stream.used_at = work.now;
        let (from, length) = (work.packet.position.wrapping_sub(stream.origin), work.packet.length);
        let (from, to) = (from.max(stream.end), from.saturating_add(length));
        // Nothing is lost if a segment is far out of the window, since the pod ignores it too.
        if from >= to || to - stream.start > MOST_CHUNKS * Chunk::BYTES || !note_range(stream, &[from, to]) {
            return true;
        }
        (work.search.from, work.search.to) = (from, to);
        kernel::repeat_while(MOST_CHUNKS, |_| store_piece(skb, work, client));
        let is_stored = work.search.from == work.search.to;
        if !is_stored {
            count(work, AnswerOutcome::LOST);
            release(work, client, &{ work.search.place });
        }
        is_stored
    }
}

global! {
    /// Sets `work.search.place`. A SYN or a fragment begins a stream if it has none.
    fn find_stream(work: &mut Workspace, client: &mut DnsClient) -> bool, else false, {
        let packet = work.packet;
        let (is_fragment, is_syn) = (packet.carrier == Carrier::FRAGMENT, packet.tcp_flags & tcp::SYN != 0);
        let number = if is_fragment { packet.datagram_id } else { packet.client_port };
        let detail = u64::from(number) << 16 | u64::from(packet.carrier.0) << 8 | u64::from(packet.is_answer);
        let id = (queries::digest_with_server(work, detail, NameDigest::ROOT) >> 32) as u32 | 1;
        if (is_fragment || is_syn) && DNS_STREAMS.get_ptr(packet.pod).is_none() {
            client::add(&DNS_STREAMS, packet.pod);
        }
        work.search = StreamSearch { id, place: 0, used_at: u32::MAX, from: 0, to: 0 };
        kernel::repeat_while(PLACES, |place| look_at_stream(work, client, &place));
        let origin = if is_fragment { 0 } else { work.packet.position };
        let is_known = stream_at(work, work.search.place).is_some_and(|stream| {
            let is_outdated = if is_fragment { work.now > stream.used_at + DATAGRAM_LIFETIME } else { is_syn && stream.origin != origin };
            stream.id == id && !is_outdated
        });
        if is_known {
            return true;
        }
        if !is_fragment && !is_syn {
            if work.packet.length != 0 {
                count(work, AnswerOutcome::LOST);
            }
            return false;
        }
        release(work, client, &{ work.search.place });
        stream_at(work, work.search.place).map(|stream| (stream.id, stream.origin) = (id, origin)).is_some()
    }
}

global! {
    /// Takes one stream into the search, and gives up its message if that is overdue. Returns whether the
    /// search goes on.
    fn look_at_stream(work: &mut Workspace, client: &mut DnsClient, place: &u32) -> bool, else false, {
        let Some(stream) = stream_at(work, *place) else { return false };
        let (id, used_at) = (stream.id, stream.used_at);
        if id != work.search.id && furthest(stream) > stream.start && work.now > used_at + PATIENCE {
            release(work, client, place);
        }
        if id == work.search.id || used_at < work.search.used_at {
            (work.search.place, work.search.used_at) = (*place, used_at);
        }
        id != work.search.id
    }
}

global! {
    /// Notes that the bytes of a range have arrived. Returns false if the stream has too many gaps.
    fn note_range(stream: &mut DnsStream, range: &[u32; 2]) -> bool, else false, {
        let [mut from, mut to] = *range;
        for other in &mut stream.ahead {
            if other[1] != 0 && other[0] <= to && from <= other[1] {
                (from, to, *other) = (from.min(other[0]), to.max(other[1]), [0; 2]);
            }
        }
        if from <= stream.end {
            stream.end = to;
            return true;
        }
        stream.ahead.iter_mut().find(|other| other[1] == 0).map(|free| *free = [from, to]).is_some()
    }
}

global! {
    /// Stores as many of the packet's bytes as belong in one chunk. Returns whether there are more.
    fn store_piece([skb], work: &mut Workspace, client: &mut DnsClient) -> bool, else false, {
        let StreamSearch { id, from, to, .. } = work.search;
        let key = ChunkKey { pod: work.packet.pod, stream: id, number: from / Chunk::BYTES };
        if DNS_CHUNKS.get_ptr(key).is_none() && client.chunks < MOST_CHUNKS && client::add(&DNS_CHUNKS, key) {
            client.chunks += 1;
        }
        let Some(chunk) = client::value(&DNS_CHUNKS, key) else { return false };
        let offset = from % Chunk::BYTES;
        let length = (to - from).min(Chunk::BYTES - offset);
        let source = work.packet.start + work.packet.length - (to - from);
        // The verifier allows a copy to any offset and of any length only into a much larger buffer.
        let Some(copy) = work.message.chunk(0) else { return false };
        client::copy_words(&chunk.0, copy);
        if !work.message.load(skb, source, offset, length) {
            return false;
        }
        let Some(copy) = work.message.chunk(0) else { return false };
        client::copy_words(copy, &mut chunk.0);
        work.search.from += length;
        work.search.from < work.search.to
    }
}

global! {
    /// Moves the stream's next message into the workspace. Returns false unless all of it has arrived.
    pub fn take_message(work: &mut Workspace, client: &mut DnsClient) -> bool, else false, {
        let is_fragment = work.packet.carrier == Carrier::FRAGMENT;
        let header = if is_fragment { 8 } else { 2 };
        if !load_bytes(work, &header) {
            return false;
        }
        // UDP counts its header in its length, and TCP's prefix does not count itself.
        let whole = if is_fragment { work.message.read_u16(4).into() } else { header + u32::from(work.message.read_u16(0)) };
        if is_fragment {
            work.packet.client_port = work.message.read_u16(2);
            if work.message.read_u16(0) != DNS_PORT || whole < header {
                release(work, client, &{ work.search.place });
                return false;
            }
        }
        if !load_bytes(work, &whole) {
            return false;
        }
        (work.message.base, work.message.length) = (work.message.base + header, whole - header);
        let Some(stream) = stream_at(work, work.search.place) else { return false };
        let (start, next) = (stream.start, stream.start + whole);
        let is_last = furthest(stream) == next;
        stream.start = next;
        let end = if is_last { next.div_ceil(Chunk::BYTES) } else { next / Chunk::BYTES };
        discard(work, client, work.search.id, start / Chunk::BYTES, end);
        if is_fragment {
            release(work, client, &{ work.search.place });
        }
        true
    }
}

global! {
    /// Copies so many of the stream's next bytes into the workspace. Returns false unless they have arrived.
    fn load_bytes(work: &mut Workspace, length: &u32) -> bool, else false, {
        let Some(&mut DnsStream { start, end, .. }) = stream_at(work, work.search.place) else { return false };
        if end - start < *length {
            return false;
        }
        work.message.base = start % Chunk::BYTES;
        let first = start / Chunk::BYTES;
        let mut is_whole = true;
        kernel::repeat_while((work.message.base + *length).div_ceil(Chunk::BYTES), |number| {
            is_whole = load_chunk(work, &[first, number]);
            is_whole
        });
        is_whole
    }
}

global! {
    /// `numbers` are those of the message's first chunk in the stream, and of this one in the message.
    fn load_chunk(work: &mut Workspace, numbers: &[u32; 2]) -> bool, else false, {
        let key = ChunkKey { pod: work.packet.pod, stream: work.search.id, number: numbers[0] + numbers[1] };
        let Some(chunk) = client::value(&DNS_CHUNKS, key) else { return false };
        work.message.chunk(numbers[1]).map(|copy| client::copy_words(&chunk.0, copy)).is_some()
    }
}

/// Ends the stream if its sender has, and all its bytes have arrived.
#[inline(always)]
pub fn finish_part(work: &mut Workspace, client: &mut DnsClient) {
    let (flags, place) = (work.packet.tcp_flags, work.search.place);
    let after = work.packet.position.wrapping_add(work.packet.length);
    let is_at_end = |stream: &mut DnsStream| stream.origin.wrapping_add(stream.end) == after;
    if flags & (tcp::FIN | tcp::RST) != 0 && stream_at(work, place).is_some_and(is_at_end) {
        release(work, client, &place);
    }
}

global! {
    /// Frees a stream's place and its chunks. Returns false if the pod has no streams.
    fn release(work: &mut Workspace, client: &mut DnsClient, place: &u32) -> bool, else false, {
        let Some(stream) = stream_at(work, *place) else { return false };
        let (id, start, end) = (stream.id, stream.start, furthest(stream));
        *stream = DnsStream::default();
        if end > start {
            discard(work, client, id, start / Chunk::BYTES, end.div_ceil(Chunk::BYTES));
        }
        true
    }
}

/// Deletes a stream's chunks from the number `first` up to `end`.
#[inline(always)]
fn discard(work: &Workspace, client: &mut DnsClient, stream: u32, first: u32, end: u32) {
    let pod = work.packet.pod;
    kernel::repeat_while(end.saturating_sub(first), |offset| {
        if DNS_CHUNKS.remove(ChunkKey { pod, stream, number: first + offset }).is_ok() {
            client.chunks -= 1;
        }
        true
    });
}
