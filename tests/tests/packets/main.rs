//! The real programs, one packet at a time, through the kernel's test-run.
//!
//! A test fills the maps, sends a packet and says what must come out. Both packets are built by
//! etherparse and compared byte for byte, so every checksum is recomputed independently.
//!
//! The suite `packets_ipv6` runs the same files in the other family.

#![allow(clippy::wildcard_imports, clippy::enum_glob_use, reason = "the tests share a vocabulary")]

mod analyzer;
mod budget;
mod bytecode;
mod capacity;
mod egress;
mod errors;
mod fragments;
mod hostile;
mod lifetimes;
mod marks;
mod mtu;
mod node;
mod paths;
mod policy;
mod services;
mod shares;
mod shortcuts;
mod snat;
mod sums;
mod unwritten;
mod vlan_tag;

const FAMILY: podlane_tests::Family = podlane_tests::Family::V4;
type Addr = podlane_abi::Addr;
