//! Problems that an operator should hear of: in the log, as Kubernetes Events, and in `status`.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use podlane_cni::protocol::PodName;
use podlane_ipam::Shortage;
use podlane_messages::report::Warning;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tracing::{info, warn};

/// A problem that lasts until its cause goes away. The name is the Event's reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Problem {
    AddressesLost,
    AwsNodeActive,
    AwsNodeReturned,
    ApiServerUnreachable,
    ConflistNotWritten,
    EniConfigDeleted,
    FastPathOff,
    FlowTableCrowded,
    InvalidSettings,
    KubeProxyRunning,
    LedgerNotSaved,
    MaxPodsMismatch,
    NetworkPolicyNotCurrent,
    NetworkPolicyNotEnforced,
    NodeNotUpdated,
    NoTrunk,
    ObjectUnreadable,
    OtherLinkNotServed,
    PodsNotPublished,
    PoolCannotGrow,
    ProgramAhead,
    ProgramsNotLoaded,
    RepairFailed,
    RestartNeeded,
    ServiceMapsFull,
    ServiceRangeOverlapsVpc,
    ServicesLeftToKubeProxy,
    TakeoverIncomplete,
    WatchBehind,
}

impl Problem {
    pub fn is_reason_of(self, warning: &Warning) -> bool {
        warning.reason == self.to_string()
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The reason of an Event, which is also the label under which a failed ADD is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Problem(Problem),
    NoAddress(Shortage),
    BranchNotReady,
    HostPortTaken,
    NodeOutOfAddresses,
    PodEniUnsupported,
    PodLeaving,
    PodReturned,
    PolicyNotKnown,
    PolicyRefused,
    UnsupportedProtocol,
    WiringFailed,
}

impl Reason {
    /// Every reason for which an ADD can fail.
    pub fn of_refusals() -> impl Iterator<Item = Self> {
        let others = [
            Self::Problem(Problem::AwsNodeReturned),
            Self::BranchNotReady,
            Self::HostPortTaken,
            Self::PodEniUnsupported,
            Self::PodLeaving,
            Self::PolicyNotKnown,
            Self::WiringFailed,
        ];
        Shortage::ALL.into_iter().map(Self::NoAddress).chain(others)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Problem(problem) => write!(formatter, "{problem}"),
            Self::NoAddress(shortage) => write!(formatter, "{shortage}"),
            other => write!(formatter, "{other:?}"),
        }
    }
}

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
    Service { namespace: String, name: String, uid: String },
    Policy(podlane_policy::Identity),
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node => write!(formatter, "this node"),
            Self::Pod(name) => write!(formatter, "pod {name}"),
            Self::Policy(policy) => policy.fmt(formatter),
            Self::Service { namespace, name, .. } => {
                write!(formatter, "Service {namespace}/{name}")
            }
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

    /// The same for a problem whose details keep changing. Only its start is announced.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_released_reason_keeps_its_spelling() {
        use Reason::{NodeOutOfAddresses, PodReturned, PolicyRefused, UnsupportedProtocol};
        let others = [NodeOutOfAddresses, PodReturned, PolicyRefused, UnsupportedProtocol];
        let events: Vec<_> = Reason::of_refusals().chain(others).map(|it| it.to_string()).collect();
        for line in include_str!("../../tests/released/reasons.txt").lines() {
            for name in line.split_once(": ").unwrap().1.split(", ") {
                let problem = serde_json::from_value::<Problem>(name.into());
                assert!(problem.is_ok() || events.iter().any(|it| it == name), "{name} has gone");
            }
        }
    }
}
