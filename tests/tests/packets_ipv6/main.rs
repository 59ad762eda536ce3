//! The files of the suite `packets`, run in IPv6, and the tests of what only IPv6 has.

#![allow(clippy::wildcard_imports, clippy::enum_glob_use, reason = "the tests share a vocabulary")]

mod discovery;
mod extensions;
mod tail_call;

#[path = "../packets/budget.rs"]
mod budget;
#[path = "../packets/bytecode.rs"]
mod bytecode;
#[path = "../packets/capacity.rs"]
mod capacity;
#[path = "../packets/egress.rs"]
mod egress;
#[path = "../packets/errors.rs"]
mod errors;
#[path = "../packets/fragments.rs"]
mod fragments;
#[path = "../packets/hostile.rs"]
mod hostile;
#[path = "../packets/lifetimes.rs"]
mod lifetimes;
#[path = "../packets/marks.rs"]
mod marks;
#[path = "../packets/mtu.rs"]
mod mtu;
#[path = "../packets/node/mod.rs"]
mod node;
#[path = "../packets/paths.rs"]
mod paths;
#[path = "../packets/policy/mod.rs"]
mod policy;
#[path = "../packets/services.rs"]
mod services;
#[path = "../packets/shares.rs"]
mod shares;
#[path = "../packets/shortcuts.rs"]
mod shortcuts;
#[path = "../packets/snat.rs"]
mod snat;
#[path = "../packets/sums.rs"]
mod sums;
#[path = "../packets/unwritten.rs"]
mod unwritten;
#[path = "../packets/vlan_tag.rs"]
mod vlan_tag;

const FAMILY: podlane_tests::Family = podlane_tests::Family::V6;
type Addr = podlane_abi::Addr6;
