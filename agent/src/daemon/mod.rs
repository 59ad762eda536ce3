//! The node agent's event loop. One task takes events in turn, lets the [`Model`] decide, and has the
//! adapters carry the decisions out.

mod calls;
mod deleter;
mod ec2;
mod event;
mod first_settings;
mod imds;
mod model;
mod publish;
mod reconcile;
mod sources;
mod start;
mod trunk;

use std::time::Duration;

use anyhow::Result;
pub use start::run;
use tokio::{
    sync::{mpsc, watch},
    task::yield_now,
    time::sleep,
};
use tracing::{info, warn};

use self::{
    deleter::VethDeleter,
    event::Event,
    first_settings::LAST_GOOD_STAY,
    model::Model,
    publish::Publisher,
    reconcile::{ClusterKnowledge, Reconciler},
};
use crate::{
    api::Call,
    clock,
    cloud::Cloud,
    cluster::{PodReturner, View},
    host::{KernelChanges, processes::OtherDaemons},
    network::Network,
    notices::{Notices, Problem},
    policy::{NodeInputs, PolicyControl},
    settings::{Settings, Texts},
    state::NodeCache,
    store::{self, Saver},
    traffic::Accountant,
};

/// What reaches the loop from the agent's other tasks.
struct LoopInputs {
    calls: mpsc::Receiver<Call>,
    events: mpsc::UnboundedReceiver<Event>,
    services_changed: mpsc::Receiver<()>,
    policy_changed: mpsc::Receiver<()>,
    kernel: KernelChanges,
    cluster: watch::Receiver<View>,
    daemons: watch::Receiver<OtherDaemons>,
}

/// The parts that the loop drives. Each owns its state, and is lent only those of the others that
/// it needs.
struct Agent {
    model: Model,
    network: Network,
    reconciler: Reconciler,
    saver: Saver,
    publisher: Publisher,
    policy: PolicyControl,
    accountant: Accountant,
    returner: PodReturner,
    deleter: VethDeleter,
    cloud: Cloud,
    notices: Notices,
    events: mpsc::UnboundedSender<Event>,
}

impl Agent {
    async fn serve(mut self, mut inputs: LoopInputs) -> Result<()> {
        loop {
            self.step(&inputs.cluster).await;
            let now = clock::millis();
            let wake_at = self.model.next_wake(now).min(self.reconciler.schedule.next());
            tokio::select! {
                Some(call) = inputs.calls.recv() => self.take_call(call, &inputs.cluster).await,
                Some(event) = inputs.events.recv() => self.take_event(event, &inputs.cluster.borrow()),
                Some(()) = inputs.services_changed.recv() => self.take_services()?,
                Some(()) = inputs.policy_changed.recv() => self.network.maps.raise_epoch()?,
                Ok(()) = inputs.cluster.changed() => self.take_view(&inputs.cluster.borrow()),
                Ok(()) = inputs.daemons.changed() => self.model.daemons = *inputs.daemons.borrow(),
                news = inputs.kernel.next(), if !self.reconciler.schedule.is_pass_soon(now) => {
                    news?;
                    self.reconciler.schedule.pass_soon(clock::millis());
                }
                () = sleep(Duration::from_millis(wake_at.saturating_sub(now))) => {}
            }
            // A burst of ADDs is planned for as one.
            while let Ok(call) = inputs.calls.try_recv() {
                self.take_call(call, &inputs.cluster).await;
            }
        }
    }

    /// Does whatever is due. It saves the ledger before acting on it.
    async fn step(&mut self, view: &watch::Receiver<View>) {
        let known = ClusterKnowledge {
            pods: view.borrow().pods.is_some(),
            policy: self.policy.is_safe_to_attach(),
            policy_in_new_maps: self.policy.is_written(),
        };
        self.reconciler.run_if_due(&mut self.model, &mut self.network, known).await;
        let (adds, calls) = self.model.decide(&view.borrow(), clock::millis());
        let unsaved = self.save();
        for call in calls {
            ec2::start(
                &self.cloud,
                &self.model.configuration.cache().instance,
                call,
                unsaved.clone(),
                &self.events,
            );
        }
        for key in self.model.queue.take_displaced() {
            self.calls().displace(key);
        }
        for (add, decision) in adds {
            let now = clock::millis();
            if let (Some(pod), Err(refusal)) = (add.request.pod.clone(), &decision)
                && self.model.should_return(&pod, &view.borrow(), refusal, now)
            {
                self.returner.hand_back(pod, &view.borrow(), now);
            }
            self.calls().finish_add(add, decision).await;
            // The answer goes out now, and does not wait for the rest of a burst.
            yield_now().await;
        }
        self.save();
        if !self.reconciler.lacks_inherited_pods() {
            let node = NodeInputs {
                interfaces: self.network.named_interfaces(self.model.inventory.pods()),
                addresses: self.network.node_addresses.clone(),
                vpc_ranges: self.model.configuration.cache().instance.vpc_ranges.clone(),
            };
            self.accountant.set_pods(&node.interfaces, &view.borrow());
            self.policy.set(self.model.configuration.settings(), node);
        }
        self.publisher.publish(&mut self.model, &self.network.node_addresses, &view.borrow());
    }

    /// Returns why the files are out of date, if they are.
    fn save(&mut self) -> Option<String> {
        let saved = self.saver.save(&mut self.model.inventory, &mut self.model.configuration);
        let error = saved.err().map(|error| format!("{error:#}"));
        self.notices.set(Problem::LedgerNotSaved, error.clone());
        error
    }

    fn calls(&mut self) -> calls::Handler<'_> {
        let Self { model, network, publisher, deleter, .. } = self;
        calls::Handler { model, network, publisher, deleter }
    }

    async fn take_call(&mut self, call: Call, view: &watch::Receiver<View>) {
        if let Some(reply) = self.calls().take(call).await {
            reply.accept(publish::report(&self.model, &self.network, &self.cloud, &view.borrow()));
        }
    }

    fn take_event(&mut self, event: Event, view: &View) {
        match event {
            Event::Ec2Answered(answer) => self.model.inventory.complete(answer, clock::millis()),
            Event::Ipv6Facts(facts) => self.update_node(|cache| cache.instance.ipv6 = facts),
            Event::VethDeleted(key, outcome) => {
                let replies = self.calls().finish_del(&key, outcome.is_ok());
                self.save();
                return calls::answer_dels(replies, &outcome);
            }
            Event::Settings(loaded) => {
                self.take_settings(loaded);
                self.model.update_exceptions(view);
            }
            Event::Trunk(trunk) => self.model.inventory.set_trunk(trunk, clock::millis()),
            Event::BranchGroups(groups) => return self.model.inventory.trunking.groups = groups,
            Event::Topology(topology) => self.model.topology = *topology,
            Event::Firewall(ruleset) => self.model.firewall = ruleset,
            Event::HeavyUsers(users) => return self.model.heavy_users = users,
            Event::Instance(instance) => {
                self.update_node(|cache| cache.instance = *instance);
            }
            Event::EnisChanged => return self.model.inventory.schedule_describe(clock::millis()),
            Event::ListedInImds(listing) => {
                return self.model.inventory.compare_with_imds(&listing, clock::millis());
            }
            Event::VpcRanges(ranges) => {
                if ranges == self.model.configuration.cache().instance.vpc_ranges {
                    return;
                }
                let listed: Vec<_> = ranges.iter().map(ToString::to_string).collect();
                info!(ranges = listed.join(", "), "the VPC's ranges have changed");
                self.update_node(|cache| cache.instance.vpc_ranges = ranges);
            }
        }
        self.reconciler.schedule.pass_now();
    }

    fn take_settings(&mut self, loaded: Result<(Box<Settings>, Texts)>) {
        let outcome = loaded.and_then(|(new, texts)| Ok((self.model.reload(*new)?, texts)));
        let outcome = outcome.map_err(|error| error.context(LAST_GOOD_STAY));
        if let Some((needs_restart, texts)) = self.notices.track(Problem::InvalidSettings, outcome)
        {
            self.model.health.settings_failure = None;
            if let Err(error) = store::save_last_good_settings(&texts) {
                warn!(error = format!("{error:#}"), "cannot keep the settings for the next start");
            }
            let message = "services.mode, datapath.maxFlows, ipFamily, otherFamilyEgress, multiNic and podSecurityGroups.enabled take effect when the agent restarts";
            self.notices.set(Problem::RestartNeeded, needs_restart.then(|| message.to_owned()));
            self.publisher.configure(self.model.configuration.settings());
        }
    }

    fn take_view(&mut self, view: &View) {
        self.update_node(|cache| cache.learn(view));
        if self.model.update_exceptions(view) {
            self.reconciler.schedule.pass_now();
        }
    }

    fn update_node(&mut self, change: impl FnOnce(&mut NodeCache)) {
        match self.model.update_node(change) {
            Ok(true) => self.reconciler.schedule.pass_now(),
            Ok(false) => {}
            Err(error) => self.notices.set(Problem::InvalidSettings, Some(format!("{error:#}"))),
        }
    }

    fn take_services(&mut self) -> Result<()> {
        if self.network.maps.config().services_known == 0 {
            self.reconciler.schedule.pass_now();
        }
        self.network.maps.set_services_known()?;
        self.network.maps.raise_epoch()
    }
}
