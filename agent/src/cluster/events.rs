//! Turns the agent's notices into Kubernetes Events.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use podlane_policy::Identity;
use tokio::sync::{mpsc, watch};
use tracing::warn;

use super::{OwnNode, View};
use crate::notices::{Notice, Subject};

/// kubelet repeats a failed ADD for ever, so the same Event is recorded only once in this time.
const QUIET: Duration = Duration::from_mins(5);
/// The API server's limit.
const MAX_MESSAGE_BYTES: usize = 1024;

pub async fn record(
    node: OwnNode,
    mut view: watch::Receiver<View>,
    mut notices: mpsc::Receiver<Notice>,
) {
    let _ = view.wait_for(|view| view.node.is_some()).await;
    let reporter = Reporter { controller: "podlane".into(), instance: Some(node.name.clone()) };
    let mut recent = BTreeMap::<_, Instant>::new();
    while let Some(Notice { subject, reason, mut message }) = notices.recv().await {
        let about = reference(&subject, &node.name, &view.borrow());
        let identity = (subject, about.uid.clone(), reason.to_string(), message.clone());
        recent.retain(|_, at| at.elapsed() < QUIET);
        if recent.contains_key(&identity) {
            continue;
        }
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let event = Event {
            type_: EventType::Warning,
            reason: reason.to_string(),
            note: Some(message),
            action: "Networking".into(),
            secondary: None,
        };
        // One recorder would fold Events with the same reason into a series, and lose the new message.
        match Recorder::new(node.client.clone(), reporter.clone()).publish(&event, &about).await {
            Ok(()) => drop(recent.insert(identity, Instant::now())),
            Err(error) => warn!(%reason, error = error.to_string(), "cannot record an Event"),
        }
    }
}

fn reference(subject: &Subject, node: &str, view: &View) -> ObjectReference {
    let mut api_version = "v1".to_owned();
    let (kind, namespace, name, uid) = match subject {
        Subject::Node => ("Node", None, node, view.node.as_ref().map(|node| &node.uid)),
        Subject::Pod(pod) => {
            let uid = view.pods.as_ref().and_then(|pods| pods.get(pod)).map(|facts| &facts.uid);
            ("Pod", Some(&pod.namespace), pod.name.as_str(), uid)
        }
        Subject::Policy(Identity { kind, namespace, name, uid }) => {
            api_version = format!("{}/{}", kind.group(), kind.version());
            (kind.name(), namespace.as_ref(), name.as_str(), Some(uid))
        }
    };
    ObjectReference {
        api_version: Some(api_version),
        kind: Some(kind.into()),
        namespace: namespace.cloned(),
        name: Some(name.into()),
        uid: uid.cloned(),
        ..ObjectReference::default()
    }
}
