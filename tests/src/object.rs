//! The eBPF objects inside the agent's binary. Tests read them from there, to test what is shipped.

use anyhow::{Context, Result};
use podlane_lab::Family;

/// Returns where the object for IPv4 alone begins in `binary`.
pub fn object_offset(binary: &[u8]) -> Result<usize> {
    object_offset_for(Family::V4, binary)
}

/// The same for the smallest object that carries a family.
pub fn object_offset_for(family: Family, binary: &[u8]) -> Result<usize> {
    // A little-endian, 64-bit, relocatable ELF file for machine 247.
    const HEADER: &[u8; 20] = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x01\0\xf7\0";
    // The table of its sections comes last, so the place of that stands for its size.
    const TABLE_AT: usize = 40;
    let size = |&at: &usize| binary[at + TABLE_AT..].first_chunk().copied().map(u64::from_le_bytes);
    let objects = (0..binary.len()).step_by(8).filter(|&at| binary[at..].starts_with(HEADER));
    let found =
        if family == Family::V4 { objects.min_by_key(size) } else { objects.max_by_key(size) };
    found.context("the agent holds no eBPF object")
}
