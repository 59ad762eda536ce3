//! How long a change in the API server takes to come into force.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use podlane_lab::Api;
use serde_json::Value;

/// Milliseconds from a patch's request until it is in force. That includes the API server's write,
/// which comes before the watch event.
pub fn time_patch(
    api: &Api,
    path: &str,
    body: &Value,
    is_in_force: impl Fn() -> Result<bool>,
) -> Result<f64> {
    let start = Instant::now();
    let _request = api.send("PATCH", path, body)?;
    while !is_in_force()? {
        ensure!(start.elapsed() < Duration::from_secs(20), "the change never took effect");
        sleep(Duration::from_millis(1));
    }
    let taken = start.elapsed().as_secs_f64() * 1000.0;
    sleep(Duration::from_millis(200));
    Ok(taken)
}
