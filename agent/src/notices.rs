//! Problems that an operator should hear of: in the log, as Kubernetes Events, and in `status`.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use podlane_cni::protocol::PodName;
use podlane_messages::report::Warning;
pub use podlane_state::notices::{Problem, Reason};
use tokio::sync::mpsc;
use tracing::{info, warn};

/// What is to become an Event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub subject: Subject,
    pub reason: Reason,
    pub message: String,
}

/// What an Event is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Node,
    Pod(PodName),
    Policy(podlane_policy::Identity),
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node => write!(formatter, "this node"),
            Self::Pod(name) => write!(formatter, "pod {name}"),
            Self::Policy(policy) => policy.fmt(formatter),
        }
    }
}

/// The problems that stand now, and the way to the task that records Events. Clones share both.
#[derive(Clone)]
pub struct Notices {
    problems: Arc<Mutex<BTreeMap<Problem, String>>>,
    events: mpsc::Sender<Notice>,
}

impl Notices {
    /// The receiver yields what is to become an Event. What it has no room for is only logged.
    pub fn new() -> (Self, mpsc::Receiver<Notice>) {
        let (events, receiver) = mpsc::channel(256);
        (Self { problems: Arc::default(), events }, receiver)
    }

    /// Says whether a problem stands. Only a change is announced.
    pub fn set(&self, problem: Problem, message: Option<String>) {
        let Some(message) = message else {
            if self.problems().remove(&problem).is_some() {
                info!(reason = %problem, "the problem is over");
            }
            return;
        };
        if self.problems().insert(problem, message.clone()).as_ref() != Some(&message) {
            self.tell(Subject::Node, Reason::Problem(problem), message);
        }
    }

    /// Sets or clears a problem whose details keep changing. Only its start is announced.
    pub fn set_announcing_once(&self, problem: Problem, message: Option<String>) {
        if let Some(new) = &message
            && let Some(standing) = self.problems().get_mut(&problem)
        {
            standing.clone_from(new);
            return;
        }
        self.set(problem, message);
    }

    /// Makes a problem stand for as long as some work fails.
    pub fn track<T>(&self, problem: Problem, outcome: anyhow::Result<T>) -> Option<T> {
        self.set(problem, outcome.as_ref().err().map(|error| format!("{error:#}")));
        outcome.ok()
    }

    /// Announces something that happened once.
    pub fn tell(&self, subject: Subject, reason: Reason, message: String) {
        warn!(%reason, about = subject.to_string(), detail = message);
        self.record(subject, reason, message);
    }

    /// Makes an Event of something that is no trouble of the node's, and so is not logged.
    pub fn record(&self, subject: Subject, reason: Reason, message: String) {
        let _ = self.events.try_send(Notice { subject, reason, message });
    }

    pub fn stands(&self, problem: Problem) -> bool {
        self.problems().contains_key(&problem)
    }

    pub fn message(&self, problem: Problem) -> Option<String> {
        self.problems().get(&problem).cloned()
    }

    pub fn list(&self) -> Vec<Warning> {
        let describe = |(problem, message): (&Problem, &String)| Warning {
            reason: problem.to_string(),
            message: message.clone(),
        };
        self.problems().iter().map(describe).collect()
    }

    fn problems(&self) -> MutexGuard<'_, BTreeMap<Problem, String>> {
        self.problems.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
