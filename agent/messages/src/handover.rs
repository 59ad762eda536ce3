//! What `kubectl podlane migrate` and a waiting agent must agree on.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use podlane_settings::PolicyMode;

/// The label, and its value, by which an operator gives a node to podlane.
pub const LABEL: (&str, &str) = ("podlane.io/cni", "podlane");
/// The Node's condition in which a waiting agent says whether it could take over.
pub const TAKEOVER_READY: &str = "PodlaneTakeoverReady";
/// That condition's reason once the agent has.
pub const SERVING: &str = "Serving";

/// How a waiting agent says, at the end of its Node's condition, what it would do about policy.
pub fn policy_clause(mode: PolicyMode, is_default: bool) -> String {
    format!("policy.mode is {}{}", mode.as_str(), if is_default { " by default" } else { "" })
}

/// The container that is aws-node's agent, by what it runs and whatever the pod's labels say.
pub fn aws_node_container(spec: &PodSpec) -> Option<&Container> {
    let is_agent = |container: &&Container| {
        let file = container.image.as_ref().and_then(|image| image.rsplit('/').next());
        let image = file.and_then(|name| name.split([':', '@']).next());
        container.name == "aws-node" || image == Some("amazon-k8s-cni")
    };
    spec.containers.iter().find(is_agent).filter(|_| spec.host_network == Some(true))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn aws_node_is_known_by_its_image_and_not_by_its_helpers() {
        let runs = |image: &str| {
            let spec =
                json!({"hostNetwork": true, "containers": [{"name": "cni", "image": image}]});
            aws_node_container(&serde_json::from_value(spec).unwrap()).is_some()
        };
        assert!(runs("mirror.example:5000/eks/amazon-k8s-cni:v1.23.1"));
        assert!(!runs("mirror.example/amazon-k8s-cni-init:v1.23.1"));
    }
}
