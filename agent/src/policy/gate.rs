//! Keeps an ADD from returning before its pod's rules are in force.

use std::{net::IpAddr, time::Duration};

use podlane_cni::protocol::PodName;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, timeout},
};

use super::status::{Duty, Status};
use crate::{
    cluster::PodFacts,
    notices::{Notices, Problem},
};

/// For how long an ADD waits for the policies to be listed, and then for its own rules.
const PATIENCE: Duration = Duration::from_secs(10);
/// The API server gives a pod a UUID. kubelet gives a static pod a shorter digest.
const UUID_LENGTH: usize = 36;

#[derive(Clone)]
pub struct PolicyGate {
    pub(super) status: watch::Receiver<Status>,
    pub(super) arrivals: mpsc::UnboundedSender<Arrival>,
    pub(super) notices: Notices,
}

/// A pod that may be connected, and must then be passed to [`PolicyGate::protect`].
pub struct Ticket {
    pub(super) name: PodName,
    pub(super) facts: Option<PodFacts>,
    pub(super) is_required: bool,
}

/// A pod that has been connected, and whose ADD waits.
pub struct Arrival {
    pub ticket: Ticket,
    pub address: IpAddr,
    pub done: oneshot::Sender<()>,
}

impl PolicyGate {
    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// Comes before the pod takes an address. It returns no ticket if policy has no bearing on the pod.
    pub async fn admit(
        &self,
        name: &PodName,
        uid: Option<&str>,
        facts: Option<PodFacts>,
    ) -> Result<Option<Ticket>, String> {
        let (mut status, start) = (self.status.clone(), Instant::now());
        while !status.borrow_and_update().is_settled()
            && !self.notices.stands(Problem::ApiServerUnreachable)
            && start.elapsed() < PATIENCE
        {
            let _ = timeout(Duration::from_millis(200), status.changed()).await;
        }
        let status = status.borrow();
        let is_required =
            match status.duty(&name.namespace, uid.is_some_and(|uid| uid.len() == UUID_LENGTH)) {
                Duty::None => return Ok(None),
                duty => duty == Duty::Protect,
            };
        if is_required && !status.is_settled() {
            return Err(refusal(status.obstacle.as_deref()));
        }
        if is_required && facts.is_none() {
            return Err(refusal(Some("the API server has not described the pod")));
        }
        Ok(Some(Ticket { name: name.clone(), facts, is_required }))
    }

    /// Returns once the maps know the pod, both as a subject of rules and as a peer.
    pub async fn protect(&self, ticket: Ticket, address: IpAddr) -> Result<(), String> {
        let (is_required, (done, answer)) = (ticket.is_required, oneshot::channel());
        let _ = self.arrivals.send(Arrival { ticket, address, done });
        match timeout(PATIENCE, answer).await {
            Ok(Ok(())) => Ok(()),
            _ if is_required => Err(refusal(self.status.borrow().obstacle.as_deref())),
            _ => Ok(()),
        }
    }
}

fn refusal(cause: Option<&str>) -> String {
    let cause = cause.unwrap_or("its rules were not in force in time");
    format!("a network policy may select this pod, so it cannot start yet: {cause}")
}
