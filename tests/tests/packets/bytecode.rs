//! The programs as instructions, for tests that read them.

use std::collections::BTreeMap;

use aya_obj::generated::bpf_insn;

use crate::node::object_bytes;

pub const CALL: u8 = 0x85;
pub const LOAD_64: u8 = 0x18;
pub const ADD_64: u8 = 0x07;
pub const MOVE_64: u8 = 0xbf;
pub const FRAME_POINTER: u8 = 10;

/// A program's functions, by the index of their first instruction.
pub type Functions = BTreeMap<usize, Vec<bpf_insn>>;

/// The function that the instruction at `index` calls, or passes to a helper as a callback.
pub fn callee(index: usize, instruction: bpf_insn) -> Option<usize> {
    let is_local = matches!((instruction.code, instruction.src_reg()), (CALL, 1) | (LOAD_64, 4));
    is_local.then(|| (index + 1).checked_add_signed(instruction.imm as isize))?
}

pub fn functions_of(name: &str) -> Functions {
    let mut linked = aya_obj::Object::parse(&object_bytes().unwrap()).unwrap();
    let sections = linked.functions.keys().map(|&(section, _)| section).collect();
    linked.relocate_calls(&sections).unwrap();
    let key = linked.programs[name].function_key();
    let program = &linked.functions[&key].instructions;
    let mut starts: Vec<_> =
        (0..).zip(program).filter_map(|(at, &call)| callee(at, call)).collect();
    starts.extend([0, program.len()]);
    starts.sort_unstable();
    starts.dedup();
    starts.windows(2).map(|ends| (ends[0], program[ends[0]..ends[1]].to_vec())).collect()
}
