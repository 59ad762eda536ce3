//! The real pool with its default policy, driven as the agent drives it.

use std::collections::BTreeMap;

use podlane_ipam::{
    Action, Answer, EniId, Failure, Key, Load, Millis, Outcome, Policy, Pool, Start,
};

use crate::{Agent, account::Account, ec2::Ec2, workload::Event};

/// How long EC2 takes to say that a call is throttled.
const REFUSAL: Millis = 50;

pub struct Podlane {
    ec2: Ec2,
    pool: Pool,
    call: Option<(Millis, Action, Outcome)>,
    plugged_at: BTreeMap<EniId, Millis>,
    /// Pods that are bound and have no address.
    expected: u32,
    adds: Vec<Add>,
    throttled_at: Millis,
}

struct Add {
    pod: usize,
    first_at: Millis,
    /// When the current attempt started, or the next one will.
    attempt_at: Millis,
}

fn key(pod: usize) -> Key {
    Key::new(pod.to_string(), "eth0")
}

impl Podlane {
    pub fn new(instance_type: &str, boot: Millis, seed: u64) -> Self {
        let mut ec2 = Ec2::launch(instance_type, "10.0.0.0/18");
        // The agent starts a minute after its instance.
        ec2.instance.launched_at = Some(0);
        let start = Start { now: boot, unix_seconds: 60, seed };
        let pool = Pool::new(None, ec2.instance.clone(), Policy::default(), start);
        Self {
            ec2,
            pool,
            call: None,
            plugged_at: BTreeMap::new(),
            expected: 0,
            adds: Vec::new(),
            throttled_at: 0,
        }
    }

    fn serve(&mut self, now: Millis, account: &mut Account) {
        let deadline = self.pool.policy().add_deadline();
        self.adds.retain_mut(|add| {
            if now < add.attempt_at {
                return true;
            }
            match self.pool.allocate(&key(add.pod), now) {
                Answer::Lease(_) => {
                    account.waited(add.first_at, now);
                    self.expected -= 1;
                    return false;
                }
                Answer::Wait(_) if now < add.attempt_at + deadline => {}
                Answer::Wait(_) | Answer::Refuse(_) => {
                    add.attempt_at = account.add_failed(self.throttled_at > add.attempt_at, now);
                }
            }
            true
        });
    }

    fn start_call(&mut self, action: Action, now: Millis, account: &mut Account) {
        self.call = Some(match account.call(action.api(), now) {
            None => (now + REFUSAL, action, Err(Failure::Throttled)),
            Some(latency) => {
                if let Action::Attach { eni, .. } = &action {
                    self.plugged_at.insert(eni.clone(), now + latency + account.hot_plug());
                }
                let outcome = self.ec2.apply(&action, now);
                (now + latency, action, outcome)
            }
        });
    }
}

impl Agent for Podlane {
    fn handle(&mut self, event: Event, now: Millis, account: &mut Account) {
        match event {
            Event::Bound => self.expected += 1,
            Event::Add(pod) => self.adds.push(Add { pod, first_at: now, attempt_at: now }),
            Event::Delete(pod) => {
                self.pool.release(&key(pod), now);
                for add in self.adds.extract_if(.., |add| add.pod == pod) {
                    account.waited(add.first_at, now);
                    self.expected -= 1;
                }
            }
        }
    }

    fn step(&mut self, now: Millis, account: &mut Account) -> Millis {
        if let Some((_, action, outcome)) = self.call.take_if(|(at, ..)| *at <= now) {
            if outcome == Err(Failure::Throttled) {
                self.throttled_at = now;
            }
            self.pool.complete(&action, outcome, now);
        }
        self.plugged_at.retain(|_, at| now < *at);
        let links = self.pool.links().map(|eni| eni.id.clone());
        let ready: Vec<_> = links.filter(|id| !self.plugged_at.contains_key(id)).collect();
        self.pool.set_ready(ready);
        self.serve(now, account);
        let waiting = self.adds.iter().map(|add| u32::from(add.attempt_at <= now)).sum();
        self.pool.set_load(Load { waiting, expected: self.expected, ..Load::default() });
        if let Some(action) = self.pool.plan(now) {
            self.start_call(action, now, account);
        }
        let deadline = self.pool.policy().add_deadline();
        (self.adds.iter().flat_map(|add| [add.attempt_at, add.attempt_at + deadline]))
            .chain(self.call.as_ref().map(|(at, ..)| *at))
            .chain(self.plugged_at.values().copied())
            .filter(|&at| at > now)
            .fold(self.pool.next_wake(now), Millis::min)
    }

    fn idle(&self) -> usize {
        let allocations = || self.pool.ledger().allocations();
        let has_pods = |id: &EniId| allocations().any(|(_, held)| held.eni.as_ref() == Some(id));
        let extra = self.ec2.enis.keys().filter(|&id| *id != self.ec2.instance.primary.id);
        let unattached = self.ec2.enis.values().filter(|eni| eni.attachment.is_none());
        let secondary =
            self.ec2.pool().count() + unattached.map(|eni| eni.blocks.len()).sum::<usize>();
        secondary - allocations().count() + extra.filter(|id| !has_pods(id)).count()
    }
}
