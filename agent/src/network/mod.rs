//! Makes the kernel's links, routes and maps agree with the wanted state. It decides nothing.

mod branches;
mod handoff;
mod veths;

use std::{collections::BTreeSet, fs, net::IpAddr};

use anyhow::{Context, Result};
use ipnet::IpNet;
use podlane_abi::{
    Hook, IpFamily, Local,
    wide::{Flow, FlowKey},
};
use podlane_ipam::{EniId, Key};
use podlane_state::host::SourceRule;
use tokio::task::block_in_place;
use tracing::debug;
pub use veths::VethOptions;

use self::branches::BranchRouters;
use crate::{
    clock,
    datapath::{self, Attacher, FlowSweeper, FlowTable, HeldPins, Mechanism, NodeMaps, Programs},
    host::{Framing, Host, Link, Route, Rule, Snapshot, nat::NatTables, sysctl},
    pod::Pods,
    state::{Uplink, UplinkKind, UplinkRouting, Wanted},
};

const ENI_HOOKS: [Hook; 2] = [Hook::TO_ENI, Hook::FROM_ENI];
/// For how long after the agent has last looked at the firewall new connections may skip it. That outlasts
/// a restart.
const FAST_PATH_LEASE_SECONDS: u32 = 30;

pub struct Network {
    pub host: Host,
    pub maps: NodeMaps,
    pins: HeldPins,
    attacher: Attacher,
    sweeper: FlowSweeper,
    /// The uplinks' names, as of the last pass.
    uplink_names: Vec<String>,
    /// The families that the programs carry.
    pub families: &'static [IpFamily],
    /// The addresses that the node's own connections to pods come from, as of the last pass.
    pub node_addresses: Vec<IpAddr>,
    /// The routes and rules that are not podlane's, as of the last pass.
    owners_routing: (Vec<Route>, Vec<Rule>),
    branch_routers: BranchRouters,
    nat: NatTables,
    /// How the writing of its tables has ended, until the pass reports that.
    nat_outcome: Result<()>,
    /// The ranges that are barred from the fast path, and that no open connection there has any more.
    handed_over: Vec<IpNet>,
    /// The rules that go with each pod's own rule, as of the last pass.
    shared_rules: BTreeSet<SourceRule>,
    /// Whether the fast path depends on the firewall. `None` unless the maps reflect the last reading of that.
    obeys_firewall: Option<bool>,
}

/// How a pass over the links ended.
pub struct Configured {
    /// The uplinks that can carry traffic.
    pub ready: Vec<EniId>,
    /// An uplink has just been brought up, and will have its carrier in a moment.
    pub awaits_carrier: bool,
    pub outcome: Result<()>,
    /// The outcome for the links that are not podlane's, which pods can do without.
    pub others_outcome: Result<()>,
}

impl Network {
    pub fn open(
        programs: Programs,
        node_addresses: Vec<IpAddr>,
        sweeper: FlowSweeper,
    ) -> Result<Self> {
        let maps = NodeMaps::open()?;
        Ok(Self {
            host: Host::connect()?,
            pins: HeldPins::open()?,
            attacher: Attacher::new(programs)?,
            sweeper,
            uplink_names: Vec::new(),
            families: datapath::families(),
            node_addresses,
            owners_routing: Default::default(),
            nat: NatTables::open(&maps.ranges())?,
            branch_routers: BranchRouters::default(),
            handed_over: Vec::new(),
            shared_rules: BTreeSet::new(),
            nat_outcome: Ok(()),
            maps,
            obeys_firewall: None,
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
    pub fn is_intact(&mut self) -> bool {
        self.pins.is_intact()
            && self.attacher.held.is_intact()
            && self.attacher.is_intact()
            && block_in_place(|| self.nat.is_intact())
    }

    pub fn renew_fast_path_lease(&mut self) -> Result<()> {
        let Some(obeys_firewall) = self.obeys_firewall else { return Ok(()) };
        self.maps
            .set_fast_path_lease(obeys_firewall.then(|| clock::second() + FAST_PATH_LEASE_SECONDS))
    }

    pub fn restore_pins(&self) -> Result<()> {
        self.pins.restore().and_then(|()| self.attacher.held.restore())
    }

    /// See [`Attacher::overtaken_links`].
    pub fn overtaken_links(&self) -> BTreeSet<&str> {
        self.attacher.overtaken_links()
    }

    pub async fn snapshot(&self, pods: &Pods) -> Result<Snapshot> {
        let veths = pods.interfaces().map(|(_, interface)| &interface.veth.link);
        let expected: Vec<_> = veths.chain(&self.uplink_names).map(String::as_str).collect();
        self.host.snapshot_expecting(self.families, &expected).await
    }

    /// Whether the programs of another layout know the Services, while these do not yet.
    pub fn lacks_services_of_other_layout(&self) -> Result<bool> {
        Ok(self.maps.config().services_known == 0 && !FlowTable::other_layouts()?.is_empty())
    }

    /// Comes before [`Self::configure_links`], so that no program is attached with empty maps.
    pub fn fill_maps(&mut self, wanted: &Wanted<'_>, snapshot: &Snapshot) -> Result<()> {
        self.obeys_firewall = None;
        // The programs leave connections to these rules, so the rules come first. If they cannot be
        // written, the rest of the pass is still needed.
        self.nat_outcome = block_in_place(|| self.nat.set(&wanted.nat, &wanted.exemptions));
        let mut barred = wanted.barred_ranges();
        self.handed_over.retain(|range| barred.contains(range));
        barred.retain(|range| !self.handed_over.contains(range));
        // A failure must not keep the fast path open, and the second call makes up for it.
        let _ = self.hand_to_stack(&barred, wanted);
        self.uplink_names = wanted.uplinks.iter().map(|uplink| uplink.link.name.clone()).collect();
        self.node_addresses = wanted.options.ways_out.iter().map(|way| way.node).collect();
        self.maps.set_enis(&wanted.enis(), wanted.knows_every_uplink)?;
        self.set_branches(wanted)?;
        self.maps.set_network_links(&wanted.network_links)?;
        wanted.trunk().map_or(Ok(()), |link| self.maps.set_trunk(link))?;
        self.maps.set_ranges(&wanted.ranges)?;
        self.maps.set_locals(&wanted.locals, self.sweeper.swept_epoch())?;
        self.maps.set_stack_ranges(&wanted.stack_ranges)?;
        self.maps.set_pod_sources(wanted.pod_links.iter().flat_map(|(pod, link)| {
            pod.interface.veth.exceptions.sources.iter().map(|&range| (link.index, range))
        }))?;
        let raw = wanted
            .other_links
            .iter()
            .map(|(link, _)| link)
            .filter(|link| link.framing == Framing::Raw);
        self.maps.set_raw_links(raw.map(|link| link.index))?;
        self.maps.set_host_ports(&wanted.nat.pods.host_ports)?;
        self.maps.set_exemptions(&wanted.exemptions)?;
        self.follow_owners_routing(wanted, snapshot)?;
        self.maps.set_options(&wanted.options, sysctl::udp_timeouts())?;
        self.inherit_flows()?;
        // More connections have opened on the fast path until it was closed to them.
        self.hand_to_stack(&barred, wanted).context("cannot move open connections to the stack")?;
        self.handed_over.extend(barred);
        self.obeys_firewall = Some(wanted.options.obeys_firewall);
        self.renew_fast_path_lease()
    }

    /// Moves the open connections that have an end in one of `ranges` off the fast path.
    fn hand_to_stack(&self, ranges: &[IpNet], wanted: &Wanted<'_>) -> Result<()> {
        if ranges.is_empty() {
            return Ok(());
        }
        let must_move = |key: &FlowKey, flow: &Flow| {
            let ends = [key.tuple.src, key.tuple.dst, flow.tuple.dst];
            // Conntrack would lead a departed pod's replies to the next holder of its address.
            let has_changed_hands = |end: &IpAddr| {
                self.maps.locals().get(end).is_some_and(|local| local.since > flow.epoch)
            };
            ranges.iter().any(|range| ends.iter().any(|end| range.contains(end)))
                && !ends.iter().any(has_changed_hands)
        };
        block_in_place(|| handoff::hand_to_stack(must_move, wanted.options.translates_services))
    }

    /// Has UDP flows ask the routes again after those have changed.
    fn follow_owners_routing(&mut self, wanted: &Wanted<'_>, snapshot: &Snapshot) -> Result<()> {
        let is_pods =
            |route: &Route| wanted.pod_links.iter().any(|(_, link)| route.is_direct(link.index));
        let routes = snapshot.routes.iter().filter(|route| route.is_owners() && !is_pods(route));
        let routing = (routes.copied().collect(), snapshot.rules.clone());
        if routing != self.owners_routing {
            self.maps.raise_epoch()?;
            self.owners_routing = routing;
        }
        Ok(())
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
        let mut outcomes =
            vec![self.set_branch_routers(wanted), self.configure_node(wanted, snapshot).await];
        let routing = UplinkRouting::of(wanted);
        self.shared_rules.clone_from(&routing.shared_rules);
        let (mut ready, mut awaits_carrier) = (Vec::new(), false);
        for uplink in &wanted.uplinks {
            let outcome = self.configure_uplink(uplink, wanted, &routing, snapshot).await;
            ready.extend((outcome.is_ok() && uplink.link.has_carrier).then(|| uplink.id.clone()));
            awaits_carrier |= outcome.is_ok() && !uplink.link.is_up;
            outcomes.push(outcome);
        }
        for (pod, link) in &wanted.pod_links {
            let outcome = self.configure_veth(snapshot, pod, link).await;
            if !is_deleting(&pod.interface.key) {
                outcomes.push(self.unless_gone(link, outcome).await);
            }
        }
        outcomes.push(self.host.ensure_source_rules(snapshot, &routing).await);
        let mut others = Vec::new();
        for (link, hooks) in &wanted.other_links {
            let outcome = self.attacher.ensure(&self.host, link, hooks).await;
            others.push(self.unless_gone(link, outcome).await);
        }
        let exists = |index| snapshot.links.values().any(|link| link.index == index);
        outcomes.push(self.attacher.prune(exists));
        outcomes.push(std::mem::replace(&mut self.nat_outcome, Ok(())));
        outcomes.push(block_in_place(|| self.nat.take_over_snat()));
        Configured {
            ready,
            awaits_carrier,
            outcome: outcomes.into_iter().collect(),
            others_outcome: others.into_iter().collect(),
        }
    }

    /// A link may go at any moment, and that is no failure.
    async fn unless_gone(&self, link: &Link, outcome: Result<()>) -> Result<()> {
        if outcome.is_err() && matches!(self.host.link(&link.name).await, Ok(None)) {
            Ok(())
        } else {
            outcome
        }
    }

    async fn configure_node(&mut self, wanted: &Wanted<'_>, snapshot: &Snapshot) -> Result<()> {
        sysctl::prepare_node()?;
        if let Some(links) = &wanted.advertised_links {
            sysctl::forward_ipv6(links.iter().copied())?;
        }
        self.host.ensure_prefixes(snapshot, &wanted.prefixes).await?;
        let loopback = snapshot.links.get("lo").context("the node has no loopback link")?;
        self.attacher.ensure(&self.host, loopback, &[Hook::LOOPBACK]).await
    }

    async fn configure_uplink(
        &mut self,
        uplink: &Uplink<'_>,
        wanted: &Wanted<'_>,
        routing: &UplinkRouting,
        snapshot: &Snapshot,
    ) -> Result<()> {
        let (link, mtu) = (uplink.link, wanted.uplink_mtu.into());
        self.attacher.ensure(&self.host, link, &ENI_HOOKS).await?;
        for address in wanted.strays(link) {
            debug!(%address, link = link.name, "taking a pool address off the host");
            self.host.delete_address(link, address).await?;
        }
        match uplink.kind {
            UplinkKind::SecondaryEni => {
                self.host.configure_eni(link, Some(uplink.address), mtu).await?;
                self.host.ensure_uplink_table(snapshot, routing, link.index).await
            }
            UplinkKind::PrimaryEni => {
                self.host.configure_eni(link, None, mtu).await?;
                let mtus = wanted.ranges.iter().map(|(&range, way)| (range, way.mtu)).collect();
                let subnets = wanted
                    .shadowed_subnets
                    .iter()
                    .map(|&subnet| (subnet, wanted.uplink_mtu))
                    .collect();
                for way in &wanted.options.ways_out {
                    let (by, tables) = ((link, way.gateway), [&mtus, &subnets]);
                    self.host.ensure_paths(snapshot, by, tables, way.routes_forwarded).await?;
                }
                Ok(())
            }
        }
    }
}
