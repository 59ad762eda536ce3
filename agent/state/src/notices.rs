//! The names of the problems and Events that an operator hears of.

use std::fmt;

use podlane_ipam::Shortage;
use serde::{Deserialize, Serialize};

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
    ImdsUnreachable,
    InvalidSettings,
    KubeProxyRunning,
    LedgerNotSaved,
    MaxPodsMismatch,
    NetworkPolicyNotCurrent,
    NetworkPolicyNotEnforced,
    NodeNotUpdated,
    NoTrunk,
    ObjectUnreadable,
    OtherCniActive,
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
    ConnectionDenied,
    HostPortTaken,
    NetworkUnknown,
    NodeOutOfAddresses,
    PodEniUnsupported,
    PodLeaving,
    PodReturned,
    PolicyNotKnown,
    PolicyRefused,
    WiringFailed,
}

impl Reason {
    /// Every reason for which an ADD can fail.
    pub fn of_refusals() -> impl Iterator<Item = Self> {
        let others = [
            Self::Problem(Problem::AwsNodeReturned),
            Self::BranchNotReady,
            Self::HostPortTaken,
            Self::NetworkUnknown,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_released_reason_keeps_its_spelling() {
        use Reason::{NodeOutOfAddresses, PodReturned, PolicyRefused};
        let others = [NodeOutOfAddresses, PodReturned, PolicyRefused];
        let events: Vec<_> = Reason::of_refusals().chain(others).map(|it| it.to_string()).collect();
        for line in include_str!("../../../tests/released/reasons.txt").lines() {
            for name in line.split_once(": ").unwrap().1.split(", ") {
                let problem = serde_json::from_value::<Problem>(name.into());
                assert!(problem.is_ok() || events.iter().any(|it| it == name), "{name} has gone");
            }
        }
    }
}
