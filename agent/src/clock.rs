//! The clocks that outlive the agent's process.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use podlane_ipam::Millis;
use rustix::time::{ClockId, clock_gettime};

fn since_boot() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// The time as the ledger keeps it.
pub fn millis() -> Millis {
    since_boot().as_millis().try_into().unwrap_or(Millis::MAX)
}

/// The time as the maps keep it.
pub fn second() -> u32 {
    podlane_abi::second(since_boot().as_nanos().try_into().unwrap_or(u64::MAX))
}

pub fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// The present second, as in RFC 3339.
pub fn time() -> Result<String> {
    Ok(Timestamp::from_second(unix_seconds().cast_signed())?.to_string())
}

/// When a second of the maps' clock was, as in RFC 3339.
pub fn time_of(second: u32) -> Result<String> {
    let boot = SystemTime::UNIX_EPOCH.elapsed()?.saturating_sub(since_boot());
    let unix = boot + Duration::from_secs(second.into());
    Ok(Timestamp::from_second(unix.as_secs().cast_signed())?.to_string())
}
