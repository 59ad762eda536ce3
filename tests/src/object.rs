//! The eBPF object inside the agent's binary.

use anyhow::{Context, Result};

/// Returns where the object begins in `binary`. Tests read it from there, to test what is shipped.
pub fn object_offset(binary: &[u8]) -> Result<usize> {
    // A little-endian, 64-bit, relocatable ELF file for machine 247.
    const HEADER: &[u8; 20] = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x01\0\xf7\0";
    let mut aligned = (0..binary.len()).step_by(8);
    aligned.find(|&at| binary[at..].starts_with(HEADER)).context("the agent holds no eBPF object")
}
