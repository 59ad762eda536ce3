//! The maps that describe the node: its addresses, ENIs, ranges, host ports and options.

use std::{collections::BTreeMap, net::Ipv4Addr, ops::RangeInclusive};

use anyhow::Result;
use aya::maps::{Array, MapData};
use ipnet::Ipv4Net;
use podlane_abi::{
    Addr, Backend, ClientKey, Config, Eni, FrontendKey, Holder, Local, NO_ENI, Range, State,
};

use super::{
    maps,
    mirror::{Hash, Mirror, Trie, group_key, trie_key},
};

/// How pods reach each range of destinations. The longest match applies.
pub type Ranges = BTreeMap<Ipv4Net, Range>;

/// What goes into the `CONFIG` map.
pub struct Options {
    pub node: Ipv4Addr,
    pub ports: RangeInclusive<u16>,
    pub keeps_ports: bool,
    pub fast_path: bool,
}

pub struct NodeMaps {
    config: Config,
    config_map: Array<MapData, Config>,
    locals: Mirror<Hash<Addr, Local>>,
    enis: Array<MapData, Eni>,
    ranges: Mirror<Trie<Addr, Range>>,
    host_ports: Mirror<Hash<FrontendKey, Backend>>,
    stack_ranges: Mirror<Trie<Addr, u8>>,
    pod_sources: Mirror<Trie<ClientKey, u8>>,
    raw_links: Mirror<Hash<u32, u8>>,
}

impl NodeMaps {
    pub fn open() -> Result<Self> {
        let config_map: Array<_, Config> = maps::open("config")?;
        Ok(Self {
            config: config_map.get(&0, 0)?,
            config_map,
            locals: Mirror::open("locals")?,
            enis: maps::open("enis")?,
            ranges: Mirror::open("ranges")?,
            host_ports: Mirror::open("host_ports")?,
            stack_ranges: Mirror::open("stack_ranges")?,
            pod_sources: Mirror::open("pod_sources")?,
            raw_links: Mirror::open("raw_links")?,
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn locals(&self) -> &BTreeMap<Addr, Local> {
        self.locals.entries()
    }

    pub fn host_ports(&self) -> &BTreeMap<FrontendKey, Backend> {
        self.host_ports.entries()
    }

    /// Starts a new epoch, so that every flow is checked against the maps as they are now.
    pub fn raise_epoch(&mut self) -> Result<()> {
        self.config.epoch += 1;
        Ok(self.config_map.set(0, self.config, 0)?)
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
        (timeouts[Config::TIME_WAIT], timeouts[Config::UNACKNOWLEDGED]) = (65, 305);
        self.set_config(Config {
            node: options.node.into(),
            timeouts,
            first_port: *options.ports.start(),
            last_port: *options.ports.end(),
            keeps_ports: options.keeps_ports.into(),
            fast_path: options.fast_path.into(),
            ..self.config
        })
    }

    pub fn set_services_known(&mut self) -> Result<()> {
        self.set_config(Config { services_known: 1, ..self.config })
    }

    fn set_config(&mut self, config: Config) -> Result<()> {
        let has_changed = std::mem::replace(&mut self.config, config) != config;
        self.raise_epoch_if(has_changed)
    }

    pub fn set_ranges(&mut self, ranges: &Ranges) -> Result<()> {
        let wanted = ranges.iter().map(|(&range, &way)| (trie_key(range), way)).collect();
        let has_changed = self.ranges.replace(&wanted)?;
        self.raise_epoch_if(has_changed)
    }

    pub fn set_stack_ranges(&mut self, ranges: &[Ipv4Net]) -> Result<()> {
        let has_changed = self
            .stack_ranges
            .replace(&ranges.iter().map(|&range| (trie_key(range), 1)).collect())?;
        self.raise_epoch_if(has_changed)
    }

    /// Each item is a pod's veth, and a range that the pod may send from.
    pub fn set_pod_sources(&mut self, sources: impl Iterator<Item = (u32, Ipv4Net)>) -> Result<()> {
        self.pod_sources
            .replace(&sources.map(|(veth, range)| (group_key(veth, range), 1)).collect())
            .map(drop)
    }

    pub fn allow_source(&mut self, veth: u32, range: Ipv4Net) -> Result<()> {
        self.pod_sources.set(group_key(veth, range), Some(1)).map(drop)
    }

    pub fn set_raw_links(&mut self, links: impl Iterator<Item = u32>) -> Result<()> {
        self.raw_links.replace(&links.map(|index| (index, 1)).collect()).map(drop)
    }

    pub fn set_host_ports(&mut self, wanted: &BTreeMap<FrontendKey, Backend>) -> Result<()> {
        let has_changed = self.host_ports.replace(wanted)?;
        self.raise_epoch_if(has_changed)
    }

    /// If `wanted` is complete, the other device indexes are emptied.
    pub fn set_enis(&mut self, wanted: &BTreeMap<u8, Eni>, is_complete: bool) -> Result<()> {
        for index in (0..NO_ENI).filter(|index| is_complete || wanted.contains_key(index)) {
            let eni = wanted.get(&index).copied().unwrap_or_default();
            if self.enis.get(&index.into(), 0)? != eni {
                self.enis.set(index.into(), eni, 0)?;
            }
        }
        Ok(())
    }

    /// Records who has `address`, whatever `local.since` says. If that is somebody new, the flows
    /// of the last holder end.
    pub fn set_local(&mut self, address: Addr, local: Local) -> Result<()> {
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
        self.locals.set(address, Some(Local { since: self.config.epoch + 1, ..local }))?;
        self.raise_epoch()
    }

    /// Records that a pod has left `address`.
    pub fn vacate(&mut self, address: Addr) -> Result<()> {
        self.set_local(address, Local { holder: Holder::VACANT, eni: NO_ENI, ..Local::default() })
    }

    /// Makes `wanted` the only holders. A pod's entry stays as a vacancy up to `swept_epoch`.
    pub fn set_locals(&mut self, wanted: &BTreeMap<Addr, Local>, swept_epoch: u32) -> Result<()> {
        for (&address, &local) in wanted {
            self.set_local(address, local)?;
        }
        let mut unwanted = self.locals().clone();
        unwanted.retain(|address, _| !wanted.contains_key(address));
        for (address, local) in unwanted {
            if local.is_pod() || local.is_unused() {
                self.vacate(address)?;
            } else if local.holder == Holder::NODE || local.since <= swept_epoch {
                self.locals.set(address, None)?;
            }
        }
        Ok(())
    }
}
