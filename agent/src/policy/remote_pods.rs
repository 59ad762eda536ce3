//! Joins what the watches say of each pod on another node.
//!
//! The pod's node knows its addresses best, and publishes them. The Pod itself is the authority on its
//! labels, and is all that there is for a pod of a node that podlane does not serve.

use std::collections::BTreeMap;

use podlane_policy::{PodScope, RemotePod};

use crate::cluster::watch::{Change, Name};

/// The watch that an object comes from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Identities,
    Pods(PodScope),
}

/// What one object says of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sighting {
    /// `namespace/name/uid`.
    pub key: Name,
    pub pod: RemotePod,
}

impl Sighting {
    pub fn new(name: &str, uid: &str, pod: RemotePod) -> Self {
        Self { key: format!("{}/{name}/{uid}", pod.pod.namespace).into(), pod }
    }
}

#[derive(Default)]
pub struct RemotePods {
    /// Each watch's objects, by the pod that they are about and then by their own name.
    sightings: BTreeMap<Origin, BTreeMap<(Name, Name), RemotePod>>,
    /// The pod that each of a watch's objects is about.
    keys: BTreeMap<Origin, BTreeMap<Name, Name>>,
}

impl RemotePods {
    /// Calls `set` with what is now known of each pod that the change bears on.
    pub fn apply(
        &mut self,
        origin: &Origin,
        change: Change<Sighting>,
        mut set: impl FnMut(Name, Option<RemotePod>),
    ) {
        let keys = self.keys.entry(origin.clone()).or_default();
        let sightings = self.sightings.entry(origin.clone()).or_default();
        let mut affected = Vec::new();
        let news: Vec<_> = match change {
            Change::One(object, sighting) => vec![(object, sighting)],
            Change::All(all) => {
                let gone = keys.keys().filter(|object| !all.contains_key(*object));
                let gone: Vec<_> = gone.map(|object| (object.clone(), None)).collect();
                gone.into_iter()
                    .chain(all.into_iter().map(|(object, it)| (object, Some(it))))
                    .collect()
            }
        };
        for (object, sighting) in news {
            if let Some(key) = keys.remove(&object) {
                sightings.remove(&(key.clone(), object.clone()));
                affected.push(key);
            }
            if let Some(Sighting { key, pod }) = sighting {
                keys.insert(object.clone(), key.clone());
                sightings.insert((key.clone(), object), pod);
                affected.push(key);
            }
        }
        if keys.is_empty() {
            self.keys.remove(origin);
            self.sightings.remove(origin);
        }
        affected.dedup();
        for key in affected {
            set(key.clone(), self.join(&key));
        }
    }

    fn join(&self, key: &Name) -> Option<RemotePod> {
        let namespace = key.split('/').next().unwrap_or_default();
        let could_have_it = |origin: &Origin| !matches!(origin, Origin::Pods(PodScope::Namespace(other)) if other != namespace);
        let (mut published, mut watched) = (None::<&RemotePod>, None);
        for (origin, all) in self.sightings.iter().filter(|(origin, _)| could_have_it(origin)) {
            let from = (key.clone(), Name::default());
            let own =
                all.range(from..).take_while(|((other, _), _)| other == key).map(|(_, pod)| pod);
            match origin {
                Origin::Identities => published = own.max_by_key(|pod| pod.created),
                Origin::Pods(_) => watched = watched.or(own.last()),
            }
        }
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

    fn sighting(uid: &str, address: u8, role: &str, is_published: bool) -> Sighting {
        let labels = BTreeMap::from([("role".to_owned(), role.to_owned())]).into();
        let pod = Pod { namespace: "shop".into(), labels, ports: [].into() };
        let addresses = [[10, 0, 0, address].into()].into();
        Sighting::new("web", uid, RemotePod { pod, addresses, created: 0, is_published })
    }

    #[test]
    fn addresses_come_from_the_pods_node_and_labels_from_the_pod() {
        let (mut pods, mut known) = (RemotePods::default(), BTreeMap::new());
        let mut after = |origin: &Origin, change| {
            pods.apply(origin, change, |key, pod| Change::One(key, pod).apply(&mut known));
            known.values().cloned().collect::<Vec<_>>()
        };
        let one = |object: &str, sighting| Change::One(object.into(), Some(sighting));
        let shop = Origin::Pods(PodScope::Namespace("shop".into()));
        let listed = sighting("1", 1, "new", false);
        assert_eq!(
            after(&shop, one("shop/web", listed.clone())),
            std::slice::from_ref(&listed.pod)
        );

        let published = one("node.0", sighting("1", 2, "old", true));
        assert_eq!(after(&Origin::Identities, published), [sighting("1", 2, "new", true).pod]);

        let namesake = sighting("2", 2, "other", true);
        let both = after(&Origin::Identities, one("node.0", namesake.clone()));
        assert_eq!(both, [listed.pod, namesake.pod.clone()]);
        assert_eq!(after(&shop, Change::All(BTreeMap::new())), [namesake.pod]);
    }
}
