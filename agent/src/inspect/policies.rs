//! The rules that the maps have for each pod.

use std::time::Duration;

use anyhow::{Result, ensure};
use backon::{BlockingRetryable, ConstantBuilder};
use podlane_abi::wide::Subject;
use podlane_messages::policies::PodRules;
use podlane_policy::{ListedRule, Listing};

use crate::{
    datapath::SubjectsInForce,
    names::Names,
    report::{PodReport, Report},
    store,
};

fn rules_of(pod: &PodReport, subjects: &[Subject], listing: &Listing) -> Vec<ListedRule> {
    let subject = subjects.iter().find(|subject| subject.address == pod.address);
    let sets = subject.into_iter().flat_map(|subject| [subject.ingress, subject.egress]);
    sets.flat_map(|set| listing.enforced(set)).collect()
}

#[derive(Debug, thiserror::Error)]
#[error("the agent has not recorded the rules that are in force; see `podlane status`")]
struct NotRecorded;

/// The agent writes the words for a generation just after it has put that in force.
fn in_force() -> Result<(SubjectsInForce, Listing)> {
    let read_alike = || {
        let (subjects, listing) = (SubjectsInForce::read()?, store::read_policy_rules()?);
        ensure!(listing.generation == subjects.switch.generation, NotRecorded);
        Ok((subjects, listing))
    };
    let pauses = ConstantBuilder::new().with_delay(Duration::from_millis(100)).with_max_times(20);
    read_alike.retry(pauses).when(anyhow::Error::is::<NotRecorded>).call()
}

/// `pod` is NAME or NAMESPACE/NAME.
pub fn list(report: &Report, pod: Option<&str>) -> Result<Vec<PodRules>> {
    let (names, (subjects, listing)) = (Names::of(report), in_force()?);
    let enforced = subjects.switch.is_audit == 0;
    let only = pod.map(|pod| names.interface_of(pod)).transpose()?;
    let pods =
        names.interfaces().iter().filter(|pod| only.is_none_or(|only| only.address == pod.address));
    let row = |pod: &PodReport| {
        let namespace = pod.pod.split_once('/').map_or("", |(namespace, _)| namespace);
        let audited = listing.audit.as_ref().map(|audit| rules_of(pod, &subjects.audited, audit));
        PodRules {
            pod: pod.pod.clone(),
            address: pod.address,
            enforced,
            rules: rules_of(pod, &subjects.enforced, &listing),
            audited_rules: audited.unwrap_or_default(),
            refusals: listing.refusals(namespace).cloned().collect(),
        }
    };
    let mut rows: Vec<_> = pods.map(row).collect();
    rows.sort_by(|a, b| a.pod.cmp(&b.pod));
    Ok(rows)
}
