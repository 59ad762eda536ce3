//! Problems that an operator should hear of: in the log, as Kubernetes Events, and in `status`.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use podlane_cni::protocol::PodName;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tracing::{info, warn};

/// A problem that lasts until its cause goes away. The name is the Event's reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Problem {
    AwsNodeActive,
    AwsNodeReturned,
    ApiServerUnreachable,
    ConflistNotWritten,
    InvalidSettings,
    KubeProxyRunning,
    LedgerNotSaved,
    MaxPodsMismatch,
    NetworkPolicyNotEnforced,
    NodeNotUpdated,
    PoolCannotGrow,
    ProgramsNotLoaded,
    RepairFailed,
    RestartNeeded,
    ServiceMapsFull,
    ServiceRangeOverlapsVpc,
    TakeoverIncomplete,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub reason: String,
    pub message: String,
}

/// What an Event is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Node,
    Pod(PodName),
    Service { namespace: String, name: String, uid: String },
}

#[derive(Clone)]
pub struct Notices {
    standing: Arc<Mutex<BTreeMap<Problem, String>>>,
    events: mpsc::Sender<(Subject, Warning)>,
}

impl Notices {
    /// The receiver yields what is to become an Event. What it has no room for is only logged.
    pub fn new() -> (Self, mpsc::Receiver<(Subject, Warning)>) {
        let (events, receiver) = mpsc::channel(256);
        (Self { standing: Arc::default(), events }, receiver)
    }

    /// Says whether a problem stands. Only a change is announced.
    pub fn set(&self, problem: Problem, message: Option<String>) {
        let Some(message) = message else {
            if self.standing().remove(&problem).is_some() {
                info!(reason = ?problem, "the problem is over");
            }
            return;
        };
        if self.standing().insert(problem, message.clone()).as_ref() != Some(&message) {
            self.tell(Subject::Node, &format!("{problem:?}"), message);
        }
    }

    /// Makes a problem stand for as long as some work fails.
    pub fn track<T>(&self, problem: Problem, outcome: anyhow::Result<T>) -> Option<T> {
        self.set(problem, outcome.as_ref().err().map(|error| format!("{error:#}")));
        outcome.ok()
    }

    /// Announces something that happened once.
    pub fn tell(&self, subject: Subject, reason: &str, message: String) {
        warn!(reason, about = ?subject, detail = message);
        let _ = self.events.try_send((subject, Warning { reason: reason.to_owned(), message }));
    }

    pub fn stands(&self, problem: Problem) -> bool {
        self.standing().contains_key(&problem)
    }

    pub fn list(&self) -> Vec<Warning> {
        let describe = |(problem, message): (&Problem, &String)| Warning {
            reason: format!("{problem:?}"),
            message: message.clone(),
        };
        self.standing().iter().map(describe).collect()
    }

    fn standing(&self) -> MutexGuard<'_, BTreeMap<Problem, String>> {
        self.standing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
