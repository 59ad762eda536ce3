//! What the readiness probe answers.

use podlane_ipam::Summary;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Readiness {
    NotReady(String),
    /// aws-node has the node. That counts as ready, so that a rollout goes on.
    Waiting(String),
    Serving,
}

/// What the agent knows about its own health.
#[derive(Clone, Debug, Default)]
pub struct Health {
    /// An ADD has been able to succeed. It stays true when the pool later runs dry.
    pub has_served: bool,
    /// Why this release's programs did not load, if the previous one's are running.
    pub load_failure: Option<String>,
    /// What is wrong with the settings that this agent was rolled out with, if it runs on older ones.
    pub settings_failure: Option<String>,
    /// Why the conflist does not say what the settings do.
    pub conflist_failure: Option<String>,
    /// How many passes over the kernel's state have failed in a row, and why the last one did.
    failed_repairs: Option<(u32, String)>,
}

/// A pass is repeated each second, and may fail once when a link goes in the middle of it.
const TOLERATED_FAILURES: u32 = 5;

impl Health {
    pub fn note_repair(&mut self, outcome: &anyhow::Result<()>) {
        let before = self.failed_repairs.take().map_or(0, |(count, _)| count);
        let describe =
            |error| (before.saturating_add(1), format!("the node cannot be repaired: {error:#}"));
        self.failed_repairs = outcome.as_ref().err().map(describe);
    }

    fn failure(&self) -> Option<&String> {
        let lasting = self.failed_repairs.as_ref().filter(|(count, _)| *count > TOLERATED_FAILURES);
        self.load_failure
            .as_ref()
            .or(self.settings_failure.as_ref())
            .or(self.conflist_failure.as_ref())
            .or(lasting.map(|(_, why)| why))
    }
}

impl Readiness {
    pub fn starting() -> Self {
        Self::NotReady("the agent is starting".to_owned())
    }

    /// The readiness of an agent that has taken charge of the node.
    pub fn of(health: &Health, pool: &Summary) -> Self {
        match (health.failure(), &pool.trouble) {
            (Some(failure), _) => Self::NotReady(failure.clone()),
            _ if health.has_served => Self::Serving,
            (_, Some(cause)) => Self::NotReady(cause.to_string()),
            _ if pool.room.pods == 0 => Self::NotReady(pool.room.limit.to_string()),
            _ => Self::NotReady("EC2 has not confirmed the node's addresses yet".to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use podlane_ipam::{Api, Cause};

    use super::*;
    use crate::fixtures::{NOW, configuration, unconfirmed_inventory};

    fn pool(yaml: &str, trouble: Option<Cause>) -> Summary {
        Summary { trouble, ..unconfirmed_inventory(&configuration(yaml)).summary(NOW) }
    }

    fn throttled() -> Summary {
        pool("{}", Some(Cause::Throttled { api: Api::AssignPrivateIpAddresses }))
    }

    #[track_caller]
    fn is_unready(health: &Health, pool: &Summary, words: &str) {
        let readiness = Readiness::of(health, pool);
        assert!(
            matches!(&readiness, Readiness::NotReady(why) if why.contains(words)),
            "{readiness:?}"
        );
    }

    #[test]
    fn before_the_first_pod_can_start_the_probe_names_what_is_in_the_way() {
        let health = Health::default();
        is_unready(&health, &pool("{}", None), "has not confirmed");
        is_unready(&health, &throttled(), "throttling");
        is_unready(&health, &pool("pool: {maxIps: 0}", None), "maxIps is 0");
    }

    #[test]
    fn trouble_with_ec2_does_not_unready_an_agent_that_has_served() {
        let health = Health { has_served: true, ..Health::default() };
        assert_eq!(Readiness::of(&health, &throttled()), Readiness::Serving);
    }

    #[test]
    fn programs_that_did_not_load_halt_a_rollout_although_pods_are_served() {
        let health =
            Health { has_served: true, load_failure: Some("refused".into()), ..Health::default() };
        is_unready(&health, &pool("{}", None), "refused");
    }

    #[test]
    fn repairs_that_keep_failing_unready_the_agent_until_one_succeeds() {
        let (mut health, pool) =
            (Health { has_served: true, ..Health::default() }, pool("{}", None));
        for _ in 0..=TOLERATED_FAILURES {
            assert_eq!(Readiness::of(&health, &pool), Readiness::Serving);
            health.note_repair(&Err(anyhow::anyhow!("no MTU")));
        }
        is_unready(&health, &pool, "no MTU");
        health.note_repair(&Ok(()));
        assert_eq!(Readiness::of(&health, &pool), Readiness::Serving);
    }
}
