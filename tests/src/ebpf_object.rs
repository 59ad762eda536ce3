//! The eBPF objects in the agent's binary. Tests read them from there, to test what is shipped.

use std::fs;
use std::ops::Range;

use anyhow::{Context, Result};
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection};
use podlane_lab::Family;

use crate::bin_dir;

/// The bytes of an ELF file that one of its sections takes.
pub fn section_in(elf: &[u8], name: &str) -> Result<Range<usize>> {
    let file = ElfFile64::<Endianness>::parse(elf)?;
    let range = file.section_by_name(name).and_then(|section| section.file_range());
    let (start, length) = range.with_context(|| format!("the file has no section {name}"))?;
    Ok(start.try_into()?..(start + length).try_into()?)
}

/// The bytes of the agent's binary that a family's object takes.
pub fn object_in(binary: &[u8], family: Family) -> Result<Range<usize>> {
    section_in(binary, family.pick(".ebpf.ipv4", ".ebpf.ipv6"))
}

pub fn shipped_object(family: Family) -> Result<Vec<u8>> {
    let binary = fs::read(bin_dir()?.join("podlane"))?;
    Ok(binary[object_in(&binary, family)?].to_vec())
}
