//! Waiting for a condition.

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
