//! The CNI verbs, as far as they concern the ledger.

use std::{io, mem, os::fd::OwnedFd};

use podlane_cni::{
    error::{Code, Error},
    protocol::{Add, Attachment, Request},
};
use podlane_ipam::{Answer, Key, Lease, Millis};
use tracing::{info, warn};

use super::{Agent, Event, Pod, pod};
use crate::{
    api::{Call, Reply},
    clock, host,
    notices::Subject,
};

/// The agent gives up this long before the plugin, so that the runtime hears the cause.
const HEAD_START: Millis = 1000;

/// An ADD that has not been answered.
pub struct Waiter {
    pub key: Key,
    pub add: Add,
    pub namespace: OwnedFd,
    pub reply: Reply,
    pub deadline: Millis,
}

/// Why an ADD fails: an Event's reason, and the runtime's error.
type Refusal = (&'static str, Error);

impl Agent {
    pub(super) async fn take_call(&mut self, Call { request, namespace, reply }: Call) {
        match (request, namespace) {
            (Request::Add(add), Some(namespace)) => {
                let patience = add.patience_ms - HEAD_START.min(add.patience_ms / 4);
                let deadline = clock::millis() + patience.min(self.pool.policy().add_deadline());
                let key = pod::key(&add.attachment);
                self.waiting.push_back(Waiter { key, add, namespace, reply, deadline });
            }
            (Request::Check { attachment }, Some(namespace)) => {
                reply.send(self.check(&pod::key(&attachment), &namespace).await);
            }
            (Request::Add(_) | Request::Check { .. }, None) => {
                reply.refuse(Code::INVALID_ENVIRONMENT.because("no network namespace came along"));
            }
            (Request::Del { attachment }, _) => self.start_del(pod::key(&attachment), Some(reply)),
            (Request::Gc { keep }, _) => self.collect_garbage(&keep, reply),
            // An empty pool is no reason to fail: the runtime would mark the node NotReady.
            (Request::Status, _) => reply.accept(()),
            (Request::Report, _) => reply.accept(self.report()),
        }
    }

    /// Takes the waiting ADDs in order. Returns those that now have an address.
    pub(super) fn offer_addresses(&mut self) -> Vec<(Waiter, Lease)> {
        let mut leased = Vec::new();
        for waiter in mem::take(&mut self.waiting) {
            if waiter.reply.is_abandoned() {
                continue;
            }
            match self.offer_address(&waiter) {
                Ok(Some(lease)) => leased.push((waiter, lease)),
                Ok(None) => self.waiting.push_back(waiter),
                Err(refusal) => self.refuse(waiter, refusal),
            }
        }
        leased
    }

    fn offer_address(&mut self, waiter: &Waiter) -> Result<Option<Lease>, Refusal> {
        let (Waiter { key, add, .. }, now) = (waiter, clock::millis());
        let wait = |refusal| if now < waiter.deadline { Ok(None) } else { Err(refusal) };
        if self.has_rival() {
            let message = "aws-node is running on this node again, and may take any address back; \
                           remove it with `podlane migrate`";
            return wait(("AwsNodeReturned", Code::TRY_AGAIN_LATER.because(message)));
        }
        if self.leaving.contains_key(key) {
            return wait((
                "PodLeaving",
                Code::TRY_AGAIN_LATER.because("its DEL is still under way"),
            ));
        }
        match self.port_clash(key, add) {
            Some((error, true)) => return wait(("HostPortTaken", error)),
            Some((error, false)) => return Err(("HostPortTaken", error)),
            None => {}
        }
        let is_taken =
            |name: &str| self.pool.ledger().allocations().any(|(_, held)| held.record.link == name);
        let record = Pod {
            name: add.pod.clone(),
            link: pod::link_name(&self.settings.cni.veth_prefix, key, add.pod.as_ref(), is_taken),
            host_ports: add.host_ports.clone(),
            shaped: add.shaped,
            inherited_mac: None,
        };
        match self.pool.allocate(key, record, now) {
            Answer::Lease(lease) => Ok(Some(lease)),
            Answer::Wait(cause) => wait((cause.reason(), Code::NO_ADDRESS.because(cause))),
            Answer::Refuse(cause) => Err((cause.reason(), Code::NO_ADDRESS.because(cause))),
        }
    }

    /// The error for a host port that another pod has, and whether that pod is about to go.
    fn port_clash(&self, key: &Key, add: &Add) -> Option<(Error, bool)> {
        let mut others = self.pool.ledger().allocations().filter(|(_, held)| held.key != *key);
        others.find_map(|(_, held)| {
            let theirs = &held.record.host_ports;
            let port =
                add.host_ports.iter().find(|ours| theirs.iter().any(|p| p.overlaps(ours)))?;
            let message = format!("hostPort {port} is taken by {}", held.record.title(&held.key));
            Some((Code::HOST_PORT_TAKEN.because(message), self.leaving.contains_key(&held.key)))
        })
    }

    pub(super) fn refuse(&self, waiter: Waiter, (reason, error): Refusal) {
        let subject = waiter.add.pod.map_or(Subject::Node, Subject::Pod);
        self.notices.tell(subject, reason, error.to_string());
        self.front.vitals.count_refusal(reason);
        if error.code == Code::NO_ADDRESS {
            self.front.vitals.count_shortage();
        }
        waiter.reply.refuse(error);
    }

    /// The address is released only once the veth has gone, and no packet can come from it.
    pub(super) fn start_del(&mut self, key: Key, reply: Option<Reply>) {
        let (cancelled, others) =
            mem::take(&mut self.waiting).into_iter().partition(|w| w.key == key);
        self.waiting = others;
        for waiter in cancelled {
            waiter.reply.refuse(Code::UNKNOWN_CONTAINER.because("a DEL overtook this ADD"));
        }
        let Some((_, held)) = self.pool.ledger().get(&key) else {
            return reply.map_or((), |reply| reply.accept(()));
        };
        if !self.leaving.contains_key(&key) {
            let (key, name, events) = (key.clone(), held.record.link.clone(), self.events.clone());
            tokio::task::spawn_blocking(move || {
                let _ = events.send(Event::Unplugged(key, host::unplug(&name)));
            });
        }
        self.leaving.entry(key).or_default().extend(reply);
    }

    pub(super) fn finish_del(&mut self, key: &Key, outcome: &io::Result<()>) {
        if outcome.is_ok() {
            self.release(key);
            self.save();
        }
        let failed = |error| Code::WIRING.because(format!("cannot delete the pod's veth: {error}"));
        for reply in self.leaving.remove(key).unwrap_or_default() {
            reply.send(outcome.as_ref().map_err(failed));
        }
    }

    /// Frees the address of a pod whose veth has gone.
    pub(super) fn release(&mut self, key: &Key) {
        let Some((address, held)) = self.pool.release(key, clock::millis()) else { return };
        info!(pod = held.record.title(key), %address, "released an address");
        if let Err(error) = self.maps.vacate(address.into()).and_then(|()| self.write_host_ports())
        {
            warn!(error = format!("{error:#}"), "cannot take a pod out of the maps");
        }
        self.janitor.wake();
    }

    /// An inherited pod belongs to another network in the runtime's eyes, and so is never listed.
    fn collect_garbage(&mut self, keep: &[Attachment], reply: Reply) {
        let keep: Vec<_> = keep.iter().map(pod::key).collect();
        let held = self.pool.ledger().allocations().map(|(_, held)| held);
        let stale =
            held.filter(|held| held.record.inherited_mac.is_none() && !keep.contains(&held.key));
        let stale: Vec<_> = stale.map(|held| held.key.clone()).collect();
        for (part, key) in reply.split(stale.len()).into_iter().zip(stale) {
            self.start_del(key, Some(part));
        }
    }
}
