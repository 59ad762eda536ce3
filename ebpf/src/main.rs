//! podlane's tc programs.
//!
//! All five hooks run the same [`pipeline`]. They differ in the side that their packets come from.
#![no_std]
#![no_main]
// Inlining decides what the verifier sees and how much of the 512-byte stack is used.
#![allow(clippy::inline_always)]
#![allow(clippy::needless_pass_by_value, reason = "`classifier` dictates the signatures")]

mod deliver;
mod flow;
mod fragment;
mod icmp;
mod kernel;
mod maps;
mod mss;
mod observe;
mod packet;
mod pipeline;
mod rewrite;
mod route;
mod service;
mod table;
mod track;

use aya_ebpf::{macros::classifier, programs::TcContext};
use podlane_abi::Hook;

#[classifier]
fn podlane_from_pod(context: TcContext) -> i32 {
    pipeline::run(&context, Hook::FROM_POD)
}

#[classifier]
fn podlane_to_pod(context: TcContext) -> i32 {
    pipeline::run(&context, Hook::TO_POD)
}

#[classifier]
fn podlane_from_eni(context: TcContext) -> i32 {
    pipeline::run(&context, Hook::FROM_ENI)
}

#[classifier]
fn podlane_to_eni(context: TcContext) -> i32 {
    pipeline::run(&context, Hook::TO_ENI)
}

#[classifier]
fn podlane_loopback(context: TcContext) -> i32 {
    pipeline::run(&context, Hook::LOOPBACK)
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
