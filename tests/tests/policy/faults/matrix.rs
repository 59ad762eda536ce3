//! Crosses each watched kind with each failure, while pods, labels and policies change.
//!
//! In each round the first two nodes fail, each in its own way, and the third stays healthy. The world
//! then moves to its next phase, and a new client and a new server try to start on every node.
//!
//! - A connection of a new pod is forbidden if the new phase forbids it. An ADD may be refused.
//! - One between older pods is forbidden if both phases forbid it, and must work if both allow it.

use std::time::{Duration, Instant};
use std::{fmt, slice, thread};

use podlane_tests::{
    ApiFault, Context, Protocol, Result, Stream, ensure, eventually, in_parallel, wait_for,
};

use super::gates::{Phase, World, pairs, prepare_pods};
use super::reports::names;
use super::rig::{Faults, NODES, Rig};
use super::unparsable::{
    Decoys, Marked, await_reports, garbling_what_rules_depend_on_opens_nothing,
};
use super::workload::{PORT, Workload};
use crate::kinds::{
    APPLICATION_POLICY, CLUSTER_POLICY, DEFINITION, EKS_CLUSTER_POLICY, ENDPOINT_SLICE, Kind,
    NAMESPACE, NETWORK_POLICY, NODE, POD, POD_IDENTITY, SERVICE,
};
use crate::probe::{await_probes, check_probes, while_probing};

/// For how long `doctor` may fail to name a fault.
const DIAGNOSIS: Duration = Duration::from_secs(30);

static KINDS: [Kind; 11] = [
    POD,
    POD_IDENTITY,
    NAMESPACE,
    NODE,
    NETWORK_POLICY,
    APPLICATION_POLICY,
    CLUSTER_POLICY,
    EKS_CLUSTER_POLICY,
    DEFINITION,
    SERVICE,
    ENDPOINT_SLICE,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Failure {
    Status(u16),
    Stall,
    Cut,
    StaleList,
    Unparsable,
}

impl Failure {
    const ALL: [Self; 7] = [
        Self::Stall,
        Self::Status(403),
        Self::StaleList,
        Self::Cut,
        Self::Status(504),
        Self::Unparsable,
        Self::Status(429),
    ];

    /// `past` is a resource version from the phase before the present one.
    fn fault(self, past: u64) -> ApiFault {
        match self {
            Self::Status(code) => ApiFault::Status(code),
            Self::Stall => ApiFault::Stall,
            Self::Cut => ApiFault::Cut,
            Self::StaleList => ApiFault::StaleList(past),
            Self::Unparsable => ApiFault::Unparsable,
        }
    }

    fn is_named_in(self, message: &str) -> bool {
        match self {
            Self::Status(code) => message.contains(&code.to_string()),
            Self::Stall => message.contains("stalled"),
            Self::Cut => message.contains("connection"),
            Self::StaleList | Self::Unparsable => true,
        }
    }
}

/// How one node fails in one round.
#[derive(Clone, Copy)]
struct Case {
    node: &'static str,
    kinds: &'static [Kind],
    failure: Failure,
}

impl Case {
    /// Whether the fault lasts until the node has answered its ADDs. A refusal takes long, so the other
    /// faults end once `doctor` has named them, and their ADDs may end during the recovery.
    fn outlasts_adds(&self) -> bool {
        self.kinds.len() > 1 || self.failure == Failure::StaleList
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = if let [kind] = self.kinds { kind.resource } else { "every kind" };
        write!(out, "{:?} of {kinds} on {}", self.failure, self.node)
    }
}

/// Every failure strikes all kinds at once. Each kind that rules depend on also fails alone, so that no
/// other kind's failure can be what keeps the node safe: once by a stall, which raises no error, and
/// once in another way.
fn rounds() -> Vec<Vec<Case>> {
    let together = Failure::ALL.map(|failure| (&KINDS[..], failure));
    let alone = KINDS.chunks(1).filter(|kind| ![SERVICE, ENDPOINT_SLICE].contains(&kind[0]));
    let stalled = alone.clone().map(|kind| (kind, Failure::Stall));
    let in_turn = alone.zip(Failure::ALL[1..].iter().copied().cycle());
    let cases: Vec<_> = together.into_iter().chain(stalled).chain(in_turn).collect();
    let on_nodes = |pair: &[(&'static [Kind], Failure)]| {
        pair.iter()
            .zip(NODES)
            .map(|(&(kinds, failure), node)| Case { node, kinds, failure })
            .collect()
    };
    cases.chunks(2).map(on_nodes).collect()
}

struct Matrix<'a> {
    rig: &'a Rig,
    world: World<'a>,
}

pub fn no_failure_of_any_watch_lets_a_forbidden_connection_pass(rig: &Rig) -> Result<()> {
    let mut phase = Phase::ALL[0];
    let matrix = Matrix { rig, world: World::new(rig, phase)? };
    let _decoys = Decoys::new(rig)?;
    let (world, mut past) = (&matrix.world, rig.version()?);
    let residents = pairs(&world.residents, &world.residents);
    phase = phase.next();
    world.change_to(phase)?;
    await_probes(&world.settled_probes(&residents, phase)).context("before any fault")?;

    let mut streams = Vec::new();
    for (pair, protocol) in residents.iter().zip(Protocol::BOTH.into_iter().cycle()) {
        let (client, to) = (&pair.0.pod.netns, (pair.1.ip(), PORT));
        streams.push(Stream::with_pause(client, protocol, to, Duration::from_millis(100))?);
    }
    for (number, cases) in rounds().iter().enumerate() {
        let (start, version) = (Instant::now(), rig.version()?);
        let title = cases.iter().map(Case::to_string).collect::<Vec<_>>().join(", and ");
        let unchanged =
            [world.probes(&residents, phase.next().next(), false), world.steady_probes(&residents)];
        while_probing(&unchanged.concat(), || {
            matrix.round(&format!("new{number}"), cases, phase, past)
        })
        .and_then(|()| streams.iter_mut().try_for_each(Stream::check))
        .context(title.clone())?;
        eprintln!("{title}: {:.0?}", start.elapsed());
        (phase, past) = (phase.next(), version);
    }
    streams.into_iter().try_for_each(|stream| stream.finish().map(drop))?;
    garbling_what_rules_depend_on_opens_nothing(rig, world, phase)
}

impl Matrix<'_> {
    fn round(&self, name: &str, cases: &[Case], old: Phase, past: u64) -> Result<()> {
        let (rig, world, new) = (self.rig, &self.world, old.next());
        let faults =
            cases.iter().map(|case| self.inject(case, past)).collect::<Result<Vec<_>>>()?;
        world.change_to(new)?;
        let garbled = cases.iter().filter(|case| case.failure == Failure::Unparsable);
        let marked =
            Marked::decoys(rig, &garbled.flat_map(|case| case.kinds).copied().collect::<Vec<_>>())?;
        let mut newcomers = prepare_pods(rig, name, new)?;
        let (on_failing, on_healthy) = newcomers.split_at_mut(2 * cases.len());
        let mut fault = Some((marked, faults));
        thread::scope(|scope| {
            let adds =
                scope.spawn(|| self.start_all(on_failing, new, |pod| Ok(pod.try_add()?.is_none())));
            let naming = scope.spawn(|| cases.iter().try_for_each(|it| self.await_diagnosis(it)));
            self.start_all(on_healthy, new, |pod| pod.add().map(|()| true))?;
            naming.join().expect("it does not panic")?;
            if !cases.iter().any(Case::outlasts_adds) {
                fault = None;
            }
            adds.join().expect("it does not panic")
        })?;

        let forbidden = world.forbidden_with(&newcomers, new);
        check_probes(&forbidden)?;
        while_probing(&forbidden, || {
            drop(fault);
            await_probes(&world.settled_probes(&pairs(&world.residents, &world.residents), new))?;
            cases.iter().try_for_each(|case| rig.await_health(case.node))
        })
        .context("during the recovery")?;

        newcomers.iter_mut().filter(|pod| !pod.is_running()).try_for_each(Workload::add)?;
        let all =
            [pairs(&newcomers, &world.residents), pairs(&world.residents, &newcomers)].concat();
        check_probes(&world.forbidden_with(&newcomers, new))?;
        await_probes(&world.probes(&all, new, true)).context("after the recovery")
    }

    fn inject(&self, case: &Case, past: u64) -> Result<Faults<'_>> {
        let proxy = self.rig.proxy(case.node);
        let lists = || case.kinds.iter().map(|kind| proxy.lists(kind.resource));
        let before: Vec<_> = lists().collect();
        let faults = self.rig.inject(case.node, case.kinds, case.failure.fault(past));
        if case.failure == Failure::StaleList {
            eventually("the agent to list again", || {
                ensure!(lists().zip(&before).all(|(now, &before)| now > before));
                Ok(())
            })?;
        }
        Ok(faults)
    }

    /// Runs the pods' ADDs at once. Each pod that starts is probed as soon as its ADD has returned.
    fn start_all(
        &self,
        pods: &mut [Workload<'_>],
        phase: Phase,
        add: fn(&mut Workload<'_>) -> Result<bool>,
    ) -> Result<()> {
        let start = |pod: &mut Workload<'_>| {
            if add(pod)? {
                let forbidden = self.world.forbidden_with(slice::from_ref(pod), phase);
                check_probes(&forbidden).context("at its ADD")?;
                pod.report_address()?;
            }
            Ok(())
        };
        in_parallel(pods, start).into_iter().collect()
    }

    fn await_diagnosis(&self, case: &Case) -> Result<()> {
        match case.failure {
            Failure::StaleList => Ok(()),
            Failure::Unparsable => {
                await_reports(self.rig, case.node, case.kinds)?;
                // The objects have come as events, and now they come in lists too.
                let proxy = self.rig.proxy(case.node);
                case.kinds.iter().for_each(|kind| proxy.expire_watches(kind.resource));
                await_reports(self.rig, case.node, case.kinds)
            }
            failure => wait_for("doctor to name the kinds and the cause", DIAGNOSIS, || {
                let said = self.rig.diagnosis(case.node, "WatchBehind")?;
                let names_all = case.kinds.iter().all(|&kind| names(&said, kind));
                ensure!(names_all && failure.is_named_in(&said), "{} says: {said}", case.node);
                Ok(())
            }),
        }
    }
}
