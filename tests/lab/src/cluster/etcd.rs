//! Puts objects straight into etcd, as a restore from a backup does. The API server would take many
//! minutes to admit tens of thousands of pods.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::Api;
use super::api::plural_of;

const ETCD_PORT: u16 = 2379;
/// etcd takes 128 operations and 1.5 MB in one transaction.
const BATCH: usize = 100;

impl Api {
    /// Stores pods, policies or custom objects of up to 10 kB. Nothing checks or completes
    /// them, so each needs its own uid and its time of creation.
    pub fn restore(&self, objects: &[Value]) -> Result<()> {
        let put = |object: &Value| {
            let [key, value] =
                [key_of(object), object.to_string()].map(|text| BASE64_STANDARD.encode(text));
            json!({"requestPut": {"key": key, "value": value}})
        };
        objects.chunks(BATCH).try_for_each(|batch| {
            let transaction = json!({"success": batch.iter().map(put).collect::<Value>()});
            self.call_port(ETCD_PORT, "POST", "/v3/kv/txn", &transaction).map(drop)
        })
    }
}

/// Only the keys of custom kinds have the group in them.
fn key_of(object: &Value) -> String {
    let group = object["apiVersion"].as_str().and_then(|version| version.split_once('/'));
    let group = group.map(|(group, _)| group).filter(|group| !group.ends_with(".k8s.io"));
    let [namespace, name] = ["namespace", "name"].map(|key| object["metadata"][key].as_str());
    let plural = plural_of(object);
    let parts = [Some("/registry"), group, Some(&plural), namespace, name];
    parts.into_iter().flatten().collect::<Vec<_>>().join("/")
}
