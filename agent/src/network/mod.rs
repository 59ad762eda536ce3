//! Makes the kernel's links, routes and maps agree with the wanted state. It decides nothing.

mod veths;

use std::{collections::BTreeMap, fs, net::Ipv4Addr};

use anyhow::{Context, Result};
use aya::programs::SchedClassifier;
use podlane_abi::{Hook, Local};
use podlane_ipam::{EniId, Key};
use tokio::task::block_in_place;

use crate::{
    datapath::{Attacher, FlowSweeper, FlowTable, Mechanism, NodeMaps},
    host::{Host, Snapshot, sysctl},
    pod::Pods,
    state::{Uplink, UplinkKind, Wanted},
};

const ENI_HOOKS: [Hook; 2] = [Hook::TO_ENI, Hook::FROM_ENI];

pub struct Network {
    pub host: Host,
    pub maps: NodeMaps,
    attacher: Attacher,
    sweeper: FlowSweeper,
    /// The uplinks' names, as of the last pass.
    uplink_names: Vec<String>,
    /// The address that the node's own connections to pods come from, likewise.
    node_address: Ipv4Addr,
}

/// How a pass over the links ended.
pub struct Configured {
    /// The uplinks that can carry traffic.
    pub ready: Vec<EniId>,
    /// An uplink has just been brought up, and will have its carrier in a moment.
    pub awaits_carrier: bool,
    pub outcome: Result<()>,
}

impl Network {
    pub fn open(programs: BTreeMap<Hook, SchedClassifier>, node_address: Ipv4Addr) -> Result<Self> {
        Ok(Self {
            host: Host::connect()?,
            maps: NodeMaps::open()?,
            attacher: Attacher::new(programs)?,
            sweeper: FlowSweeper::start()?,
            uplink_names: Vec::new(),
            node_address,
        })
    }

    pub fn mechanism(&self) -> Mechanism {
        self.attacher.mechanism
    }

    /// The connections in the flow table, each of which has an entry for either direction.
    pub fn flows(&self) -> u64 {
        self.sweeper.entries() / 2
    }

    /// Whether all that can go without a netlink event is still in place.
    pub fn is_intact(&self) -> bool {
        self.attacher.is_intact()
    }

    pub async fn snapshot(&self, pods: &Pods) -> Result<Snapshot> {
        let veths = pods.interfaces().map(|(_, interface)| &interface.veth.link);
        let expected: Vec<_> = veths.chain(&self.uplink_names).map(String::as_str).collect();
        self.host.snapshot_expecting(&expected).await
    }

    /// Whether the programs of another layout know the Services, while these do not yet.
    pub fn lacks_services_of_other_layout(&self) -> Result<bool> {
        Ok(self.maps.config().services_known == 0 && !FlowTable::other_layouts()?.is_empty())
    }

    /// Comes before [`Self::configure_links`], so that no program is attached with empty maps.
    pub fn fill_maps(&mut self, wanted: &Wanted<'_>) -> Result<()> {
        self.uplink_names = wanted.uplinks.iter().map(|uplink| uplink.link.name.clone()).collect();
        self.node_address = wanted.options.node;
        let entry = |uplink: &Uplink<'_>| {
            let (ifindex, gateway) = (uplink.link.index, uplink.gateway.into());
            (uplink.index, podlane_abi::Eni { ifindex, gateway })
        };
        self.maps
            .set_enis(&wanted.uplinks.iter().map(entry).collect(), wanted.knows_every_uplink)?;
        self.maps.set_ranges(&wanted.ranges)?;
        self.maps.set_locals(&wanted.locals, self.sweeper.swept_epoch())?;
        self.maps.set_host_ports(&wanted.host_ports)?;
        self.maps.set_options(&wanted.options, sysctl::udp_timeouts())?;
        self.inherit_flows()
    }

    /// Copies the flows of releases with another layout.
    fn inherit_flows(&self) -> Result<()> {
        let is_pod = |address| self.maps.locals().get(&address).is_some_and(Local::is_pod);
        FlowTable::other_layouts()?.iter().try_for_each(|layout| {
            block_in_place(|| {
                FlowTable::current()?.inherit(layout, self.maps.config().epoch, is_pod)
            })
        })
    }

    /// Removes other layouts, once every link runs this release's programs.
    pub fn retire_other_layouts(&self) -> Result<()> {
        // The old programs opened further connections until they were replaced.
        self.inherit_flows()?;
        Ok(FlowTable::other_layouts()?.iter().try_for_each(fs::remove_dir_all)?)
    }

    /// One link's trouble does not keep the others from being repaired. Trouble with a link for
    /// which `is_deleting` holds is no failure.
    pub async fn configure_links(
        &mut self,
        wanted: &Wanted<'_>,
        snapshot: &Snapshot,
        is_deleting: impl Fn(&Key) -> bool,
    ) -> Configured {
        let mut outcomes = vec![self.configure_node(snapshot).await];
        let (mut ready, mut awaits_carrier) = (Vec::new(), false);
        for uplink in &wanted.uplinks {
            let outcome = self.configure_uplink(uplink, wanted, snapshot).await;
            ready.extend((outcome.is_ok() && uplink.link.has_carrier).then(|| uplink.id.clone()));
            awaits_carrier |= outcome.is_ok() && !uplink.link.is_up;
            outcomes.push(outcome);
        }
        for (pod, link) in &wanted.pod_links {
            let outcome = self.configure_veth(snapshot, pod, link).await;
            // A pod may go at any moment.
            if outcome.is_err()
                && !is_deleting(&pod.interface.key)
                && !matches!(self.host.link(&link.name).await, Ok(None))
            {
                outcomes.push(outcome);
            }
        }
        let exists = |index| snapshot.links.values().any(|link| link.index == index);
        outcomes.push(self.attacher.prune(exists));
        Configured { ready, awaits_carrier, outcome: outcomes.into_iter().collect() }
    }

    async fn configure_node(&mut self, snapshot: &Snapshot) -> Result<()> {
        sysctl::prepare_node()?;
        let loopback = snapshot.links.get("lo").context("the node has no loopback link")?;
        self.attacher.ensure(&self.host, loopback, &[Hook::LOOPBACK]).await
    }

    async fn configure_uplink(
        &mut self,
        uplink: &Uplink<'_>,
        wanted: &Wanted<'_>,
        snapshot: &Snapshot,
    ) -> Result<()> {
        let (link, mtu) = (uplink.link, wanted.uplink_mtu.into());
        self.attacher.ensure(&self.host, link, &ENI_HOOKS).await?;
        match uplink.kind {
            UplinkKind::SecondaryEni => {
                self.host.configure_eni(link, Some(uplink.address), mtu).await
            }
            UplinkKind::PrimaryEni => {
                self.host.configure_eni(link, None, mtu).await?;
                let mtus = wanted.ranges.iter().map(|(&range, way)| (range, way.mtu)).collect();
                self.host.ensure_paths(snapshot, link, uplink.gateway, &mtus).await
            }
        }
    }
}
