//! The node agent. One task owns the ledger, the links and the maps, and takes events in turn.

mod calls;
mod inherit;
mod pod;
mod reconcile;
mod sources;
mod start;
mod status;
pub mod store;
mod wiring;

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    time::Duration,
};

use anyhow::Result;
use ipnet::Ipv4Net;
pub use pod::{Label, Pod};
use podlane_ipam::{Action, Failure, Instance, Key, Load, Outcome, Pool, Selection};
pub use start::{Launch, run};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};
use tracing::{debug, info, warn};

use self::{calls::Waiter, reconcile::Schedule, store::Memory};
use crate::{
    api::{Call, Front, Reply},
    clock,
    cloud::Cloud,
    cluster::{Standing, View},
    datapath::{Attacher, Janitor, NodeMaps},
    host::{Changes, Host, processes::Neighbours},
    notices::{Notices, Problem},
    settings::{self, Settings},
};

enum Event {
    Answered(Action, Outcome),
    /// A pod's veth has been deleted.
    Unplugged(Key, io::Result<()>),
    Settings(Result<Box<settings::Loaded>, settings::Error>),
    Instance(Box<Instance>),
    VpcRanges(Vec<Ipv4Net>),
}

/// What reaches the agent from its other tasks.
struct Inputs {
    calls: mpsc::Receiver<Call>,
    events: mpsc::UnboundedReceiver<Event>,
    services_changed: mpsc::Receiver<()>,
    kernel: Changes,
}

struct Agent {
    settings: Settings,
    memory: Memory,
    selection: Selection,
    pool: Pool<Pod>,
    load: Load,
    /// ADDs that have no address yet, oldest first.
    waiting: VecDeque<Waiter>,
    /// Pods whose veth is being deleted, and the DELs that wait for that.
    leaving: BTreeMap<Key, Vec<Reply>>,
    schedule: Schedule,
    inheritance: inherit::Progress,
    /// The ENIs' links, as of the last pass.
    uplink_names: Vec<String>,
    /// The ledger's file is older than the ledger.
    is_unsaved: bool,
    /// Whether the runtime has been told that pods can start.
    is_open: bool,
    /// Why this release's programs did not load, if the previous one's are running.
    load_failure: Option<String>,

    host: Host,
    maps: NodeMaps,
    attacher: Attacher,
    janitor: Janitor,
    cloud: Cloud,
    cluster: watch::Receiver<View>,
    standing: watch::Sender<Option<Standing>>,
    neighbours: watch::Receiver<Neighbours>,
    front: Front,
    notices: Notices,
    events: mpsc::UnboundedSender<Event>,
    set_log_level: fn(settings::LogLevel),
}

impl Agent {
    async fn serve(mut self, mut inputs: Inputs) -> Result<()> {
        loop {
            self.step().await;
            let pause = Duration::from_millis(self.next_wake().saturating_sub(clock::millis()));
            tokio::select! {
                Some(call) = inputs.calls.recv() => self.take_call(call).await,
                Some(event) = inputs.events.recv() => self.take_event(event),
                Some(()) = inputs.services_changed.recv() => self.take_services()?,
                Ok(()) = self.cluster.changed() => self.select_profile(),
                Ok(()) = self.neighbours.changed() => {}
                news = inputs.kernel.next(), if !self.schedule.is_soon() => {
                    news?;
                    self.schedule.soon();
                }
                () = sleep(pause) => {}
            }
            // A burst of ADDs is planned for as one.
            while let Ok(call) = inputs.calls.try_recv() {
                self.take_call(call).await;
            }
        }
    }

    /// Does whatever is due. The ledger is saved before anything is done on the strength of it.
    async fn step(&mut self) {
        self.keep_node().await;
        self.weigh_load();
        let leased = self.offer_addresses();
        self.weigh_load();
        let action = if self.has_rival() { None } else { self.pool.plan(clock::millis()) };
        self.save();
        match action {
            // After a crash, the old file would promise addresses that this call gives away.
            Some(action) if self.is_unsaved && action.api().mutates() => {
                let failure = Failure::Unreachable("the ledger cannot be saved".to_owned());
                self.pool.complete(&action, Err(failure), clock::millis());
            }
            Some(action) => self.start_call(action),
            None => {}
        }
        for (waiter, lease) in leased {
            self.finish_add(waiter, &lease).await;
        }
        self.save();
        self.publish();
    }

    fn next_wake(&self) -> u64 {
        let deadlines = self.waiting.iter().map(|waiter| waiter.deadline);
        deadlines.chain([self.schedule.next()]).fold(self.pool.next_wake(clock::millis()), u64::min)
    }

    /// Whether another address manager runs on this node.
    fn has_rival(&self) -> bool {
        self.neighbours.borrow().aws_node
    }

    fn save(&mut self) {
        if self.pool.take_changed() || self.is_unsaved {
            let saved = store::save_ledger(self.pool.ledger());
            self.is_unsaved = self.notices.track(Problem::LedgerNotSaved, saved).is_none();
        }
    }

    fn start_call(&self, action: Action) {
        let (cloud, events) = (self.cloud.clone(), self.events.clone());
        let instance = self.pool.instance().clone();
        tokio::spawn(async move {
            let outcome = cloud.execute(&instance, &action).await;
            match &outcome {
                Err(failure) => warn!(%action, failure = failure.to_string(), "an EC2 call failed"),
                Ok(_) if action.api().mutates() => info!(%action, "called EC2"),
                Ok(_) => debug!(%action, "called EC2"),
            }
            let _ = events.send(Event::Answered(action, outcome));
        });
    }

    fn take_event(&mut self, event: Event) {
        match event {
            Event::Answered(action, outcome) => {
                self.pool.complete(&action, outcome, clock::millis());
                self.schedule.now();
            }
            Event::Unplugged(key, outcome) => self.finish_del(&key, &outcome),
            Event::Settings(loaded) => {
                let outcome = loaded.map_err(Into::into).and_then(|new| self.reload(new.settings));
                let kept = "the settings were refused, and the last good ones stay in force";
                self.notices.track(Problem::InvalidSettings, outcome.map_err(|e| e.context(kept)));
            }
            Event::Instance(instance) => {
                self.memory.instance = *instance;
                self.select_profile();
                self.remember();
                self.schedule.now();
            }
            Event::VpcRanges(ranges) if ranges != self.memory.instance.vpc_ranges => {
                info!(?ranges, "the VPC's ranges have changed");
                self.memory.instance.vpc_ranges = ranges;
                self.remember();
                self.schedule.now();
            }
            Event::VpcRanges(_) => {}
        }
    }

    fn take_services(&mut self) -> Result<()> {
        if self.maps.config().services_known == 0 {
            self.schedule.now();
        }
        self.maps.set_services_known()?;
        self.maps.announce_change()
    }

    /// Applies new settings, apart from those that decide the size of maps.
    fn reload(&mut self, mut new: Settings) -> Result<()> {
        self.memory.select(&new)?;
        let old = &self.settings;
        let needs_restart =
            (new.services, new.datapath.max_flows) != (old.services, old.datapath.max_flows);
        let message = "services.mode and datapath.maxFlows take effect when the agent restarts";
        self.notices.set(Problem::RestartNeeded, needs_restart.then(|| message.to_owned()));
        (new.services, new.datapath.max_flows) = (old.services, old.datapath.max_flows);
        if new != self.settings {
            info!("the settings have changed");
            (self.set_log_level)(new.log_level);
            self.settings = new;
            self.select_profile();
            self.schedule.now();
        }
        Ok(())
    }

    /// Chooses the profile again, from what is known of the Node now.
    fn select_profile(&mut self) {
        if self.memory.learn(&self.cluster.borrow()) {
            self.remember();
        }
        match self.memory.select(&self.settings) {
            Ok(selection) if selection != self.selection => {
                info!(profile = selection.profile, reason = selection.reason, "chose a profile");
                self.pool.set_policy(selection.policy.clone());
                self.memory.policy = Some(selection.policy.clone());
                self.remember();
                self.selection = selection;
                self.schedule.now();
            }
            Ok(_) => {}
            Err(error) => self.notices.set(Problem::InvalidSettings, Some(format!("{error:#}"))),
        }
    }

    fn remember(&self) {
        self.notices.track(Problem::LedgerNotSaved, self.memory.save());
    }
}
