//! Who talks to whom and what it costs: the counts of bytes, the records, the map, and what each tenant may see.

#![allow(clippy::wildcard_imports, reason = "the tests share a vocabulary")]

mod cluster;
mod collector;
mod meter;
mod wire;

use podlane_tests::*;
use serde_json::Value;

/// What was sent, and what was received.
type Bytes = [u64; 2];

/// Adds up a workload's rows for one class of peer, or for all.
fn bytes_in(report: &Value, workload: &str, peer: Option<&str>) -> Bytes {
    let rows = report["traffic"].as_array().into_iter().flatten();
    let own =
        rows.filter(|row| row["workload"] == workload && peer.is_none_or(|it| row["peer"] == it));
    ["sent_bytes", "received_bytes"]
        .map(|field| own.clone().filter_map(|row| row[field].as_u64()).sum())
}

fn growth(before: Bytes, after: Bytes) -> Bytes {
    [0, 1].map(|way| after[way].saturating_sub(before[way]))
}

/// Fails unless there has been traffic, and the two agree within 1%.
fn ensure_agreement(what: &str, counted: Bytes, metered: Bytes) -> Result<()> {
    let agrees = |way: usize| {
        metered[way] > 10_000 && counted[way].abs_diff(metered[way]) * 100 <= metered[way]
    };
    ensure!(
        agrees(0) && agrees(1),
        "{what}: podlane has counted {counted:?}, and the lab {metered:?}"
    );
    Ok(())
}
