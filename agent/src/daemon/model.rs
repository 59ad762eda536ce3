//! The parts of [`crate::state`], put together. It holds no client, and does no I/O but logging.

use std::{collections::BTreeMap, os::fd::OwnedFd};

use anyhow::Result;
use podlane_cni::protocol::PodName;
use podlane_ipam::{Load, Millis, Selection, Topology};
use tracing::info;

use crate::{
    api::Reply,
    cluster::View,
    datapath::HeavyUsers,
    firewall::Ruleset,
    host::processes::OtherDaemons,
    notices::Reason,
    settings::{EnforcingMode, Settings},
    state::{
        AddContext, Configuration, Ec2Call, Health, Inventory, Needs, NodeCache, PendingAdd, Queue,
        Refusal, Reserve, exceptions, network_of,
        status::{self, FastPathState},
    },
};

/// What came with an ADD.
pub struct Caller {
    pub namespace: OwnedFd,
    pub reply: Reply,
}

/// An ADD that now has its address, or has failed.
pub type DecidedAdd = (PendingAdd<Caller>, Result<(), Refusal>);

pub struct Model {
    pub configuration: Configuration,
    pub inventory: Inventory,
    pub queue: Queue<Caller, Reply>,
    pub reserve: Reserve,
    pub health: Health,
    pub daemons: OtherDaemons,
    pub has_cluster: bool,
    pub firewall: Ruleset,
    pub fast_path: FastPathState,
    pub heavy_users: HeavyUsers,
    pub topology: Topology,
    /// The demand for addresses, as of the last decision. Its reserve is as of the last report.
    pub load: Load,
}

impl Model {
    /// Gives the waiting ADDs what addresses there are, and plans the next calls to EC2.
    pub fn decide(&mut self, view: &View, now: Millis) -> (Vec<DecidedAdd>, Vec<Ec2Call>) {
        self.queue.drop_adds(|caller| caller.reply.is_abandoned());
        self.update_demand(view, now);
        let (aws_node_runs, settings) = (self.daemons.aws_node, self.configuration.settings());
        let context = AddContext {
            now,
            aws_node_runs,
            veth_prefix: &settings.cni.veth_prefix,
            reserve: if self.queue.waiting_adds() > 0 { self.reserved(now) } else { 0 },
            needs: &|add| Needs::of(add, &self.configuration, view, self.has_cluster),
            is_strict: settings.pod_security_groups.mode == EnforcingMode::Strict,
            is_ordinary: &|name| {
                view.pod(name).is_some_and(|pod| pod.is_movable && !pod.is_critical)
            },
        };
        let adds = self.queue.decide_adds(&mut self.inventory, context);
        if !adds.is_empty() {
            self.update_exceptions(view);
            self.update_demand(view, now);
        }
        (adds, if aws_node_runs { Vec::new() } else { self.inventory.plan(now) })
    }

    pub fn reserved(&self, now: Millis) -> u32 {
        self.reserve.size(&self.configuration, &self.inventory.room_in(None, now), self.load)
    }

    /// Whether a pod that has just been refused is better off on another node.
    pub fn should_return(
        &self,
        name: &PodName,
        view: &View,
        refusal: &Refusal,
        now: Millis,
    ) -> bool {
        let Ok(network) = network_of(&name.namespace, &self.configuration, view) else {
            return false;
        };
        let settings = &self.configuration.settings().capacity;
        settings.return_pods
            && view
                .pod(name)
                .is_some_and(|pod| pod.is_returnable && pod.avoids_full_nodes(settings))
            && matches!(refusal.reason, Reason::NoAddress(_))
            && self.inventory.room_in(network, now).pods <= self.reserved(now)
    }

    /// Returns whether some pod's exceptions have changed.
    pub fn update_exceptions(&mut self, view: &View) -> bool {
        let routers = &self.configuration.settings().datapath.routers;
        self.inventory.update_exceptions(|name| exceptions(name, routers, view, self.has_cluster))
    }

    fn update_demand(&mut self, view: &View, now: Millis) {
        let served = self.inventory.pods().names();
        let pods = view.pods.iter().flatten().map(|(name, pod)| (pod, served.contains(name)));
        self.reserve.observe(pods, &self.configuration.settings().capacity.taint_key, now);
        let needs = |add: &_| Needs::of(add, &self.configuration, view, self.has_cluster);
        let on_cards = self.queue.count_adds(|add| needs(add) == Needs::EveryCard);
        let waiting = on_cards + self.queue.count_adds(|add| needs(add) == Needs::Nothing);
        let demand = status::demand(&self.configuration, self.inventory.pods(), view, waiting);
        self.load = Load { reserve: self.load.reserve, ..demand };
        self.load.awaits_trunk =
            self.configuration.wants_trunk() && !self.inventory.has_counted_trunk();
        let expected = status::expected_on_cards(self.inventory.pods(), view);
        let waiting_nodes = view.waiting_nodes;
        let card_load = Load { waiting: on_cards, expected, waiting_nodes, ..Load::default() };
        let mut arriving = BTreeMap::new();
        for network in &self.configuration.settings().addresses.networks {
            let waiting = self.queue.count_adds(|add| needs(add) == Needs::Network(network.name));
            arriving.extend((waiting > 0).then_some((network.name, (waiting, 0))));
        }
        for name in status::expected_in_networks(&self.configuration, self.inventory.pods(), view) {
            arriving.entry(name).or_default().1 += 1;
        }
        self.inventory.set_load(self.load, card_load);
        self.inventory.set_network_loads(&arriving, now);
        self.inventory.note_unschedulable_pods(view, now);
    }

    pub fn next_wake(&self, now: Millis) -> Millis {
        let deadlines = [self.queue.next_deadline(), self.reserve.next_deadline()];
        deadlines.into_iter().flatten().fold(self.inventory.next_wake(now), Millis::min)
    }

    /// See [`Configuration::reload`].
    pub fn reload(&mut self, new: Settings) -> Result<bool> {
        let (before, old) =
            (self.configuration.selection().clone(), self.configuration.settings().clone());
        let needs_restart = self.configuration.reload(new)?;
        if old != *self.configuration.settings() {
            info!("the settings have changed");
        }
        self.apply_profile(&before);
        Ok(needs_restart)
    }

    /// Changes what is known of the node. Returns whether that gave it another profile.
    pub fn update_node(&mut self, change: impl FnOnce(&mut NodeCache)) -> Result<bool> {
        let before = self.configuration.selection().clone();
        self.configuration.update(change)?;
        Ok(self.apply_profile(&before))
    }

    pub fn configure_sources(&mut self) {
        let multi_nic = self.configuration.settings().multi_nic;
        let (instance, policy) =
            (&self.configuration.cache().instance, &self.configuration.selection().policy);
        self.inventory.configure(instance, policy, multi_nic);
    }

    fn apply_profile(&mut self, before: &Selection) -> bool {
        self.configure_sources();
        let selection = self.configuration.selection();
        if selection != before {
            info!(profile = selection.profile, reason = selection.reason, "chose a profile");
        }
        selection != before
    }
}
