//! Keeps pods' addresses in an annotation, from which Calico learns them sooner than from the status.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{Client, Resource};
use podlane_cni::protocol::PodName;
use serde_json::json;
use tokio::{sync::watch::Receiver, time::sleep};
use tracing::warn;

use super::watch;
use crate::state::cluster::{ADDRESS_ANNOTATION, PodAddresses, View};

const RETRY: Duration = Duration::from_secs(2);

pub async fn run(client: Client, mut view: Receiver<View>, mut addresses: Receiver<PodAddresses>) {
    loop {
        let changes = outdated(&view.borrow_and_update(), addresses.borrow_and_update().as_ref());
        let mut has_failed = false;
        for (name, uid, value) in changes {
            // The uid keeps the patch off a later pod of the same name.
            let patch =
                json!({"metadata": {"uid": uid, "annotations": {ADDRESS_ANNOTATION: value}}});
            let url = format!("{}/{}", Pod::url_path(&(), Some(&name.namespace)), name.name);
            match watch::write(&client, watch::MERGE_PATCH, &url, &patch).await {
                Err(failure) if failure.code() == Some(404) => {}
                Err(error) => {
                    warn!(pod = %name, error = error.to_string(), "cannot annotate a pod");
                    has_failed = true;
                }
                Ok(_) => {}
            }
        }
        tokio::select! {
            Ok(()) = view.changed(), if !has_failed => {}
            Ok(()) = addresses.changed(), if !has_failed => {}
            () = sleep(RETRY), if has_failed => {}
            else => return,
        }
    }
}

/// Each pod whose annotation is wrong, with its uid and the right value. That is empty once the pod
/// has lost its address.
fn outdated(
    view: &View,
    addresses: Option<&BTreeMap<PodName, Vec<IpAddr>>>,
) -> Vec<(PodName, String, String)> {
    let Some(addresses) = addresses else { return Vec::new() };
    let changes = view.pods.iter().flatten().filter_map(|(name, pod)| {
        let value = addresses.get(name).into_iter().flatten().map(ToString::to_string);
        let value = value.collect::<Vec<_>>().join(",");
        (pod.annotated_address != value).then(|| (name.clone(), pod.uid.clone(), value))
    });
    changes.collect()
}
