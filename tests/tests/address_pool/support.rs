//! Steps that most tests of this suite take.

use std::collections::{BTreeMap, BTreeSet};

use podlane_tests::*;

pub const ON_DEMAND: &str = "pool: {warmIps: 0}";

/// Adds a cooldown of one second to `settings`.
pub fn with_short_cooldown(settings: &str) -> String {
    format!("cooldownSeconds: 1\n{settings}\n")
}

/// A lab with `node1` alone.
pub fn one_node(instance_type: &str, settings: &str) -> Result<TestLab> {
    TestLab::up(
        Spec::workers(1).instance_type(instance_type).settings(&with_short_cooldown(settings)),
    )
}

/// Starts `count` ADDs at once.
pub fn add_pods(lab: &TestLab, node: &str, stem: &str, count: usize) -> Result<Vec<Pod>> {
    in_parallel(0..count, |n| lab.add_pod(node, &format!("{stem}-{n}"))).into_iter().collect()
}

pub fn del_pods(lab: &TestLab, pods: &[Pod]) -> Result<()> {
    in_parallel(pods, |pod| lab.del_pod(&pod.name)).into_iter().collect()
}

/// The message of an ADD that must fail for want of an address.
pub fn refusal(lab: &TestLab, node: &str) -> Result<String> {
    match lab.add_pod(node, &format!("{node}-refused")) {
        Ok(pod) => bail!("{node} served one more pod, at {}", pod.ip),
        Err(error) => Ok(error.downcast::<CniError>()?.msg),
    }
}

/// Waits until a node has so many ENIs, and so many addresses for pods on them.
pub fn settles_at(lab: &TestLab, node: &str, enis: usize, addresses: usize) -> Result<()> {
    eventually(&format!("{node} to hold {enis} ENIs and {addresses} addresses"), || {
        let node = lab.node(node)?;
        let held = (node.enis.len(), node.addresses().len() + 16 * node.prefixes().len());
        ensure!(held == (enis, addresses), "it holds {held:?}");
        Ok(())
    })
}

/// Waits until the unattached ENIs of the account are exactly these.
pub fn only_detached(lab: &TestLab, expected: &[String]) -> Result<()> {
    eventually("leaked ENIs to be deleted", || {
        let found: BTreeSet<_> = lab.status()?.detached_enis.into_iter().map(|e| e.id).collect();
        ensure!(found.iter().eq(BTreeSet::from_iter(expected)), "unattached: {found:?}");
        Ok(())
    })
}

/// Checks that no two pods share an address, and that the fabric delivers to each.
pub fn all_pods_work(lab: &TestLab) -> Result<()> {
    let (peer, mut seen) = (lab.netns("peer")?, BTreeSet::new());
    for pod in lab.pods()? {
        ensure!(seen.insert(pod.ip), "{} is held twice", pod.ip);
        eventually(&format!("{} to answer", pod.name), || ping(&peer, pod.ip))?;
    }
    Ok(())
}

pub fn mutating_calls(lab: &TestLab) -> Result<usize> {
    Ok(lab.calls()?.iter().filter(|call| call.is_mutating()).count())
}

pub fn add_eni(lab: &TestLab, spec: EniSpec) -> Result<String> {
    lab.fault(Fault::AddEni(spec))?.context("the lab named no ENI")
}

#[track_caller]
pub fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

/// The rows of a file of figures, by column name.
pub fn rows(csv: &str) -> Vec<BTreeMap<&str, &str>> {
    let header = csv.lines().next().unwrap_or_default();
    csv.lines().skip(1).map(|line| header.split(',').zip(line.split(',')).collect()).collect()
}
