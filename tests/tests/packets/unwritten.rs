//! No program reads a byte of its stack that it may not have written.
//!
//! The compiler emits such reads for values that it knows to be unused, such as the content of a
//! `None`. Later verifiers allow them, and so do the last releases of Linux 6.1. Earlier ones refuse
//! the program, and no package of those may be at hand to show it.

use std::collections::{BTreeMap, BTreeSet};

use aya_obj::generated::bpf_insn;

use crate::bytecode::{ADD_64, CALL, FRAME_POINTER, LOAD_64, MOVE_64, functions_of};
use crate::node::program_names;

const JUMP: u8 = 0x05;
const EXIT: u8 = 0x95;

/// Offsets from the frame pointer.
type Bytes = BTreeSet<i32>;

/// The bytes that a load or a store touches.
fn touched(instruction: bpf_insn) -> Bytes {
    let size = [4, 2, 1, 8][usize::from(instruction.code >> 3 & 3)];
    (0..size).map(|byte| i32::from(instruction.off) + byte).collect()
}

/// What the first of these instructions writes. One that takes an address on the stack counts as
/// writing everything above it, since pointers are not followed.
fn written(instructions: &[bpf_insn]) -> Bytes {
    let first = instructions[0];
    if matches!(first.code & 7, 2 | 3) && first.dst_reg() == FRAME_POINTER {
        return touched(first);
    }
    if first.code != MOVE_64 || first.src_reg() != FRAME_POINTER {
        return Bytes::new();
    }
    let addition =
        instructions.iter().find(|it| it.code == ADD_64 && it.dst_reg() == first.dst_reg());
    addition.map_or(0..0, |addition| addition.imm..0).collect()
}

fn successors(at: usize, instruction: bpf_insn) -> Vec<usize> {
    let target = || (at + 1).strict_add_signed(instruction.off.into());
    match (instruction.code, instruction.code & 7) {
        (EXIT, _) => Vec::new(),
        (JUMP, _) => vec![target()],
        (LOAD_64, _) => vec![at + 2],
        (code, 5 | 6) if code != CALL => vec![at + 1, target()],
        _ => vec![at + 1],
    }
}

/// The loads that some path reaches without having written their bytes.
fn unwritten_reads(function: &[bpf_insn]) -> BTreeSet<usize> {
    // What every path to each instruction has written.
    let mut before = BTreeMap::from([(0, Bytes::new())]);
    let mut pending = BTreeSet::from([0]);
    while let Some(at) = pending.pop_first() {
        let after = &before[&at] | &written(&function[at..]);
        for next in successors(at, function[at]) {
            let common = before.get(&next).map_or(after.clone(), |known| known & &after);
            if before.insert(next, common.clone()) != Some(common) {
                pending.insert(next);
            }
        }
    }
    let is_unwritten = |(at, bytes): &(usize, Bytes)| {
        let load = function[*at];
        load.code & 7 == 1 && load.src_reg() == FRAME_POINTER && !touched(load).is_subset(bytes)
    };
    before.into_iter().filter(is_unwritten).map(|(at, _)| at).collect()
}

#[test]
fn no_program_reads_stack_that_it_has_not_written() {
    for name in program_names() {
        for (start, function) in functions_of(&name) {
            let reads = unwritten_reads(&function);
            assert!(reads.is_empty(), "{name}, function at {start}: {reads:?}");
        }
    }
}
