//! The loop that keeps the policy maps up to date. Compiling can take a while, so it has a thread of
//! its own.
//!
//! Nothing is written until all that the rules depend on has been listed. Until then the maps stay as
//! they are, with whatever the last agent left in them.

use std::{
    collections::BTreeSet,
    mem,
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use futures::FutureExt;
use ipnet::Ipv4Net;
use podlane_policy::{Compiler, Identity, Needs, Reach};
use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot, watch},
    time::{MissedTickBehavior, interval},
};
use tracing::info;

use super::{
    Interfaces, Mode, PolicyGate,
    admission::RuleWait,
    denial_reports::Recipients,
    gate::{Arrival, PolicyProgress, Request},
    local_pods::{LocalPods, expected_interfaces},
    publisher::{self, WantedIdentities},
    resolvers,
    watches::{Handles, Update, Watches},
    writer::Writer,
};
use crate::{
    cluster::{Cluster, View},
    datapath,
    notices::{Notices, Problem, Reason, Subject},
    settings::{Dns, PolicyMode, Settings},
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
    dns: Dns,
    /// Absent until the agent has taken charge of the node.
    node: Option<NodeInputs>,
}

impl Inputs {
    fn new(settings: &Settings, node: Option<NodeInputs>) -> Self {
        Self { setting: settings.policy_mode, dns: settings.dns.clone(), node }
    }
}

#[derive(PartialEq)]
pub struct NodeInputs {
    pub interfaces: Interfaces,
    /// The node's primary address of each family.
    pub addresses: Vec<IpAddr>,
    pub vpc_ranges: Vec<Ipv4Net>,
}

pub struct PolicyControl {
    inputs: watch::Sender<Inputs>,
    status: watch::Receiver<PolicyProgress>,
    /// Which pods the policies could select when an earlier agent last wrote the maps, in this boot.
    written_reach: Option<Reach>,
}

impl PolicyControl {
    /// From the first call on, the maps exist and are written.
    pub fn set(&self, settings: &Settings, node: NodeInputs) {
        let new = Inputs::new(settings, Some(node));
        self.inputs.send_if_modified(|old| mem::replace(old, new) != *old);
    }

    /// Whether the programs can be attached without leaving a pod unprotected.
    pub fn is_safe_to_attach(&self) -> bool {
        (self.written_reach.is_some() && !datapath::are_policy_maps_blank()) || self.is_written()
    }

    /// Whether an earlier agent wrote rules into maps that have since been replaced by empty ones.
    pub fn has_lost_rules(&self) -> bool {
        self.written_reach.as_ref().is_some_and(|reach| !reach.is_empty())
            && datapath::are_policy_maps_blank()
    }

    /// Like [`Self::is_safe_to_attach`], for maps that no earlier agent has had.
    pub fn is_written(&self) -> bool {
        let status = self.status.borrow();
        status.is_written || !status.mode.mode.denies()
    }
}

struct PolicySync {
    compiler: Compiler,
    watches: Watches,
    local_pods: LocalPods,
    identities: watch::Sender<WantedIdentities>,
    writer: Option<Writer>,
    inputs: watch::Receiver<Inputs>,
    view: watch::Receiver<View>,
    /// The node's interfaces, or what the API server says of its pods, may have changed.
    has_new_pods: bool,
    /// Which pods the policies could select. Absent until they have been listed.
    reach: Option<Reach>,
    /// The ADDs that wait for the watches, for their interfaces to be told of, and for their rules.
    askers: Vec<oneshot::Sender<Reach>>,
    expected: Vec<Arrival>,
    present: Vec<Arrival>,
    status: PolicyProgress,
    saved: PolicyCache,
    stuck_since: Option<Instant>,
    /// The refusals of the policies in force that have had their Event.
    announced: BTreeSet<(Identity, String)>,
    notices: Notices,
    changed: mpsc::Sender<()>,
}

/// Starts to follow the policies. A message on the channel says that open connections must be judged
/// again.
pub fn start(
    cluster: &Cluster,
    notices: &Notices,
    settings: &Settings,
) -> Result<(PolicyGate, PolicyControl, mpsc::Receiver<()>)> {
    let (inputs, told) = watch::channel(Inputs::new(settings, None));
    let ((requests, requested), (changed, receiver)) =
        (mpsc::unbounded_channel(), mpsc::channel(1));
    let mode = cluster.own_node().map_or(Mode::WITHOUT_CLUSTER, |_| Mode::of(settings.policy_mode));
    let (published, status) =
        watch::channel(PolicyProgress { mode, obstacle: None, is_written: false });
    let (new_handles, handles) = watch::channel(Handles::default());
    let saved = store::load_policy_cache();
    let control =
        PolicyControl { inputs, status: status.clone(), written_reach: saved.reach.clone() };
    if let Some(node) = cluster.own_node() {
        let (identities, wanted) = watch::channel(None);
        tokio::spawn(publisher::run(cluster.clone(), node.clone(), wanted, notices.clone()));
        info!(mode = mode.mode.as_str(), "network policy");
        let sync = PolicySync {
            compiler: Compiler::new(0),
            watches: Watches::new(cluster, node.clone(), new_handles),
            local_pods: LocalPods(saved.pods.clone()),
            identities,
            writer: None,
            inputs: told,
            view: cluster.view(),
            has_new_pods: true,
            reach: None,
            askers: Vec::new(),
            expected: Vec::new(),
            present: Vec::new(),
            status: status.borrow().clone(),
            saved,
            stuck_since: None,
            announced: BTreeSet::new(),
            notices: notices.clone(),
            changed,
        };
        let runtime = Handle::current();
        let run = move || runtime.block_on(sync.run(requested, published));
        thread::Builder::new().name("policy".into()).spawn(run)?;
    }
    let (cluster, notices) = (cluster.clone(), notices.clone());
    Ok((PolicyGate { status, handles, requests, cluster, notices }, control, receiver))
}

impl PolicySync {
    async fn run(
        mut self,
        mut requests: mpsc::UnboundedReceiver<Request>,
        published: watch::Sender<PolicyProgress>,
    ) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let outcome = self.step();
            self.report(outcome);
            published.send_if_modified(|old| mem::replace(old, self.status.clone()) != self.status);
            let needs_ticks =
                self.has_policies() || self.stuck_since.is_some() || self.watches.is_lingering();
            tokio::select! {
                update = self.watches.next() => self.apply(update),
                Some(request) = requests.recv() => self.take(request),
                Ok(()) = self.inputs.changed() => self.has_new_pods = true,
                Ok(()) = self.view.changed() => self.has_new_pods = true,
                _ = ticks.tick(), if needs_ticks => self.tick(),
            }
            for _ in 0..BATCH {
                let Some(update) = self.watches.next().now_or_never() else { break };
                self.apply(update);
            }
            while let Ok(request) = requests.try_recv() {
                self.take(request);
            }
        }
    }

    fn apply(&mut self, update: Option<Update>) {
        if let Some(update) = update {
            self.watches.apply(update, &mut self.compiler.facts);
        }
    }

    fn take(&mut self, request: Request) {
        match request {
            Request::Reach(asker) => self.askers.push(asker),
            Request::Arrival(arrival) => self.expected.push(arrival),
        }
    }

    fn is_in(&self, mode: PolicyMode) -> bool {
        self.status.mode.mode == mode
    }

    fn tick(&mut self) {
        self.compiler.collect();
        self.watches.review_published_labels(&self.compiler.needs());
        if self.compiler.facts.has_room_for_dropped_policies() {
            self.watches.list_policies_again();
        }
        let (inputs, facts, notices) = (self.inputs.borrow(), &self.compiler.facts, &self.notices);
        if let Some((writer, NodeInputs { interfaces, .. })) =
            self.writer.as_mut().zip(inputs.node.as_ref())
            && let Err(error) = writer.report_denials(&Recipients { interfaces, facts, notices })
        {
            info!(error = format!("{error:#}"), "cannot read the latest denials");
        }
    }

    /// Brings the maps up to date, or says why it cannot.
    fn step(&mut self) -> Result<()> {
        self.askers.retain(|asker| !asker.is_closed());
        for waiting in [&mut self.expected, &mut self.present] {
            waiting.retain(|arrival| !arrival.done.is_closed());
        }
        if self.writer.is_none() && self.inputs.borrow().node.is_some() {
            self.writer = Some(Writer::open(&mut self.compiler, self.changed.clone())?);
            self.has_new_pods = true;
        }
        self.follow_policies();
        self.follow_local_pods();
        let (needs, has_policies) = (self.compiler.needs(), self.has_policies());
        let for_resolvers = self.follow_peers(&needs)?.filter(|_| has_policies);
        let lacks_pods = has_policies && self.view.borrow().pods.is_none();
        if let Some(awaited) =
            self.watches.awaited(false).or(lacks_pods.then_some("Pod")).or(for_resolvers)
        {
            self.let_pods_pass_without_rules()?;
            bail!("the API server has not listed the kind {awaited}");
        }
        let is_audit = self.is_in(PolicyMode::Audit);
        let Some(writer) = &mut self.writer else {
            // aws-node has the node, and this only shows whether the rules would fit.
            self.compiler.update();
            return Ok(());
        };
        let node =
            self.inputs.borrow().node.as_ref().map(|it| it.addresses.clone()).unwrap_or_default();
        writer.write(&mut self.compiler, is_audit, &node)?;
        self.status.is_written = true;
        let tidied = writer.tidy(&self.compiler);
        self.answer_adds(needs.namespaces);
        self.save().and(tidied)
    }

    fn follow_policies(&mut self) {
        let mode = Mode::of(self.inputs.borrow().setting);
        if mem::replace(&mut self.status.mode, mode) != mode {
            info!(mode = mode.mode.as_str(), "network policy");
            self.watches.has_new_policies = true;
        }
        let (is_strict, is_off) = (self.is_in(PolicyMode::Strict), self.is_in(PolicyMode::Off));
        self.compiler.facts.set_strict(is_strict);
        self.watches.follow_policies(!is_off, &mut self.compiler.facts);
        if self.watches.knows_policies() && mem::take(&mut self.watches.has_new_policies) {
            let had_policies = self.has_policies();
            self.reach = Some(self.compiler.facts.reach());
            self.has_new_pods |= had_policies != self.has_policies() || is_off;
        }
    }

    /// Runs the watches of peers and of resolvers, and tells the programs whom to trust. Returns a kind that
    /// must be listed before that is known. The last agent's resolvers stay until then.
    fn follow_peers(&mut self, needs: &Needs) -> Result<Option<&'static str>> {
        let (inputs, has_policies) = (self.inputs.borrow(), self.has_policies());
        let names = resolvers::service_names(&inputs.dns, self.view.borrow().dns_services.as_ref());
        let lacks_names = names.is_none() && self.writer.is_some();
        self.watches.follow_peers(
            needs,
            has_policies,
            names.unwrap_or_default(),
            &mut self.compiler.facts,
        );
        let awaited = self.watches.awaited(true).or(lacks_names.then_some("Service"));
        if let (None, Some(writer), Some(node)) = (awaited, &mut self.writer, &inputs.node) {
            let behind = self.watches.resolvers_behind();
            let trusted = self.watches.resolvers.trusted(&inputs.dns, &node.vpc_ranges, &behind);
            writer.dns.set(&trusted, inputs.dns.grace_seconds)?;
        }
        Ok(awaited)
    }

    /// Tells the compiler and the other nodes of this node's pods.
    fn follow_local_pods(&mut self) {
        let (inputs, view) = (self.inputs.borrow(), self.view.borrow());
        let Some(bound) = &view.pods else { return };
        let Some(NodeInputs { interfaces, .. }) = &inputs.node else {
            let expected = LocalPods::default().update(&expected_interfaces(bound), bound);
            return self.compiler.facts.set_local_pods(expected);
        };
        for arrival in mem::take(&mut self.expected) {
            let Arrival { admitted, address, .. } = &arrival;
            let Some(&(_, veth)) =
                interfaces.get(address).filter(|(name, _)| *name == admitted.name)
            else {
                self.expected.push(arrival);
                continue;
            };
            if let Some(facts) = &admitted.facts {
                self.local_pods.bind(veth, &admitted.name, facts);
            }
            self.present.push(arrival);
            self.has_new_pods = true;
        }
        if mem::take(&mut self.has_new_pods) {
            self.compiler.facts.set_local_pods(self.local_pods.update(interfaces, bound));
            let mut identities = self.local_pods.descriptions(interfaces);
            identities.retain(|_| !self.is_in(PolicyMode::Off));
            self.identities
                .send_if_modified(|old| old.replace(identities.clone()) != Some(identities));
        }
    }

    fn has_policies(&self) -> bool {
        self.reach.as_ref().is_some_and(|reach| !reach.is_empty())
    }

    /// Answers the ADDs that have nothing more to wait for, now that the maps have all that is known.
    fn answer_adds(&mut self, needs_namespaces: bool) {
        let (are_current, has_policies) = (self.watches.are_current(), self.has_policies());
        if let Some(reach) = self.reach.as_ref().filter(|_| are_current) {
            self.askers.drain(..).for_each(|asker| drop(asker.send(reach.clone())));
        }
        let identities = self.identities.borrow();
        let is_known_everywhere = |Arrival { admitted, address, .. }: &Arrival| {
            let own = identities.iter().flatten().find(|pod| pod.addresses.contains(address));
            own.is_some_and(|own| self.watches.has_seen(own))
                && (!needs_namespaces
                    || self.compiler.facts.has_namespace(&admitted.name.namespace))
        };
        let may_start = |arrival: &mut Arrival| {
            arrival.admitted.wait != RuleWait::Required
                || (are_current && (!has_policies || is_known_everywhere(arrival)))
        };
        for arrival in self.present.extract_if(.., may_start) {
            let _ = arrival.done.send(());
        }
    }

    /// Answers the ADDs that need no rules, while none can be worked out.
    fn let_pods_pass_without_rules(&mut self) -> Result<()> {
        let is_optional = |arrival: &mut Arrival| arrival.admitted.wait == RuleWait::IfPossible;
        let waiting = self
            .expected
            .extract_if(.., is_optional)
            .chain(self.present.extract_if(.., is_optional));
        for arrival in waiting {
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
        if (&self.saved.reach, &self.saved.pods) != (&self.reach, &self.local_pods.0) {
            let cache = PolicyCache { reach: self.reach.clone(), pods: self.local_pods.0.clone() };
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
        self.notices.set(Problem::NetworkPolicyNotEnforced, is_audited.then(|| audited.to_owned()));
        let refusals = self.compiler.refusals();
        for (policy, message) in refusals.difference(&self.announced).cloned() {
            self.notices.tell(Subject::Policy(policy), Reason::PolicyRefused, message);
        }
        // A takeover must not cut off the pods of a policy that AWS's agent enforces as it is written.
        let refusal = refusals.first().map(|(policy, message)| format!("{policy}: {message}"));
        self.status.obstacle = failure.or(refusal.filter(|_| self.writer.is_none()));
        self.announced = refusals;
    }
}
