//! Keeps the node's PodIdentities true to its pods.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream};
use hyper::Method;
use serde::Deserialize;
use serde_json::json;
use tokio::{sync::watch::Receiver, time::sleep};

use super::identity::{self, API_VERSION, Description, Identity, KIND, NODE_LABEL, PATH, Slots};
use crate::{
    clock,
    cluster::{
        Cluster, OwnNode,
        watch::{self, Change, Changes, Failure, Name},
    },
    notices::{Notices, Problem},
};

/// Absent until the node's pods are known.
pub type WantedIdentities = Option<Vec<Description>>;

const CONCURRENT_WRITES: usize = 8;
const JSON: &str = "application/json";

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    #[serde(default)]
    spec: serde_json::Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    resource_version: String,
}

/// What each slot holds, as of a resource version. The watch may be behind this node's own writes.
type KnownSlots = BTreeMap<Name, (u64, Option<Identity>)>;

pub async fn run(
    cluster: Cluster,
    node: OwnNode,
    mut wanted: Receiver<WantedIdentities>,
    notices: Notices,
) {
    let mut view = cluster.view();
    loop {
        // A Node that is deleted takes its identities with it, and may register again.
        let uid = view.borrow_and_update().node.as_ref().map(|node| node.uid.clone());
        let publish = async {
            match &uid {
                Some(uid) => {
                    Publisher { node: &node, uid, notices: &notices }
                        .run(&cluster, &mut wanted)
                        .await;
                }
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = publish => return,
            _ = view.wait_for(|view| view.node.as_ref().map(|node| &node.uid) != uid.as_ref()) => {}
        }
    }
}

struct Publisher<'a> {
    node: &'a OwnNode,
    uid: &'a str,
    notices: &'a Notices,
}

impl Publisher<'_> {
    async fn run(&self, cluster: &Cluster, wanted: &mut Receiver<WantedIdentities>) {
        let own = identity::collection().with_labels(format!("{NODE_LABEL}={}", self.uid));
        let digest = |Object { metadata, spec }| {
            // One that cannot be read holds up every node, so it must differ from all that is wanted.
            let held = Option::deserialize(spec).unwrap_or(Some(Identity::default()));
            Some((metadata.resource_version.parse().ok()?, held))
        };
        let (mut changes, _) = cluster.watches().follow(&self.node.client, own, digest);
        let mut known = KnownSlots::new();
        if let Some(list) = changes.next().await {
            list.apply(&mut known);
        }
        loop {
            let pods = wanted.borrow_and_update().clone();
            let failure = match pods {
                Some(pods) => self.publish(&mut known, &pods).await.err(),
                None => None,
            };
            let message =
                failure.as_ref().map(|failure| format!("cannot write a {KIND}: {failure}"));
            self.notices.set_announcing_once(Problem::PodsNotPublished, message);
            if let Some(failure) = &failure {
                sleep(
                    failure
                        .retry_after()
                        .unwrap_or(Duration::from_millis(fastrand::u64(500..2000))),
                )
                .await;
            }
            tokio::select! {
                biased;
                () = await_news(&mut changes, &mut known) => {}
                () = async {}, if failure.is_some() => {}
                told = wanted.changed() => if told.is_err() { return },
            }
        }
    }

    async fn publish(&self, known: &mut KnownSlots, pods: &[Description]) -> Result<(), Failure> {
        let slots: Slots =
            known.iter().map(|(name, (_, held))| (name.clone(), held.clone())).collect();
        let now = clock::unix_seconds().cast_signed();
        let writes = identity::plan_writes(&self.node.name, &slots, pods, now);
        let mut outcomes = stream::iter(writes)
            .map(|(name, held)| async {
                Ok::<_, Failure>((self.write(&name, held.as_ref()).await?, name, held))
            })
            .buffer_unordered(CONCURRENT_WRITES);
        while let Some(outcome) = outcomes.next().await {
            let (version, name, held) = outcome?;
            known.insert(name, (version, held));
        }
        Ok(())
    }

    /// Returns the new resource version.
    async fn write(&self, name: &str, held: Option<&Identity>) -> Result<u64, Failure> {
        let client = &self.node.client;
        let mut labels = json!(held.map(|it| it.pod.address_labels()).unwrap_or_default());
        labels[NODE_LABEL] = self.uid.into();
        let owners =
            json!([{"apiVersion": "v1", "kind": "Node", "name": self.node.name, "uid": self.uid}]);
        let set = |path: &str, value| json!({"op": "add", "path": path, "value": value});
        let patch = json!([
            set("/spec", json!(held)),
            set("/metadata/labels", labels.clone()),
            set("/metadata/ownerReferences", owners.clone()),
            // This removes them for good, and every agent would get them with each change.
            set("/metadata/managedFields", json!([{}])),
        ]);
        let how = (Method::PATCH, "application/json-patch+json");
        match watch::write(client, how, &format!("{PATH}/{name}"), &patch).await {
            Err(failure) if failure.code() == Some(404) => {
                let metadata = json!({"name": name, "labels": labels, "ownerReferences": owners});
                let object = json!({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": held});
                watch::write(client, (Method::POST, JSON), PATH, &object).await
            }
            outcome => outcome,
        }
    }
}

/// Returns once somebody else has changed a slot.
async fn await_news(changes: &mut Changes<(u64, Option<Identity>)>, known: &mut KnownSlots) {
    while let Some(change) = changes.next().await {
        let is_echo = matches!(&change, Change::One(name, Some((version, _))) if known.get(name).is_some_and(|(written, _)| version <= written));
        if !is_echo {
            return change.apply(known);
        }
    }
}

/// Deletes the identities of a node that podlane leaves, so that no other goes on believing them.
pub async fn withdraw_identities(node: &OwnNode) -> Result<(), Failure> {
    let Some(uid) = node.facts().await?.map(|node| node.uid) else { return Ok(()) };
    let path = format!("{PATH}?labelSelector={NODE_LABEL}%3D{uid}");
    match watch::write(&node.client, (Method::DELETE, JSON), &path, &json!({})).await {
        Err(failure) if failure.code() != Some(404) => Err(failure),
        _ => Ok(()),
    }
}
