//! Brings the kernel into the wanted state, and the ledger into line with the pods that run.

use anyhow::{Context, Result};
use podlane_cni::link;
use podlane_ipam::{Key, Millis};
use tokio::task::block_in_place;
use tracing::{info, warn};

use super::model::Model;
use crate::{
    clock, heap,
    host::{self, Snapshot, install},
    network::Network,
    notices::{Notices, Problem, Reason, Subject},
    pod::{Interface, Label},
    state::{
        Inventory, MapContents, Predecessors, Schedule, Takeover, TakeoverPhase, Wanted,
        peer_classes,
        status::{self, FastPathState},
    },
    takeover::{self, RuleRemoval},
};

const RETRY_AFTER: Millis = 1000;
const POLICY_DELAY: Millis = 100;
const CARRIER_DELAY: Millis = 10;

/// What has been learnt from the API server.
#[derive(Clone, Copy)]
pub struct ClusterKnowledge {
    /// It has listed the node's pods.
    pub pods: bool,
    /// The maps have the pods' network policy, or it denies nothing.
    pub policy: bool,
    /// The rules of network policy are in the maps that this agent has made.
    pub policy_in_new_maps: bool,
}

pub struct Reconciler {
    pub schedule: Schedule,
    takeover: Takeover,
    rule_removal: RuleRemoval,
    notices: Notices,
}

impl Reconciler {
    pub fn new(notices: Notices, predecessors: Predecessors) -> Self {
        Self {
            schedule: Schedule::default(),
            takeover: Takeover::new(predecessors),
            rule_removal: RuleRemoval::default(),
            notices,
        }
    }

    /// The maps may lack pods that run, because aws-node or another layout's programs had these.
    pub fn lacks_inherited_pods(&self) -> bool {
        self.takeover.phase() == TakeoverPhase::FillMaps
    }

    pub async fn run_if_due(
        &mut self,
        model: &mut Model,
        network: &mut Network,
        known: ClusterKnowledge,
    ) {
        if self.schedule.take_check(clock::millis()) {
            if !network.is_intact() || network.renew_fast_path_lease().is_err() {
                self.schedule.pass_now();
            }
            if model.health.has_served {
                write_conflist(model, &self.notices);
            }
        }
        if self.schedule.take_pass(clock::millis()) {
            let outcome = self.reconcile(model, network, known).await;
            heap::trim();
            model.health.note_repair(&outcome);
            self.notices
                .set(Problem::ProgramAhead, status::program_ahead(&network.overtaken_links()));
            if self.notices.track(Problem::RepairFailed, outcome).is_none() {
                self.schedule.pass_by(clock::millis() + RETRY_AFTER);
            }
        }
    }

    async fn reconcile(
        &mut self,
        model: &mut Model,
        network: &mut Network,
        known: ClusterKnowledge,
    ) -> Result<()> {
        network.restore_pins()?;
        let snapshot = network.snapshot(model.inventory.pods()).await?;
        // A DEL may never come: the agent was down, or the runtime told another plugin.
        // A deletion that is still queued goes by the link's name, which must not be free until then.
        let has_gone = |pod: &Interface| {
            !snapshot.links.contains_key(&pod.veth.link) && !model.queue.is_deleting(&pod.key)
        };
        for key in model.inventory.keys_where(has_gone) {
            release(&mut model.inventory, network, &key);
        }
        model.inventory.set_host_addresses(host::copies::operators_addresses(&snapshot));
        let mut wanted = Wanted::of(
            &model.configuration,
            &model.inventory,
            &snapshot,
            &model.firewall,
            network.families,
        )?;
        // Whatever carries the packets now stays until these programs know as much: aws-node's rules
        // know the pods' ENIs, and another layout's maps know the Services.
        if (self.takeover.has_aws_node_rules() && !wanted.knows_every_uplink)
            || (wanted.options.translates_services && network.lacks_services_of_other_layout()?)
        {
            return Ok(());
        }
        let is_switching = self.takeover.is_switching(network.maps.config().fast_path != 0);
        wanted.options.ways_out.iter_mut().for_each(|way| way.fast_path &= !is_switching);
        let (instance, traffic) =
            (&model.configuration.cache().instance, model.configuration.settings().traffic);
        // Pods can do without the counts.
        let counting = network
            .maps
            .set_peer_classes(traffic.enabled.then(|| peer_classes::of(instance, &model.topology)));
        if let Err(error) = counting {
            warn!(error = format!("{error:#}"), "cannot tell the programs the classes of peers");
        }
        network.fill_maps(&wanted, &snapshot)?;
        self.takeover.finish(TakeoverPhase::FillMaps);
        model.fast_path = FastPathState {
            is_on: wanted.options.ways_out.iter().all(|way| way.fast_path),
            foreign_rule: wanted.foreign_rule.clone(),
        };
        let maps = MapContents {
            has_policy: known.policy,
            has_policy_in_new_maps: known.policy_in_new_maps,
            has_services: network.maps.config().services_known != 0,
        };
        if self.takeover.must_wait_for_policy(is_switching, maps) {
            self.schedule.pass_by(clock::millis() + POLICY_DELAY);
            return Ok(());
        }
        if self.takeover.phase() == TakeoverPhase::SeedFlows {
            takeover::seed_flows(&mut network.maps)?;
            self.takeover.finish(TakeoverPhase::SeedFlows);
        }
        let links =
            network.configure_links(&wanted, &snapshot, |key| model.queue.is_deleting(key)).await;
        model.inventory.set_ready(&links.ready);
        if links.awaits_carrier {
            self.schedule.pass_by(clock::millis() + CARRIER_DELAY);
        }
        self.notices.track(Problem::OtherLinkNotServed, links.others_outcome);
        links.outcome?;
        self.takeover.finish(TakeoverPhase::AttachPrograms);
        if is_switching {
            self.schedule.pass_now();
        }
        network.retire_other_layouts()?;
        if known.policy && !model.daemons.aws_node {
            self.remove_aws_node_leftovers(model, network, &snapshot, known.pods).await;
        }
        Ok(())
    }

    /// Carries out the phases of the takeover that follow the attachment of the programs.
    async fn remove_aws_node_leftovers(
        &mut self,
        model: &mut Model,
        network: &Network,
        snapshot: &Snapshot,
        knows_pods: bool,
    ) {
        let is_due = match self.takeover.phase() {
            TakeoverPhase::RemoveFilters => true,
            TakeoverPhase::RemoveRules => self.rule_removal.is_due(),
            _ => false,
        };
        if !is_due {
            return;
        }
        let clear = async {
            let pods = model.inventory.pods();
            if self.takeover.phase() == TakeoverPhase::RemoveFilters {
                takeover::policy_agent::remove(&network.host, snapshot, pods).await?;
                self.takeover.finish(TakeoverPhase::RemoveFilters);
            }
            if self.takeover.phase() == TakeoverPhase::RemoveRules {
                self.rule_removal
                    .attempt(&network.host, network.families, snapshot, knows_pods)
                    .await?;
                model.update_node(|cache| cache.has_inheritance = false)?;
                self.takeover.finish(TakeoverPhase::RemoveRules);
                info!("the last of aws-node's rules are gone");
            }
            Ok(())
        };
        self.notices.track(Problem::TakeoverIncomplete, clear.await);
    }
}

pub fn write_conflist(model: &mut Model, notices: &Notices) {
    let written = install::conflist(model.configuration.settings());
    model.health.conflist_failure = written.err().map(|error| format!("{error:#}"));
    notices.set(Problem::ConflistNotWritten, model.health.conflist_failure.clone());
}

/// Frees the address of an interface whose veth has gone.
pub fn release(inventory: &mut Inventory, network: &mut Network, key: &Key) {
    let pod = inventory.pods().get(key).map(|(pod, _)| pod.to_string());
    let known = inventory.pods().get(key);
    if let Some(egress) = known.and_then(|(_, interface)| interface.veth.egress_link.as_ref()) {
        // At worst, it stays until the pod's namespace goes.
        let _ = block_in_place(|| link::delete(&egress.link));
    }
    let Some(addresses) = inventory.release(key, clock::millis()) else { return };
    info!(pod, address = %addresses.first, "released an address");
    if let Err(error) = network.forget(addresses, inventory) {
        warn!(error = format!("{error:#}"), "cannot take a pod out of the maps");
    }
}

/// Makes the ledger list the pods that really run. It may be older than they are, or lost.
pub async fn recover_pods(
    inventory: &mut Inventory,
    network: &mut Network,
    notices: &Notices,
) -> Result<()> {
    let snapshot = network.snapshot(inventory.pods()).await?;
    let is_unfinished = |interface: &Interface| {
        let label =
            snapshot.links.get(&interface.veth.link).and_then(|link| Label::parse(&link.alias));
        label.is_none_or(|label| {
            (label.addresses, &label.key) != (interface.addresses, &interface.key)
        })
    };
    // Releasing rewrites the maps from the ledger, so they are read first.
    let labelled = snapshot.links.values().filter_map(|link| {
        let Label { key, addresses, name, carrier } = Label::parse(&link.alias)?;
        let veth = network.recall_veth(&snapshot, addresses, link);
        Some((name, Interface { key, addresses, since: clock::millis(), veth, carrier }))
    });
    let running: Vec<_> = labelled.collect();
    for key in inventory.keys_where(is_unfinished) {
        release(inventory, network, &key);
    }
    for (name, interface) in running {
        let key = interface.key.clone();
        if let Err(clash) = inventory.adopt(name, interface, clock::millis()) {
            let message = format!("{key} gets no network: {clash}; delete its pod");
            notices.tell(Subject::Node, Reason::WiringFailed, message);
        }
    }
    let mut unlabelled = snapshot.links.values().filter(|link| Label::parse(&link.alias).is_none());
    unlabelled
        .try_for_each(
            |link| if host::is_our_veth(link) { link::delete(&link.name) } else { Ok(()) },
        )
        .context("cannot delete the veth of an unfinished ADD")
}
