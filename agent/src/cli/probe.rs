//! `podlane probe` and `podlane probe-sources`, which `kubectl podlane connectivity` runs.

use std::io;

use anyhow::Result;
use podlane_messages::probes::Probe;

use super::output;
use crate::probe;

pub fn list_sources() -> Result<()> {
    output::print(&serde_json::to_string(&probe::list_sources()?)?)
}

pub fn run() -> Result<()> {
    let probes: Vec<Probe> = serde_json::from_reader(io::stdin().lock())?;
    output::print(&serde_json::to_string(&probe::send_all(&probes)?)?)
}
