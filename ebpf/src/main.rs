//! podlane's tc programs.
//!
//! The programs that links have attached only note their [`hook`], and call the [`pipeline`] of the packet's
//! IP family. The verifier therefore checks each pipeline once, and not for every hook. A pipeline may end
//! by calling the program that reads [`dns`] messages, or the one that adds a branch's [`vlan_tag`].
//!
//! The crate is built once for each family, and the feature `ipv6` chooses which. IPv6's keys are three
//! times as long, so its pipeline calls some functions that IPv4's inlines, to keep its frames small.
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
mod cpu_state;
mod crossing;
mod deliver;
mod denial;
mod dns;
mod exchange;
mod family;
mod flow;
mod fragment;
#[cfg(not(feature = "ipv6"))]
mod hook;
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
mod queues;
mod quota;
mod recent;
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
mod vlan_tag;
mod workspace;

use aya_ebpf::{macros::classifier, programs::TcContext};

macro_rules! programs {
    ($($name:ident: $run:expr;)+) => {$(
        #[classifier]
        #[allow(unsafe_code)]
        fn $name(context: TcContext) -> i32 {
            // SAFETY: the kernel has passed this context to the program.
            let mut skb = unsafe { kernel::Skb::new(context.skb.skb) };
            $run(&mut skb).0
        }
    )+};
}

#[cfg(not(feature = "ipv6"))]
programs! {
    podlane_from_pod: hook::enter::<{ podlane_abi::Hook::FROM_POD.0 }>;
    podlane_to_pod: hook::enter::<{ podlane_abi::Hook::TO_POD.0 }>;
    podlane_from_eni: hook::enter::<{ podlane_abi::Hook::FROM_ENI.0 }>;
    podlane_to_eni: hook::enter::<{ podlane_abi::Hook::TO_ENI.0 }>;
    podlane_loopback: hook::enter::<{ podlane_abi::Hook::LOOPBACK.0 }>;
    podlane_from_link: hook::enter::<{ podlane_abi::Hook::FROM_LINK.0 }>;
    podlane_to_link: hook::enter::<{ podlane_abi::Hook::TO_LINK.0 }>;
    podlane_ipv4: pipeline::run::<maps::Own>;
}

#[cfg(feature = "ipv6")]
programs! {
    podlane_ipv6: pipeline::run::<maps::Own>;
}

programs! {
    podlane_dns: dns::run;
    podlane_vlan_tag: vlan_tag::run;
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
