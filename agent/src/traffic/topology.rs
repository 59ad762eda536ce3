//! Reads the VPC's subnets and routes from time to time.

use std::time::Duration;

use podlane_ipam::Topology;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use crate::{clock, cloud::Cloud, store};

/// Tells `report` of each change to `known`. It calls EC2 only while `is_wanted` holds.
pub async fn follow_topology(
    cloud: Cloud,
    vpc: String,
    mut known: Topology,
    mut is_wanted: watch::Receiver<bool>,
    report: impl Fn(Topology),
) {
    if cloud.is_imds_only {
        return;
    }
    let mut failures = 0;
    loop {
        sleep(Duration::from_millis(known.pause(failures, clock::millis(), fastrand::u64(..))))
            .await;
        if is_wanted.wait_for(|&is_wanted| is_wanted).await.is_err() {
            return;
        }
        let outcome = Box::pin(cloud.read_topology(&vpc, &mut known, clock::millis())).await;
        failures = if outcome.is_ok() { 0 } else { failures + 1 };
        if let Err(error) = outcome.map_err(anyhow::Error::from).and(store::save_topology(&known)) {
            warn!(error = format!("{error:#}"), "cannot renew what is known of the VPC's routes");
        }
        report(known.clone());
    }
}
