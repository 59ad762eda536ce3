//! A copy of one DNS message, and the reading of its header, question and records (RFC 1035, section 4).
#![allow(unsafe_code)]

use podlane_abi::DnsPacket;

use super::name;
use crate::{
    family::global,
    kernel::{Skb, index},
    workspace::{CHUNK_WORDS, CHUNKS, Message, Reader, Workspace},
};

pub const HEADER: u32 = 12;
pub const A: u16 = 1;
pub const CNAME: u16 = 5;
pub const AAAA: u16 = 28;
const INTERNET: u16 = 1;

const LONGEST: usize = 1 << 16;
/// A stream's message begins within so many bytes of the buffer's start.
const LEAD: usize = 1 << 11;

impl Message {
    #[inline(always)]
    fn bytes(&mut self) -> &mut [u8; CHUNKS * CHUNK_WORDS * 8] {
        // SAFETY: the sizes are equal, and any bytes make words.
        unsafe { &mut *(&raw mut self.buffer).cast() }
    }

    /// The bytes at an offset in the message. Beyond its length they are whatever the buffer holds.
    #[inline(always)]
    pub fn read<const SIZE: usize>(&mut self, offset: u32) -> [u8; SIZE] {
        let place = index::<LEAD>(self.base) + index::<LONGEST>(offset);
        self.bytes()[place..].first_chunk().copied().unwrap_or([0; SIZE])
    }

    #[inline(always)]
    pub fn read_u16(&mut self, offset: u32) -> u16 {
        u16::from_be_bytes(self.read(offset))
    }

    /// Copies from the packet to a place near the buffer's start.
    #[inline(always)]
    pub fn load(&mut self, skb: &Skb, from: u32, to: u32, length: u32) -> bool {
        let room = self.bytes()[index::<LEAD>(to)..].first_chunk_mut::<LONGEST>();
        room.is_some_and(|room| skb.load_into(from, room, length))
    }

    #[inline(always)]
    pub fn load_datagram(&mut self, skb: &Skb, packet: &DnsPacket) {
        let is_loaded = self.load(skb, packet.start, 0, packet.length);
        (self.base, self.length) = (0, if is_loaded { packet.length } else { 0 });
    }

    #[inline(always)]
    pub fn chunk(&mut self, number: u32) -> Option<&mut [u64; CHUNK_WORDS]> {
        self.buffer.get_mut(index::<64>(number))
    }
}

impl Reader {
    pub fn is_response(&self) -> bool {
        self.flags & 0x8000 != 0
    }

    pub fn is_error(&self) -> bool {
        self.flags & 0x000f != 0
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Head {
    /// It is of a standard query with one question, as every look-up is.
    Lookup,
    Other,
    Malformed,
}

global! {
    /// Reads the header and the question, and leaves the cursor after them.
    pub fn read_head(work: &mut Workspace) -> Head, else Head::Malformed, {
        const OPCODE: u16 = 0x7800;
        let Workspace { message, reader, .. } = work;
        if message.length < HEADER {
            return Head::Malformed;
        }
        reader.flags = message.read_u16(2);
        if reader.flags & OPCODE != 0 || message.read_u16(4) != 1 {
            return Head::Other;
        }
        reader.answers = message.read_u16(6).into();
        reader.records = reader.answers + u32::from(message.read_u16(8)) + u32::from(message.read_u16(10));
        reader.last_pointer = 0;
        work.name.renew_budget();
        if !name::read(work, HEADER) || work.name.end + 4 > work.message.length {
            return Head::Malformed;
        }
        let Workspace { message, reader, name, .. } = work;
        let type_and_class = u32::from_ne_bytes(message.read(name.end));
        reader.details = u64::from(type_and_class) << 16 | u64::from(message.read_u16(0));
        (reader.asked, reader.cursor) = (name.digest(), name.end + 4);
        Head::Lookup
    }
}

global! {
    /// Reads the record at the cursor, and moves on. After a CNAME, `work.name` is its target. Returns
    /// false if the record is malformed.
    pub fn read_record(work: &mut Workspace) -> bool, else false, {
        let Some(fields) = read_owner(work) else { return false };
        let Workspace { message, reader, .. } = work;
        let (kind, data, length) = (message.read_u16(fields), fields + 10, message.read_u16(fields + 8));
        let ttl = i32::from_be_bytes(message.read(fields + 4));
        reader.cursor = data + u32::from(length);
        reader.record.kind = if message.read_u16(fields + 2) == INTERNET { kind } else { 0 };
        // RFC 2181, section 8: a TTL with its top bit set counts as 0.
        (reader.record.ttl, reader.record.data) = (ttl.max(0).cast_unsigned(), data);
        reader.cursor <= message.length
            && match kind {
                A => length == 4,
                AAAA => length == 16,
                CNAME => name::read(work, data) && work.name.end == work.reader.cursor,
                _ => true,
            }
    }
}

/// Returns where the record's fixed fields begin.
#[inline(always)]
fn read_owner(work: &mut Workspace) -> Option<u32> {
    let start = work.reader.cursor;
    let first = work.message.read_u16(start);
    let is_pointer = first >= name::POINTER;
    if is_pointer && first == work.reader.last_pointer {
        work.reader.record.owner = work.reader.last_owner;
        return Some(start + 2);
    }
    name::read(work, start).then_some(())?;
    work.reader.record.owner = work.name.digest();
    if is_pointer {
        (work.reader.last_pointer, work.reader.last_owner) = (first, work.name.digest());
    }
    Some(work.name.end)
}
