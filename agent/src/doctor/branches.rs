//! The trunk ENI, and the pods that have a branch on it.
use podlane_messages::output::joined;

use super::{Finding, fail, ok, together};
use crate::{cloud::Cloud, host::Snapshot, report::NodeReport};

pub(super) async fn examine(
    snapshot: &Snapshot,
    node: &NodeReport,
    cloud: Option<&Cloud>,
) -> Finding {
    let Some(trunk) = &node.trunk else {
        return if node.instance.can_have_trunk() {
            fail("the node has no trunk ENI; `podlane status` says why")
        } else {
            ok(format!(
                "a {} takes no trunk ENI, so such pods go elsewhere",
                node.instance.instance_type
            ))
        };
    };
    let pods: Vec<_> = node
        .pods
        .iter()
        .filter_map(|pod| Some((pod, pod.eni.as_ref()?, pod.branch.as_ref()?)))
        .collect();
    let mut faults = Vec::new();
    if !snapshot.link_with(trunk.mac).is_some_and(|link| link.has_carrier) {
        faults.push(fail(format!("the link of the trunk {} is missing or down", trunk.id)));
    }
    if let Some(cloud) = cloud.filter(|_| !pods.is_empty())
        && let Ok(known) =
            cloud.groups_of(&pods.iter().map(|&(_, eni, _)| eni.clone()).collect()).await
    {
        // A description can lag behind a new branch.
        let gone =
            pods.iter().filter(|(pod, eni, _)| pod.age_seconds > 30 && !known.contains_key(eni));
        faults.extend(gone.map(|(pod, eni, _)| {
            fail(format!("EC2 no longer has {eni}, the branch of {}; delete the pod", pod.pod))
        }));
    }
    let listed = pods.iter().map(|(pod, _, branch)| format!("{} ({branch})", pod.pod));
    together(faults, format!("the trunk {} has these branches: {}", trunk.id, joined(listed)))
}
