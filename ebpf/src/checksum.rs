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

    #[inline(always)]
    pub fn replace_address<A: Address>(&mut self, old: A, new: A) {
        for (old, new) in old.words().zip(new.words()) {
            self.0 += (!old >> 16) + (!old & 0xffff) + (new >> 16) + (new & 0xffff);
        }
    }

    #[inline(always)]
    pub fn replace_addresses<A: Address>(&mut self, old: &Tuple<A>, new: &Tuple<A>) {
        self.replace_address(old.src, new.src);
        self.replace_address(old.dst, new.dst);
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
