//! aws-node's DaemonSet, however it was installed.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Container, NodeSelectorRequirement, NodeSelectorTerm},
};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::cluster::aws_node_container;

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const ENFORCING: [&str; 2] = ["--enable-network-policy", "--enable-network-policy=true"];

pub struct AwsNode {
    namespace: String,
    name: String,
    resource_version: String,
    container: Container,
    /// The terms of its required node affinity.
    terms: Vec<NodeSelectorTerm>,
    pub enforces_policy: bool,
    pub variables: BTreeMap<String, String>,
}

impl AwsNode {
    pub fn of(DaemonSet { metadata, spec, .. }: DaemonSet) -> Option<Self> {
        let pod = spec?.template.spec?;
        let container = aws_node_container(&pod)?.clone();
        let mut arguments =
            pod.containers.iter().flat_map(|container| container.args.iter().flatten());
        let required = (pod.affinity.clone()).and_then(|affinity| {
            affinity.node_affinity?.required_during_scheduling_ignored_during_execution
        });
        Some(Self {
            container,
            terms: required.unwrap_or_default().node_selector_terms,
            enforces_policy: arguments.any(|word| ENFORCING.contains(&word.as_str())),
            namespace: metadata.namespace?,
            name: metadata.name?,
            resource_version: metadata.resource_version?,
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
        let config_maps = Api::<ConfigMap>::namespaced(client.clone(), &self.namespace);
        let data = async |name: &str| {
            let found = config_maps.get_opt(name).await;
            let found = found.with_context(|| format!("cannot read the ConfigMap {name}"))?;
            anyhow::Ok(found.and_then(|found| found.data).unwrap_or_default())
        };
        for source in self.container.env_from.iter().flatten() {
            let Some(reference) = &source.config_map_ref else { continue };
            let prefix = source.prefix.as_deref().unwrap_or_default();
            let listed = data(&reference.name).await?.into_iter();
            self.variables.extend(listed.map(|(name, value)| (format!("{prefix}{name}"), value)));
        }
        for variable in self.container.env.iter().flatten() {
            let value = match variable
                .value_from
                .as_ref()
                .and_then(|from| from.config_map_key_ref.as_ref())
            {
                Some(reference) => data(&reference.name).await?.remove(&reference.key),
                None => variable.value.clone(),
            };
            self.variables.extend(value.map(|value| (variable.name.clone(), value)));
        }
        Ok(())
    }

    /// Makes the DaemonSet avoid nodes with a label. Returns false if it already does.
    pub async fn keep_off(&self, client: &Client, label: &str, value: &str) -> Result<bool> {
        let requirement = NodeSelectorRequirement {
            key: label.into(),
            operator: "NotIn".into(),
            values: Some(vec![value.into()]),
        };
        let terms = excluding(self.terms.clone(), &requirement);
        if terms == self.terms {
            return Ok(false);
        }
        let affinity = json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}});
        let patch = json!({
            "metadata": {"resourceVersion": self.resource_version},
            "spec": {"template": {"spec": {"affinity": affinity}}},
        });
        let daemon_sets = Api::<DaemonSet>::namespaced(client.clone(), &self.namespace);
        let patched =
            daemon_sets.patch(&self.name, &PatchParams::default(), &Patch::Merge(patch)).await;
        patched
            .map(|_| true)
            .with_context(|| format!("cannot change {}; run this again", self.title()))
    }
}

/// A node need match only one term, so each gets the requirement.
fn excluding(
    mut terms: Vec<NodeSelectorTerm>,
    requirement: &NodeSelectorRequirement,
) -> Vec<NodeSelectorTerm> {
    if terms.is_empty() {
        terms.push(NodeSelectorTerm::default());
    }
    for term in &mut terms {
        let present = term.match_expressions.get_or_insert_default();
        if !present.contains(requirement) {
            present.push(requirement.clone());
        }
    }
    terms
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn every_term_gets_the_requirement_once_and_keeps_its_own() {
        let [os, name, new] =
            ["os", "name", "new"].map(|key| json!({"key": key, "operator": "Exists"}));
        let exclude =
            |terms| json!(excluding(from_value(terms).unwrap(), &from_value(new.clone()).unwrap()));
        let terms = exclude(json!([{"matchExpressions": [os]}, {"matchFields": [name]}]));
        let wanted = json!([
            {"matchExpressions": [os, new]},
            {"matchFields": [name], "matchExpressions": [new]},
        ]);
        assert_eq!((&terms, &exclude(terms.clone())), (&wanted, &wanted));
        assert_eq!(exclude(json!([])), json!([{"matchExpressions": [new]}]));
    }
}
