//! The object in which a node asks EKS's VPC resource controller for a trunk ENI.

use anyhow::{Context, Result};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::{Value, json};

use super::OwnNode;

impl OwnNode {
    /// Asks for a trunk, in the subnet of `eni_config` if one is given. Asking again changes nothing.
    pub async fn ask_for_trunk(&self, eni_config: Option<&str>) -> Result<()> {
        let kind = GroupVersionKind::gvk("vpcresources.k8s.aws", "v1alpha1", "CNINode");
        let api =
            Api::<DynamicObject>::all_with(self.client.clone(), &ApiResource::from_gvk(&kind));
        let object = api.get_opt(&self.name).await.context("cannot read its CNINode")?;
        let object = object.context("it has no CNINode, which only EKS's control plane makes")?;
        let mut features = object.data["spec"]["features"].as_array().cloned().unwrap_or_default();
        let subnet = eni_config.map(|name| json!({"name": "CustomNetworking", "value": name}));
        let wanted = subnet.into_iter().chain([json!({"name": "SecurityGroupsForPods"})]);
        let is_lacking = |new: &Value| features.iter().all(|old| old["name"] != new["name"]);
        let lacking: Vec<_> = wanted.filter(is_lacking).collect();
        if lacking.is_empty() {
            return Ok(());
        }
        features.extend(lacking);
        let metadata = json!({"resourceVersion": object.metadata.resource_version});
        let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"features": features}}));
        let patched = api.patch(&self.name, &PatchParams::default(), &patch).await;
        patched.map(drop).context("cannot change its CNINode")
    }
}
