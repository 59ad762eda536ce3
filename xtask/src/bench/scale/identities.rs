//! The objects in which other nodes' agents would have published their pods.

use fastrand::Rng;
use serde_json::{Value, json};

use super::pods::{field_set, time, uid};

pub const PATH: &str = "/apis/podlane.io/v1/podidentities";

/// What an agent writes into one of its node's slots when the pod starts.
pub fn spec(pod: &Value, number: u32) -> Value {
    let metadata = &pod["metadata"];
    json!({
        "namespace": metadata["namespace"], "name": metadata["name"], "uid": metadata["uid"],
        "addresses": [pod["status"]["podIP"]], "labels": metadata["labels"],
        "ports": [{"name": "http", "protocol": 6, "number": 8080}],
        "veth": 10 + number % 997, "since": 1_772_323_200 + number.wrapping_mul(2_654_435_761) % 2_400_000,
    })
}

/// A slot that has had no other pod, and so still has the `managedFields` of its creation.
pub fn stored(pod: &Value, number: u32) -> Value {
    let node = pod["spec"]["nodeName"].as_str().unwrap_or_default();
    let seed = node.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(131) ^ u64::from(byte));
    let (node_uid, mut own) = (uid(&mut Rng::with_seed(seed)), Rng::with_seed(number.into()));
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid});
    let metadata = json!({"labels": {"podlane.io/node": node_uid}, "ownerReferences": [owner]});
    let mut object = json!({"metadata": metadata, "spec": spec(pod, number)});
    let created = time(&mut own);
    object["metadata"]["managedFields"] = json!([{
        "manager": "podlane", "operation": "Update", "apiVersion": "podlane.io/v1", "time": created,
        "fieldsType": "FieldsV1", "fieldsV1": field_set(&object),
    }]);
    object["metadata"]["name"] = format!("{node}.{number}").into();
    object["metadata"]["uid"] = uid(&mut own).into();
    object["metadata"]["creationTimestamp"] = created.into();
    (object["apiVersion"], object["kind"]) = ("podlane.io/v1".into(), "PodIdentity".into());
    object
}

/// The patch with which an agent fills a slot, or vacates it if `spec` is null.
pub fn patch(spec: &Value) -> Value {
    json!({"metadata": {"managedFields": [{}]}, "spec": spec})
}
