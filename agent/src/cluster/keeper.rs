//! Tells the scheduler how much room the node really has.

use std::time::Duration;

use podlane_ipam::Room;
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tracing::info;

use super::{
    Condition, MaxPods, NodeFacts, OwnNode, PodFacts, View,
    marks::{self, MAX_PODS_MISMATCH, TAKEOVER_READY},
};
use crate::{
    notices::{Notices, Problem, Subject},
    settings::Capacity,
};

/// For how long there must have been room before the taint is lifted.
const HOLD: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(2);

/// The node's room, as the agent sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    /// Pods have been able to start.
    pub is_open: bool,
    /// No pod can start, because aws-node runs here.
    pub has_rival: bool,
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
    mut standing: watch::Receiver<Option<Standing>>,
    notices: Notices,
) {
    let mut keeper = Keeper { node, notices, room_since: None };
    loop {
        let known = {
            let (view, standing) = (view.borrow_and_update(), standing.borrow_and_update());
            let pods = view.pods.as_ref().map(|pods| pods.values().cloned().collect::<Vec<_>>());
            standing.clone().filter(|now| now.is_open).zip(view.node.clone()).zip(pods)
        };
        if let Some(((standing, node), pods)) = known {
            match keeper.update(&standing, &node, &pods).await {
                // The watch is about to bring the newer Node.
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                outcome => {
                    let outcome =
                        outcome.map_err(|error| anyhow::anyhow!("cannot update the Node: {error}"));
                    if keeper.notices.track(Problem::NodeNotUpdated, outcome).is_none() {
                        sleep(RETRY).await;
                        continue;
                    }
                }
            }
        }
        let lift_at = keeper.room_since.map(|since| since + HOLD).filter(|&at| at > Instant::now());
        tokio::select! {
            Ok(()) = view.changed() => {}
            Ok(()) = standing.changed() => {}
            () = sleep_until(lift_at.unwrap_or_else(Instant::now)), if lift_at.is_some() => {}
            else => return,
        }
    }
}

struct Keeper {
    node: OwnNode,
    notices: Notices,
    room_since: Option<Instant>,
}

impl Keeper {
    async fn update(
        &mut self,
        standing: &Standing,
        node: &NodeFacts,
        pods: &[PodFacts],
    ) -> kube::Result<()> {
        // The resource comes before the start-up taint goes, and each write outdates `node`.
        let addresses = advertisement(standing, pods);
        if node.advertised != [addresses; 2] {
            return self.node.advertise(addresses).await;
        }
        let is_full = standing.has_rival || standing.room.pods <= standing.expected;
        self.room_since = (!is_full).then(|| self.room_since.unwrap_or_else(Instant::now));
        let has_had_room = self.room_since.is_some_and(|since| since.elapsed() >= HOLD);
        let was_tainted = node.taints.iter().any(marks::is_our_taint);
        let taints = taints(standing, node, is_full || (was_tainted && !has_had_room));
        if taints != node.taints {
            self.node.set_taints(node, &taints).await?;
            match (was_tainted, taints.iter().any(marks::is_our_taint)) {
                (false, true) if !standing.has_rival => self.notices.tell(
                    Subject::Node,
                    "NodeOutOfAddresses",
                    standing.room.limit.to_string(),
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
        self.judge_kubelet(standing, node, pods).await
    }

    async fn judge_kubelet(
        &self,
        standing: &Standing,
        node: &NodeFacts,
        pods: &[PodFacts],
    ) -> kube::Result<()> {
        let max_pods = MaxPods {
            kubelet: node.max_pods,
            addresses: standing.room.capacity,
            host_network: pods.iter().map(|pod| u32::from(pod.host_network)).sum(),
            profile: standing.max_pods.map(|pods| (standing.profile.as_str(), pods)),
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
fn taints(standing: &Standing, node: &NodeFacts, is_full: bool) -> Vec<Value> {
    let (settings, labels) = (&standing.settings, &node.role.labels);
    let awaits_karpenter = labels.contains_key("karpenter.sh/nodepool")
        && labels.get("karpenter.sh/initialized").is_none_or(|value| value != "true");
    let wanted = (is_full && settings.taint && !standing.room.kubelet_full && !awaits_karpenter)
        .then(|| marks::taint(&settings.taint_key));
    let mut taints = node.taints.clone();
    taints.retain(|taint| taint["key"] != *settings.startup_taint);
    taints.retain(|taint| !marks::is_our_taint(taint) || Some(taint) == wanted.as_ref());
    if let Some(wanted) =
        wanted.filter(|wanted| taints.iter().all(|taint| taint["key"] != wanted["key"]))
    {
        taints.push(wanted);
    }
    taints
}

/// The addresses that the scheduler may count on: all, less those of pods that request none. With
/// less than pods request, kubelet would kill some at its next restart.
fn advertisement(standing: &Standing, pods: &[PodFacts]) -> Option<u32> {
    let requested = pods.iter().map(|pod| pod.requests).fold(0, u32::saturating_add);
    if !standing.settings.advertise {
        return (requested > 0).then_some(requested);
    }
    let uncounted: u32 =
        pods.iter().map(|pod| u32::from(!pod.host_network && pod.requests == 0)).sum();
    let all = (standing.room.used + standing.room.pods).min(standing.room.capacity);
    Some(all.saturating_sub(uncounted + standing.unlisted).max(requested))
}

#[cfg(test)]
mod tests {
    use podlane_ipam::Limit;
    use serde_json::json;

    use super::*;
    use crate::settings::Settings;

    fn standing(used: u32, pods: u32) -> Standing {
        let limit = Limit::MaxIps { addresses: used + pods };
        Standing {
            is_open: true,
            has_rival: false,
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
        let theirs =
            json!({"key": "gpu", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"});
        let startup = json!({"key": "podlane.io/not-ready", "effect": "NoSchedule"});
        let node = NodeFacts {
            taints: vec![marks::taint("old"), theirs.clone(), startup],
            ..NodeFacts::default()
        };
        let full = standing(9, 0);
        assert_eq!(
            taints(&full, &node, true),
            [theirs.clone(), marks::taint(&full.settings.taint_key)]
        );
        assert_eq!(taints(&full, &node, false), [theirs]);
    }

    #[test]
    fn no_taint_misleads_an_autoscaler() {
        let (mut full, mut node) = (standing(9, 0), NodeFacts::default());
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
        assert_eq!(advertisement(&standing(3, 7), &pods), Some(9));
        assert_eq!(advertisement(&standing(1, 0), &pods), Some(2));
        let mut off = standing(3, 7);
        off.settings.advertise = false;
        assert_eq!([&pods[..], &pods[2..]].map(|pods| advertisement(&off, pods)), [Some(2), None]);
    }
}
