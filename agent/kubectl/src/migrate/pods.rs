//! What is read of a pod, and whether it answers.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt, core::Request};
use tokio::time::timeout;

use super::aws_node::aws_node_container;
use crate::cluster::{AGENTS, Cluster};

/// Hardly any pod listens here, so its kernel refuses the connection and no program sees it.
const CLOSED_PORT: u16 = 65535;
const ANSWER_TIME: Duration = Duration::from_secs(4);
const AT_ONCE: usize = 32;

pub fn title(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

pub fn is_agent(pod: &Pod) -> bool {
    pod.labels().iter().any(|(key, value)| format!("{key}={value}") == AGENTS)
}

pub fn is_aws_node(pod: &Pod) -> bool {
    pod.spec.as_ref().and_then(aws_node_container).is_some()
}

pub fn has_own_network(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.host_network != Some(true))
}

/// The kind of its controller.
pub fn controller(pod: &Pod) -> Option<&str> {
    pod.owner_references()
        .iter()
        .find(|owner| owner.controller == Some(true))
        .map(|owner| owner.kind.as_str())
}

/// How a running pod is doing.
pub struct Health {
    uid: Option<String>,
    title: String,
    is_ready: bool,
    /// The API server has reached it over the network.
    pub answers: bool,
}

impl Health {
    /// Looks at the pods on a node that have an address of their own.
    pub async fn of_pods_on(cluster: &Cluster, node: &str) -> Result<Vec<Self>> {
        let mut pods = cluster.pods_on(node).await?;
        let has_address =
            |pod: &Pod| pod.status.as_ref().is_some_and(|status| status.pod_ip.is_some());
        pods.retain(|pod| {
            has_own_network(pod) && has_address(pod) && pod.metadata.deletion_timestamp.is_none()
        });
        let look = async |pod: Pod| Self {
            uid: pod.uid(),
            title: title(&pod),
            is_ready: is_ready(&pod),
            answers: answers(cluster, &pod).await,
        };
        Ok(stream::iter(pods).map(look).buffered(AT_ONCE).collect().await)
    }

    /// What has got worse since, if this pod is still among those of `now`.
    pub fn decline(&self, now: &[Self]) -> Option<String> {
        let now = now.iter().find(|other| other.uid == self.uid)?;
        if self.answers && !now.answers {
            return Some(format!("{} no longer answers", self.title));
        }
        (self.is_ready && !now.is_ready).then(|| format!("{} is no longer ready", self.title))
    }
}

/// Has the API server connect to the pod. A refusal is an answer too: it has crossed the node's
/// network in both directions.
async fn answers(cluster: &Cluster, pod: &Pod) -> bool {
    let target = format!("{}:{CLOSED_PORT}", pod.name_any());
    let pods = Request::new(Pod::url_path(&(), pod.metadata.namespace.as_deref()));
    let Ok(request) = pods.get_subresource("proxy/", &target) else { return false };
    match timeout(ANSWER_TIME, cluster.client.request_text(request)).await {
        Ok(Ok(_)) => true,
        Ok(Err(kube::Error::Api(status))) => status.message.contains("connection refused"),
        Ok(Err(_)) | Err(_) => false,
    }
}
