//! A pool, a faulty EC2 and the running pods, with the invariants that hold between them.
//!
//! A call is planned, carried out and answered in three separate steps, and the ledger is saved
//! only when the pool says that it changed, so a crash can fall between any two.

mod recovery;

use std::{collections::BTreeMap, fmt::Display, net::Ipv4Addr};

use fastrand::Rng;
use podlane_ipam::{
    Action, Amount, Answer, EniId, EniView, Failure, Lease, Load, Millis, Outcome, Placement,
    Policy, Pool, Reply, Target, tags,
};

use super::history::Step;
use crate::{
    ec2::{Ec2, addresses},
    modes::{occupy, vacate},
    simulated_node::{SECOND, key, start},
};

const COOLDOWN: Millis = 30 * SECOND;
/// The longest that a description lags, and that a call takes effect after its caller gave up.
const MAX_DELAY: Millis = 10 * SECOND;

enum Call {
    Sent(Action, Millis),
    Answered(Action, Outcome),
}

pub struct World {
    /// Decides the details of each step, such as which pod goes and which fault occurs.
    pub rng: Rng,
    now: Millis,
    faulty: bool,
    ec2: Ec2,
    /// What a description would have said at each past moment.
    past: Vec<(Millis, Vec<EniView>)>,
    pool: Pool,
    saved: Option<String>,
    draining: bool,
    ready: Vec<EniId>,
    call: Option<Call>,
    /// Calls that their caller has given up on, and when they take effect.
    late: Vec<(Millis, Action)>,
    pods: BTreeMap<u32, Ipv4Addr>,
    waiting: Vec<u32>,
    next_pod: u32,
    freed_at: BTreeMap<Ipv4Addr, Millis>,
    /// Addresses taken from outside, which the pool cannot know of until it next looks.
    removed: BTreeMap<Ipv4Addr, Millis>,
    foreign: BTreeMap<EniId, EniView>,
    log: Vec<String>,
}

fn summarise(outcome: &Outcome) -> String {
    let enis = |views: &[EniView]| {
        format!("{:?}", views.iter().map(|v| (v.id.as_str(), &v.blocks)).collect::<Vec<_>>())
    };
    match outcome {
        Ok(Reply::Enis(views) | Reply::Strays(views)) => enis(views),
        Ok(Reply::Created(view)) => enis(std::slice::from_ref(view)),
        other => format!("{other:?}"),
    }
}

fn random_policy(rng: &mut Rng) -> Policy {
    let targets = [
        Target::Adaptive,
        Target::Adaptive,
        Target::WarmIps(0),
        Target::WarmIps(2),
        Target::WarmEnis(1),
    ];
    let mut policy = Policy {
        target: rng.choice(targets).unwrap(),
        prefix_delegation: rng.u8(..4) == 0,
        max_enis: (rng.u8(..8) == 0).then_some(2),
        max_ips: (rng.u8(..8) == 0).then(|| rng.u32(4..40)),
        ..Policy::default()
    };
    if policy.prefix_delegation && policy.target == Target::WarmEnis(1) {
        policy.target = Target::WarmPrefixes(1);
    }
    if rng.u8(..8) == 0 {
        let subnets = vec!["subnet-pods".parse().unwrap()];
        policy.placement = Placement::Custom { subnets, security_groups: Vec::new() };
    }
    policy
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut ec2 = Ec2::launch(rng.choice(["t3.small", "t3.medium"]).unwrap(), "10.0.0.0/24");
        ec2.add_subnet("subnet-pods", "100.64.0.0/24", &[]);
        let pool = Pool::new(None, ec2.instance.clone(), random_policy(&mut rng), start(0, seed));
        Self {
            past: vec![(0, ec2.attached().cloned().collect())],
            rng,
            now: 0,
            faulty: true,
            ec2,
            pool,
            saved: None,
            draining: false,
            ready: Vec::new(),
            call: None,
            late: Vec::new(),
            pods: BTreeMap::new(),
            waiting: Vec::new(),
            next_pod: 0,
            freed_at: BTreeMap::new(),
            removed: BTreeMap::new(),
            foreign: BTreeMap::new(),
            log: vec![format!("seed {seed}")],
        }
    }

    /// Counts the addresses that pods have held and released.
    pub fn released_addresses(&self) -> usize {
        self.freed_at.len()
    }

    /// Returns what has happened so far, and the saved ledger.
    pub fn transcript(&self) -> String {
        format!("{}\n{}", self.log.join("\n"), self.saved.as_deref().unwrap_or_default())
    }

    fn note(&mut self, what: impl Display) {
        self.log.push(format!("{:>8} {what}", self.now));
    }

    /// Carries out one step, and checks the invariants that hold between steps.
    pub fn take(&mut self, step: Step) {
        match step {
            Step::RunAgent => self.run_agent(),
            Step::AdvanceCall => self.advance_call(),
            Step::PassTime => {
                let most = self.rng.choice([SECOND, SECOND, 5 * SECOND, 40 * SECOND]).unwrap();
                let pause = self.rng.u64(..most);
                self.pass_time(pause);
            }
            Step::AddPod => {
                self.waiting.push(self.next_pod);
                self.next_pod += 1;
            }
            Step::DeletePod => self.delete(),
            Step::ConfigureLinks => self.configure_links(),
            Step::Crash => self.crash(),
            Step::ChangeFromOutside => self.change_from_outside(),
            Step::ChangePolicy => self.pool.set_policy(random_policy(&mut self.rng)),
            Step::SetDraining => self.draining = self.rng.u8(..4) == 0,
        }
        let ledger = self.pool.ledger();
        let held: BTreeMap<_, _> =
            ledger.allocations().map(|(a, held)| (held.key.clone(), a)).collect();
        for (&pod, address) in &self.pods {
            assert_eq!(held.get(&key(pod)), Some(address), "pod {pod} lost its address");
        }
        for (id, eni) in &self.foreign {
            assert_eq!(self.ec2.enis.get(id), Some(eni), "a foreign ENI was touched");
        }
    }

    /// Runs the agent's loop once. The agent may crash before it saves, or before it acts.
    fn run_agent(&mut self) {
        self.pool.set_ready(self.ready.clone());
        let mut leases = Vec::new();
        for pod in std::mem::take(&mut self.waiting) {
            match self.pool.allocate(&key(pod), self.now) {
                Answer::Lease(lease) => leases.push((pod, lease)),
                Answer::Wait(_) if !self.faulty || self.rng.u8(..30) > 0 => self.waiting.push(pod),
                Answer::Wait(_) | Answer::Refuse(_) => {}
            }
        }
        let waiting = self.waiting.len().try_into().unwrap();
        self.pool.set_load(Load { waiting, draining: self.draining, ..Load::default() });
        let action = self.pool.plan(self.now);
        assert!(self.pool.next_wake(self.now) > self.now);
        let crash = if self.faulty { self.rng.u8(..100) } else { u8::MAX };
        if crash > 0 {
            self.save();
        }
        if crash <= 1 {
            self.crash();
            // The runtime follows each failed ADD with a DEL.
            for (pod, _) in leases {
                self.pool.release(&key(pod), self.now);
            }
            return self.save();
        }
        for (pod, lease) in leases {
            self.note(format!("pod {pod} gets {} on {}", lease.address, lease.eni));
            self.check_lease(&lease);
            self.pods.insert(pod, lease.address);
        }
        if let Some(action) = action {
            assert!(self.call.replace(Call::Sent(action, self.now)).is_none(), "two calls at once");
        }
    }

    fn configure_links(&mut self) {
        let links = self.pool.links().map(|eni| eni.id.clone());
        self.ready = links.filter(|id| self.ec2.attached().any(|eni| eni.id == *id)).collect();
    }

    fn check_lease(&self, Lease { address, eni }: &Lease) {
        assert!(!self.pods.values().any(|held| held == address), "{address} is held twice");
        assert!(self.ready.contains(eni), "{eni} is not ready");
        assert!(!self.is_cooling(*address), "{address} is cooling");
        let on_eni =
            |view: &EniView| view.id == *eni && view.blocks.iter().any(|b| b.contains(address));
        let confirmed = self.ec2.attached().any(on_eni) || self.removed.contains_key(address);
        assert!(confirmed, "EC2 does not have {address} on {eni}");
    }

    fn is_cooling(&self, address: Ipv4Addr) -> bool {
        self.freed_at.get(&address).is_some_and(|at| self.now < at + COOLDOWN)
    }

    fn save(&mut self) {
        if self.pool.take_changed() {
            self.saved = Some(serde_json::to_string(self.pool.ledger()).unwrap());
        }
    }

    fn delete(&mut self) {
        let live = self.rng.choice(self.pods.keys().copied()).filter(|_| self.rng.u8(..5) > 0);
        let pod = live.unwrap_or_else(|| self.rng.u32(..=self.next_pod));
        self.waiting.retain(|&waiting| waiting != pod);
        self.pool.release(&key(pod), self.now);
        self.save();
        if let Some(address) = self.pods.remove(&pod) {
            self.note(format!("pod {pod} leaves {address}"));
            if self.ec2.pool().any(|held| held == address) {
                self.freed_at.insert(address, self.now);
            }
        }
    }

    fn crash(&mut self) {
        if let Some(Call::Sent(action, _)) = self.call.take() {
            self.late.push((self.now + self.rng.u64(..MAX_DELAY), action));
        }
        self.saved.take_if(|_| self.rng.u8(..5) == 0);
        if self.saved.is_none() {
            // Only the ledger can know of an unassign call that is still on its way. Without it,
            // EC2 could assign the address anew just before that call takes it.
            self.late.retain(|(_, action)| !matches!(action, Action::Unassign { .. }));
        }
        self.note(if self.saved.is_some() { "crash" } else { "crash, losing the ledger" });
        let ledger = self.saved.as_ref().map(|text| serde_json::from_str(text).unwrap());
        let (instance, policy) = (self.ec2.instance.clone(), self.pool.policy().clone());
        self.pool = Pool::new(ledger, instance, policy, start(self.now, self.rng.u64(..)));
        for (&pod, &address) in &self.pods {
            self.pool.adopt(&key(pod), address, self.now).unwrap();
        }
        self.waiting.clear();
        self.ready.clear();
    }

    fn pass_time(&mut self, pause: Millis) {
        let end = self.now + pause;
        // No call takes longer than its time limit.
        while matches!(self.call, Some(Call::Sent(_, at)) if at + MAX_DELAY <= end) {
            self.advance_call();
        }
        self.late.sort_by_key(|(at, _)| *at);
        for (at, action) in self.late.extract_if(.., |(at, _)| *at <= end).collect::<Vec<_>>() {
            self.now = self.now.max(at);
            self.note(format!("late: {action}"));
            self.apply(&action).ok();
        }
        self.now = end;
    }

    fn advance_call(&mut self) {
        let lost = || Err(Failure::Unreachable("timeout".into()));
        match self.call.take() {
            Some(Call::Sent(action, asked_at)) => {
                let outcome = match if self.faulty { self.rng.u8(..24) } else { u8::MAX } {
                    0 => Err(Failure::Throttled),
                    1 => Err(Failure::Denied("no".into())),
                    2 => lost(),
                    3 => self.apply(&action).and(lost()),
                    4 => {
                        self.late.push((self.now + self.rng.u64(..MAX_DELAY), action.clone()));
                        lost()
                    }
                    5..12 if action == Action::DescribeEnis => Ok(Reply::Enis(self.stale_view())),
                    _ if action == Action::DescribeEnis => {
                        // The pool may trust a reply that was in flight when an address was removed,
                        // so only a much later description must make it notice.
                        self.removed
                            .values_mut()
                            .filter(|at| **at + 3 * MAX_DELAY < asked_at)
                            .for_each(|at| *at = 0);
                        self.apply(&action)
                    }
                    _ => self.apply(&action),
                };
                self.call = Some(Call::Answered(action, outcome));
            }
            Some(Call::Answered(action, outcome)) => {
                let described = matches!(outcome, Ok(Reply::Enis(_)));
                self.note(format!("{action}: {}", summarise(&outcome)));
                self.pool.complete(&action, outcome, self.now);
                if described {
                    self.save();
                    self.removed.retain(|_, at| *at != 0);
                }
            }
            None => {}
        }
    }

    fn stale_view(&mut self) -> Vec<EniView> {
        let then = self.now.saturating_sub(self.rng.u64(..MAX_DELAY));
        self.past.iter().rfind(|(at, _)| *at <= then).unwrap().1.clone()
    }

    fn apply(&mut self, action: &Action) -> Outcome {
        let before: Vec<_> = self.ec2.pool().collect();
        let outcome = self.ec2.apply(action, self.now);
        let after: Vec<_> = self.ec2.pool().collect();
        for address in before.into_iter().filter(|address| !after.contains(address)) {
            let busy = self.pods.values().any(|&held| held == address) || self.is_cooling(address);
            assert!(
                !busy || self.removed.contains_key(&address),
                "{action} took {address} from a pod"
            );
        }
        self.record_description();
        outcome
    }

    fn record_description(&mut self) {
        self.past.push((self.now, self.ec2.attached().cloned().collect()));
    }

    /// Changes the instance's ENIs or its subnet, as somebody else in the account would.
    fn change_from_outside(&mut self) {
        let ours = self.ec2.attached().filter(|eni| !self.foreign.contains_key(&eni.id));
        let eni = self.rng.choice(ours.cloned().collect::<Vec<_>>()).unwrap();
        let mut removed = Vec::new();
        match self.rng.u8(..9) {
            0 => removed.extend(self.ec2.eni(&eni.id).unwrap().blocks.pop()),
            1 if eni.id != self.ec2.instance.primary.id => {
                self.ec2.eni(&eni.id).unwrap().attachment = None;
                self.ready.retain(|id| *id != eni.id);
                removed = eni.blocks;
            }
            2 => drop(self.ec2.assign(&eni.id, Amount::Addresses(1))),
            3 if self.foreign.is_empty() => {
                if let Ok(id) = self.ec2.add_eni(&[(tags::NO_MANAGE, "true")]) {
                    self.ec2.attach(&id, self.rng.u32(1..3)).ok();
                    self.foreign.insert(id.clone(), self.ec2.enis[&id].clone());
                }
            }
            4 => occupy(&mut self.ec2, |n, _| n >= 2),
            5 => occupy(&mut self.ec2, |_, address| address % 16 == 9),
            _ => vacate(&mut self.ec2),
        }
        self.note(format!("a change from outside to {} removes {removed:?}", eni.id));
        for address in removed.into_iter().flat_map(addresses) {
            self.removed.insert(address, self.now.max(1));
            // EC2 may now give it to anybody, so nobody can keep its cooldown.
            self.freed_at.remove(&address);
        }
        self.record_description();
    }
}
