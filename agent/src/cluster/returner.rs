//! Hands a pod that cannot get an address here back to its controller, by deleting it.

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{DeleteParams, Preconditions},
};
use podlane_cni::protocol::PodName;
use podlane_ipam::Millis;
use prometheus_client::metrics::counter::Counter;
use tracing::warn;

use super::{OwnNode, View};
use crate::notices::{Notices, Reason, Subject};

/// As many as kubelet admits by default, so that one burst goes back at once.
const BURST: Millis = 110;
/// The pace after that. It holds down a controller whose pods keep coming back to this node.
const PAUSE: Millis = 5000;

pub struct PodReturner {
    node: Option<OwnNode>,
    notices: Notices,
    returned: Counter,
    limit: RateLimit,
}

impl PodReturner {
    pub fn new(node: Option<OwnNode>, notices: Notices, returned: Counter) -> Self {
        Self { node, notices, returned, limit: RateLimit::default() }
    }

    /// Call this right after refusing the pod's ADD, a second or more before kubelet tries again.
    /// Nothing is queued, so a pod that has got an address meanwhile is never deleted.
    pub fn hand_back(&mut self, name: PodName, view: &View, now: Millis) {
        let pod = view.pod(&name);
        let Some((node, pod)) = self.node.as_ref().zip(pod).filter(|_| self.limit.allows(now))
        else {
            return;
        };
        let pods = Api::<Pod>::namespaced(node.client.clone(), &name.namespace);
        // A StatefulSet's next pod has the same name.
        let same_pod = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
        let (notices, returned) = (self.notices.clone(), self.returned.clone());
        let message = format!(
            "{} has no address for this pod, so it was deleted for its controller to replace",
            node.name
        );
        tokio::spawn(async move {
            match pods.delete(&name.name, &DeleteParams::default().preconditions(same_pod)).await {
                Ok(_) => {
                    returned.inc();
                    notices.tell(Subject::Pod(name), Reason::PodReturned, message);
                }
                Err(error) => {
                    warn!(pod = %name, error = error.to_string(), "cannot hand a pod back");
                }
            }
        });
    }
}

/// A token bucket, kept as the time at which it will be full again.
#[derive(Default)]
struct RateLimit {
    full_at: Millis,
}

impl RateLimit {
    fn allows(&mut self, now: Millis) -> bool {
        let full_at = self.full_at.max(now) + PAUSE;
        let is_allowed = full_at <= now + BURST * PAUSE;
        if is_allowed {
            self.full_at = full_at;
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_one_burst_pods_go_back_at_a_steady_pace() {
        let mut limit = RateLimit::default();
        let mut allowed_at = |now| (0..500).filter(|_| limit.allows(now)).count();
        assert_eq!(
            [0, PAUSE - 1, PAUSE, 3 * PAUSE, 9999 * PAUSE].map(&mut allowed_at),
            [110, 0, 1, 2, 110]
        );
    }
}
