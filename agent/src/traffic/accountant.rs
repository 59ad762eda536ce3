//! Keeps the stored [`Accounts`] in step with the node's pods and Services, off the event loop.

use std::time::Duration;

use anyhow::Result;
use podlane_state::accounts::{Accounts, CountedEnd, Owner, Owners};
use tokio::{
    sync::mpsc,
    task::block_in_place,
    time::{sleep, timeout},
};
use tracing::warn;

use super::service_at;
use crate::{clock, cluster::View, datapath, policy::Interfaces, services::ServiceNames, store};

/// A burst of ADDs or DELs costs one write.
const PAUSE: Duration = Duration::from_millis(200);
/// How often it looks for frontends that the node has begun to pass connections on for.
const ROUND: Duration = Duration::from_secs(30);

/// The handle of the task. It tells the task of every change, so that even the briefest pod is known.
pub struct Accountant {
    pods: Option<Owners>,
    changes: mpsc::UnboundedSender<Owners>,
}

impl Accountant {
    pub fn start(services: ServiceNames) -> Self {
        let (changes, received) = mpsc::unbounded_channel();
        tokio::spawn(run(received, services));
        Self { pods: None, changes }
    }

    pub fn set_pods(&mut self, interfaces: &Interfaces, view: &View) {
        let owners = interfaces.values().map(|(pod, veth)| {
            let workload = view.pod(pod).and_then(|facts| facts.workload.clone());
            (
                CountedEnd::Veth(*veth),
                Owner { namespace: pod.namespace.clone(), name: pod.name.clone(), workload },
            )
        });
        let owners: Owners = owners.collect();
        if self.pods.as_ref() != Some(&owners) {
            let _ = self.changes.send(owners.clone());
            self.pods = Some(owners);
        }
    }
}

async fn run(mut changes: mpsc::UnboundedReceiver<Owners>, services: ServiceNames) {
    let Some(mut pods) = changes.recv().await else { return };
    let mut saved = store::load_accounts();
    let mut accounts = saved.clone().unwrap_or_else(|| Accounts::starting_at(clock::second()));
    loop {
        loop {
            for (&source, owner) in &pods {
                accounts.open(source, owner.clone());
            }
            let Ok(later) = changes.try_recv() else { break };
            pods = later;
        }
        if let Err(error) = settle(&mut accounts, &mut saved, &pods, &services).await {
            warn!(error = format!("{error:#}"), "cannot keep the counts of bytes");
        }
        sleep(PAUSE).await;
        match timeout(ROUND, changes.recv()).await {
            Ok(Some(later)) => pods = later,
            Ok(None) => return,
            Err(_) => {}
        }
    }
}

/// Closes the accounts of what has gone, and deletes its counts only once that is saved.
async fn settle(
    accounts: &mut Accounts,
    saved: &mut Option<Accounts>,
    pods: &Owners,
    services: &ServiceNames,
) -> Result<()> {
    let counts = block_in_place(datapath::traffic_counts)?;
    let frontends: Vec<_> =
        counts.keys().copied().filter(|it| matches!(it, CountedEnd::Frontend(..))).collect();
    let services = if frontends.is_empty() { Vec::new() } else { services.list().await };
    let mut present = pods.clone();
    for source in frontends {
        let owner = service_at(source, &services);
        accounts.open(source, owner.clone());
        // While no Service is known, as after a start, none is known to have gone.
        let is_same = accounts.owners.get(&source) == Some(&owner) && !owner.namespace.is_empty();
        present.extend((is_same || services.is_empty()).then_some((source, owner)));
    }
    let gone: Vec<_> =
        accounts.owners.keys().copied().filter(|it| !present.contains_key(it)).collect();
    for &source in &gone {
        accounts.close(source, &counts);
    }
    if saved.as_ref() != Some(accounts) {
        block_in_place(|| store::save_accounts(accounts))?;
        *saved = Some(accounts.clone());
    }
    // A pod that is newer than `pods` has a higher index than all that have gone.
    let newest = pods.keys().chain(&gone).filter(|it| matches!(it, CountedEnd::Veth(_))).max();
    let is_over = |source| {
        counts.contains_key(&source)
            && !present.contains_key(&source)
            && (gone.contains(&source) || Some(&source) < newest)
    };
    if counts.keys().any(|&source| is_over(source)) {
        block_in_place(|| datapath::forget_traffic(is_over))?;
    }
    Ok(())
}
