//! Joins what the watches say of each pod on another node.
//!
//! The pod's node knows its addresses best, and publishes them. The Pod itself is the authority on its
//! labels, and is all that there is for a pod of a node that podlane does not serve.
//!
//! A watch by labels loses a Pod that has lost those labels. If the pod's agent is down or behind, its
//! identity still has them. Such an identity is *suspect*, and its namespace has to be watched.

use std::collections::{BTreeMap, BTreeSet};

use podlane_policy::{PodScope, RemotePod, Selector};

use crate::cluster::watch::{Change, Name};

/// The watch that an object comes from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PodWatch {
    Identities,
    Pods(PodScope),
}

/// What one object says of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodRecord {
    /// `namespace/name/uid`.
    pub key: Name,
    pub pod: RemotePod,
}

impl PodRecord {
    pub fn new(name: &str, uid: &str, pod: RemotePod) -> Self {
        Self { key: format!("{}/{name}/{uid}", pod.pod.namespace).into(), pod }
    }
}

#[derive(Default)]
pub struct RemotePods {
    /// Each watch's objects, by the pod that they are about and then by their own name.
    records: BTreeMap<PodWatch, BTreeMap<(Name, Name), RemotePod>>,
    /// The pod that each of a watch's objects is about.
    keys: BTreeMap<PodWatch, BTreeMap<Name, Name>>,
    /// The pods whose identities are to be compared with the watches by labels.
    unreviewed: BTreeSet<Name>,
    /// Those that disagreed at the last review, each with whether it is suspect by now.
    disputed: BTreeMap<Name, bool>,
}

fn namespace_of(key: &str) -> &str {
    key.split('/').next().unwrap_or_default()
}

impl RemotePods {
    /// Calls `set` with what is now known of each pod that the change bears on.
    pub fn apply(
        &mut self,
        origin: &PodWatch,
        change: Change<PodRecord>,
        mut set: impl FnMut(Name, Option<RemotePod>),
    ) {
        if let (PodWatch::Pods(PodScope::Labelled(_)), Change::All(_)) = (origin, &change) {
            let published =
                self.keys.get(&PodWatch::Identities).into_iter().flat_map(BTreeMap::values);
            self.unreviewed.extend(published.cloned());
        }
        let keys = self.keys.entry(origin.clone()).or_default();
        let records = self.records.entry(origin.clone()).or_default();
        let mut affected = Vec::new();
        let news: Vec<_> = match change {
            Change::One(object, record) => vec![(object, record)],
            Change::All(all) => {
                let gone = keys.keys().filter(|object| !all.contains_key(*object));
                let gone: Vec<_> = gone.map(|object| (object.clone(), None)).collect();
                gone.into_iter()
                    .chain(all.into_iter().map(|(object, it)| (object, Some(it))))
                    .collect()
            }
        };
        for (object, record) in news {
            if let Some(key) = keys.remove(&object) {
                records.remove(&(key.clone(), object.clone()));
                affected.push(key);
            }
            if let Some(PodRecord { key, pod }) = record {
                keys.insert(object.clone(), key.clone());
                records.insert((key.clone(), object), pod);
                affected.push(key);
            }
        }
        if keys.is_empty() {
            self.keys.remove(origin);
            self.records.remove(origin);
        }
        affected.dedup();
        for key in affected {
            let pod = self.join(&key);
            self.unreviewed.remove(&key);
            self.unreviewed.extend(pod.is_some().then(|| key.clone()));
            set(key, pod);
        }
    }

    /// Marks as suspect the identities that have disagreed with a watch by labels at two calls in a row. Two watches
    /// never tell of a change at quite the same moment.
    pub fn review(&mut self, selectors: &BTreeMap<PodScope, Selector>) {
        let watches: Vec<_> =
            selectors.iter().map(|(scope, it)| (PodWatch::Pods(scope.clone()), it)).collect();
        let disagrees = |key: &Name| {
            self.seen_by(&PodWatch::Identities, key).any(|published| {
                watches.iter().any(|(origin, selector)| {
                    selector.matches(&published.pod.labels)
                        && self.seen_by(origin, key).next().is_none()
                })
            })
        };
        let keys = self.unreviewed.iter().chain(self.disputed.keys()).filter(|key| disagrees(key));
        self.disputed = keys.map(|key| (key.clone(), self.disputed.contains_key(key))).collect();
        self.unreviewed.clear();
    }

    /// The namespaces of the pods whose identities are suspect.
    pub fn suspect_namespaces(&self) -> BTreeSet<&str> {
        let suspect = self.disputed.iter().filter(|(_, is_suspect)| **is_suspect);
        suspect.map(|(key, _)| namespace_of(key)).collect()
    }

    /// What one watch's objects say of a pod.
    fn seen_by(&self, origin: &PodWatch, key: &Name) -> impl Iterator<Item = &RemotePod> {
        let all = self.records.get(origin).into_iter();
        let onwards = all.flat_map(|all| all.range((key.clone(), Name::default())..));
        onwards.take_while(move |((other, _), _)| other == key).map(|(_, pod)| pod)
    }

    fn join(&self, key: &Name) -> Option<RemotePod> {
        let could_have_it = |origin: &&PodWatch| match origin {
            PodWatch::Identities => false,
            PodWatch::Pods(PodScope::Namespace(name)) => name == namespace_of(key),
            PodWatch::Pods(_) => true,
        };
        let published = self.seen_by(&PodWatch::Identities, key).max_by_key(|pod| pod.created);
        let watched =
            self.records.keys().filter(could_have_it).find_map(|it| self.seen_by(it, key).last());
        match (published, watched) {
            (Some(published), Some(watched)) => {
                Some(RemotePod { pod: watched.pod.clone(), ..published.clone() })
            }
            _ => published.or(watched).cloned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use podlane_policy::Pod;

    use super::*;

    fn record(uid: &str, address: u8, role: &str, is_published: bool) -> PodRecord {
        let labels = BTreeMap::from([("role".to_owned(), role.to_owned())]).into();
        let pod = Pod { namespace: "shop".into(), labels, ports: [].into() };
        let addresses = [[10, 0, 0, address].into()].into();
        PodRecord::new("web", uid, RemotePod { pod, addresses, created: 0, is_published })
    }

    #[test]
    fn addresses_come_from_the_pods_node_and_labels_from_the_pod() {
        let (mut pods, mut known) = (RemotePods::default(), BTreeMap::new());
        let mut after = |origin: &PodWatch, change| {
            pods.apply(origin, change, |key, pod| Change::One(key, pod).apply(&mut known));
            known.values().cloned().collect::<Vec<_>>()
        };
        let one = |object: &str, record| Change::One(object.into(), Some(record));
        let shop = PodWatch::Pods(PodScope::Namespace("shop".into()));
        let listed = record("1", 1, "new", false);
        assert_eq!(
            after(&shop, one("shop/web", listed.clone())),
            std::slice::from_ref(&listed.pod)
        );

        let published = one("node.0", record("1", 2, "old", true));
        assert_eq!(after(&PodWatch::Identities, published), [record("1", 2, "new", true).pod]);

        let namesake = record("2", 2, "other", true);
        let both = after(&PodWatch::Identities, one("node.0", namesake.clone()));
        assert_eq!(both, [listed.pod, namesake.pod.clone()]);
        assert_eq!(after(&shop, Change::All(BTreeMap::new())), [namesake.pod]);
    }

    #[test]
    fn an_identity_is_suspect_while_it_has_labels_that_a_watch_of_them_does_not_see() {
        let scope = PodScope::Labelled("role=friend".into());
        let selector = serde_json::from_str(r#"{"matchLabels": {"role": "friend"}}"#).unwrap();
        let (selectors, friends) = ([(scope.clone(), selector)].into(), PodWatch::Pods(scope));
        let mut pods = RemotePods::default();
        let mut suspects_after = |origin: &PodWatch, role: Option<&str>| {
            let seen = role.map(|role| record("1", 1, role, true));
            pods.apply(origin, Change::One("object".into(), seen), |_, _| ());
            [(); 2].map(|()| {
                pods.review(&selectors);
                pods.suspect_namespaces().contains("shop")
            })
        };
        assert_eq!(suspects_after(&friends, Some("friend")), [false, false]);
        assert_eq!(suspects_after(&PodWatch::Identities, Some("friend")), [false, false]);
        assert_eq!(suspects_after(&friends, None), [false, true]);
        assert_eq!(suspects_after(&PodWatch::Identities, Some("stranger")), [false, false]);
    }
}
