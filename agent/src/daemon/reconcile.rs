//! Makes the kernel and the maps agree with the ledger. Start-up, change and repair are all this.

use std::{collections::BTreeMap, fs, net::Ipv4Addr};

use anyhow::{Context, Result};
use ipnet::Ipv4Net;
use podlane_abi::{Holder, Hook, Local, NO_ENI, PRIMARY_ENI};
use podlane_ipam::{EniId, Millis, router};

use super::{
    Agent,
    wiring::{POD_HOOKS, device_index},
};
use crate::{
    clock,
    datapath::{self, FlowTable, Options, Ranges},
    host::{GATEWAY, Link, Snapshot, install, sysctl},
    notices::Problem,
    settings::ServiceMode,
};

/// Lets a run of netlink events, such as a burst of ADDs causes, be answered by one pass.
const SETTLE: Millis = 150;
const CHECK_EVERY: Millis = 4000;
const RETRY_AFTER: Millis = 1000;
const PASS_EVERY: Millis = 60_000;

const ENI_HOOKS: [Hook; 2] = [Hook::TO_ENI, Hook::FROM_ENI];

#[derive(Default)]
pub struct Schedule {
    pass_at: Millis,
    check_at: Millis,
}

impl Schedule {
    pub fn now(&mut self) {
        self.pass_at = 0;
    }

    pub fn soon(&mut self) {
        self.within(SETTLE);
    }

    pub fn within(&mut self, delay: Millis) {
        self.pass_at = self.pass_at.min(clock::millis() + delay);
    }

    pub fn is_soon(&self) -> bool {
        self.pass_at <= clock::millis() + SETTLE
    }

    pub fn next(&self) -> Millis {
        self.pass_at.min(self.check_at)
    }
}

/// An ENI whose link has appeared.
struct Uplink<'a> {
    id: EniId,
    index: u8,
    address: Ipv4Addr,
    gateway: Ipv4Addr,
    link: &'a Link,
}

impl Agent {
    pub(super) async fn keep_node(&mut self) {
        let now = clock::millis();
        if now >= self.schedule.check_at {
            self.schedule.check_at = now + CHECK_EVERY;
            if !self.attacher.is_intact() {
                self.schedule.now();
            }
            self.keep_conflist();
        }
        if now >= self.schedule.pass_at {
            self.schedule.pass_at = now + PASS_EVERY;
            let outcome = self.reconcile().await;
            if self.notices.track(Problem::RepairFailed, outcome).is_none() {
                self.schedule.within(RETRY_AFTER);
            }
        }
    }

    pub(super) fn keep_conflist(&self) {
        if self.is_open {
            self.notices.track(Problem::ConflistNotWritten, install::conflist(&self.settings));
        }
    }

    /// The maps are filled before any program is attached, and one link's trouble does not keep
    /// the others from being mended.
    async fn reconcile(&mut self) -> Result<()> {
        let snapshot = self.survey().await?;
        self.release_departed(&snapshot);
        if self.would_do_worse()? {
            return Ok(());
        }
        let ranges = datapath::ranges(
            &self.memory.instance.vpc_ranges,
            &self.settings.snat,
            &self.settings.mtu,
        );
        let uplinks = self.uplinks(&snapshot)?;
        self.uplink_names = uplinks.iter().map(|uplink| uplink.link.name.clone()).collect();
        self.fill_maps(&snapshot, &uplinks, &ranges)?;
        let other_layouts = self.inherit_flows()?;

        sysctl::prepare_node()?;
        let loopback = snapshot.links.get("lo").context("the node has no loopback link")?;
        let outcomes = [
            self.attacher.ensure(&self.host, loopback, &[Hook::LOOPBACK]).await,
            self.keep_uplinks(&snapshot, &uplinks, &ranges).await,
            self.keep_veths(&snapshot).await,
            self.attacher.prune(|index| snapshot.links.values().any(|link| link.index == index)),
        ];
        outcomes.into_iter().collect::<Result<()>>()?;

        // The old programs opened further connections until they were replaced.
        if other_layouts {
            self.inherit_flows()?;
            FlowTable::other_layouts()?.iter().try_for_each(fs::remove_dir_all)?;
        }
        self.settle_inheritance(&snapshot).await;
        Ok(())
    }

    pub(super) async fn survey(&self) -> Result<Snapshot> {
        let veths = self.pool.ledger().allocations().map(|(_, held)| held.record.link.as_str());
        let expected: Vec<_> = veths.chain(self.uplink_names.iter().map(String::as_str)).collect();
        self.host.snapshot_expecting(&expected).await
    }

    /// Whether what carries the packets now knows something that these programs do not yet:
    /// aws-node's rules know the pods' ENIs, and another layout's maps know the Services.
    fn would_do_worse(&self) -> Result<bool> {
        let lacks_enis = self.memory.has_inheritance && self.pool.links().next().is_none();
        let lacks_services = self.settings.services.mode == ServiceMode::Ebpf
            && self.maps.config().services_known == 0;
        Ok(lacks_enis || (lacks_services && !FlowTable::other_layouts()?.is_empty()))
    }

    /// A DEL may never come: the agent was down, or the runtime told another plugin.
    fn release_departed(&mut self, snapshot: &Snapshot) {
        let held = self.pool.ledger().allocations().map(|(_, held)| held);
        let departed = held.filter(|held| !snapshot.links.contains_key(&held.record.link));
        for key in departed.map(|held| held.key.clone()).collect::<Vec<_>>() {
            self.release(&key);
        }
    }

    /// The primary comes first. It is known before EC2 has answered.
    fn uplinks<'a>(&self, snapshot: &'a Snapshot) -> Result<Vec<Uplink<'a>>> {
        let primary = &self.memory.instance.primary;
        let link = (snapshot.link_with(primary.mac))
            .with_context(|| format!("no link has the primary ENI's MAC {}", primary.mac))?;
        let is_there =
            |subnet: Ipv4Net| link.addresses.iter().copied().find(|a| subnet.contains(a));
        let first = Uplink {
            id: primary.id.clone(),
            index: PRIMARY_ENI,
            address: (is_there(primary.address.into()).or_else(|| is_there(primary.subnet)))
                .unwrap_or(primary.address),
            gateway: router(primary.subnet),
            link,
        };
        let others = self.pool.links().filter(|eni| eni.id != primary.id).filter_map(|eni| {
            Some(Uplink {
                id: eni.id.clone(),
                index: device_index(eni)?,
                address: eni.address,
                gateway: eni.gateway(),
                link: snapshot.link_with(eni.mac)?,
            })
        });
        Ok([first].into_iter().chain(others).collect())
    }

    fn fill_maps(
        &mut self,
        snapshot: &Snapshot,
        uplinks: &[Uplink<'_>],
        ranges: &Ranges,
    ) -> Result<()> {
        let entry = |up: &Uplink<'_>| {
            (up.index, podlane_abi::Eni { ifindex: up.link.index, gateway: up.gateway.into() })
        };
        self.maps
            .set_enis(&uplinks.iter().map(entry).collect(), self.pool.links().next().is_some())?;
        self.maps.set_ranges(ranges)?;

        let node = |eni| Local { holder: Holder::NODE, eni, ..Local::default() };
        let mut locals = BTreeMap::from([(GATEWAY.into(), node(NO_ENI))]);
        for link in snapshot.links.values() {
            let eni =
                uplinks.iter().find(|up| up.link.index == link.index).map_or(NO_ENI, |up| up.index);
            locals.extend(link.addresses.iter().map(|&address| (address.into(), node(eni))));
        }
        locals.extend(uplinks.iter().map(|up| (up.address.into(), node(up.index))));
        for (address, held) in self.pool.ledger().allocations() {
            locals.insert(
                address.into(),
                self.local(address, held, &snapshot.links[&held.record.link]),
            );
        }
        self.maps.set_locals(&locals, self.janitor.swept_epoch())?;
        self.write_host_ports()?;
        self.maps.set_options(&Options {
            node: uplinks[0].address,
            ports: self.settings.snat.port_range.clone(),
            fast_path: self.settings.datapath.fast_path,
            udp_timeouts: sysctl::udp_timeouts(),
        })?;
        self.seed_inherited_flows()
    }

    /// Copies the flows of releases with another layout, and says whether there are any.
    fn inherit_flows(&self) -> Result<bool> {
        let layouts = FlowTable::other_layouts()?;
        for layout in &layouts {
            FlowTable::current()?.inherit(layout, self.maps.config().epoch)?;
        }
        Ok(!layouts.is_empty())
    }

    async fn keep_uplinks(
        &mut self,
        snapshot: &Snapshot,
        uplinks: &[Uplink<'_>],
        ranges: &Ranges,
    ) -> Result<()> {
        let (mut ready, mut outcome) = (Vec::new(), Ok(()));
        for uplink in uplinks {
            let (link, is_primary) = (uplink.link, uplink.index == PRIMARY_ENI);
            let keep = async {
                self.attacher.ensure(&self.host, link, &ENI_HOOKS).await?;
                let address = (!is_primary).then_some(uplink.address);
                self.host.configure_eni(link, address, self.settings.mtu.eni.into()).await?;
                if is_primary {
                    self.host.ensure_paths(snapshot, link, uplink.gateway, ranges).await?;
                }
                anyhow::Ok(())
            };
            match keep.await {
                Ok(()) if link.has_carrier => ready.push(uplink.id.clone()),
                Ok(()) if !link.is_up => self.schedule.within(10),
                Ok(()) => {}
                Err(error) => outcome = Err(error),
            }
        }
        self.pool.set_ready(ready);
        outcome
    }

    async fn keep_veths(&mut self, snapshot: &Snapshot) -> Result<()> {
        let mut outcome = Ok(());
        for (address, held) in self.pool.ledger().allocations() {
            let link = &snapshot.links[&held.record.link];
            let keep = async {
                self.attacher.ensure(&self.host, link, &POD_HOOKS).await?;
                let node = self.memory.instance.primary.address;
                self.host.configure_veth(snapshot, link, address, node).await
            };
            // A pod may go at any moment, and that is no failure.
            if let Err(error) = keep.await
                && !self.leaving.contains_key(&held.key)
                && self.host.link(&link.name).await?.is_some()
            {
                outcome = Err(error);
            }
        }
        outcome
    }
}
