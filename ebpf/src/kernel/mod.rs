//! Safe wrappers around the kernel's helpers.
#![allow(unsafe_code)]

mod skb;
mod verifier;

use aya_ebpf::helpers;

pub use self::{
    skb::{Hop, Plain, Skb, Verdict},
    verifier::{below, index, repeat, repeat_while},
};

/// Seconds of the monotonic clock.
pub fn now() -> u32 {
    // SAFETY: the helper takes nothing.
    podlane_abi::second(unsafe { helpers::bpf_ktime_get_coarse_ns() })
}

pub fn cpu() -> u32 {
    // SAFETY: the helper takes nothing.
    unsafe { helpers::bpf_get_smp_processor_id() }
}

pub fn random() -> u32 {
    // SAFETY: the helper takes nothing.
    unsafe { helpers::bpf_get_prandom_u32() }
}
