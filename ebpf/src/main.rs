//! podlane's tc programs.
//!
//! All hooks run the same [`pipeline`]. They differ in the side that their packets come from. One more
//! program reads [`dns`] messages, and is attached nowhere.
//!
//! The crate is built once for each IP family. The programs for IPv4 are attached to the links, and hand
//! an IPv6 packet to the program that the feature `ipv6` builds. IPv6's keys are three times as long,
//! so those programs call some functions that IPv4's inline, to keep their frames small.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![allow(internal_features, reason = "`core::sync::atomic` cannot add on this target")]
// Inlining decides what the verifier sees and how much of the 512-byte stack is used.
#![allow(clippy::inline_always)]
#![allow(clippy::needless_pass_by_value, reason = "`classifier` dictates the signatures")]
#![cfg_attr(not(feature = "ipv6"), allow(dead_code, reason = "only IPv6 uses some helpers"))]
#![cfg_attr(feature = "ipv6", allow(dead_code, reason = "only IPv4 uses some helpers"))]

mod admit;
mod audit;
mod branch;
mod branch_ingress;
mod checksum;
mod crossing;
mod deliver;
mod denial;
mod dns;
mod exchange;
mod family;
mod flow;
mod fragment;
mod icmp;
mod ip;
#[cfg(not(feature = "ipv6"))]
mod ipv4;
#[cfg(feature = "ipv6")]
mod ipv6;
mod kernel;
mod local_ends;
mod maps;
mod mss;
mod names;
mod network;
mod observe;
mod origin;
mod packet;
mod parties;
mod pipeline;
mod policy;
mod ports;
mod quota;
mod remote;
mod rewrite;
mod route;
mod routing;
mod rules;
mod service;
mod shared;
mod table;
mod track;
mod traffic;
mod workspace;

use aya_ebpf::{macros::classifier, programs::TcContext};
use podlane_abi::Hook;

macro_rules! programs {
    ($($ipv4:ident, $ipv6:ident: $hook:expr;)+) => {$(
        #[cfg(not(feature = "ipv6"))]
        programs!(@one $ipv4, $hook);
        #[cfg(feature = "ipv6")]
        programs!(@one $ipv6, $hook);
    )+};
    (@one $name:ident, $hook:expr) => {
        #[classifier]
        #[allow(unsafe_code)]
        fn $name(context: TcContext) -> i32 {
            // SAFETY: the kernel has passed this context to the program of this hook.
            unsafe { pipeline::run::<maps::Own>(&mut kernel::Skb::new(context.skb.skb), $hook).0 }
        }
    };
}

programs! {
    podlane_from_pod, podlane_from_pod6: Hook::FROM_POD;
    podlane_to_pod, podlane_to_pod6: Hook::TO_POD;
    podlane_from_eni, podlane_from_eni6: Hook::FROM_ENI;
    podlane_to_eni, podlane_to_eni6: Hook::TO_ENI;
    podlane_loopback, podlane_loopback6: Hook::LOOPBACK;
    podlane_from_link, podlane_from_link6: Hook::FROM_LINK;
    podlane_to_link, podlane_to_link6: Hook::TO_LINK;
}

#[classifier]
#[allow(unsafe_code)]
fn podlane_dns(context: TcContext) -> i32 {
    // SAFETY: the kernel has passed this context to the program.
    dns::run(&mut unsafe { kernel::Skb::new(context.skb.skb) }).0
}

#[allow(unsafe_code)]
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier rejects a program that can reach this loop, so no program can panic.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
