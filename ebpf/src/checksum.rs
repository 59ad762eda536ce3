//! Updates an Internet checksum for changes to the data under it (RFC 1624).

use podlane_abi::{Address, Tuple};

/// Collects the changes. The sum is the same in either byte order, so words are taken as they lie
/// in the packet.
#[derive(Clone, Copy, Default)]
pub struct Checksum(u32);

impl Checksum {
    #[inline(always)]
    pub fn replace(&mut self, old: u16, new: u16) {
        self.0 += u32::from(!old) + u32::from(new);
    }

    /// The changes that turn the addresses of one tuple into those of another.
    #[inline(always)]
    pub fn of_addresses<A: Address>(old: &Tuple<A>, new: &Tuple<A>) -> Self {
        let halves = |word: u32| (word >> 16) + (word & 0xffff);
        let change = |old: A, new: A| -> u32 {
            old.words().zip(new.words()).map(|(old, new)| halves(!old) + halves(new)).sum()
        };
        Self(change(old.src, new.src) + change(old.dst, new.dst))
    }

    #[inline(always)]
    pub fn add(&mut self, other: Self) {
        self.0 += other.0;
    }

    /// What the changes add to the sum of the data.
    #[inline(always)]
    pub fn difference(self) -> u32 {
        self.0
    }

    /// The checksum after the changes.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "the carries have been folded in")]
    pub fn apply(self, checksum: u16) -> u16 {
        let sum = self.0 + u32::from(!checksum);
        let sum = (sum >> 16) + (sum & 0xffff);
        !((sum + (sum >> 16)) as u16)
    }
}
