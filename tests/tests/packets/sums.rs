//! Some devices hand the kernel the sum of all a packet's bytes, which every change must keep right.
//! The kernel is the judge: with this flag, its test-run fails if the sum no longer fits the packet.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use podlane_abi::Frontend;
use podlane_tests::packet::*;

use crate::errors::PORT_UNREACHABLE;
use crate::mtu::mss;
use crate::node::*;

const PROG_TEST_RUN: i32 = 10;
const CHECKSUM_COMPLETE: u32 = 1 << 2;

/// The part of `bpf_attr` for a test-run. aya offers no way to set its flags.
#[derive(Default)]
#[repr(C)]
struct Request {
    program: i32,
    verdict: u32,
    sizes: [u32; 2],
    data: [u64; 2],
    repeat_and_duration: [u32; 2],
    context_sizes: [u32; 2],
    context: [u64; 2],
    flags: u32,
    rest: [u32; 3],
}

#[track_caller]
fn keeps_its_sum(node: &Node, At(hook, link): At, packet: &Packet) {
    const IFINDEX_AT: usize = 10;
    const HOOK_AT: usize = 12;
    const DROP: u32 = 2;
    let (frame, mut context) = (packet.frame(), [0; 48]);
    (context[IFINDEX_AT], context[HOOK_AT]) = (link, hook.0.into());
    let mut request = Request {
        program: node.program(hook).fd().unwrap().as_fd().as_raw_fd(),
        sizes: [frame.len().try_into().unwrap(), 0],
        data: [frame.as_ptr().expose_provenance() as u64, 0],
        context_sizes: [size_of_val(&context).try_into().unwrap(), 0],
        context: [context.as_ptr().expose_provenance() as u64, 0],
        flags: CHECKSUM_COMPLETE,
        ..Request::default()
    };
    #[allow(unsafe_code)]
    // SAFETY: the kernel reads the two buffers, which have the sizes given, and writes only `request`.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, PROG_TEST_RUN, &raw mut request, size_of::<Request>())
    };
    assert_eq!(result, 0, "{}: {packet:?}", io::Error::last_os_error());
    assert_ne!(request.verdict, DROP, "{packet:?}");
}

#[test]
fn forwarding_translating_and_clamping_keep_the_sum() {
    let mut node = Node::new();
    node.serve((SERVICE, 80), &[(INTERNET, 81)], Frontend::default());
    keeps_its_sum(&node, FROM_A, &udp((A, 1), (B, 2)));
    keeps_its_sum(&node, FROM_A, &syn((A, 2), (SERVICE, 80)).tcp_options(&mss(9000)));
    for first in openers((A, 1), (INTERNET, 443)) {
        let left = node.masquerades(FROM_A, &first);
        keeps_its_sum(&node, FROM_ENI, &left.reply());
        keeps_its_sum(&node, FROM_ENI, &left.error(INTERNET, PORT_UNREACHABLE, 576));
        for (start, end) in [(0, 1000), (1000, 2000)] {
            keeps_its_sum(&node, FROM_ENI, &left.reply().sized(1400).fragment(start, end));
        }
    }
}
