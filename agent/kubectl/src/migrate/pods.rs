//! What is read of a pod, and whether it answers.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt, core::Request};
use podlane_messages::handover::aws_node_container;
use tokio::time::timeout;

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
    probe_time: Duration,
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
            probe_time: probe_time(&pod),
        };
        Ok(stream::iter(pods).map(look).buffered(AT_ONCE).collect().await)
    }

    /// How long it would take to show that this pod has lost its network.
    pub fn time_to_decline(&self) -> Duration {
        if self.is_ready && !self.answers { self.probe_time } else { Duration::ZERO }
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

/// How long its slowest readiness probe takes to fail. The API server has filled in the defaults.
fn probe_time(pod: &Pod) -> Duration {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let seconds = containers.filter_map(|container| {
        let probe = container.readiness_probe.as_ref()?;
        let [period, timeout, failures] =
            [probe.period_seconds, probe.timeout_seconds, probe.failure_threshold]
                .map(|value| u64::try_from(value.unwrap_or(0)).unwrap_or(0));
        Some(period.max(timeout) * failures + timeout)
    });
    Duration::from_secs(seconds.max().unwrap_or(0))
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_pod_that_only_kubelet_can_reach_is_given_time_to_fail_its_probe() {
        let probe = json!({"periodSeconds": 10, "failureThreshold": 3, "timeoutSeconds": 1});
        let containers = json!([{"name": "sidecar"}, {"name": "main", "readinessProbe": probe}]);
        let probe_time =
            probe_time(&from_value(json!({"spec": {"containers": containers}})).unwrap());
        let seconds = |answers| {
            let pod =
                Health { uid: None, title: String::new(), is_ready: true, answers, probe_time };
            pod.time_to_decline().as_secs()
        };
        assert_eq!([seconds(false), seconds(true)], [31, 0]);
    }
}
