//! What the programs cost the verifier, against budgets that leave room for more features.

use aya::programs::SchedClassifier;
use aya::{EbpfLoader, VerifierLogLevel};
use aya_obj::generated::bpf_insn;

use crate::bytecode::{ADD_64, FRAME_POINTER, Functions, MOVE_64, callee, functions_of};
use crate::node::{object_bytes, program_names};

/// The kernel allows 512 bytes.
const STACK_BYTES: u32 = 384;
/// Linux 6.1 allows no more.
const FRAMES: usize = 8;
/// The kernel allows 64.
const MAPS: usize = 44;
/// The kernel allows a million.
const VERIFIED_INSTRUCTIONS: u32 = 500_000;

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
fn deepest_chain(functions: &Functions, start: usize) -> Vec<u32> {
    let function = &functions[&start];
    let callees = (start..).zip(function).filter_map(|(index, &call)| callee(index, call));
    let chains = callees.map(|callee| deepest_chain(functions, callee));
    let mut chain = chains.max_by_key(|chain| chain.iter().sum::<u32>()).unwrap_or_default();
    chain.insert(0, frame_size(function).max(1).next_multiple_of(32));
    chain
}

/// How many frames the longest chain of calls from the function at `start` has.
fn depth(functions: &Functions, start: usize) -> usize {
    let calls = (start..).zip(&functions[&start]);
    let callees = calls.filter_map(|(index, &call)| callee(index, call));
    1 + callees.map(|callee| depth(functions, callee)).max().unwrap_or(0)
}

#[test]
fn every_program_leaves_room_on_the_stack_and_in_the_verifier() {
    let bytes = object_bytes().unwrap();
    let mut loader = EbpfLoader::new();
    let mut object =
        loader.btf(None).verifier_log_level(VerifierLogLevel::DEBUG).load(&bytes).unwrap();
    let costs = program_names().map(|name| {
        let functions = functions_of(&name);
        let (frames, depth) = (deepest_chain(&functions, 0), depth(&functions, 0));
        assert!(depth <= FRAMES, "{name} nests {depth} calls");
        let program: &mut SchedClassifier = object.program_mut(&name).unwrap().try_into().unwrap();
        program.load().unwrap();
        let verified = program.info().unwrap().verified_instruction_count().unwrap();
        let maps = program.info().unwrap().map_ids().unwrap().unwrap().len();
        assert!(maps <= MAPS, "{name} uses {maps} maps");
        let stack: u32 = frames.iter().sum();
        println!("{name}: {maps} maps, {stack} bytes of stack {frames:?}, {verified} instructions verified");
        (stack, verified)
    });
    for (stack, verified) in costs.collect::<Vec<_>>() {
        assert!(stack <= STACK_BYTES, "{stack} bytes of stack");
        assert!(verified <= VERIFIED_INSTRUCTIONS, "{verified} instructions verified");
    }
}
