//! `podlane predict` and `podlane resolve`: this node's part of `kubectl podlane explain`.

use std::io;

use anyhow::Result;

use super::output;

pub async fn run() -> Result<()> {
    let trials = serde_json::from_reader(io::stdin().lock())?;
    output::print(&serde_json::to_string(&crate::predict::predict(trials).await?)?)
}

pub fn resolve() -> Result<()> {
    let host: String = serde_json::from_reader(io::stdin().lock())?;
    output::print(&serde_json::to_string(&crate::predict::resolve(&host)?)?)
}
