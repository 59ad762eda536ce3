//! The loop that keeps the policy maps up to date. Compiling can take a while, so it has a thread of
//! its own.
//!
//! Nothing is written until all that the rules depend on has been listed. Until then the maps stay as
//! they are, with whatever the last agent left in them.

use std::{
    collections::BTreeSet,
    mem,
    pin::pin,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::FutureExt;
use podlane_policy::{Compiler, Identity};
use tokio::{
    runtime::Handle,
    sync::{mpsc, watch},
    time::{MissedTickBehavior, interval},
};
use tracing::info;

use super::{
    Interfaces, Mode, PolicyGate, Status,
    gate::Arrival,
    local_pods::{LocalPods, expected_interfaces},
    mode,
    watches::Watches,
    writer::Writer,
};
use crate::{
    cluster::{Cluster, View},
    notices::{Notices, Problem, Reason, Subject},
    settings::PolicyMode,
    store::{self, PolicyCache},
};

const TICK: Duration = Duration::from_secs(1);
/// How many changes are taken in before the maps are written.
const BATCH: usize = 1024;
/// For how long a list may be awaited before that is a problem.
const TOLERATED_WAIT: Duration = Duration::from_secs(30);

/// What the agent's own loop tells this one.
#[derive(PartialEq)]
struct Inputs {
    setting: Option<PolicyMode>,
    /// Absent until the agent has taken charge of the node.
    interfaces: Option<Interfaces>,
}

pub struct PolicyControl {
    inputs: watch::Sender<Inputs>,
    status: watch::Receiver<Status>,
}

impl PolicyControl {
    /// From the first call on, the maps exist and are written.
    pub fn set(&self, setting: Option<PolicyMode>, interfaces: Interfaces) {
        let new = Inputs { setting, interfaces: Some(interfaces) };
        self.inputs.send_if_modified(|old| mem::replace(old, new) != *old);
    }

    /// Whether the programs can be attached without leaving a pod unprotected.
    pub fn is_in_hand(&self) -> bool {
        let status = self.status.borrow();
        status.has_been_in_force || !status.may_deny()
    }
}

struct PolicySync {
    compiler: Compiler,
    watches: Watches,
    local_pods: LocalPods,
    writer: Option<Writer>,
    inputs: watch::Receiver<Inputs>,
    view: watch::Receiver<View>,
    /// The node's interfaces, or what the API server says of its pods, may have changed.
    has_new_pods: bool,
    waiting: Vec<Arrival>,
    status: Status,
    is_upgraded: Option<bool>,
    saved: PolicyCache,
    stuck_since: Option<Instant>,
    /// The flaws of the policies in force that have had their Event.
    announced: BTreeSet<(Identity, String)>,
    notices: Notices,
    changed: mpsc::Sender<()>,
}

/// Starts to follow the policies. A message on the channel says that open connections must be judged
/// again.
pub fn start(
    cluster: &Cluster,
    notices: &Notices,
    setting: Option<PolicyMode>,
) -> Result<(PolicyGate, PolicyControl, mpsc::Receiver<()>)> {
    let (inputs, told) = watch::channel(Inputs { setting, interfaces: None });
    let ((arrivals, arrived), (changed, receiver)) = (mpsc::unbounded_channel(), mpsc::channel(1));
    let (published, status) = watch::channel(Status::off());
    if let Some(node) = cluster.own_node() {
        let saved = store::load_policy_cache();
        let sync = PolicySync {
            compiler: Compiler::new(0),
            watches: Watches::new(node.clone()),
            local_pods: LocalPods(saved.pods.clone()),
            writer: None,
            inputs: told,
            view: cluster.view(),
            has_new_pods: true,
            waiting: Vec::new(),
            status: Status {
                reach: saved.reach.clone(),
                has_been_in_force: saved.reach.is_some(),
                ..Status::default()
            },
            is_upgraded: saved.is_upgraded,
            saved,
            stuck_since: None,
            announced: BTreeSet::new(),
            notices: notices.clone(),
            changed,
        };
        published.send_replace(sync.status.clone());
        let (runtime, age) = (Handle::current(), mode::is_upgraded(node.client.clone()));
        let run = move || runtime.block_on(sync.run(age, arrived, published));
        thread::Builder::new().name("policy".into()).spawn(run)?;
    }
    let gate = PolicyGate { status: status.clone(), arrivals, notices: notices.clone() };
    Ok((gate, PolicyControl { inputs, status }, receiver))
}

impl PolicySync {
    async fn run(
        mut self,
        is_upgraded: impl Future<Output = bool>,
        mut arrivals: mpsc::UnboundedReceiver<Arrival>,
        published: watch::Sender<Status>,
    ) {
        let (mut is_upgraded, mut ticks) = (pin!(is_upgraded), interval(TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let outcome = self.step();
            self.report(outcome);
            published.send_if_modified(|old| mem::replace(old, self.status.clone()) != self.status);
            let has_rules =
                self.writer.as_ref().is_some_and(|writer| writer.maps.generation() != 0);
            let needs_ticks =
                has_rules || self.stuck_since.is_some() || self.watches.is_lingering();
            tokio::select! {
                update = self.watches.next() => self.watches.apply(update, &mut self.compiler.facts),
                Some(arrival) = arrivals.recv() => self.waiting.push(arrival),
                Ok(()) = self.inputs.changed() => self.has_new_pods = true,
                Ok(()) = self.view.changed() => self.has_new_pods = true,
                answer = &mut is_upgraded, if self.status.mode.is_none() && self.is_upgraded.is_none() => self.is_upgraded = Some(answer),
                _ = ticks.tick(), if needs_ticks => self.tick(),
            }
            for _ in 0..BATCH {
                let Some(update) = self.watches.next().now_or_never() else { break };
                self.watches.apply(update, &mut self.compiler.facts);
            }
            while let Ok(arrival) = arrivals.try_recv() {
                self.waiting.push(arrival);
            }
        }
    }

    fn is_in(&self, mode: PolicyMode) -> bool {
        self.status.mode.is_some_and(|now| now.mode == mode)
    }

    fn tick(&mut self) {
        self.compiler.collect();
        if self.is_in(PolicyMode::Audit)
            && let Some(Err(error)) = self.writer.as_mut().map(Writer::log_audit)
        {
            info!(error = format!("{error:#}"), "cannot read the audit's findings");
        }
    }

    /// Brings the maps up to date, or says why it cannot.
    fn step(&mut self) -> Result<()> {
        self.waiting.retain(|arrival| !arrival.done.is_closed());
        if self.writer.is_none() && self.inputs.borrow().interfaces.is_some() {
            self.writer = Some(Writer::open(&mut self.compiler, self.changed.clone())?);
            self.has_new_pods = true;
        }
        self.follow_policies();
        let present = self.follow_local_pods();
        let needs = self.compiler.needs();
        self.watches.follow_peers(&needs, &mut self.compiler.facts);
        if let Some(awaited) = self.awaited() {
            self.waiting.extend(present);
            self.let_unselected_pods_pass()?;
            anyhow::bail!("the API server has not listed the kind {awaited}");
        }
        let is_audit = self.is_in(PolicyMode::Audit);
        let Some(writer) = &mut self.writer else {
            // aws-node has the node, and this only shows whether the rules would fit.
            self.compiler.update();
            return Ok(());
        };
        if let Err(error) = writer.write(&mut self.compiler, is_audit) {
            self.waiting.extend(present);
            return Err(error);
        }
        self.status.has_been_in_force = true;
        let tidied = writer.tidy(&self.compiler);
        for arrival in present {
            if needs.namespaces
                && arrival.ticket.is_required
                && !self.compiler.facts.has_namespace(&arrival.ticket.name.namespace)
            {
                self.waiting.push(arrival);
            } else {
                let _ = arrival.done.send(());
            }
        }
        self.save().and(tidied)
    }

    fn follow_policies(&mut self) {
        let mode = Mode::of(self.inputs.borrow().setting, self.is_upgraded);
        if mem::replace(&mut self.status.mode, mode) != mode {
            info!(mode = mode.map(|mode| mode.mode.as_str()), "network policy");
            self.watches.has_new_policies = true;
        }
        let (is_strict, is_off) = (self.is_in(PolicyMode::Strict), self.is_in(PolicyMode::Off));
        self.compiler.facts.set_strict(is_strict);
        self.watches.follow_policies(!is_off, &mut self.compiler.facts);
        self.status.knows_policies = self.watches.knows_policies();
        if self.status.knows_policies && mem::take(&mut self.watches.has_new_policies) {
            self.status.reach = Some(self.compiler.facts.reach());
            self.has_new_pods = true;
        }
    }

    /// Returns the waiting pods whose interfaces the agent has told of, and the compiler now knows.
    fn follow_local_pods(&mut self) -> Vec<Arrival> {
        let (inputs, view) = (self.inputs.borrow(), self.view.borrow());
        if !self.has_policies() {
            // The last policy may have gone while these waited.
            return mem::take(&mut self.waiting);
        }
        let Some(bound) = &view.pods else { return Vec::new() };
        let Some(interfaces) = inputs.interfaces.as_ref().filter(|_| self.writer.is_some()) else {
            self.compiler
                .facts
                .set_local_pods(LocalPods::default().update(&expected_interfaces(bound), bound));
            return Vec::new();
        };
        let mut present = Vec::new();
        for arrival in mem::take(&mut self.waiting) {
            let Arrival { ticket, address, .. } = &arrival;
            let Some(&(_, veth)) = interfaces.get(address).filter(|(name, _)| *name == ticket.name)
            else {
                self.waiting.push(arrival);
                continue;
            };
            if let Some(facts) = &ticket.facts {
                self.local_pods.bind(veth, &ticket.name, facts);
            }
            present.push(arrival);
        }
        if mem::take(&mut self.has_new_pods) || !present.is_empty() {
            self.compiler.facts.set_local_pods(self.local_pods.update(interfaces, bound));
        }
        present
    }

    fn has_policies(&self) -> bool {
        self.status.reach.as_ref().is_some_and(|reach| !reach.is_empty())
    }

    /// A kind of object without which the rules cannot be worked out.
    fn awaited(&self) -> Option<&'static str> {
        let lacks_pods = self.has_policies() && self.view.borrow().pods.is_none();
        self.watches.awaited().or(lacks_pods.then_some("Pod")).or(self
            .status
            .mode
            .is_none()
            .then_some("ClusterRole"))
    }

    fn let_unselected_pods_pass(&mut self) -> Result<()> {
        for arrival in self.waiting.extract_if(.., |arrival| !arrival.ticket.is_required) {
            if let Some(writer) = &mut self.writer
                && writer.maps.forget_peer(arrival.address)?
            {
                self.compiler.start_over(writer.maps.generation());
            }
            let _ = arrival.done.send(());
        }
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        let (saved, pods) = (&self.saved, &self.local_pods.0);
        if (saved.is_upgraded, &saved.reach, &saved.pods)
            != (self.is_upgraded, &self.status.reach, pods)
        {
            let cache = PolicyCache {
                is_upgraded: self.is_upgraded,
                reach: self.status.reach.clone(),
                pods: pods.clone(),
            };
            store::save_policy_cache(&cache)?;
            self.saved = cache;
        }
        Ok(())
    }

    fn report(&mut self, outcome: Result<()>) {
        let failure = outcome.err().map(|error| format!("{error:#}"));
        self.stuck_since = failure.as_ref().map(|_| self.stuck_since.unwrap_or_else(Instant::now));
        let lasting = failure
            .as_ref()
            .filter(|_| self.stuck_since.is_some_and(|since| since.elapsed() > TOLERATED_WAIT));
        let stale =
            lasting.map(|cause| format!("pods keep the rules that they had, because {cause}"));
        self.notices.set(Problem::NetworkPolicyNotCurrent, stale);
        let audited = "this cluster has network policies, and podlane only audits them. \
                       `podlane drops` shows what they would deny; set policy.mode to enforce, or to off";
        let is_audited = self.is_in(PolicyMode::Audit) && self.has_policies();
        let unenforced =
            is_audited.then(|| audited.to_owned()).or_else(|| self.watches.unknown_version());
        self.notices.set(Problem::NetworkPolicyNotEnforced, unenforced);
        self.status.obstacle = failure;
        self.announce_refusals();
    }

    fn announce_refusals(&mut self) {
        let flaws = self.compiler.refusals();
        for (policy, message) in flaws.difference(&self.announced).cloned() {
            self.notices.tell(Subject::Policy(policy), Reason::PolicyRefused, message);
        }
        self.announced = flaws;
    }
}
