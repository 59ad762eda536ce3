//! Keeps an ADD from returning before its pod's rules are known to be current, and are in force.

use std::{net::IpAddr, pin::pin, time::Duration};

use futures::future::join_all;
use podlane_cni::protocol::PodName;
use podlane_policy::Reach;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};

use super::{
    Mode,
    admission::{self, AdmissionRequest, Confirmed, RuleWait},
    watches::Handles,
};
use crate::{
    cluster::{Cluster, PodFacts, watch::WatchHandle},
    notices::{Notices, Problem},
};

/// For how long an ADD waits for the watches, and then for its own rules.
const PATIENCE: Duration = Duration::from_secs(10);
/// After this long, the watch that should have brought the pod's identity back may have stalled.
const USUAL_WAIT: Duration = Duration::from_secs(2);

/// How far network policy has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyProgress {
    pub mode: Mode,
    /// Why the rules of the node's pods cannot be worked out or written.
    pub obstacle: Option<String>,
    /// This agent has written the rules of the node's pods.
    pub is_written: bool,
}

/// What an ADD asks of the thread that writes the maps.
#[expect(clippy::large_enum_variant, reason = "an ADD sends one of each")]
pub enum Request {
    /// It is answered once every watch that the rules depend on is current.
    Reach(oneshot::Sender<Reach>),
    Arrival(Arrival),
}

/// A pod that may be connected, and must then be passed to [`PolicyGate::protect`].
pub struct AdmittedPod {
    pub(super) name: PodName,
    pub(super) facts: Option<PodFacts>,
    pub(super) wait: RuleWait,
}

/// A pod that has been connected.
pub struct Arrival {
    pub admitted: AdmittedPod,
    pub address: IpAddr,
    pub done: oneshot::Sender<()>,
}

#[derive(Clone)]
pub struct PolicyGate {
    pub(super) status: watch::Receiver<PolicyProgress>,
    pub(super) handles: watch::Receiver<Handles>,
    pub(super) requests: mpsc::UnboundedSender<Request>,
    pub(super) cluster: Cluster,
    pub(super) notices: Notices,
}

impl PolicyGate {
    pub fn status(&self) -> PolicyProgress {
        self.status.borrow().clone()
    }

    /// Comes before the pod takes an address. `facts` are what the watch of the node's pods knows.
    pub async fn admit(
        &self,
        name: Option<&PodName>,
        uid: Option<&str>,
        mut facts: Option<PodFacts>,
    ) -> Result<Option<AdmittedPod>, String> {
        let mode = self.status.borrow().mode.mode;
        let request = AdmissionRequest { namespace: name.map(|name| &*name.namespace), uid };
        let is_futile = request.is_static() && self.notices.stands(Problem::ApiServerUnreachable);
        let confirmed = if mode.denies() && !is_futile {
            timeout(PATIENCE, self.confirm(name, uid, &mut facts)).await.ok()
        } else {
            None
        };
        let is_server_well = || self.cluster.watches().reports().iter().all(|watch| watch.current);
        if confirmed.is_none() && mode.denies() && !is_futile && is_server_well() {
            // The agent itself is late, and that excuses not even a static pod.
            return Err(refusal(&self.obstacle()));
        }
        let confirmed = confirmed.unwrap_or_else(|| Err(self.obstacle()));
        let wait = admission::decide(mode, request, confirmed).map_err(|it| refusal(&it))?;
        // Nothing says that the previous programs heed all that this agent writes.
        if wait == RuleWait::Required && self.notices.stands(Problem::ProgramsNotLoaded) {
            return Err(refusal("this release's programs did not load"));
        }
        let name = name.filter(|_| self.cluster.own_node().is_some());
        Ok(name.map(|name| AdmittedPod { name: name.clone(), facts, wait }))
    }

    /// Catches up with the policies. If there are any, it also renews `facts`.
    async fn confirm(
        &self,
        name: Option<&PodName>,
        uid: Option<&str>,
        facts: &mut Option<PodFacts>,
    ) -> Result<Confirmed, String> {
        let handles = self.handles.borrow().confirmed.clone();
        join_all(handles.iter().map(async |handle| handle.confirm().await)).await;
        let (asker, answer) = oneshot::channel();
        let _ = self.requests.send(Request::Reach(asker));
        let reach = answer.await.map_err(|_| self.obstacle())?;
        if let Some(name) = name.filter(|_| !reach.is_empty()) {
            let latest = self.cluster.describe_latest(name, uid).await;
            *facts = latest.map_err(|failure| format!("cannot read the Pod: {failure}"))?;
        }
        Ok(Confirmed { reach, has_pod: facts.is_some() })
    }

    /// Returns once the maps know the pod, both as a subject of rules and as a peer.
    pub async fn protect(&self, admitted: AdmittedPod, address: IpAddr) -> Result<(), String> {
        let (wait, (done, answer)) = (admitted.wait, oneshot::channel());
        let _ = self.requests.send(Request::Arrival(Arrival { admitted, address, done }));
        if wait == RuleWait::None {
            // The thread still has to learn which pod the interface belongs to.
            tokio::spawn(timeout(PATIENCE, answer));
            return Ok(());
        }
        let mut answer = pin!(timeout(PATIENCE, answer));
        let outcome = if let Ok(outcome) = timeout(USUAL_WAIT, &mut answer).await {
            outcome
        } else {
            self.handles.borrow().identities.iter().for_each(WatchHandle::suspect);
            answer.await
        };
        let is_protected = matches!(outcome, Ok(Ok(())));
        if is_protected || wait != RuleWait::Required {
            Ok(())
        } else {
            Err(refusal(&self.obstacle()))
        }
    }

    /// The likeliest reason why a wait has run out.
    fn obstacle(&self) -> String {
        [Problem::WatchBehind, Problem::PodsNotPublished]
            .into_iter()
            .find_map(|problem| self.notices.message(problem))
            .or_else(|| self.status.borrow().obstacle.clone())
            .unwrap_or_else(|| "its rules were not in force in time".to_owned())
    }
}

fn refusal(cause: &str) -> String {
    format!("a network policy may select this pod, so it cannot start yet: {cause}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Environment;

    const UID: Option<&str> = Some("01234567-89ab-cdef-0123-456789abcdef");

    fn name() -> PodName {
        PodName { namespace: "shop".into(), name: "web".into() }
    }

    /// A gate in the default mode, and what it asks of the thread that writes the maps.
    fn gate() -> (PolicyGate, mpsc::UnboundedReceiver<Request>) {
        let ((notices, events), (requests, requested)) =
            (Notices::new(), mpsc::unbounded_channel());
        let cluster = Cluster::join(&Environment::default(), &notices, events).unwrap();
        let status = PolicyProgress { mode: Mode::of(None), obstacle: None, is_written: true };
        let (status, handles) = (watch::channel(status).1, watch::channel(Handles::default()).1);
        (PolicyGate { status, handles, requests, cluster, notices }, requested)
    }

    #[tokio::test]
    async fn no_pod_starts_while_the_compiler_is_too_busy_to_answer() {
        let ((gate, _unread), name) = (gate(), name());
        let pod = AdmittedPod { name: name.clone(), facts: None, wait: RuleWait::Required };
        let (admitted, admitted_as_static, protected) = tokio::join!(
            gate.admit(Some(&name), UID, None),
            gate.admit(Some(&name), Some("0123456789abcdef0123456789abcdef"), None),
            gate.protect(pod, [10, 0, 0, 9].into())
        );
        for refusal in [admitted.map(drop), admitted_as_static.map(drop), protected] {
            assert!(refusal.unwrap_err().contains("not in force in time"));
        }
    }

    #[tokio::test]
    async fn under_previous_programs_pods_start_only_in_a_cluster_without_policies() {
        for namespaces in [vec![], vec!["other".to_owned()]] {
            let ((gate, mut requested), name) = (gate(), name());
            gate.notices.set(Problem::ProgramsNotLoaded, Some("refused".to_owned()));
            let reach =
                Reach { namespaces: namespaces.into_iter().collect(), is_cluster_wide: false };
            let answer = async {
                let Some(Request::Reach(asker)) = requested.recv().await else {
                    panic!("no question")
                };
                asker.send(reach.clone()).unwrap();
            };
            let (admitted, ()) = tokio::join!(gate.admit(Some(&name), UID, None), answer);
            let is_refused =
                admitted.is_err_and(|refusal| refusal.contains("programs did not load"));
            assert_eq!(is_refused, !reach.is_empty());
        }
    }
}
