//! What Kubernetes knows of an agent, which is all there is to know of one that does not run.

use std::fmt;

use k8s_openapi::api::core::v1::{Node, Pod};
use serde::Serialize;

use super::exec::CONTAINER;

#[derive(Clone, Default, Serialize)]
pub struct Vitals {
    pub is_running: bool,
    image: String,
    /// Why its container does not run.
    waiting: Option<String>,
    restarts: i32,
    /// How its container has last ended, with the last line of its log.
    last_exit: Option<String>,
    #[serde(flatten)]
    pub node: NodeVitals,
}

#[derive(Clone, Default, Serialize)]
pub struct NodeVitals {
    is_node_ready: bool,
    taints: Vec<String>,
}

impl NodeVitals {
    pub fn of(node: &Node) -> Self {
        let mut conditions = node.status.iter().flat_map(|it| it.conditions.iter().flatten());
        let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        Self {
            is_node_ready: conditions.any(|it| it.type_ == "Ready" && it.status == "True"),
            taints: taints.map(|taint| taint.key.clone()).collect(),
        }
    }
}

impl Vitals {
    pub fn of(pod: &Pod) -> Self {
        let spec = pod.spec.iter().flat_map(|it| &it.containers).find(|it| it.name == CONTAINER);
        let mut statuses = pod.status.iter().flat_map(|it| it.container_statuses.iter().flatten());
        let status = statuses.find(|it| it.name == CONTAINER).cloned().unwrap_or_default();
        let (state, last) =
            (status.state.unwrap_or_default(), status.last_state.unwrap_or_default());
        let last_exit = state.terminated.or(last.terminated).map(|exit| {
            let reason = exit.reason.unwrap_or_default();
            let line = exit.message.as_deref().and_then(|log| log.lines().last());
            let said = line.map(|line| format!(": {line}")).unwrap_or_default();
            format!("code {} ({reason}){said}", exit.exit_code)
        });
        Self {
            is_running: state.running.is_some(),
            image: spec.and_then(|it| it.image.clone()).unwrap_or_default(),
            waiting: state.waiting.and_then(|it| it.reason),
            restarts: status.restart_count,
            last_exit,
            node: NodeVitals::default(),
        }
    }

    /// Whether Kubernetes knows a reason why the agent would not answer.
    pub fn is_amiss(&self) -> bool {
        !self.is_running || !self.node.is_node_ready
    }
}

impl fmt::Display for Vitals {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { image, restarts, .. } = self;
        formatter.write_str(if self.is_running {
            "the node is not Ready"
        } else {
            "the agent does not run"
        })?;
        self.waiting.iter().try_for_each(|reason| write!(formatter, " ({reason})"))?;
        write!(formatter, ". Its image is {image}, and it has restarted {restarts} times")?;
        self.last_exit
            .iter()
            .try_for_each(|exit| write!(formatter, ". It last ended with {exit}"))?;
        match &self.node.taints[..] {
            [] => write!(formatter, ". The node has no taint"),
            taints => write!(formatter, ". The node's taints are {}", taints.join(", ")),
        }
    }
}
