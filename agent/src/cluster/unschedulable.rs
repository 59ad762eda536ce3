//! The pods that the scheduler has found no node for. A node that is closed for one network opens again for those.

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use podlane_state::cluster::UnschedulablePod;
use tokio::sync::watch::Receiver;

use super::{CapacityReport, Cluster, watch::Collection};

fn digest(Pod { metadata, status, .. }: Pod) -> Option<UnschedulablePod> {
    let scheduled = status?.conditions?.into_iter().find(|it| it.type_ == "PodScheduled")?;
    (scheduled.reason? == "Unschedulable")
        .then_some(UnschedulablePod { uid: metadata.uid?.into(), namespace: metadata.namespace? })
}

impl Cluster {
    /// Watches them for as long as a network is full on this node.
    pub(super) async fn follow_unschedulable_pods(
        self,
        client: Client,
        mut capacity: Receiver<Option<CapacityReport>>,
    ) {
        let is_full =
            |now: &Option<CapacityReport>| now.as_ref().is_some_and(|it| it.has_full_network);
        while capacity.wait_for(is_full).await.is_ok() {
            let unbound =
                Collection::of::<Pod>().with_fields("spec.nodeName=,status.phase=Pending");
            let (changes, _) = self.watches.follow(&client, unbound, digest);
            let mirror = changes.for_each(async |change| {
                self.view
                    .send_modify(|view| change.apply(view.unschedulable.get_or_insert_default()));
            });
            tokio::select! {
                () = mirror => {}
                _ = capacity.wait_for(|now| !is_full(now)) => {}
            }
            self.view.send_modify(|view| view.unschedulable = None);
        }
    }
}
