//! Carries out the CNI verbs.

use std::{collections::BTreeSet, io, os::fd::OwnedFd, time::Duration};

use podlane_cni::{
    error::{Code, Error},
    link,
    protocol::{Add, Attachment, Request, Wired},
};
use podlane_ipam::Key;
use tokio::task::block_in_place;
use tracing::info;

use super::{
    deleter::{Requester, VethDeleter},
    model::{Caller, Model},
    publish::Publisher,
    reconcile::release,
};
use crate::{
    api::{Call, Reply},
    clock,
    network::{Network, VethOptions},
    notices::Reason,
    pod,
    state::{DelStep, PendingAdd, Refusal},
};

/// A GC is answered after this long, well within the runtime's deadline, and its deletions go on.
const GC_PATIENCE: Duration = Duration::from_secs(20);

/// The parts that a CNI call may touch.
pub struct Handler<'a> {
    pub model: &'a mut Model,
    pub network: &'a mut Network,
    pub publisher: &'a Publisher,
    pub deleter: &'a VethDeleter,
}

impl Handler<'_> {
    /// A request for the report is no CNI verb, and its reply is handed back.
    pub async fn take(&mut self, Call { request, namespace, reply }: Call) -> Option<Reply> {
        match (request, namespace) {
            (Request::Add(add), Some(namespace)) => {
                let longest_wait = self.model.configuration.selection().policy.add_deadline();
                let caller = Caller { namespace, reply };
                self.model.queue.push_add(add, caller, clock::millis(), longest_wait);
            }
            (Request::Check { attachment }, Some(namespace)) => {
                reply.send(self.check(&pod::key(&attachment), &namespace).await);
            }
            (Request::Add(_) | Request::Check { .. }, None) => {
                reply.refuse(Code::INVALID_ENVIRONMENT.because("no network namespace came along"));
            }
            (Request::Del { attachment }, _) => {
                let key = pod::key(&attachment);
                let companions = self.model.inventory.pods().companions(&key);
                if companions.is_empty() {
                    self.start_del(key, Some(reply), Requester::Del);
                } else {
                    self.start_dels([vec![key], companions].concat(), reply, Requester::Del);
                }
            }
            (Request::Gc { keep }, _) => self.collect_garbage(&keep, reply),
            // The liveness probe asks for the first. The socket's own task answers the second.
            (Request::Status | Request::ProbeWatches, _) => reply.accept(()),
            (Request::Report, _) => return Some(reply),
        }
        None
    }

    pub async fn finish_add(&mut self, add: PendingAdd<Caller>, decision: Result<(), Refusal>) {
        let PendingAdd { key, request, caller: Caller { namespace, reply }, .. } = add;
        let outcome = match decision {
            Ok(()) => self.connect_all(&key, &request, &namespace, &reply).await,
            Err(refusal) => Err(refusal),
        };
        if let Err(refusal) = &outcome {
            self.publisher.announce_refusal(request.pod, refusal);
        }
        reply.send(outcome.map_err(|refusal| refusal.error));
    }

    /// A failure takes down the interfaces that were connected before it.
    async fn connect_all(
        &mut self,
        key: &Key,
        request: &Add,
        namespace: &OwnedFd,
        reply: &Reply,
    ) -> Result<Wired, Refusal> {
        let companions = self.model.inventory.pods().companions(key);
        let outcome = async {
            let mut wired = self.connect(key, request, namespace, reply).await?;
            for key in &companions {
                wired.further.push((
                    key.interface.clone(),
                    self.connect(key, request, namespace, reply).await?,
                ));
            }
            Ok(wired)
        }
        .await;
        if outcome.is_err() && !companions.is_empty() {
            for key in companions.into_iter().chain([key.clone()]) {
                self.start_del(key, None, Requester::Del);
            }
        }
        outcome
    }

    async fn connect(
        &mut self,
        key: &Key,
        request: &Add,
        namespace: &OwnedFd,
        reply: &Reply,
    ) -> Result<Wired, Refusal> {
        let failed = |error| Refusal { reason: Reason::WiringFailed, error };
        let inventory = &self.model.inventory;
        let (pod, interface) = inventory.pods().get(key).ok_or_else(|| failed(unknown(key)))?;
        if self.network.is_connected(interface).await {
            // The plugin asks again if it did not hear the answer.
            return self.check(key, namespace).await.map_err(failed);
        }
        // The previous programs may not learn of the trunk or the network, and would then ignore security groups.
        let has_own_groups =
            interface.carrier.branch().is_some() || interface.carrier.network().is_some();
        if has_own_groups && self.model.health.load_failure.is_some() {
            return Err(failed(Code::TRY_AGAIN_LATER.because(
                "a pod with a branch ENI or of a network cannot start, because this release's programs did not load",
            )));
        }
        let settings = self.model.configuration.settings();
        let options = VethOptions {
            mtu: settings.mtu.pod,
            disables_ipv6: settings.cni.disable_ipv6,
            bandwidth: (settings.cni.bandwidth && interface.veth.shaped)
                .then_some(request.bandwidth),
        };
        match self.network.connect(interface, pod.name.clone(), inventory, options, namespace).await
        {
            Ok(wired) if reply.is_abandoned() => {
                self.start_del(key.clone(), None, Requester::Del);
                Ok(wired)
            }
            Ok(wired) => {
                let (address, eni) = (interface.addresses.first, inventory.eni_id(interface));
                info!(pod = pod.to_string(), %address, second = interface.addresses.second.map(display), eni = eni.map(display), "added a pod");
                Ok(wired)
            }
            Err(error) => {
                if block_in_place(|| link::delete(&interface.veth.link)).is_ok() {
                    release(&mut self.model.inventory, self.network, key);
                }
                Err(failed(Code::WIRING.because(format!("{error:#}"))))
            }
        }
    }

    async fn check(&self, key: &Key, namespace: &OwnedFd) -> Result<Wired, Error> {
        let (_, interface) = self.model.inventory.pods().get(key).ok_or_else(|| unknown(key))?;
        let checked = self.network.check(interface, namespace).await;
        checked.map_err(|error| Code::WIRING.because(format!("{error:#}")))
    }

    pub fn displace(&mut self, key: Key) {
        if !self.model.queue.is_deleting(&key) {
            info!(%key, "cutting off a sandbox whose branch ENI is now another's");
            self.start_del(key, None, Requester::Del);
        }
    }

    fn start_dels(&mut self, keys: Vec<Key>, reply: Reply, origin: Requester) {
        for (part, key) in reply.split(keys.len(), GC_PATIENCE).into_iter().zip(keys) {
            self.start_del(key, Some(part), origin);
        }
    }

    /// The address is released only once the veth has gone, and no packet can come from it.
    fn start_del(&mut self, key: Key, reply: Option<Reply>, origin: Requester) {
        let (step, overtaken) = self.model.queue.push_del(&key, reply, self.model.inventory.pods());
        for add in overtaken {
            add.reply.refuse(Code::UNKNOWN_CONTAINER.because("a DEL overtook this ADD"));
        }
        match step {
            DelStep::Answer(reply) => answer_dels(reply, &Ok(())),
            DelStep::DeleteLink(link) => self.deleter.delete(key, link, origin),
            DelStep::Wait => {}
        }
    }

    /// Returns the DELs to answer, once the ledger has been saved.
    pub fn finish_del(&mut self, key: &Key, is_deleted: bool) -> Vec<Reply> {
        if is_deleted {
            release(&mut self.model.inventory, self.network, key);
        }
        self.model.queue.finish_del(key)
    }

    /// An inherited pod belongs to another network in the runtime's eyes, and so is never listed.
    fn collect_garbage(&mut self, keep: &[Attachment], reply: Reply) {
        let with_companions =
            |key: Key| self.model.inventory.pods().companions(&key).into_iter().chain([key]);
        let keep: BTreeSet<_> = keep.iter().map(pod::key).flat_map(with_companions).collect();
        let stale = (self.model.inventory)
            .keys_where(|interface| !interface.is_inherited() && !keep.contains(&interface.key));
        self.start_dels(stale, reply, Requester::Gc);
    }
}

fn unknown(key: &Key) -> Error {
    Code::UNKNOWN_CONTAINER.because(format!("{key} has no address here"))
}

pub fn answer_dels(replies: impl IntoIterator<Item = Reply>, outcome: &io::Result<()>) {
    let failed = |error| Code::WIRING.because(format!("cannot delete the pod's veth: {error}"));
    replies.into_iter().for_each(|reply| reply.send(outcome.as_ref().map_err(failed)));
}
