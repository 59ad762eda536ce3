//! Asks for a trunk ENI where one can attach, and follows it and its branches in EC2.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, bail, ensure};
use backon::{BackoffBuilder, ExponentialBuilder, Retryable};
use podlane_ipam::{EniId, EniKind, EniView, Instance};
use tokio::{
    sync::{mpsc::UnboundedSender, watch},
    time::{sleep, timeout},
};

use super::event::Event;
use crate::{
    cloud::Cloud,
    cluster::Cluster,
    notices::{Notices, Problem},
    state::Trunk,
};

/// EKS's controller takes some seconds to attach a trunk, so its absence is reported only after this.
const PATIENCE: Duration = Duration::from_secs(16);
const LONGEST_PAUSE: Duration = Duration::from_mins(10);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(4))
    .with_max_delay(LONGEST_PAUSE)
    .without_max_times();

/// What the event loop tells the task that keeps the trunk.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct TrunkInputs {
    pub is_known: bool,
    /// The trunk is to be in this ENIConfig's subnet.
    pub eni_config: Option<String>,
    /// It is not known yet which subnet that is.
    pub awaits_eni_config: bool,
    /// The Node advertises branches, as it does once the trunk is attached.
    pub offers_branches: bool,
    pub eni_count: usize,
    pub branches: BTreeSet<EniId>,
}

pub struct TrunkKeeper {
    pub cloud: Cloud,
    pub cluster: Cluster,
    pub instance: Instance,
    pub notices: Notices,
    pub events: UnboundedSender<Event>,
    /// False on a node that only keeps the branches that it has.
    pub may_ask: bool,
}

fn is_trunk(eni: &EniView) -> bool {
    eni.kind == EniKind::Trunk
}

/// Looks once for a trunk that no pod needs, so that it is brought up. EKS's monitoring has a node
/// replaced that leaves a link down.
pub async fn find_unused(cloud: Cloud, instance: Instance, events: UnboundedSender<Event>) {
    let describe = || cloud.enis_with_ranges(&instance, is_trunk);
    if let Some(trunk) = describe.retry(BACKOFF).await.ok().and_then(|enis| Trunk::among(&enis)) {
        let _ = events.send(Event::Trunk(Some(trunk)));
    }
}

impl TrunkKeeper {
    pub async fn run(self, mut inputs: watch::Receiver<TrunkInputs>) {
        // The first values say nothing yet.
        if inputs.wait_for(|current| current.is_known).await.is_err() {
            return;
        }
        let (mut backoff, mut pause, mut has_trunk) = (BACKOFF.build(), Duration::ZERO, false);
        loop {
            let current = inputs.borrow_and_update().clone();
            if !has_trunk {
                let outcome = self.find_or_ask(&current).await;
                has_trunk = outcome.is_ok();
                let problem = outcome.err().filter(|_| pause >= PATIENCE);
                let message = |error| {
                    format!(
                        "pods with security groups cannot start, because this node has no trunk ENI: {error:#}"
                    )
                };
                self.notices.set(Problem::NoTrunk, problem.map(message));
            }
            let is_settled = has_trunk && self.describe_branches(&current.branches).await;
            if is_settled {
                (backoff, pause) = (BACKOFF.build(), Duration::ZERO);
            } else {
                pause = backoff.next().unwrap_or(LONGEST_PAUSE);
            }
            let wait = if is_settled { 3 * LONGEST_PAUSE } else { pause };
            match timeout(wait, inputs.changed()).await {
                Ok(Err(_)) => return,
                Ok(Ok(())) => {
                    // A burst of pods costs one call.
                    sleep(Duration::from_millis(500)).await;
                    let new = inputs.borrow();
                    has_trunk &= (new.offers_branches, new.eni_count)
                        == (current.offers_branches, current.eni_count);
                }
                Err(_) => has_trunk = false,
            }
        }
    }

    /// Succeeds if the node has a trunk.
    async fn find_or_ask(&self, current: &TrunkInputs) -> Result<()> {
        let enis = self.cloud.enis_with_ranges(&self.instance, is_trunk).await?;
        let trunk = Trunk::among(&enis);
        let _ = self.events.send(Event::Trunk(trunk.clone()));
        if trunk.is_some() {
            return Ok(());
        }
        let slots = self.instance.limits.enis;
        ensure!(enis.len() < slots as usize, "all its {slots} ENI slots are taken; drain it once");
        ensure!(!current.awaits_eni_config, "its ENIConfig is not known");
        let Some(node) = self.cluster.own_node().filter(|_| self.may_ask) else {
            bail!("it has not asked for one")
        };
        node.ask_for_trunk(current.eni_config.as_deref()).await?;
        bail!("it has asked, and EKS's VPC resource controller has attached none; see its Events")
    }

    /// Returns whether EC2 knows them all.
    async fn describe_branches(&self, branches: &BTreeSet<EniId>) -> bool {
        if branches.is_empty() {
            return true;
        }
        let Ok(groups) = self.cloud.groups_of(branches).await else { return false };
        let knows_all = groups.len() == branches.len();
        let _ = self.events.send(Event::BranchGroups(groups));
        knows_all
    }
}
