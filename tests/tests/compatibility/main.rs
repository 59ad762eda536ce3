//! What users and other releases depend on must stay as it was released. Additions are allowed.
//!
//! Each test observes one part of the built product from outside, and compares it with a file in
//! `tests/released`. The README there describes the files.

mod cluster;
mod codes;
mod commands;
mod facts;
mod gathered;
mod json;
mod maps;
mod metrics;
mod reasons;
mod schemas;
mod socket;

/// The folder in which the release pins its maps.
const PINS: &str = "/sys/fs/bpf/podlane/v1";
