//! The node's pods, kept in step with the pool that their addresses come from.

use std::net::Ipv4Addr;

use podlane_cni::protocol::PodName;
use podlane_ipam::{AddressTaken, Answer, Eni, Instance, Key, Ledger, Millis, Policy, Pool, Start};

use crate::pod::{Exceptions, Interface, Pods, Source, Veth};

pub struct Inventory {
    /// Addresses are taken from it and given back only through the methods below.
    pub pool: Pool<()>,
    pods: Pods,
    are_pods_changed: bool,
}

impl Inventory {
    pub fn new(
        saved: Option<(Ledger<()>, Pods)>,
        instance: Instance,
        policy: Policy,
        start: Start,
    ) -> Self {
        let (ledger, pods) = saved.unzip();
        let pool = Pool::new(ledger, instance, policy, start);
        // The pool starts afresh if the ledger is another instance's.
        let pods = pods.filter(|_| pool.ledger().allocations().next().is_some());
        Self { pool, pods: pods.unwrap_or_default(), are_pods_changed: false }
    }

    pub fn pods(&self) -> &Pods {
        &self.pods
    }

    /// Whether anything has changed since the last call, and so must be saved.
    pub fn take_changed(&mut self) -> bool {
        self.pool.take_changed() | std::mem::take(&mut self.are_pods_changed)
    }

    /// See [`Pods::update_exceptions`].
    pub fn update_exceptions(&mut self, decide: impl Fn(&PodName) -> Option<Exceptions>) -> bool {
        let has_changed = self.pods.update_exceptions(decide);
        self.are_pods_changed |= has_changed;
        has_changed
    }

    /// The ENI that carries an interface's packets, once EC2 has said which that is.
    pub fn eni_of(&self, interface: &Interface) -> Option<&Eni> {
        let ledger = self.pool.ledger();
        match interface.source {
            Source::Ipv4Pool => {
                ledger.eni(ledger.allocation(interface.addresses.ipv4)?.eni.as_ref()?)
            }
        }
    }

    /// Gives `key` an interface with an address from the pool. Asking again changes nothing.
    pub fn allocate(
        &mut self,
        key: &Key,
        name: Option<PodName>,
        veth: Veth,
        now: Millis,
    ) -> Answer {
        let answer = self.pool.allocate(key, (), now);
        if let Answer::Lease(lease) = &answer {
            self.pods.insert(name, Interface::from_pool(key.clone(), lease.address, veth));
        }
        answer
    }

    /// Records an interface that a running pod already has.
    pub fn adopt(
        &mut self,
        name: Option<PodName>,
        interface: Interface,
        now: Millis,
    ) -> Result<(), AddressTaken> {
        match interface.source {
            Source::Ipv4Pool => {
                self.pool.adopt(&interface.key, interface.addresses.ipv4, (), now)?;
            }
        }
        self.pods.insert(name, interface);
        Ok(())
    }

    /// Forgets an interface, and gives its address back. Returns that address.
    pub fn release(&mut self, key: &Key, now: Millis) -> Option<Ipv4Addr> {
        match self.pods.remove(key)?.source {
            Source::Ipv4Pool => self.pool.release(key, now).map(|(address, _)| address),
        }
    }

    /// The keys of the interfaces for which `is_wanted` holds.
    pub fn keys_where(&self, is_wanted: impl Fn(&Interface) -> bool) -> Vec<Key> {
        let interfaces = self.pods.interfaces().filter(|(_, interface)| is_wanted(interface));
        interfaces.map(|(_, interface)| interface.key.clone()).collect()
    }
}
