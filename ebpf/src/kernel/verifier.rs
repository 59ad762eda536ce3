//! Bounds and loops, in the forms that the verifier can follow.

use core::{arch::asm, ffi::c_void, ops::ControlFlow};

use aya_ebpf::helpers;

/// `number`, of which the compiler then knows nothing. It cannot leave out a check on the result,
/// or make it on a copy, so the verifier sees the check too.
#[inline(always)]
fn opaque(mut number: u64) -> u64 {
    // SAFETY: the instruction does nothing.
    unsafe { asm!("{0} = {0}", inout(reg) number, options(nomem, nostack)) };
    number
}

/// `number` modulo `SIZE`, which is a power of two, in a form in which the verifier sees that bound.
#[inline(always)]
#[allow(clippy::cast_possible_truncation, reason = "it is less than `SIZE`")]
pub fn index<const SIZE: usize>(number: u32) -> usize {
    const { assert!(SIZE.is_power_of_two()) };
    opaque(number.into()) as usize % SIZE
}

/// `length`, if it is from 1 to `SIZE`, in a form in which the verifier sees that too.
#[inline(always)]
#[allow(clippy::cast_possible_truncation, reason = "it is at most `SIZE`")]
pub(super) fn bounded<const SIZE: usize>(length: u32) -> Option<u32> {
    let last = opaque(u64::from(length).wrapping_sub(1));
    (last < SIZE as u64).then(|| (opaque(last) + 1) as u32)
}

/// `number`, if it is less than `SIZE`, in a form in which the verifier sees that too.
#[inline(always)]
#[allow(clippy::cast_possible_truncation, reason = "it is less than `SIZE`")]
pub fn below<const SIZE: usize>(number: u64) -> Option<usize> {
    let number = opaque(number);
    (number < SIZE as u64).then(|| opaque(number) as usize)
}

/// Calls `step` with 0, 1, 2 and so on until it breaks, at most `limit` times. The verifier checks
/// the body once, where it would walk through every round of a plain loop.
#[inline(always)]
pub fn repeat<F: FnMut(u32) -> ControlFlow<()>>(limit: u32, mut step: F) {
    extern "C" fn round<F: FnMut(u32) -> ControlFlow<()>>(index: u32, step: &mut F) -> u64 {
        // The verifier wants 0 or 1, and does not know that of a `bool` from a global function.
        opaque(step(index).is_break().into()) & 1
    }
    // SAFETY: the kernel calls `round` with the pointer to `step`, and only during this call.
    unsafe { helpers::bpf_loop(limit, round::<F> as *mut c_void, (&raw mut step).cast(), 0) };
}

/// As [`repeat`], for as long as `step` returns true.
#[inline(always)]
pub fn repeat_while(limit: u32, mut step: impl FnMut(u32) -> bool) {
    repeat(
        limit,
        move |round| if step(round) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) },
    );
}
