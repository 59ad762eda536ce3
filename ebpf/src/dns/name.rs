//! Reads a domain name out of a message, and makes the digests of it and of its parents.

use podlane_abi::NameDigest;

use crate::{
    family::global,
    kernel::{self, index},
    workspace::{Name, WORDS, Workspace},
};

/// Two bytes from this value on are a pointer to the rest of the name.
pub const POINTER: u16 = 0xc000;
/// The labels with their lengths, and without the root's.
const LONGEST: u32 = 254;
/// The longest label with its length fills so many.
const LABEL_WORDS: u32 = 8;
/// Each label may be followed by a pointer.
const MOST_PARTS: u32 = 256;
/// How many pointers and words are read in one pass over a message. That bounds the time that one can take.
const BUDGET: u32 = 1 << 16;

impl Name {
    pub fn renew_budget(&mut self) {
        self.budget = BUDGET;
    }

    pub fn digest(&self) -> NameDigest {
        self.digests[0]
    }

    /// What a rule can have that matches this name: for word 0 the name itself, and for a word that begins
    /// a later label, the wildcard before that label.
    #[inline(always)]
    pub fn pattern(&self, word: u32) -> Option<NameDigest> {
        let word = index::<WORDS>(word);
        let digest = self.digests[word];
        self.begins_label[word].then(|| if word == 0 { digest } else { digest.subdomains() })
    }
}

/// Reads the name at an offset into `work.name`. Returns false if it is malformed.
#[inline(always)]
pub fn read(work: &mut Workspace, offset: u32) -> bool {
    let name = &mut work.name;
    (name.at, name.run_start, name.limit) = (offset, offset, work.message.length);
    (name.word_count, name.length, name.end, name.is_whole) = (0, 0, 0, false);
    kernel::repeat_while(MOST_PARTS, |_| read_part(work));
    if !work.name.is_whole {
        return false;
    }
    work.name.digests[index::<WORDS>(work.name.word_count)] = NameDigest::ROOT;
    kernel::repeat_while(work.name.word_count, |round| {
        let Workspace { name, config, .. } = work;
        let rest = name.word_count - round;
        let last = index::<WORDS>(rest.wrapping_sub(1));
        name.digests[last] =
            config.key.prepend(name.words[last], name.digests[index::<WORDS>(rest)]);
        true
    });
    true
}

global! {
    /// Reads a label, a pointer or the root. Returns whether the name goes on.
    fn read_part(work: &mut Workspace) -> bool, else false, {
        let Workspace { name, message, .. } = work;
        let start = message.read_u16(name.at);
        let size = u32::from(start >> 8);
        let words = if start >= POINTER { 1 } else { size / 8 + 1 };
        if name.at >= name.limit || name.budget < words {
            return false;
        }
        name.budget -= words;
        if size == 0 || start >= POINTER {
            let after = name.at + if size == 0 { 1 } else { 2 };
            if name.end == 0 {
                name.end = after;
            }
            name.is_whole = size == 0;
            let target = u32::from(start & !POINTER);
            let goes_on = size != 0 && after <= message.length && target < name.run_start;
            (name.limit, name.run_start, name.at) = (name.run_start, target, target);
            return goes_on;
        }
        name.length += 1 + size;
        if size > 63 || name.length > LONGEST {
            return false;
        }
        // The verifier of Linux 6.1 needs a constant bound, which `index` keeps the compiler from dropping.
        for word in 0..LABEL_WORDS {
            let is_last = index::<{ LABEL_WORDS as usize }>(word) + 1 == words as usize;
            let mut bytes = u64::from_le_bytes(message.read(name.at + 8 * word));
            if is_last {
                bytes &= u64::MAX >> (56 - size % 8 * 8);
            }
            let place = index::<WORDS>(name.word_count + word);
            (name.words[place], name.begins_label[place]) = (to_lowercase(bytes), word == 0);
            if is_last {
                break;
            }
        }
        name.word_count += words;
        name.at += 1 + size;
        true
    }
}

/// Lowers eight bytes at once, without a branch. A label's length is less than any letter.
#[inline(always)]
fn to_lowercase(bytes: u64) -> u64 {
    const EACH: u64 = 0x0101_0101_0101_0101;
    // The top bit of a byte's sum says whether its low seven bits have reached `first`.
    let from = |first: u8| (bytes & (0x7f * EACH)) + u64::from(0x80 - first) * EACH;
    let is_upper = from(b'A') & !from(b'Z' + 1) & !bytes & (0x80 * EACH);
    bytes | is_upper >> 2
}
