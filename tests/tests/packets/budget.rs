//! What the programs cost the verifier, against budgets that leave room for more features.

use std::collections::BTreeMap;

use aya::programs::SchedClassifier;
use aya::{EbpfLoader, VerifierLogLevel};
use aya_obj::generated::bpf_insn;
use podlane_abi::Hook;

use crate::node::{object_bytes, program_name};

/// The kernel allows 512 bytes.
const STACK_BYTES: u32 = 384;
/// The kernel allows a million.
const VERIFIED_INSTRUCTIONS: u32 = 500_000;

const CALL: u8 = 0x85;
const LOAD_64: u8 = 0x18;
const ADD_64: u8 = 0x07;
const MOVE_64: u8 = 0xbf;
const FRAME_POINTER: u8 = 10;

/// The function that the instruction at `index` calls, or passes to a helper as a callback.
fn callee(index: usize, instruction: bpf_insn) -> Option<usize> {
    let is_local = matches!((instruction.code, instruction.src_reg()), (CALL, 1) | (LOAD_64, 4));
    is_local.then(|| (index + 1).checked_add_signed(instruction.imm as isize))?
}

/// The bytes of stack that a function uses itself: the lowest offset from its frame pointer.
fn frame_size(function: &[bpf_insn]) -> u32 {
    let (mut lowest, mut copies) = (0, [false; 16]);
    for instruction in function {
        let (src, dst) = (instruction.src_reg(), instruction.dst_reg());
        let offset = match (instruction.code, instruction.code & 7) {
            (_, 1) if src == FRAME_POINTER => instruction.off.into(),
            (_, 2 | 3) if dst == FRAME_POINTER => instruction.off.into(),
            (ADD_64, _) if copies[usize::from(dst)] => instruction.imm,
            _ => 0,
        };
        lowest = lowest.min(offset);
        // Loads and arithmetic overwrite their destination. Stores and jumps do not.
        if matches!(instruction.code & 7, 0 | 1 | 4 | 7) {
            copies[usize::from(dst)] = instruction.code == MOVE_64 && src == FRAME_POINTER;
        }
    }
    lowest.unsigned_abs()
}

/// The deepest chain of calls from the function at `start`, added up as Linux 6.1 does it: each
/// frame is rounded up to 32 bytes. Returns the frames, outermost first.
fn deepest_chain(functions: &BTreeMap<usize, &[bpf_insn]>, start: usize) -> Vec<u32> {
    let function = functions[&start];
    let callees = (start..).zip(function).filter_map(|(index, &call)| callee(index, call));
    let chains = callees.map(|callee| deepest_chain(functions, callee));
    let mut chain = chains.max_by_key(|chain| chain.iter().sum::<u32>()).unwrap_or_default();
    chain.insert(0, frame_size(function).max(1).next_multiple_of(32));
    chain
}

fn stack_frames(program: &[bpf_insn]) -> Vec<u32> {
    let mut starts: Vec<_> =
        (0..).zip(program).filter_map(|(at, &call)| callee(at, call)).collect();
    starts.extend([0, program.len()]);
    starts.sort_unstable();
    starts.dedup();
    let functions = starts.windows(2).map(|ends| (ends[0], &program[ends[0]..ends[1]]));
    deepest_chain(&functions.collect(), 0)
}

#[test]
fn every_program_leaves_room_on_the_stack_and_in_the_verifier() {
    let bytes = object_bytes().unwrap();
    let mut linked = aya_obj::Object::parse(&bytes).unwrap();
    let sections = linked.functions.keys().map(|&(section, _)| section).collect();
    linked.relocate_calls(&sections).unwrap();
    let mut loader = EbpfLoader::new();
    let mut object =
        loader.btf(None).verifier_log_level(VerifierLogLevel::DEBUG).load(&bytes).unwrap();
    let costs = Hook::ALL.iter().map(|&hook| {
        let name = program_name(hook);
        let frames =
            stack_frames(&linked.functions[&linked.programs[&name].function_key()].instructions);
        let program: &mut SchedClassifier = object.program_mut(&name).unwrap().try_into().unwrap();
        program.load().unwrap();
        let verified = program.info().unwrap().verified_instruction_count().unwrap();
        let maps = program.info().unwrap().map_ids().unwrap().unwrap().len();
        assert!(maps <= 64, "{name} uses {maps} maps, and Linux 6.1 allows 64");
        let stack: u32 = frames.iter().sum();
        println!("{name}: {stack} bytes of stack {frames:?}, {verified} instructions verified");
        (stack, verified)
    });
    for (stack, verified) in costs.collect::<Vec<_>>() {
        assert!(stack <= STACK_BYTES, "{stack} bytes of stack");
        assert!(verified <= VERIFIED_INSTRUCTIONS, "{verified} instructions verified");
    }
}
