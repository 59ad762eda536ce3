//! Decides which of podlane's taints a Node should have. Nothing here does I/O or reads a clock.

use k8s_openapi::api::core::v1::Taint;
use podlane_ipam::Millis;

use super::{CapacityReport, NodeFacts};

/// The watchdog puts this on a node whose agent is not ready, and the agent takes it off. The prefix
/// tells the cluster autoscaler that the node is no template for new ones.
pub const AGENT_NOT_READY: &str =
    "status-taint.cluster-autoscaler.kubernetes.io/podlane-agent-not-ready";
/// A start-up taint that is removed whatever the settings name. By its prefix, the cluster autoscaler
/// takes a node that has it for one that is still starting.
const AUTOSCALER_STARTUP: &str = "startup-taint.cluster-autoscaler.kubernetes.io/podlane";
/// Marks podlane's taints, whose keys may change. Every release lifts those that it has no use for.
const VALUE: &str = "podlane-has-no-address";
/// For how long there must have been room before the taint is lifted.
const HOLD: Millis = 5000;

pub fn taint(key: &str) -> Taint {
    Taint {
        key: key.into(),
        value: Some(VALUE.into()),
        effect: "NoSchedule".into(),
        time_added: None,
    }
}

pub fn is_our_taint(taint: &Taint) -> bool {
    taint.value.as_deref() == Some(VALUE)
}

pub fn is_address_taint(taint: &Taint) -> bool {
    is_our_taint(taint) && taint.key != AGENT_NOT_READY
}

#[derive(Default)]
pub struct Tainter {
    room_since: Option<Millis>,
}

impl Tainter {
    /// All the taints that the Node should have, other people's included.
    pub fn wanted(
        &mut self,
        capacity: &CapacityReport,
        node: &NodeFacts,
        now: Millis,
    ) -> Vec<Taint> {
        let (settings, labels) = (&capacity.settings, &node.role.labels);
        let is_full =
            capacity.aws_node_runs || capacity.room.pods <= capacity.expected + capacity.reserve;
        self.room_since = (!is_full).then(|| self.room_since.unwrap_or(now));
        let has_had_room = self.room_since.is_some_and(|since| since + HOLD <= now);
        let is_due = is_full || (node.taints.iter().any(is_address_taint) && !has_had_room);

        // A DaemonSet makes no pod for a node with a taint that it does not tolerate. Other pods
        // come through that opening too, so it is made only if they can be handed back.
        let awaits_daemon_set =
            capacity.awaits_daemon_set && settings.return_pods && !capacity.aws_node_runs;
        // Autoscalers read a taint as a lasting flaw, so there is none where kubelet's limit does the
        // job, or while Karpenter is still waiting for the node to become usable.
        let awaits_karpenter = labels.contains_key("karpenter.sh/nodepool")
            && labels.get("karpenter.sh/initialized").is_none_or(|value| value != "true");
        let is_exempt = awaits_daemon_set || awaits_karpenter || capacity.room.kubelet_full;
        let wanted = (is_due && settings.taint && !is_exempt).then(|| taint(&settings.taint_key));

        let mut taints = node.taints.clone();
        taints.retain(|taint| match taint {
            _ if taint.key == settings.startup_taint || taint.key == AUTOSCALER_STARTUP => false,
            _ if taint.key == AGENT_NOT_READY => !capacity.is_ready,
            _ => !is_our_taint(taint) || Some(taint) == wanted.as_ref(),
        });
        taints.extend(
            wanted.filter(|wanted| node.taints.iter().all(|taint| taint.key != wanted.key)),
        );
        taints
    }

    /// When the answer may next change by itself.
    pub fn next_wake(&self, now: Millis) -> Option<Millis> {
        self.room_since.map(|since| since + HOLD).filter(|&at| at > now)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use podlane_ipam::Limit;
    use serde_json::json;

    use podlane_ipam::Room;

    use super::*;
    use crate::settings::Capacity;
    use crate::settings::Settings;

    pub fn capacity(used: u32, pods: u32) -> CapacityReport {
        let limit = Limit::MaxIps { addresses: used + pods };
        CapacityReport {
            has_served: true,
            node_addresses: Vec::new(),
            is_ready: true,
            aws_node_runs: false,
            room: Room { pods, limit, used, capacity: used + pods, kubelet_full: false },
            reserve: 0,
            awaits_daemon_set: false,
            has_full_network: false,
            expected: 0,
            unlisted: 0,
            profile: "worker".into(),
            max_pods: None,
            uses_eni_config: false,
            settings: Capacity { advertise: true, ..Settings::default().capacity },
        }
    }

    fn taints(capacity: &CapacityReport, node: &NodeFacts) -> Vec<Taint> {
        Tainter::default().wanted(capacity, node, 0)
    }

    #[test]
    fn only_podlanes_own_taints_change_even_under_a_new_key() {
        let parse = |taint| serde_json::from_value::<Taint>(taint).unwrap();
        let theirs = parse(
            json!({"key": "gpu", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"}),
        );
        let startup = parse(json!({"key": "podlane.io/not-ready", "effect": "NoSchedule"}));
        let node = NodeFacts {
            taints: vec![taint("old"), theirs.clone(), startup],
            ..NodeFacts::default()
        };
        let (full, roomy, mut tainter) = (capacity(9, 0), capacity(8, 1), Tainter::default());
        let both = [theirs.clone(), taint(&full.settings.taint_key)];
        assert_eq!(tainter.wanted(&full, &node, 0), both);
        assert_eq!(tainter.wanted(&roomy, &node, 1), both);
        assert_eq!(tainter.next_wake(1), Some(1 + HOLD));
        assert_eq!(tainter.wanted(&roomy, &node, 1 + HOLD), [theirs]);
    }

    #[test]
    fn the_start_up_taint_may_have_the_autoscalers_prefix() {
        let startup = Taint {
            value: None,
            ..taint("startup-taint.cluster-autoscaler.kubernetes.io/podlane")
        };
        assert!(
            taints(&capacity(1, 8), &NodeFacts { taints: vec![startup], ..NodeFacts::default() })
                .is_empty()
        );
    }

    #[test]
    fn no_taint_misleads_an_autoscaler() {
        let (mut full, mut node) = (capacity(9, 0), NodeFacts::default());
        node.role.labels.insert("karpenter.sh/nodepool".into(), "default".into());
        assert!(taints(&full, &node).is_empty());
        node.role.labels.insert("karpenter.sh/initialized".into(), "true".into());
        assert_eq!(taints(&full, &node).len(), 1);
        full.room.kubelet_full = true;
        assert!(taints(&full, &node).is_empty());
    }

    #[test]
    fn the_watchdogs_taint_stays_until_the_agent_is_ready() {
        let node = NodeFacts { taints: vec![taint(AGENT_NOT_READY)], ..NodeFacts::default() };
        assert_eq!(
            taints(&CapacityReport { is_ready: false, ..capacity(1, 8) }, &node),
            node.taints
        );
        assert!(taints(&capacity(1, 8), &node).is_empty());
    }

    #[test]
    fn a_node_with_only_its_reserve_left_is_closed_except_while_a_daemon_set_needs_it() {
        let (full, node) = (CapacityReport { reserve: 1, ..capacity(8, 1) }, NodeFacts::default());
        assert_eq!(taints(&full, &node).len(), 1);
        assert!(taints(&CapacityReport { awaits_daemon_set: true, ..full }, &node).is_empty());
    }
}
