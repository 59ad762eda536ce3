//! The maps that describe the node: its addresses, ENIs, ranges, host ports and options.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result};
use ipnet::IpNet;
use podlane_abi::{
    Destination, Holder, IpFamily, Local, NO_ENI, Range, State, link_kind,
    wide::{Backend, ClientKey, Config, Eni, FrontendKey},
};
pub use podlane_state::datapath::{Options, Ranges, WayOut};
use podlane_state::{firewall::Exemptions, peer_classes::PeerClasses};

use super::{
    maps::{self, Scalars, scalar},
    mirror::{Mirror, group_key, trie_key},
    table::Table,
};
use crate::pod::Branch;

pub struct NodeMaps {
    /// The families have the same epoch.
    configs: BTreeMap<IpFamily, Config>,
    config_map: Table<(IpFamily, u32), Config>,
    locals: Mirror<IpAddr, Local>,
    enis: Mirror<(IpFamily, u32), Eni>,
    ranges: Mirror<(IpAddr, u32), Range>,
    host_ports: Mirror<FrontendKey, Backend>,
    untracked_ports: Mirror<FrontendKey, u8>,
    stack_ranges: Mirror<(IpAddr, u32), u8>,
    pod_sources: Mirror<(ClientKey, u32), u8>,
    peer_classes: Mirror<(ClientKey, u32), Destination>,
    link_kinds: Mirror<u32, u8>,
    branch_macs: Mirror<(IpFamily, u32), u64>,
    branch_routers: Mirror<(IpFamily, u32), u64>,
    scalars: Scalars,
}

impl NodeMaps {
    pub fn open() -> Result<Self> {
        let config_map = Table::array(maps::CONFIG)?;
        let read = |&family| Some((family, config_map.get((family, 0))?));
        let configs = maps::families().iter().map(read).collect::<Option<_>>();
        Ok(Self {
            configs: configs.context("cannot read the map config")?,
            config_map,
            locals: Mirror::open(maps::LOCALS, Table::hash)?,
            enis: Mirror::open(maps::ENIS, Table::array)?,
            ranges: Mirror::open(maps::RANGES, Table::trie)?,
            host_ports: Mirror::open(maps::HOST_PORTS, Table::hash)?,
            untracked_ports: Mirror::open(maps::UNTRACKED_PORTS, Table::hash)?,
            stack_ranges: Mirror::open(maps::STACK_RANGES, Table::trie)?,
            pod_sources: Mirror::open(maps::POD_SOURCES, Table::trie)?,
            peer_classes: Mirror::open(maps::PEER_CLASSES, Table::trie)?,
            link_kinds: Mirror::open(maps::LINK_KINDS, Table::hash)?,
            branch_macs: Mirror::open(maps::BRANCH_MACS, Table::array)?,
            branch_routers: Mirror::open(maps::BRANCH_ROUTERS, Table::array)?,
            scalars: Scalars::open()?,
        })
    }

    /// IPv4's, which every node has.
    pub fn config(&self) -> &Config {
        &self.configs[&IpFamily::V4]
    }

    pub fn ranges(&self) -> Ranges {
        let range = |(address, bits): (_, u32)| IpNet::new(address, bits.try_into().ok()?).ok();
        self.ranges.entries().iter().filter_map(|(&key, &way)| Some((range(key)?, way))).collect()
    }

    pub fn locals(&self) -> &BTreeMap<IpAddr, Local> {
        self.locals.entries()
    }

    pub fn host_ports(&self) -> &BTreeMap<FrontendKey, Backend> {
        self.host_ports.entries()
    }

    /// Starts a new epoch, so that every flow is checked against the maps as they are now.
    pub fn raise_epoch(&mut self) -> Result<()> {
        let epoch = self.config().epoch + 1;
        for (&family, config) in &mut self.configs {
            config.epoch = epoch;
            self.config_map.put((family, 0), *config)?;
        }
        Ok(())
    }

    fn raise_epoch_if(&mut self, has_changed: bool) -> Result<()> {
        if has_changed { self.raise_epoch() } else { Ok(()) }
    }

    /// `udp_timeouts` are conntrack's, for unanswered UDP and for a stream.
    pub fn set_options(&mut self, options: &Options, udp_timeouts: (u32, u32)) -> Result<()> {
        // An entry for the stack must outlive conntrack's.
        let beyond = |conntrack: u32, at_least: u32| conntrack.max(at_least).saturating_add(5);
        let mut timeouts = [0; 8];
        for (state, seconds) in [
            (State::OPENING, 120),
            (State::ESTABLISHED, 5 * 24 * 3600),
            (State::HALF_CLOSED, 3600),
            (State::CLOSED, 10),
            (State::DATAGRAM, beyond(udp_timeouts.0, 30)),
            (State::STREAM, beyond(udp_timeouts.1, 180)),
        ] {
            timeouts[usize::from(state.0)] = seconds;
        }
        // Linux holds a closed connection for a minute. Conntrack gives unacknowledged data five.
        timeouts[podlane_abi::Config::TIME_WAIT] = 65;
        timeouts[podlane_abi::Config::UNACKNOWLEDGED] = 305;
        self.change_configs(|family, config| {
            let way = options.ways_out.iter().find(|way| family.has(way.node));
            way.map_or(config, |way| Config {
                node: way.node,
                timeouts,
                first_port: *options.ports.start(),
                last_port: *options.ports.end(),
                keeps_ports: options.keeps_ports.into(),
                fast_path: way.fast_path.into(),
                ..config
            })
        })
    }

    /// Vouches for the fast path up to a second of the maps' clock. With `None` it holds for ever.
    pub fn set_fast_path_lease(&mut self, until: Option<u32>) -> Result<()> {
        self.scalars.set(scalar::FAST_PATH_LEASE, until.unwrap_or(0))
    }

    pub fn set_exemptions(&mut self, exemptions: &Exemptions) -> Result<()> {
        self.scalars.set(scalar::HAS_SNAT_EXEMPTIONS, exemptions.may_skip_snat().into())?;
        let ports = exemptions.untracked_ports.iter().map(|&port| (port, 1)).collect();
        let has_changed = self.untracked_ports.replace(&ports)?;
        self.raise_epoch_if(has_changed)
    }

    pub fn set_services_known(&mut self) -> Result<()> {
        self.change_configs(|_, config| Config { services_known: 1, ..config })
    }

    fn change_configs(&mut self, change: impl Fn(IpFamily, Config) -> Config) -> Result<()> {
        let new =
            self.configs.iter().map(|(&family, &old)| (family, change(family, old))).collect();
        let has_changed = std::mem::replace(&mut self.configs, new) != self.configs;
        self.raise_epoch_if(has_changed)
    }

    pub fn set_ranges(&mut self, ranges: &Ranges) -> Result<()> {
        let wanted = ranges.iter().map(|(&range, &way)| (trie_key(range), way)).collect();
        let has_changed = self.ranges.replace(&wanted)?;
        self.raise_epoch_if(has_changed)
    }

    /// With `None`, no byte is counted.
    pub fn set_peer_classes(&mut self, classes: Option<PeerClasses>) -> Result<()> {
        self.scalars.set(scalar::IS_COUNTING_OFF, classes.is_none().into())?;
        let wanted =
            classes.into_iter().flatten().map(|((group, range), it)| (group_key(group, range), it));
        let has_changed = self.peer_classes.replace(&wanted.collect())?;
        self.raise_epoch_if(has_changed)
    }

    pub fn set_stack_ranges(&mut self, ranges: &[IpNet]) -> Result<()> {
        let has_changed = self
            .stack_ranges
            .replace(&ranges.iter().map(|&range| (trie_key(range), 1)).collect())?;
        self.raise_epoch_if(has_changed)
    }

    /// Each item is a pod's veth, and a range that the pod may send from.
    pub fn set_pod_sources(&mut self, sources: impl Iterator<Item = (u32, IpNet)>) -> Result<()> {
        self.pod_sources
            .replace(&sources.map(|(veth, range)| (group_key(veth, range), 1)).collect())
            .map(drop)
    }

    pub fn allow_source(&mut self, veth: u32, range: IpNet) -> Result<()> {
        self.pod_sources.set(group_key(veth, range), Some(1)).map(drop)
    }

    pub fn set_raw_links(&mut self, links: impl Iterator<Item = u32>) -> Result<()> {
        let mut kinds = self.link_kinds.entries().clone();
        kinds.retain(|_, kind| *kind != link_kind::RAW);
        kinds.extend(links.map(|index| (index, link_kind::RAW)));
        self.link_kinds.replace(&kinds).map(drop)
    }

    /// Makes `links` the only ones that are a network's.
    pub fn set_network_links(&mut self, links: &BTreeMap<u32, u8>) -> Result<()> {
        let mut kinds = self.link_kinds.entries().clone();
        kinds.retain(|_, kind| *kind & link_kind::NETWORK == 0);
        kinds.extend(links);
        let has_changed = self.link_kinds.replace(&kinds)?;
        self.scalars.set(scalar::HAS_NETWORKS, (!links.is_empty()).into())?;
        self.raise_epoch_if(has_changed)
    }

    pub fn add_network_link(&mut self, veth: u32, kind: u8) -> Result<()> {
        self.link_kinds.set(veth, Some(kind)).map(drop)
    }

    pub fn set_trunk(&mut self, link: u32) -> Result<()> {
        let has_changed = self.scalars.get(scalar::TRUNK)? != link;
        self.scalars.set(scalar::TRUNK, link)?;
        self.raise_epoch_if(has_changed)
    }

    /// A MAC stays until its VLAN id has another.
    pub fn add_branch(&mut self, branch: &Branch, veth: u32) -> Result<()> {
        self.branch_macs.set((IpFamily::V4, branch.vlan.into()), Some(padded(branch.mac.0)))?;
        self.link_kinds.set(veth, branch.is_strict.then_some(link_kind::STRICT)).map(drop)
    }

    /// `None` stands for the trunk's router.
    pub fn set_branch_router(&mut self, vlan: u8, router: Option<[u8; 6]>) -> Result<()> {
        self.branch_routers
            .set((IpFamily::V4, vlan.into()), Some(router.map_or(0, padded)))
            .map(drop)
    }

    pub fn retain_branches(&mut self, has_veth: impl Fn(u32) -> bool) {
        self.link_kinds.retain(|&link, &kind| kind != link_kind::STRICT || has_veth(link));
    }

    pub fn set_host_ports(&mut self, wanted: &BTreeMap<FrontendKey, Backend>) -> Result<()> {
        let has_changed = self.host_ports.replace(wanted)?;
        self.raise_epoch_if(has_changed)
    }

    /// If `wanted` is complete, the other device indexes are emptied.
    pub fn set_enis(
        &mut self,
        wanted: &BTreeMap<(IpFamily, u8), Eni>,
        is_complete: bool,
    ) -> Result<()> {
        for &family in self.configs.keys() {
            let none = is_complete.then(|| Eni { ifindex: 0, gateway: family.any() });
            for index in 0..NO_ENI {
                if let Some(eni) = wanted.get(&(family, index)).copied().or(none) {
                    self.enis.set((family, index.into()), Some(eni))?;
                }
            }
        }
        Ok(())
    }

    /// Records who has `address`, whatever `local.since` says. If that is somebody new, the flows
    /// of the last holder end.
    pub fn set_local(&mut self, address: IpAddr, local: Local) -> Result<()> {
        let is_same = |old: &&Local| {
            old.ifindex == local.ifindex && (old.holder == local.holder || old.is_pod())
        };
        if let Some(old) = self.locals().get(&address).filter(is_same) {
            // Without a ledger, only the map knows a pod's ENI until EC2 has answered.
            let eni = if local.is_pod() && local.eni == NO_ENI { old.eni } else { local.eni };
            let has_changed =
                self.locals.set(address, Some(Local { since: old.since, eni, ..local }))?;
            return self.raise_epoch_if(has_changed);
        }
        // A flow that is made before the entry is written belongs to the epoch before the next.
        self.locals.set(address, Some(Local { since: self.config().epoch + 1, ..local }))?;
        self.raise_epoch()
    }

    /// Records that nobody on the node has `address`. If it is in a pool, `eni` is its ENI, and its
    /// clients are refused from now on.
    pub fn vacate(&mut self, address: IpAddr, eni: Option<u8>) -> Result<()> {
        let eni = eni.unwrap_or(NO_ENI);
        self.set_local(address, Local { holder: Holder::VACANT, eni, ..Local::default() })
    }

    /// Makes `wanted` the only holders. A pod's entry stays as a vacancy up to `swept_epoch`.
    pub fn set_locals(&mut self, wanted: &BTreeMap<IpAddr, Local>, swept_epoch: u32) -> Result<()> {
        for (&address, &local) in wanted {
            self.set_local(address, local)?;
        }
        let mut unwanted = self.locals().clone();
        unwanted.retain(|address, _| !wanted.contains_key(address));
        for (address, local) in unwanted {
            if local.is_pod() || local.is_unused() {
                self.vacate(address, None)?;
            } else if local.holder == Holder::NODE || local.since <= swept_epoch {
                self.locals.set(address, None)?;
            }
        }
        Ok(())
    }
}

fn padded(mac: [u8; 6]) -> u64 {
    let mut bytes = [0; 8];
    bytes[..mac.len()].copy_from_slice(&mac);
    u64::from_ne_bytes(bytes)
}
