//! aws-node's DaemonSet, however it was installed.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kube::{
    Client,
    api::{Patch, PatchParams},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::{
    PodSpec,
    objects::{CONFIG_MAPS, DAEMON_SETS, Object},
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const ENFORCING: [&str; 2] = ["--enable-network-policy", "--enable-network-policy=true"];

pub struct AwsNode {
    namespace: String,
    name: String,
    resource_version: String,
    container: Value,
    terms: Value,
    pub enforces_policy: bool,
    pub variables: BTreeMap<String, String>,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl AwsNode {
    pub fn of(Object(object): Object) -> Option<Self> {
        let pod = &object.data["spec"]["template"]["spec"];
        let index = PodSpec::deserialize(pod).ok()?.aws_node_container()?;
        let mut arguments =
            items(&pod["containers"]).flat_map(|container| items(&container["args"]));
        Some(Self {
            container: pod["containers"][index].clone(),
            terms: pod["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"].clone(),
            enforces_policy: arguments.any(|word| ENFORCING.iter().any(|flag| word == flag)),
            namespace: object.metadata.namespace?,
            name: object.metadata.name?,
            resource_version: object.metadata.resource_version?,
            variables: BTreeMap::new(),
        })
    }

    pub fn title(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn is_on(&self, variable: &str) -> bool {
        let value = self.variables.get(variable).map(|value| value.trim().to_lowercase());
        matches!(value.as_deref(), Some("true" | "t" | "1"))
    }

    /// Gathers the variables that are given in place or in a ConfigMap. Secrets are not read.
    pub async fn read_variables(&mut self, client: &Client) -> Result<()> {
        let config_maps = CONFIG_MAPS.api(client, Some(&self.namespace));
        let data = async |reference: &Value| {
            let Some(name) = reference["name"].as_str() else {
                return anyhow::Ok(BTreeMap::<String, String>::new());
            };
            let found = config_maps
                .get_opt(name)
                .await
                .with_context(|| format!("cannot read the ConfigMap {name}"))?;
            Ok(found.and_then(|found| Object(found).part("data")).unwrap_or_default())
        };
        for source in items(&self.container["envFrom"]) {
            let prefix = source["prefix"].as_str().unwrap_or_default();
            let listed = data(&source["configMapRef"]).await?;
            self.variables
                .extend(listed.into_iter().map(|(name, value)| (format!("{prefix}{name}"), value)));
        }
        for variable in items(&self.container["env"]) {
            let reference = &variable["valueFrom"]["configMapKeyRef"];
            let indirect =
                data(reference).await?.remove(reference["key"].as_str().unwrap_or_default());
            let value = variable["value"].as_str().map(str::to_owned).or(indirect);
            self.variables.extend(variable["name"].as_str().map(str::to_owned).zip(value));
        }
        Ok(())
    }

    /// Makes the DaemonSet avoid nodes with a label. Returns false if it already does.
    pub async fn keep_off(&self, client: &Client, label: &str, value: &str) -> Result<bool> {
        let terms =
            excluding(&self.terms, &json!({"key": label, "operator": "NotIn", "values": [value]}));
        if terms == self.terms {
            return Ok(false);
        }
        let affinity = json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}});
        let patch = json!({
            "metadata": {"resourceVersion": self.resource_version},
            "spec": {"template": {"spec": {"affinity": affinity}}},
        });
        let daemon_sets = DAEMON_SETS.api(client, Some(&self.namespace));
        let patched =
            daemon_sets.patch(&self.name, &PatchParams::default(), &Patch::Merge(patch)).await;
        patched
            .map(|_| true)
            .with_context(|| format!("cannot change {}; run this again", self.title()))
    }
}

/// A node need match only one term, so each gets the requirement.
fn excluding(terms: &Value, requirement: &Value) -> Value {
    let mut terms = terms.as_array().cloned().unwrap_or_else(|| vec![json!({})]);
    for term in &mut terms {
        if !items(&term["matchExpressions"]).any(|present| present == requirement) {
            term["matchExpressions"] =
                items(&term["matchExpressions"]).chain([requirement]).cloned().collect();
        }
    }
    terms.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_term_gets_the_requirement_once_and_keeps_its_own() {
        let requirement = json!("new");
        let terms = excluding(
            &json!([{"matchExpressions": ["os"]}, {"matchFields": ["name"]}]),
            &requirement,
        );
        let wanted = json!([
            {"matchExpressions": ["os", "new"]},
            {"matchFields": ["name"], "matchExpressions": ["new"]},
        ]);
        assert_eq!((&terms, &excluding(&terms, &requirement)), (&wanted, &wanted));
        assert_eq!(excluding(&Value::Null, &requirement), json!([{"matchExpressions": ["new"]}]));
    }
}
