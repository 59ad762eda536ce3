//! What the kernel suites share: a lab for each test, and traffic to send through it.

mod echo;
mod fixture;
mod traffic;

use std::time::Duration;

pub use anyhow::{Context, Result, bail, ensure};
pub use echo::{Connection, Echo, Protocol, Reply};
pub use fixture::{TestLab, bin_dir};
pub use podlane_lab::*;
pub use traffic::{Stream, forwarded, ping, snmp, transfer};

/// How long a test waits for something that should happen. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Repeats `attempt` until it succeeds.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    wait_for(what, PATIENCE, attempt)
}

/// Runs `work` on every item at once, each on its own thread. The results keep the items' order.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause)))
            .collect()
    })
}
