//! Matches the node's interfaces with the pods that the API server describes.

use std::{collections::BTreeMap, net::IpAddr};

use podlane_cni::protocol::PodName;
use podlane_policy::{LocalPod, Pod};

use super::identity::Description;
use crate::{
    cluster::{BoundPods, PodFacts},
    pod::AddressOrigin,
    store::KnownPod,
};

/// The pod that has each address, and the index of its veth.
pub type Interfaces = BTreeMap<IpAddr, (PodName, u32)>;

/// An interface stays with the pod that it was first matched with. That pod may leave the API, and
/// another take its name, while its containers are still stopping.
#[derive(Default)]
pub struct LocalPods(pub BTreeMap<u32, (String, KnownPod)>);

fn describe(name: &PodName, facts: &PodFacts) -> (String, KnownPod) {
    let (namespace, labels) = (name.namespace.clone(), facts.labels.clone().into_iter().collect());
    (
        facts.uid.clone(),
        KnownPod {
            namespace,
            labels,
            ports: facts.named_ports.clone(),
            workload: facts.workload.clone(),
        },
    )
}

impl LocalPods {
    /// Says which pod an ADD was for.
    pub fn bind(&mut self, veth: u32, name: &PodName, facts: &PodFacts) {
        self.0.insert(veth, describe(name, facts));
    }

    /// A pod that the API server has never described has no labels.
    pub fn update(
        &mut self,
        interfaces: &Interfaces,
        bound: &BoundPods,
    ) -> BTreeMap<IpAddr, LocalPod> {
        self.0.retain(|veth, _| interfaces.values().any(|(_, other)| other == veth));
        let pods = interfaces.iter().map(|(&address, (name, veth))| {
            let known = self.0.get(veth);
            // A static pod's mirror may be deleted and made again.
            let is_same = |facts: &&PodFacts| {
                known.is_none_or(|(uid, _)| *uid == facts.uid) || facts.static_uid.is_some()
            };
            if let Some(facts) = bound.get(name).filter(is_same) {
                self.bind(*veth, name, facts);
            }
            let unknown = || describe(name, &PodFacts::default()).1;
            let pod = self.0.get(veth).map_or_else(unknown, |(_, pod)| pod.clone());
            let labels = pod.labels.into_iter().collect::<BTreeMap<_, _>>().into();
            let pod = Pod { namespace: pod.namespace.into(), labels, ports: pod.ports };
            (address, LocalPod { pod, veth: *veth, last_veth: *veth })
        });
        let mut pods: BTreeMap<_, _> = pods.collect();
        let owner = |address| {
            let (name, veth) = &interfaces[&address];
            (name, self.0.get(veth).map(|(uid, _)| uid))
        };
        let mut last_veths = BTreeMap::<_, u32>::new();
        for (&address, pod) in &pods {
            let last = last_veths.entry(owner(address)).or_default();
            *last = pod.veth.max(*last);
        }
        for (&address, pod) in &mut pods {
            pod.last_veth = last_veths[&owner(address)];
        }
        pods
    }
}

impl LocalPods {
    /// What other nodes are told of each pod. They never see its egress address.
    pub fn descriptions(&self, interfaces: &Interfaces) -> Vec<Description> {
        let mut all = BTreeMap::<_, Description>::new();
        let visible = interfaces
            .iter()
            .filter(|&(&it, _)| AddressOrigin::of(it) != AddressOrigin::EgressRange);
        for (&address, (name, veth)) in visible {
            let (uid, pod) = self.0.get(veth).cloned().unwrap_or_default();
            let description = all.entry((name, uid.clone())).or_insert_with(|| Description {
                namespace: name.namespace.clone(),
                name: name.name.clone(),
                uid,
                addresses: Vec::new(),
                veth: *veth,
                labels: pod.labels.into_iter().collect(),
                ports: pod.ports.into(),
                workload: pod.workload,
            });
            description.addresses.push(address);
        }
        all.into_values().collect()
    }
}

/// The interfaces that the node would have if it were podlane's. Their veths are made up.
pub fn expected_interfaces(bound: &BoundPods) -> Interfaces {
    let addressed = bound.iter().filter(|(_, facts)| !facts.host_network).zip(1..);
    addressed
        .filter_map(|((name, facts), veth)| Some((facts.address?, (name.clone(), veth))))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_follows_its_own_pods_labels_and_not_a_namesakes() {
        let name = PodName { namespace: "a".into(), name: "job".into() };
        let (address, mut pods) = (IpAddr::from([10, 0, 0, 9]), LocalPods::default());
        let labels = |role: &str| BTreeMap::from([("role".to_owned(), role.to_owned())]);
        let mut labels_after = |veth, uid: &str, role| {
            let facts = PodFacts { uid: uid.into(), labels: labels(role), ..PodFacts::default() };
            let interfaces = Interfaces::from([(address, (name.clone(), veth))]);
            pods.update(&interfaces, &BoundPods::from([(name.clone(), facts)]))
                .remove(&address)
                .unwrap()
                .pod
                .labels
        };
        assert_eq!(labels_after(1, "first", "old"), labels("old").into());
        assert_eq!(labels_after(1, "first", "edited"), labels("edited").into());
        assert_eq!(labels_after(1, "second", "new"), labels("edited").into());
        assert_eq!(labels_after(2, "second", "new"), labels("new").into());
    }
}
