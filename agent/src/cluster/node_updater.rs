//! Tells the scheduler how much room the node really has.

use std::time::Duration;

use tokio::{sync::watch, time::sleep};
use tracing::info;

use super::{
    CapacityReport, Condition, MaxPods, NodeFacts, OwnNode, PodFacts, View,
    own_node::{FURTHER_ADDRESSES, MAX_PODS_MISMATCH, TAKEOVER_READY},
    taints::{Tainter, is_address_taint},
    watch::Failure,
};
use crate::{
    clock,
    notices::{Notices, Problem, Reason, Subject},
};

const RETRY: Duration = Duration::from_secs(2);

pub async fn run(
    node: OwnNode,
    mut view: watch::Receiver<View>,
    mut capacity: watch::Receiver<Option<CapacityReport>>,
    notices: Notices,
) {
    let mut updater = NodeUpdater { node, notices, tainter: Tainter::default() };
    loop {
        let known = {
            let (view, capacity) = (view.borrow_and_update(), capacity.borrow_and_update());
            let pods = view.pods.as_ref().map(|pods| pods.values().cloned().collect::<Vec<_>>());
            capacity.clone().filter(|now| now.has_served).zip(view.node.clone()).zip(pods)
        };
        if let Some(((capacity, node), pods)) = known {
            match updater.update(&capacity, &node, &pods).await {
                // The watch is about to bring the newer Node.
                Err(failure) if failure.code() == Some(409) => {}
                outcome => {
                    let outcome =
                        outcome.map_err(|error| anyhow::anyhow!("cannot update the Node: {error}"));
                    if updater.notices.track(Problem::NodeNotUpdated, outcome).is_none() {
                        sleep(RETRY).await;
                        continue;
                    }
                }
            }
        }
        let now = clock::millis();
        let pause = updater.tainter.next_wake(now).map(|at| Duration::from_millis(at - now));
        tokio::select! {
            Ok(()) = view.changed() => {}
            Ok(()) = capacity.changed() => {}
            () = sleep(pause.unwrap_or_default()), if pause.is_some() => {}
            else => return,
        }
    }
}

struct NodeUpdater {
    node: OwnNode,
    notices: Notices,
    tainter: Tainter,
}

impl NodeUpdater {
    async fn update(
        &mut self,
        capacity: &CapacityReport,
        node: &NodeFacts,
        pods: &[PodFacts],
    ) -> Result<(), Failure> {
        // The resource comes before the start-up taint goes, and each write outdates `node`.
        let addresses = advertisement(capacity, pods);
        if node.advertised != [addresses; 2] {
            return self.node.advertise(addresses).await;
        }
        let was_tainted = node.taints.iter().any(is_address_taint);
        let taints = self.tainter.wanted(capacity, node, clock::millis());
        if taints != node.taints {
            self.node.set_taints(node, &taints).await?;
            match (was_tainted, taints.iter().any(is_address_taint)) {
                (false, true) if !capacity.aws_node_runs => self.notices.tell(
                    Subject::Node,
                    Reason::NodeOutOfAddresses,
                    capacity.room.limit.to_string(),
                ),
                (true, false) => info!("lifted the node's taint"),
                _ => {}
            }
            return Ok(());
        }
        let further = capacity.node_addresses.iter().filter(|own| !node.addresses.contains(own));
        let further = further.map(ToString::to_string).reduce(|list, next| list + "," + &next);
        if node.role.annotations.get(FURTHER_ADDRESSES) != further.as_ref() {
            return self.node.set_further_addresses(further.as_deref()).await;
        }
        // aws-node can also come to a node that podlane had first, and `migrate` must then move it.
        let serving = Condition::new(
            TAKEOVER_READY,
            true,
            podlane_messages::handover::SERVING,
            "podlane has the node".into(),
        );
        let present = node.condition(TAKEOVER_READY);
        if present.map_or(pods.iter().any(|pod| pod.is_aws_node), |present| *present != serving) {
            return self.node.set_condition(&serving).await;
        }
        self.check_max_pods(capacity, node, pods).await
    }

    async fn check_max_pods(
        &self,
        capacity: &CapacityReport,
        node: &NodeFacts,
        pods: &[PodFacts],
    ) -> Result<(), Failure> {
        let max_pods = MaxPods {
            kubelet: node.max_pods,
            addresses: capacity.room.capacity,
            host_network: pods.iter().map(|pod| u32::from(pod.host_network)).sum(),
            profile: capacity.max_pods.map(|pods| (capacity.profile.as_str(), pods)),
        };
        let mismatch = max_pods
            .mismatch()
            .map(|(reason, text)| (reason, format!("{text}; see `podlane doctor`")));
        self.notices.set(Problem::MaxPodsMismatch, mismatch.clone().map(|(_, message)| message));
        let holds = mismatch.is_some();
        let (reason, message) =
            mismatch.unwrap_or(("KubeletAgrees", "kubelet's max pods fits the node".into()));
        let condition = Condition::new(MAX_PODS_MISMATCH, holds, reason, message);
        if node.condition(MAX_PODS_MISMATCH) == Some(&condition) {
            return Ok(());
        }
        self.node.set_condition(&condition).await
    }
}

/// The addresses that the scheduler may count on: all, less those of pods that request none. With
/// less than pods request, kubelet would kill some at its next restart.
fn advertisement(capacity: &CapacityReport, pods: &[PodFacts]) -> Option<u32> {
    let requested = pods.iter().map(|pod| pod.requests).fold(0, u32::saturating_add);
    if !capacity.settings.advertise {
        return (requested > 0).then_some(requested);
    }
    let uncounted: u32 =
        pods.iter().map(|pod| u32::from(!pod.host_network && pod.requests == 0)).sum();
    let all = (capacity.room.used + capacity.room.pods).min(capacity.room.capacity);
    Some(all.saturating_sub(uncounted + capacity.unlisted).max(requested))
}

#[cfg(test)]
mod tests {
    use super::{super::taints::tests::capacity, *};

    #[test]
    fn the_resource_leaves_out_pods_that_request_none_and_covers_those_that_do() {
        let pod =
            |requests, host_network| PodFacts { host_network, requests, ..PodFacts::default() };
        let pods = [pod(1, false), pod(1, false), pod(0, false), pod(0, true)];
        assert_eq!(advertisement(&capacity(3, 7), &pods), Some(9));
        assert_eq!(advertisement(&capacity(1, 0), &pods), Some(2));
        let mut off = capacity(3, 7);
        off.settings.advertise = false;
        assert_eq!([&pods[..], &pods[2..]].map(|pods| advertisement(&off, pods)), [Some(2), None]);
    }
}
