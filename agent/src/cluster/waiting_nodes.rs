//! How many nodes are closed for want of addresses. The watchdog counts them, and a node that waits for
//! a full subnet reads the count, so that together they keep within EC2's rate limit.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use podlane_ipam::Limit;
use serde_json::json;
use tokio::{
    sync::watch::{Receiver, Sender},
    time::sleep,
};

use super::{
    CapacityReport, View,
    watch::{self, Failure},
};

const KEY: &str = "waitingNodes";
const PAUSE: Duration = Duration::from_secs(20);

/// The chart makes this ConfigMap.
fn path(client: &Client) -> String {
    format!("/api/v1/namespaces/{}/configmaps/podlane-fleet", client.default_namespace())
}

pub async fn publish(client: &Client, count: usize) -> Result<(), Failure> {
    let patch = json!({"data": {KEY: count.to_string()}});
    watch::write(client, watch::MERGE_PATCH, &path(client), &patch).await.map(drop)
}

pub(super) async fn follow(
    client: Client,
    view: Sender<View>,
    mut capacity: Receiver<Option<CapacityReport>>,
) {
    let waits = |now: &Option<CapacityReport>| {
        now.as_ref().is_some_and(|CapacityReport { room, reserve, expected, .. }| {
            room.pods <= reserve + expected
                && matches!(room.limit, Limit::SubnetFull { .. } | Limit::NoSubnet { .. })
        })
    };
    while capacity.wait_for(waits).await.is_ok() {
        // While the API server fails, the last count stands.
        if let Ok(found) = watch::get::<ConfigMap>(&client, &path(&client)).await {
            let count = found.and_then(|(it, _)| it.data?.get(KEY)?.parse().ok());
            view.send_if_modified(|view| {
                std::mem::replace(&mut view.waiting_nodes, count) != count
            });
        }
        sleep(PAUSE).await;
    }
}
