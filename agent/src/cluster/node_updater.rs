//! Tells the scheduler how much room the node really has.

use std::time::Duration;

use k8s_openapi::api::core::v1::Taint;
use podlane_ipam::Room;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tracing::info;

use super::{
    Condition, MaxPods, NodeFacts, OwnNode, PodFacts, View,
    own_node::{self, MAX_PODS_MISMATCH, TAKEOVER_READY},
};
use crate::{
    notices::{Notices, Problem, Reason, Subject},
    settings::Capacity,
};

/// For how long there must have been room before the taint is lifted.
const HOLD: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(2);

/// The node's room, as the agent sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CapacityReport {
    /// Pods have been able to start.
    pub has_served: bool,
    /// No pod can start, because aws-node runs here.
    pub aws_node_runs: bool,
    pub room: Room,
    /// Pods that are on their way to an address.
    pub expected: u32,
    /// Addresses of containers that are no pods to the API server.
    pub unlisted: u32,
    pub profile: String,
    pub max_pods: Option<u32>,
    pub uses_eni_config: bool,
    pub settings: Capacity,
}

pub async fn run(
    node: OwnNode,
    mut view: watch::Receiver<View>,
    mut capacity: watch::Receiver<Option<CapacityReport>>,
    notices: Notices,
) {
    let mut updater = NodeUpdater { node, notices, room_since: None };
    loop {
        let known = {
            let (view, capacity) = (view.borrow_and_update(), capacity.borrow_and_update());
            let pods = view.pods.as_ref().map(|pods| pods.values().cloned().collect::<Vec<_>>());
            capacity.clone().filter(|now| now.has_served).zip(view.node.clone()).zip(pods)
        };
        if let Some(((capacity, node), pods)) = known {
            match updater.update(&capacity, &node, &pods).await {
                // The watch is about to bring the newer Node.
                Err(kube::Error::Api(status)) if status.code == 409 => {}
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
        let lift_at =
            updater.room_since.map(|since| since + HOLD).filter(|&at| at > Instant::now());
        tokio::select! {
            Ok(()) = view.changed() => {}
            Ok(()) = capacity.changed() => {}
            () = sleep_until(lift_at.unwrap_or_else(Instant::now)), if lift_at.is_some() => {}
            else => return,
        }
    }
}

struct NodeUpdater {
    node: OwnNode,
    notices: Notices,
    room_since: Option<Instant>,
}

impl NodeUpdater {
    async fn update(
        &mut self,
        capacity: &CapacityReport,
        node: &NodeFacts,
        pods: &[PodFacts],
    ) -> kube::Result<()> {
        // The resource comes before the start-up taint goes, and each write outdates `node`.
        let addresses = advertisement(capacity, pods);
        if node.advertised != [addresses; 2] {
            return self.node.advertise(addresses).await;
        }
        let is_full = capacity.aws_node_runs || capacity.room.pods <= capacity.expected;
        self.room_since = (!is_full).then(|| self.room_since.unwrap_or_else(Instant::now));
        let has_had_room = self.room_since.is_some_and(|since| since.elapsed() >= HOLD);
        let was_tainted = node.taints.iter().any(own_node::is_our_taint);
        let taints = taints(capacity, node, is_full || (was_tainted && !has_had_room));
        if taints != node.taints {
            self.node.set_taints(node, &taints).await?;
            match (was_tainted, taints.iter().any(own_node::is_our_taint)) {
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
        // aws-node can also come to a node that podlane had first, and `migrate` must then move it.
        let serving =
            Condition::new(TAKEOVER_READY, true, "Serving", "podlane has the node".into());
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
    ) -> kube::Result<()> {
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

/// Autoscalers read a taint as a lasting flaw, so there is none where kubelet's limit does the job,
/// or while Karpenter is still waiting for the node to become usable.
fn taints(capacity: &CapacityReport, node: &NodeFacts, is_full: bool) -> Vec<Taint> {
    let (settings, labels) = (&capacity.settings, &node.role.labels);
    let awaits_karpenter = labels.contains_key("karpenter.sh/nodepool")
        && labels.get("karpenter.sh/initialized").is_none_or(|value| value != "true");
    let wanted = (is_full && settings.taint && !capacity.room.kubelet_full && !awaits_karpenter)
        .then(|| own_node::taint(&settings.taint_key));
    let mut taints = node.taints.clone();
    taints.retain(|taint| taint.key != settings.startup_taint);
    taints.retain(|taint| !own_node::is_our_taint(taint) || Some(taint) == wanted.as_ref());
    if let Some(wanted) = wanted.filter(|wanted| taints.iter().all(|taint| taint.key != wanted.key))
    {
        taints.push(wanted);
    }
    taints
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
    use podlane_ipam::Limit;
    use serde_json::json;

    use super::*;
    use crate::settings::Settings;

    fn capacity(used: u32, pods: u32) -> CapacityReport {
        let limit = Limit::MaxIps { addresses: used + pods };
        CapacityReport {
            has_served: true,
            aws_node_runs: false,
            room: Room { pods, limit, used, capacity: used + pods, kubelet_full: false },
            expected: 0,
            unlisted: 0,
            profile: "worker".into(),
            max_pods: None,
            uses_eni_config: false,
            settings: Capacity { advertise: true, ..Settings::default().capacity },
        }
    }

    #[test]
    fn only_podlanes_own_taints_change_even_under_a_new_key() {
        let parse = |taint| serde_json::from_value::<Taint>(taint).unwrap();
        let theirs = parse(
            json!({"key": "gpu", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"}),
        );
        let startup = parse(json!({"key": "podlane.io/not-ready", "effect": "NoSchedule"}));
        let node = NodeFacts {
            taints: vec![own_node::taint("old"), theirs.clone(), startup],
            ..NodeFacts::default()
        };
        let full = capacity(9, 0);
        assert_eq!(
            taints(&full, &node, true),
            [theirs.clone(), own_node::taint(&full.settings.taint_key)]
        );
        assert_eq!(taints(&full, &node, false), [theirs]);
    }

    #[test]
    fn no_taint_misleads_an_autoscaler() {
        let (mut full, mut node) = (capacity(9, 0), NodeFacts::default());
        node.role.labels.insert("karpenter.sh/nodepool".into(), "default".into());
        assert!(taints(&full, &node, true).is_empty());
        node.role.labels.insert("karpenter.sh/initialized".into(), "true".into());
        assert_eq!(taints(&full, &node, true).len(), 1);
        full.room.kubelet_full = true;
        assert!(taints(&full, &node, true).is_empty());
    }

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
