//! The eBPF objects inside the agent's binary. Tests read them from there, to test what is shipped.

use anyhow::{Context, Result};
use podlane_abi::CalledProgram;
use podlane_lab::Family;

/// Returns where the object for IPv4 begins in `binary`.
pub fn object_offset(binary: &[u8]) -> Result<usize> {
    object_offset_for(Family::V4, binary)
}

/// Returns where the object for a family begins in `binary`.
pub fn object_offset_for(family: Family, binary: &[u8]) -> Result<usize> {
    // A little-endian, 64-bit, relocatable ELF file for machine 247.
    const HEADER: &[u8; 20] = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x01\0\xf7\0";
    let program = family.pick(CalledProgram::IPV4_PIPELINE, CalledProgram::IPV6_PIPELINE).name;
    let is_meant = |&at: &usize| {
        binary[at..].starts_with(HEADER)
            && aya_obj::Object::parse(&binary[at..])
                .is_ok_and(|it| it.programs.contains_key(program))
    };
    (0..binary.len()).step_by(8).find(is_meant).context("the agent holds no such eBPF object")
}
