//! The DNS program's working state. Each step of a loop is a global function that finds its state here, so
//! the verifier checks it once.
#![allow(unsafe_code)]

use podlane_abi::{DnsConfig, DnsPacket, NameDigest};

use super::{
    answer::Answer,
    message::{Message, Reader},
    name::Name,
    streams::StreamSearch,
};
use crate::{
    kernel,
    maps::{DNS_WORKSPACES, HOST_NAMES},
};

/// It starts as zeros, and then holds whatever the last packet has left.
#[repr(C)]
pub struct Workspace {
    pub packet: DnsPacket,
    pub now: u32,
    /// How many more messages of the packet's stream may be read.
    pub messages_left: u32,
    pub config: DnsConfig,
    pub search: StreamSearch,
    pub reader: Reader,
    pub answer: Answer,
    pub name: Name,
    /// It comes last, because an instruction reaches only 32 KiB from a pointer.
    pub message: Message,
}

/// Stores the text of the name that the answer's question has.
#[inline(always)]
pub fn store_host_name(asked: NameDigest) {
    // Linux 6.1 takes a value from a map, but not from a global function's argument.
    if let Some(work) = DNS_WORKSPACES.get_ptr(kernel::cpu()) {
        // SAFETY: the kernel copies the value before the call returns. Without it, reports lack the name.
        let _ = HOST_NAMES.insert(asked, unsafe { &(*work).answer.host }, 0);
    }
}

/// This CPU's workspace. Only the DNS program calls this, once for each packet.
#[inline(always)]
pub fn own() -> Option<&'static mut Workspace> {
    // SAFETY: tc programs run with soft interrupts off, so nothing else runs on this CPU until this one
    // returns. Zeros make a valid `Workspace`.
    DNS_WORKSPACES.get_ptr_mut(kernel::cpu()).map(|work| unsafe { &mut *work })
}
