//! The clocks that outlive the agent's process.

use std::time::{Duration, SystemTime};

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
