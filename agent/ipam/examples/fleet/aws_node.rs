//! A model of aws-node's published rules, as of v1.23. It is not aws-node's code.
//!
//! The model wakes on a 5 s tick, and lets 30 s pass between two releases. Its warm target is met
//! by addresses that still cool, its pods land on any ENI, and its ADDs never wait. A throttled call
//! is repeated at the next tick. Its read-only calls are left out, in its favour.

use podlane_ipam::{Api, Limits, Millis};

use crate::{Agent, SECOND, account::Account, ec2::limits, workload::Event};

const STEP: Millis = 5 * SECOND;
const SHRINK_INTERVAL: Millis = 30 * SECOND;
const COOLDOWN: Millis = 30 * SECOND;
const ADD_ENI: [Api; 3] = [
    Api::CreateNetworkInterface,
    Api::AttachNetworkInterface,
    Api::ModifyNetworkInterfaceAttribute,
];
const REMOVE_ENI: [Api; 2] = [Api::DetachNetworkInterface, Api::DeleteNetworkInterface];

#[derive(Clone, Copy)]
pub enum Rule {
    WarmEnis(usize),
    WarmIps(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Pod(usize),
    /// The time from which it can be used.
    Free(Millis),
}

pub struct AwsNode {
    limits: Limits,
    rule: Rule,
    enis: Vec<Vec<Slot>>,
    /// The calls that remain of a change of ENIs, and the addresses that a new one brings.
    job: (&'static [Api], usize),
    step_at: Millis,
    shrink_at: Millis,
    /// Whether its last step met throttling.
    throttled: bool,
    /// Each failed ADD's pod, first attempt and next attempt.
    retries: Vec<(usize, Millis, Millis)>,
}

fn free(eni: &[Slot]) -> usize {
    eni.iter().filter(|slot| matches!(slot, Slot::Free(_))).count()
}

fn is_usable(slot: Slot, now: Millis) -> bool {
    matches!(slot, Slot::Free(at) if at <= now)
}

impl AwsNode {
    pub fn new(instance_type: &str, rule: Rule, boot: Millis) -> Self {
        Self {
            limits: limits(instance_type),
            rule,
            enis: vec![Vec::new()],
            job: (&[], 0),
            step_at: boot,
            shrink_at: boot,
            throttled: false,
            retries: Vec::new(),
        }
    }

    fn add(&mut self, pod: usize, first_at: Millis, now: Millis, account: &mut Account) {
        let usable: Vec<_> =
            self.enis.iter_mut().flatten().filter(|slot| is_usable(**slot, now)).collect();
        if let Some(slot) = account.rng.choice(usable) {
            *slot = Slot::Pod(pod);
            account.waited(first_at, now);
        } else {
            self.retries.push((pod, first_at, account.add_failed(self.throttled, now)));
        }
    }

    /// Makes the job's next call, and says when to go on.
    fn work(&mut self, now: Millis, account: &mut Account) -> Millis {
        let ([api, rest @ ..], addresses) = self.job else { return now + STEP };
        let Some(latency) = account.call(*api, now) else { return now + STEP };
        self.job.0 = rest;
        if !rest.is_empty() {
            return now + latency;
        }
        if addresses > 0 {
            self.enis.push(vec![Slot::Free(now + account.hot_plug()); addresses]);
        }
        now + latency + STEP
    }

    fn adjust(&mut self, now: Millis, account: &mut Account) {
        let slots = self.limits.slots_per_eni() as usize;
        let unassigned: usize = self.enis.iter().map(|eni| free(eni)).sum();
        let (short, over) = match self.rule {
            Rule::WarmEnis(enis) if unassigned < enis * slots => (slots, 0),
            Rule::WarmEnis(enis) => (0, unassigned - enis * slots),
            Rule::WarmIps(warm) => {
                (warm.saturating_sub(unassigned), unassigned.saturating_sub(warm))
            }
        };
        if short == 0 {
            return self.shrink(over, now, account);
        }
        if let Some(eni) = self.enis.iter_mut().find(|eni| eni.len() < slots) {
            if let Some(latency) = account.call(Api::AssignPrivateIpAddresses, now) {
                eni.resize(slots.min(eni.len() + short), Slot::Free(now + latency));
            }
        } else if self.enis.len() < self.limits.enis as usize {
            self.job = (&ADD_ENI, short.min(slots));
        }
    }

    fn shrink(&mut self, mut over: usize, now: Millis, account: &mut Account) {
        let spare =
            |eni: &Vec<Slot>| eni.len() <= over && eni.iter().all(|&slot| is_usable(slot, now));
        if let Some(index) = self.enis.iter().rposition(spare).filter(|&index| index > 0) {
            self.enis.remove(index);
            self.job = (&REMOVE_ENI, 0);
        } else if matches!(self.rule, Rule::WarmIps(_)) && over > 0 && self.shrink_at <= now {
            self.shrink_at = now + SHRINK_INTERVAL;
            for eni in &mut self.enis {
                let count = eni.iter().filter(|&&slot| is_usable(slot, now)).count().min(over);
                if count > 0 && account.call(Api::UnassignPrivateIpAddresses, now).is_some() {
                    over -= eni.extract_if(.., |slot| is_usable(*slot, now)).take(count).count();
                }
            }
        }
    }
}

impl Agent for AwsNode {
    fn handle(&mut self, event: Event, now: Millis, account: &mut Account) {
        match event {
            Event::Bound => {}
            Event::Add(pod) => self.add(pod, now, now, account),
            Event::Delete(pod) => {
                for slot in self.enis.iter_mut().flatten().filter(|slot| **slot == Slot::Pod(pod)) {
                    *slot = Slot::Free(now + COOLDOWN);
                }
                for (_, first_at, _) in self.retries.extract_if(.., |retry| retry.0 == pod) {
                    account.waited(first_at, now);
                }
            }
        }
    }

    fn step(&mut self, now: Millis, account: &mut Account) -> Millis {
        let due: Vec<_> = self.retries.extract_if(.., |retry| retry.2 <= now).collect();
        for (pod, first_at, _) in due {
            self.add(pod, first_at, now, account);
        }
        if self.step_at <= now {
            let before = account.throttled;
            if self.job.0.is_empty() {
                self.adjust(now, account);
            }
            self.step_at = self.work(now, account);
            self.throttled = account.throttled > before;
        }
        self.retries.iter().map(|retry| retry.2).fold(self.step_at, Millis::min)
    }

    fn idle(&self) -> usize {
        let without_pods = self.enis[1..].iter().filter(|eni| free(eni) == eni.len());
        self.enis.iter().map(|eni| free(eni)).sum::<usize>() + without_pods.count()
    }
}
