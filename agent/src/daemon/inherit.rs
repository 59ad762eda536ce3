//! The agent's part in a [`takeover`].

use anyhow::{Result, ensure};
use podlane_abi::Addr;
use podlane_ipam::{Mac, Millis};
use tokio::task::block_in_place;
use tracing::info;

use super::{Agent, Pod, pod::Label, store};
use crate::{
    clock,
    cluster::PodFacts,
    host::Snapshot,
    notices::Problem,
    takeover::{self, connections, pods::Found, rules},
};

const LOOK_EVERY: Millis = 5000;

#[derive(Default)]
pub struct Progress {
    is_seeded: bool,
    look_at: Millis,
}

impl Agent {
    /// Enters aws-node's pods in the ledger, and then labels their veths as any other pod's.
    pub(super) async fn inherit_pods(&mut self) -> Result<()> {
        if !takeover::has_traces() {
            return Ok(());
        }
        self.memory.has_inheritance = true;
        let snapshot = self.host.snapshot().await?;
        let mut found = takeover::pods::find(&snapshot, &self.settings.cni.veth_prefix);
        found.retain(|pod| Label::parse(&pod.link.alias).is_none());
        let mut labels = Vec::new();
        for Found { key, name, address, link } in found {
            let Some(peer) = self.host.peer(link).await? else { continue };
            let mut pods = self.cluster.borrow().pods.clone().into_iter().flatten();
            let listed = pods.find(|(_, pod)| pod.address == Some(address.into()));
            let (name, facts) =
                listed.map_or((name, PodFacts::default()), |(name, facts)| (Some(name), facts));
            let record = Pod {
                name: name.clone(),
                link: link.name.clone(),
                host_ports: facts.host_ports,
                shaped: facts.shaped,
                inherited_mac: Some(Mac(peer.mac)),
            };
            info!(pod = record.title(&key), %address, "inherited a pod from aws-node");
            self.pool.adopt(&key, address, record, clock::millis())?;
            labels.push((link, Label { key, address, name }));
        }
        store::save_ledger(self.pool.ledger())?;
        for (link, label) in labels {
            self.host.set_alias(link, &label.alias()).await?;
        }
        Ok(())
    }

    pub(super) fn seed_inherited_flows(&mut self) -> Result<()> {
        if self.memory.has_inheritance && !self.inheritance.is_seeded {
            connections::seed(self.maps.locals(), self.maps.config().epoch)?;
            self.maps.announce_change()?;
            self.inheritance.is_seeded = true;
        }
        Ok(())
    }

    /// Runs once every link has its programs.
    pub(super) async fn settle_inheritance(&mut self, snapshot: &Snapshot) {
        let is_due = self.memory.has_inheritance && clock::millis() >= self.inheritance.look_at;
        if !is_due || self.has_rival() {
            return;
        }
        self.inheritance.look_at = clock::millis() + LOOK_EVERY;
        let outcome = self.retire_rules(snapshot).await;
        self.notices.track(Problem::TakeoverIncomplete, outcome);
    }

    async fn retire_rules(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.host.delete_aws_node_routing(snapshot).await?;
        let ledger = self.pool.ledger();
        let inherited = |address: Addr| {
            let mut held =
                ledger.allocations().filter(|(_, held)| held.record.inherited_mac.is_some());
            held.find(|&(held, _)| address == held.into()).map(|(_, held)| &held.record)
        };
        let has_port = |address, port| {
            inherited(address).is_some_and(|pod| pod.host_ports.iter().any(|p| p.host_port == port))
        };
        let knows_host_ports = self.cluster.borrow().pods.is_some();
        let is_needed = block_in_place(|| {
            rules::unhook(knows_host_ports)?;
            connections::any_left(|address| inherited(address).is_some(), has_port)
        })?;
        if is_needed {
            return Ok(());
        }
        block_in_place(rules::delete_chains)?;
        self.memory.has_inheritance = false;
        self.remember();
        ensure!(
            !rules::has_legacy_table("nat"),
            "aws-node's rules may be in legacy iptables, which podlane cannot change; they are \
             harmless, and go with the node's next reboot"
        );
        info!("the last of aws-node's rules are gone");
        Ok(())
    }
}
