//! Waiting until aws-node has left the node, and podlane is fit to follow it.

use std::time::Duration;

use anyhow::{Result, bail};
use podlane_abi::IpFamily;
use podlane_ipam::{Api, EniView, Instance};
use podlane_messages::handover::policy_clause;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep},
};
use tracing::warn;

use super::{has_traces, is_chosen, placement, pods};
use crate::{
    cloud::{Cloud, PermissionVerdict},
    cluster::{Cluster, Condition, PodFacts, TAKEOVER_READY},
    datapath,
    host::{install, processes::OtherDaemons},
    policy::PolicyGate,
    settings::Settings,
};

/// aws-node is absent whenever its pod is replaced, which in a busy cluster can take a while. On a
/// node that has been given to podlane, it is not expected back.
const QUIET: Duration = Duration::from_mins(5);
const QUIET_IF_CHOSEN: Duration = Duration::from_secs(5);
/// The seconds between two probes are at least this many, and at most twice as many.
const PAUSE: u64 = 30;
const LONGEST_PAUSE: u64 = 1800;

#[derive(Debug, thiserror::Error)]
#[error("EC2 has throttled the check of ec2:{0}, which will be repeated")]
struct Throttled(Api);

pub struct Handover<'a> {
    pub cluster: &'a Cluster,
    pub daemons: &'a watch::Receiver<OtherDaemons>,
    pub policy: &'a PolicyGate,
    pub cloud: &'a Cloud,
    pub instance: &'a Instance,
    pub settings: &'a Settings,
}

impl Handover<'_> {
    /// Returns once the node is podlane's to take, and meanwhile says why it is not.
    pub async fn wait(&self, explain: impl Fn(String)) {
        if !has_traces() && !self.is_aws_node_active() {
            return;
        }
        let (mut seen, mut probe_at, mut probed) = (Instant::now(), Instant::now(), Ok(()));
        let (mut backoff, mut enis) = (PAUSE, Vec::new());
        loop {
            if probe_at <= Instant::now() {
                let outcome = self.probe(&mut enis).await;
                // Each node's probe is a dozen EC2 calls, out of the allowance that aws-node needs
                // too. Once that has gone, no pod can start here, and the probe is urgent.
                let is_throttled = outcome.as_ref().is_err_and(anyhow::Error::is::<Throttled>);
                let must_yield = is_throttled && self.is_aws_node_active();
                backoff = if must_yield { (2 * backoff).min(LONGEST_PAUSE) } else { PAUSE };
                let pause = if outcome.is_ok() { LONGEST_PAUSE } else { backoff };
                probed = outcome.map_err(|error| format!("{error:#}"));
                probe_at = Instant::now() + Duration::from_secs(fastrand::u64(pause..2 * pause));
            }
            let verdict =
                self.check_family().and(probed.clone()).and_then(|()| self.inspect_node());
            self.publish(&verdict).await;

            let obstacle = self.obstacle();
            if obstacle.is_some() {
                seen = Instant::now();
            } else if probed.is_err() {
                probe_at = probe_at.min(Instant::now() + Duration::from_secs(2 * PAUSE));
            }
            let situation = obstacle.unwrap_or("aws-node has just left this node");
            let next = match verdict {
                // Pods have started since the last probe.
                Ok(()) if obstacle.is_none() && seen.elapsed() >= self.quiet() => {
                    let Err(error) = self.check_placement(&mut enis).await else { return };
                    probed = Err(format!("{error:#}"));
                    probe_at = Instant::now() + Duration::from_secs(PAUSE);
                    continue;
                }
                Ok(()) => "`kubectl podlane migrate` moves the node".to_owned(),
                Err(failure) => format!("It could not take over: {failure}"),
            };
            explain(format!("{situation}, so podlane changes nothing. {next}"));
            sleep(Duration::from_millis(500)).await;
        }
    }

    fn quiet(&self) -> Duration {
        let is_chosen = self.cluster.view().borrow().node.as_ref().is_none_or(is_chosen);
        if is_chosen { QUIET_IF_CHOSEN } else { QUIET }
    }

    fn is_aws_node_active(&self) -> bool {
        let view = self.cluster.view();
        let has_pod = view.borrow().pods.iter().flatten().any(|(_, pod)| pod.is_aws_node);
        has_pod || self.daemons.borrow().aws_node
    }

    fn obstacle(&self) -> Option<&'static str> {
        if self.is_aws_node_active() {
            // One from before a reboot would sort ahead of aws-node's, with no agent behind it.
            if let Err(error) = install::withdraw_conflist() {
                warn!(error = format!("{error:#}"), "pods cannot start");
            }
            return Some("aws-node is active on this node");
        }
        let unknown = "aws-node has been here, and the API server has not said whether it still is";
        (!self.cluster.is_described()).then_some(unknown)
    }

    /// Whether the kernel, the verifier and IAM accept podlane, and it can carry every pod. This changes nothing.
    async fn probe(&self, enis: &mut Vec<EniView>) -> Result<()> {
        let Settings { ip_family, other_family_egress, addresses, .. } = self.settings;
        let families: &[_] = if ip_family.has_ipv6() || *other_family_egress {
            &IpFamily::BOTH
        } else {
            &[IpFamily::V4]
        };
        spawn_blocking(|| datapath::verify(families)).await??;
        let permissions =
            self.cloud.probe_permissions(self.instance, &addresses.housekeeping, *ip_family);
        for permission in permissions.await {
            match permission.verdict {
                PermissionVerdict::Denied(detail) => {
                    bail!("IAM denies ec2:{}: {detail}", permission.api)
                }
                PermissionVerdict::Unknown(detail) if !permission.api.mutates() => {
                    bail!("cannot call ec2:{}: {detail}", permission.api)
                }
                PermissionVerdict::Unanswered(detail) => {
                    bail!("cannot call ec2:{}: {detail}", permission.api)
                }
                PermissionVerdict::Throttled => return Err(Throttled(permission.api).into()),
                PermissionVerdict::Allowed | PermissionVerdict::Unknown(_) => {}
            }
        }
        enis.clear();
        self.check_placement(enis).await
    }

    async fn check_placement(&self, enis: &mut Vec<EniView>) -> Result<()> {
        placement::check(self.cloud, self.instance, self.settings, enis).await
    }

    /// A wrong family is named first, since it makes the check of IAM fail too.
    fn check_family(&self) -> Result<(), String> {
        let ours = self.settings.ip_family;
        match pods::family().filter(|it| !it.pick(ours.has_ipv4(), ours.has_ipv6())) {
            Some(family) => {
                Err(format!("aws-node's pods have {family} addresses; set ipFamily to match"))
            }
            None => Ok(()),
        }
    }

    /// Whether the pods that are there, and those to come, would work.
    fn inspect_node(&self) -> Result<(), String> {
        if let Some(file) = install::preferred_conflists().first() {
            let file = file.display();
            return Err(format!("the runtime uses {file}; remove it, or make it call podlane-cni"));
        }
        let policy = self.policy.status();
        if let Some(obstacle) = policy.obstacle.filter(|_| policy.mode.mode.denies()) {
            return Err(format!("network policy is not ready: {obstacle}"));
        }
        let view = self.cluster.view();
        let has_cards = !self.instance.other_cards.is_empty();
        let unserved = view.borrow().pods.iter().flatten().find_map(|(name, pod)| {
            Some(format!("{name} {}, or move it away", obstacle_in(pod, self.settings, has_cards)?))
        });
        unserved.map_or(Ok(()), Err)
    }

    /// `kubectl podlane migrate` moves only nodes that have this condition.
    async fn publish(&self, verdict: &Result<(), String>) {
        let Some(node) = self.cluster.own_node() else { return };
        let (reason, message) = match verdict {
            Ok(()) => {
                let mode = self.policy.status().mode;
                (
                    "ChecksPassed",
                    format!(
                        "the kernel, the verifier and IAM accept podlane; {}",
                        policy_clause(mode.mode, mode.is_default)
                    ),
                )
            }
            Err(failure) => ("ChecksFailed", failure.clone()),
        };
        let condition = Condition::new(TAKEOVER_READY, verdict.is_ok(), reason, message);
        let view = self.cluster.view();
        let shown = view.borrow().node.as_ref().map(|node| node.condition(TAKEOVER_READY).cloned());
        if shown.is_some_and(|shown| shown.as_ref() != Some(&condition))
            && let Err(error) = node.set_condition(&condition).await
        {
            warn!(error = error.to_string(), "cannot set the Node's condition");
            sleep(Duration::from_secs(5)).await;
        }
    }
}

/// Why a running pod would lose its network at the takeover, and what would prevent that.
fn obstacle_in(pod: &PodFacts, settings: &Settings, has_cards: bool) -> Option<&'static str> {
    let uses_cards = pod.wants_every_card && has_cards;
    if pod.wants_own_eni && !settings.pod_security_groups.enabled {
        Some("has security groups of its own; set podSecurityGroups.enabled")
    } else if uses_cards && !settings.ip_family.has_ipv4() {
        Some(
            "uses every network card, which podlane supports only in IPv4; keep this node with aws-node",
        )
    } else {
        (uses_cards && !settings.multi_nic).then_some("uses every network card; set multiNic")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_settings;

    #[test]
    fn a_pod_on_several_cards_is_taken_over_only_with_multi_nic_and_in_ipv4() {
        let pod = PodFacts { wants_every_card: true, ..PodFacts::default() };
        let obstacle = |yaml, has_cards| obstacle_in(&pod, &test_settings(yaml), has_cards);
        assert_eq!(obstacle("multiNic: true", true), None);
        assert_eq!(obstacle("ipFamily: ipv6", false), None);
        assert!(obstacle("{}", true).unwrap().contains("set multiNic"));
        assert!(
            obstacle("{multiNic: true, ipFamily: ipv6}", true).unwrap().contains("only in IPv4")
        );
    }
}
