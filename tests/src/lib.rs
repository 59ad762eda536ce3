//! What the kernel suites share: a lab for each test, and traffic to send through it.

mod baseline;
mod binaries;
mod checks;
mod doctor;
mod ebpf_object;
mod explain;
mod fixture;
mod manual;
mod node_commands;
pub mod packet;
mod pins;
mod raw_ip;
mod sockets;

use std::process::Command;
use std::time::Duration;

pub use anyhow::{Context, Result, bail, ensure};
pub use baseline::Baseline;
pub use binaries::check_pod_networking;
pub use checks::{Check, run_checks};
pub use doctor::doctor_checks;
pub use ebpf_object::{object_in, section_in, shipped_object};
pub use explain::{Explained, explain};
pub use fixture::{TestLab, bin_dir};
pub use manual::{Guide, ensure_documented, without_figures};
pub use pins::Pins;
pub use podlane_lab::*;
pub use raw_ip::RawEnd;
pub use sockets::{close_socket, connects};

/// How long a test waits for something that should happen. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// `cargo xtask`, as a user runs it, on the binaries under test.
pub fn xtask() -> Result<Command> {
    let mut cargo = tools::cargo();
    cargo.arg("xtask").env("PODLANE_BIN_DIR", bin_dir()?);
    Ok(cargo)
}

/// Repeats `attempt` until it succeeds.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    wait_for(what, PATIENCE, attempt)
}

/// Waits until `check` passes, and from then on requires it to. A check that something is denied needs this, since
/// [`eventually`] would accept one denial among many leaks.
pub fn settles(what: &str, mut check: impl FnMut() -> Result<()>) -> Result<()> {
    const HOLDS: usize = 2;
    eventually(what, &mut check)?;
    (0..HOLDS).try_for_each(|_| check()).with_context(|| format!("after the wait for {what}"))
}
