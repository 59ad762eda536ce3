//! What must hold once a history's faults have stopped.

use podlane_ipam::{Answer, Cause, Millis, Policy, Shortage, Target, tags};

use super::World;
use crate::{
    modes::vacate,
    simulated_node::{MINUTE, key},
};

impl World {
    fn run_without_faults(&mut self, duration: Millis) -> u32 {
        let (end, mut calls) = (self.now + duration, 0);
        while self.now < end {
            self.configure_links();
            self.run_agent();
            if self.call.is_none() {
                self.pass_time(self.pool.next_wake(self.now).min(end) - self.now);
            }
            calls += u32::from(self.call.is_some());
            while self.call.is_some() {
                self.pass_time(50);
                self.advance_call();
            }
        }
        calls
    }

    /// Soon after the faults stop, an ADD waits for nothing but a limit on the node's size.
    fn check_that_adds_succeed(&mut self) {
        let pod = self.next_pod;
        self.waiting.push(pod);
        self.run_without_faults(3 * MINUTE);
        if self.waiting.contains(&pod) {
            let answer = self.pool.allocate(&key(pod), self.now);
            let full = |cause: &Cause| {
                matches!(cause.reason(), Shortage::EniLimit | Shortage::AddressLimit)
            };
            assert!(matches!(&answer, Answer::Wait(cause) if full(cause)), "{answer:?}");
        }
        self.waiting.clear();
    }

    /// Once the faults stop, the pool goes quiet, agrees with EC2, and leaks nothing.
    pub fn check_recovery(&mut self) {
        (self.faulty, self.draining) = (false, false);
        vacate(&mut self.ec2);
        self.check_that_adds_succeed();
        self.run_without_faults(90 * MINUTE);
        assert!(self.run_without_faults(30 * MINUTE) <= 6, "the pool does not go quiet");
        for eni in self.ec2.enis.values().filter(|eni| eni.tags.contains_key(tags::INSTANCE)) {
            let tied = eni.attachment.as_ref().is_some_and(|a| a.delete_on_termination);
            let awaits_pods =
                self.pool.ledger().allocations().any(|(_, a)| a.eni.as_ref() == Some(&eni.id));
            assert!(tied || awaits_pods, "{} would leak", eni.id);
        }
        assert_eq!(self.pool.summary(self.now).total as usize, self.ec2.pool().count());

        self.pool.set_policy(Policy { target: Target::WarmIps(0), ..Policy::default() });
        while !self.pods.is_empty() {
            self.delete();
        }
        self.run_without_faults(30 * MINUTE);
        assert_eq!(self.ec2.pool().count(), 0);
        assert_eq!(self.ec2.enis.len(), 1 + self.foreign.len());
    }
}
