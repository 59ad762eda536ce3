//! A node that drives a pool as the agent does, with a clock that jumps to the next deadline.

use std::net::Ipv4Addr;

use podlane_ipam::{
    Action, Answer, Api, Cause, Failure, Key, Ledger, Load, Millis, Policy, Pool, Start, Target,
};

use crate::ec2::Ec2;

pub const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
pub const UNIX_AT_BOOT: u64 = 1_800_000_000;
const LATENCY: Millis = 100;

pub fn warm_ips(spare: u32) -> Policy {
    Policy { target: Target::WarmIps(spare), ..Policy::default() }
}

pub fn key(pod: u32) -> Key {
    Key::new(format!("pod{pod}"), "eth0")
}

pub fn start(now: Millis, seed: u64) -> Start {
    Start { now, unix_seconds: UNIX_AT_BOOT + now / SECOND, seed }
}

/// What happens to a call instead of the usual.
#[derive(Clone)]
pub enum Fault {
    Fail(Failure),
    LoseReply,
}

pub struct SimulatedNode {
    pub ec2: Ec2,
    pub pool: Pool,
    pub now: Millis,
    pub load: Load,
    pub calls: Vec<(Millis, Action)>,
    /// Each fault, with its API and the number of further calls that it applies to.
    pub faults: Vec<(Api, Fault, u32)>,
    /// The running pods, oldest first.
    pub pods: Vec<(u32, Ipv4Addr)>,
    waiting: Vec<(u32, Millis)>,
    failed: Vec<Cause>,
    next_pod: u32,
}

impl SimulatedNode {
    /// A node in a large subnet, a minute after its start.
    pub fn new(instance_type: &str, policy: Policy) -> Self {
        Self::on(Ec2::launch(instance_type, "10.0.0.0/18"), policy)
    }

    pub fn on(ec2: Ec2, policy: Policy) -> Self {
        let pool = Pool::new(None, ec2.instance.clone(), policy, start(0, 1));
        let mut node = Self {
            ec2,
            pool,
            now: 0,
            load: Load::default(),
            calls: Vec::new(),
            faults: Vec::new(),
            pods: Vec::new(),
            waiting: Vec::new(),
            failed: Vec::new(),
            next_pod: 0,
        };
        node.run(MINUTE);
        node
    }

    pub fn restart(&mut self) {
        let saved = serde_json::to_string(self.pool.ledger()).unwrap();
        self.restart_from(Some(serde_json::from_str(&saved).unwrap()));
    }

    pub fn restart_from(&mut self, ledger: Option<Ledger>) {
        let (instance, policy) = (self.ec2.instance.clone(), self.pool.policy().clone());
        self.pool = Pool::new(ledger, instance, policy, start(self.now, self.now));
        for &(pod, address) in &self.pods {
            self.pool.adopt(&key(pod), address, self.now).unwrap();
        }
    }

    pub fn fail(&mut self, api: Api, failure: Failure) {
        self.faults.push((api, Fault::Fail(failure), u32::MAX));
    }

    /// Starts `count` ADDs at once, and runs until all have ended. Gives the first failure.
    pub fn add(&mut self, count: u32) -> Result<(), Cause> {
        let deadline = self.now + self.pool.policy().add_deadline();
        self.waiting.extend((self.next_pod..self.next_pod + count).map(|pod| (pod, deadline)));
        self.next_pod += count;
        self.serve();
        while !self.waiting.is_empty() {
            self.step(deadline);
            self.serve();
        }
        self.failed.drain(..).next().map_or(Ok(()), Err)
    }

    /// Adds pods one at a time until one fails.
    pub fn fill(&mut self) -> Cause {
        std::iter::repeat_with(|| self.add(1)).find_map(Result::err).unwrap()
    }

    /// Deletes the oldest pods.
    pub fn delete(&mut self, count: usize) {
        for (pod, _) in self.pods.drain(..count) {
            self.pool.release(&key(pod), self.now).unwrap();
        }
    }

    pub fn run(&mut self, duration: Millis) {
        let end = self.now + duration;
        while self.now < end {
            self.serve();
            self.step(end);
        }
    }

    /// The attached ENIs and their secondary addresses, as EC2 has them.
    pub fn size(&self) -> (usize, usize) {
        (self.ec2.attached().count(), self.ec2.pool().count())
    }

    pub fn mutating_calls(&self) -> usize {
        self.calls.iter().filter(|(_, action)| action.api().mutates()).count()
    }

    pub fn newest(&self) -> Ipv4Addr {
        self.pods.last().unwrap().1
    }

    fn serve(&mut self) {
        self.pool.set_ready(self.ec2.attached().map(|eni| eni.id.clone()));
        for (pod, deadline) in std::mem::take(&mut self.waiting) {
            match self.pool.allocate(&key(pod), self.now) {
                Answer::Lease(lease) => self.pods.push((pod, lease.address)),
                Answer::Wait(_) if self.now < deadline => self.waiting.push((pod, deadline)),
                Answer::Wait(cause) | Answer::Refuse(cause) => self.failed.push(cause),
            }
        }
        self.pool.set_load(Load { waiting: self.waiting.len().try_into().unwrap(), ..self.load });
    }

    fn step(&mut self, at_most_until: Millis) {
        let Some(action) = self.pool.plan(self.now) else {
            self.now = self.pool.next_wake(self.now).min(at_most_until);
            return;
        };
        self.now += LATENCY;
        let fault = self.faults.iter_mut().find(|(api, _, left)| *api == action.api() && *left > 0);
        let fault = fault.map(|(_, fault, left)| {
            *left -= 1;
            fault.clone()
        });
        let outcome = match fault {
            None => self.ec2.apply(&action, self.now),
            Some(Fault::Fail(failure)) => Err(failure),
            Some(Fault::LoseReply) => {
                self.ec2.apply(&action, self.now).and(Err(Failure::Unreachable("timeout".into())))
            }
        };
        self.pool.complete(&action, outcome, self.now);
        self.calls.push((self.now, action));
    }
}
