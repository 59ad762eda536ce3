//! aws-node's DaemonSet, however it was installed.

use std::{cmp::Reverse, collections::BTreeMap, path::Path};

use anyhow::{Context, Result};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{
        ConfigMap, Container, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSpec,
        ServiceAccount, Volume, VolumeMount,
    },
};
use kube::{
    Api,
    api::{ListParams, Patch, PatchParams},
};
use podlane_messages::handover::{LABEL, aws_node_container};
use podlane_settings::PolicyMode;
use serde_json::json;

use crate::cluster::Cluster;

/// Where its chart mounts a conflist of the operator's.
pub const OWN_CONFLIST: &str = "/app/10-aws.conflist";
pub const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const ENFORCING: [&str; 2] = ["--enable-network-policy", "--enable-network-policy=true"];

#[derive(Default)]
pub struct AwsNode {
    namespace: String,
    name: String,
    resource_version: String,
    /// How many nodes it runs on.
    nodes: i32,
    pub restarts_on_change: bool,
    pub pod: PodSpec,
    pub container: Container,
    pub variables: BTreeMap<String, String>,
    /// Its ServiceAccount's.
    pub annotations: BTreeMap<String, String>,
    pub has_pod_identity: bool,
    /// EKS manages it as an add-on, and would undo a change of its affinity.
    is_restored_by_eks: bool,
    /// The template for its conflist, if it has one of its own.
    pub conflist: Option<Vec<u8>>,
}

impl AwsNode {
    /// Every such DaemonSet. The one on the most nodes comes first.
    pub async fn find(cluster: &Cluster) -> Result<Vec<Self>> {
        let mut found = cluster.list(ListParams::default(), Self::of).await?;
        found.sort_by_key(|aws_node| Reverse(aws_node.nodes));
        for aws_node in &mut found {
            aws_node.read_variables(cluster).await?;
            aws_node.read_identity(cluster).await?;
            aws_node.read_conflist(cluster).await?;
        }
        Ok(found)
    }

    pub fn of(DaemonSet { metadata, spec, status }: DaemonSet) -> Option<Self> {
        let spec = spec?;
        let pod = spec.template.spec?;
        let eks = metadata
            .managed_fields
            .iter()
            .flatten()
            .filter(|it| it.manager.as_deref() == Some("eks"));
        let eks: Vec<_> = eks.filter_map(|entry| entry.fields_v1.as_ref()).collect();
        let eks_has_set_affinity = eks.iter().any(|fields| {
            let affinity = &fields.0["f:spec"]["f:template"]["f:spec"]["f:affinity"];
            affinity["f:nodeAffinity"].get(format!("f:{REQUIRED}")).is_some()
        });
        let is_addon = !eks.is_empty();
        let mut found = Self {
            container: aws_node_container(&pod)?.clone(),
            pod,
            namespace: metadata.namespace?,
            name: metadata.name?,
            resource_version: metadata.resource_version?,
            nodes: status.map_or(0, |status| status.desired_number_scheduled),
            restarts_on_change: spec.update_strategy.and_then(|strategy| strategy.type_).as_deref()
                != Some("OnDelete"),
            ..Self::default()
        };
        // The add-on's own configuration may keep it off podlane's nodes.
        found.is_restored_by_eks = is_addon && !(eks_has_set_affinity && found.stays_off());
        Some(found)
    }

    /// Why no node may move while EKS manages it, and what to do.
    pub fn addon_objection(&self) -> Option<String> {
        let Self { namespace, name, .. } = self;
        let cluster = self.variables.get("CLUSTER_NAME").filter(|name| {
            !name.is_empty()
                && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it))
        });
        self.is_restored_by_eks.then(|| format!(
            "EKS manages {} as an add-on, and would put it back on every moved node at once. Before you move a node, run \
             `aws eks delete-addon --cluster-name {} --addon-name vpc-cni --preserve`, which leaves aws-node running. If this note \
             stays once the add-on has gone, run `kubectl -n {namespace} patch daemonset {name} --type=merge -p '{{\"metadata\":{{\"managedFields\":[{{}}]}}}}'`",
            self.title(),
            cluster.map_or("CLUSTER", String::as_str),
        ))
    }

    /// The volume that is mounted at a path of its container, and that mount.
    pub fn volume_at(&self, path: &str) -> Option<(&Volume, &VolumeMount)> {
        let mut mounts = self.container.volume_mounts.iter().flatten();
        let mount = mounts.find(|mount| Path::new(&mount.mount_path) == Path::new(path))?;
        Some((self.pod.volumes.iter().flatten().find(|volume| volume.name == mount.name)?, mount))
    }

    async fn read_conflist(&mut self, cluster: &Cluster) -> Result<()> {
        let Some((Volume { config_map: Some(source), .. }, mount)) = self.volume_at(OWN_CONFLIST)
        else {
            return Ok(());
        };
        let file = mount.sub_path.as_ref();
        let renamed = source.items.iter().flatten().find(|item| Some(&item.path) == file);
        let key = renamed.map(|item| &item.key).or(file).cloned().unwrap_or_default();
        let config_maps = Api::<ConfigMap>::namespaced(cluster.client.clone(), &self.namespace);
        let found = config_maps.get_opt(&source.name).await;
        let found = found.with_context(|| format!("cannot read the ConfigMap {}", source.name))?;
        let ConfigMap { data, binary_data, .. } = found.unwrap_or_default();
        let text = data.and_then(|mut all| all.remove(&key)).map(String::into_bytes);
        self.conflist = text.or_else(|| Some(binary_data?.remove(&key)?.0));
        Ok(())
    }

    pub fn title(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// podlane's mode that does as this one's policy agent, if that is on.
    pub fn policy_mode(&self) -> Option<PolicyMode> {
        let mut arguments =
            self.pod.containers.iter().flat_map(|container| container.args.iter().flatten());
        let is_strict = self
            .variables
            .get("NETWORK_POLICY_ENFORCING_MODE")
            .is_some_and(|mode| mode.trim().eq_ignore_ascii_case("strict"));
        let mode = if is_strict { PolicyMode::Strict } else { PolicyMode::Enforce };
        arguments.any(|word| ENFORCING.contains(&word.as_str())).then_some(mode)
    }

    /// Gathers the variables that are given in place or in a ConfigMap. Secrets are not read.
    async fn read_variables(&mut self, cluster: &Cluster) -> Result<()> {
        let config_maps = Api::<ConfigMap>::namespaced(cluster.client.clone(), &self.namespace);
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

    /// Pod Identity shows only in the variables that its webhook gives a pod.
    async fn read_identity(&mut self, cluster: &Cluster) -> Result<()> {
        let name = self.pod.service_account_name.as_deref().unwrap_or("default");
        let accounts = Api::<ServiceAccount>::namespaced(cluster.client.clone(), &self.namespace);
        let account = accounts
            .get_opt(name)
            .await
            .with_context(|| format!("cannot read the ServiceAccount {name}"))?;
        self.annotations =
            account.and_then(|account| account.metadata.annotations).unwrap_or_default();
        let fields =
            format!("metadata.namespace={},spec.serviceAccountName={name}", self.namespace);
        let is_injected = |pod: Pod| {
            let spec = pod.spec?;
            let mut variables = aws_node_container(&spec)?.env.iter().flatten();
            variables
                .any(|variable| variable.name == "AWS_CONTAINER_CREDENTIALS_FULL_URI")
                .then_some(())
        };
        self.has_pod_identity =
            !cluster.list(ListParams::default().fields(&fields), is_injected).await?.is_empty();
        Ok(())
    }

    /// The terms of its required node affinity.
    pub fn terms(&self) -> Vec<NodeSelectorTerm> {
        let required = self.pod.affinity.clone().and_then(|affinity| {
            affinity.node_affinity?.required_during_scheduling_ignored_during_execution
        });
        required.unwrap_or_default().node_selector_terms
    }

    fn terms_without_podlanes_nodes(&self) -> Vec<NodeSelectorTerm> {
        let requirement = NodeSelectorRequirement {
            key: LABEL.0.into(),
            operator: "NotIn".into(),
            values: Some(vec![LABEL.1.into()]),
        };
        excluding(self.terms(), &requirement)
    }

    /// Whether it avoids the nodes that have podlane's label.
    pub fn stays_off(&self) -> bool {
        self.terms() == self.terms_without_podlanes_nodes()
    }

    pub async fn keep_off(&self, cluster: &Cluster) -> Result<()> {
        let affinity = json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": self.terms_without_podlanes_nodes()}}});
        let patch = json!({
            "metadata": {"resourceVersion": self.resource_version},
            "spec": {"template": {"spec": {"affinity": affinity}}},
        });
        let daemon_sets = Api::<DaemonSet>::namespaced(cluster.client.clone(), &self.namespace);
        let patched =
            daemon_sets.patch(&self.name, &PatchParams::default(), &Patch::Merge(patch)).await;
        patched.map(drop).with_context(|| format!("cannot change {}; run this again", self.title()))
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
