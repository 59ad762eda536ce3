//! Waiting for a condition, and for several things at once.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

/// Repeats `attempt` until it succeeds. Past the deadline, returns its last error.
pub fn wait_for<T>(
    what: &str,
    deadline: Duration,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed() > deadline => {
                return Err(error.context(format!("waited {deadline:?} for {what}")));
            }
            Err(_) => sleep(
                (start.elapsed() / 5).clamp(Duration::from_millis(20), Duration::from_millis(500)),
            ),
        }
    }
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
