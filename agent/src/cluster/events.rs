//! Turns the agent's notices into Kubernetes Events.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use kube::api::PostParams;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tracing::warn;

use super::{OwnNode, View, marks, objects::EVENTS};
use crate::notices::{Subject, Warning};

/// kubelet repeats a failed ADD for ever, and one Event in this time says it all.
const QUIET: Duration = Duration::from_mins(5);
const MAX_MESSAGE_CHARS: usize = 1000;

pub async fn record(
    node: OwnNode,
    mut view: watch::Receiver<View>,
    mut notices: mpsc::Receiver<(Subject, Warning)>,
) {
    let _ = view.wait_for(|view| view.node.is_some()).await;
    let mut recent = BTreeMap::<_, Instant>::new();
    while let Some((subject, Warning { reason, message })) = notices.recv().await {
        let about = reference(&subject, &node.name, &view.borrow());
        let identity = (about.to_string(), reason.clone(), message.clone());
        recent.retain(|_, at| at.elapsed() < QUIET);
        if recent.contains_key(&identity) {
            continue;
        }
        let events =
            EVENTS.api(&node.client, Some(about["namespace"].as_str().unwrap_or("default")));
        let event = json!({
            "apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "podlane-"},
            "involvedObject": about, "type": "Warning", "reason": reason,
            "message": message.chars().take(MAX_MESSAGE_CHARS).collect::<String>(),
            "source": {"component": "podlane", "host": node.name},
            "count": 1, "firstTimestamp": marks::now(), "lastTimestamp": marks::now(),
        });
        let create = async {
            anyhow::Ok(
                events.create(&PostParams::default(), &serde_json::from_value(event)?).await?,
            )
        };
        match create.await {
            Ok(_) => drop(recent.insert(identity, Instant::now())),
            Err(error) => warn!(reason, error = error.to_string(), "cannot record an Event"),
        }
    }
}

fn reference(subject: &Subject, node: &str, view: &View) -> Value {
    let (kind, namespace, name, uid) = match subject {
        Subject::Node => ("Node", None, node, view.node.as_ref().map(|node| &node.uid)),
        Subject::Pod(pod) => {
            let uid = view.pods.as_ref().and_then(|pods| pods.get(pod)).map(|facts| &facts.uid);
            ("Pod", Some(&pod.namespace), pod.name.as_str(), uid)
        }
        Subject::Service { namespace, name, uid } => {
            ("Service", Some(namespace), name.as_str(), Some(uid))
        }
    };
    json!({"apiVersion": "v1", "kind": kind, "namespace": namespace, "name": name, "uid": uid})
}
