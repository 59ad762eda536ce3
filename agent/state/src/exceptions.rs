//! Which pods take the stack, and which may send from other addresses.

use podlane_cni_types::protocol::PodName;

use crate::{cluster::View, pod::Exceptions, settings::Router};

/// Only the settings let a pod use other addresses. Its author can at most ask for the stack.
///
/// `None` if the answer depends on what the API server has not said of the pod. What was decided
/// before then stands.
pub fn exceptions(
    name: &PodName,
    routers: &[Router],
    view: &View,
    has_cluster: bool,
) -> Option<Exceptions> {
    let facts = view.pods.as_ref().and_then(|pods| pods.get(name));
    if has_cluster && facts.is_none() {
        return None;
    }
    let has_label = |(key, value)| facts.and_then(|facts| facts.labels.get(key)) == Some(value);
    let matching = routers
        .iter()
        .filter(|router| router.namespace == name.namespace && router.labels.iter().all(has_label));
    Some(Exceptions {
        takes_stack: facts.is_some_and(|facts| facts.declines_fast_path)
            || matching.clone().next().is_some(),
        sources: matching.flat_map(|router| router.sources.clone()).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cluster::PodFacts, fixtures::settings};

    fn decide(namespace: &str, facts: Option<PodFacts>) -> Option<(bool, usize)> {
        let yaml = "datapath: {routers: [{namespace: vpn, labels: {role: gateway}, sources: [192.168.0.0/24]}]}";
        let name = PodName { namespace: namespace.into(), name: "p".into() };
        let view =
            View { pods: facts.map(|facts| [(name.clone(), facts)].into()), ..View::default() };
        let decided = exceptions(&name, &settings(yaml).datapath.routers, &view, true)?;
        Some((decided.takes_stack, decided.sources.len()))
    }

    #[test]
    fn a_label_makes_a_router_only_in_the_namespace_that_the_settings_name() {
        let labelled =
            PodFacts { labels: [("role".into(), "gateway".into())].into(), ..PodFacts::default() };
        assert_eq!(decide("vpn", Some(labelled.clone())), Some((true, 1)));
        assert_eq!(decide("default", Some(labelled)), Some((false, 0)));
        assert_eq!(decide("vpn", Some(PodFacts::default())), Some((false, 0)));
    }

    #[test]
    fn the_annotation_gives_the_stack_and_an_unknown_pod_keeps_what_it_has() {
        let annotated = PodFacts { declines_fast_path: true, ..PodFacts::default() };
        assert_eq!(decide("default", Some(annotated)), Some((true, 0)));
        assert_eq!(decide("vpn", None), None);
    }
}
