//! The lookups that the programs make for a new connection, for commands that change nothing.

use std::net::IpAddr;

use anyhow::{Context, Result};
use podlane_abi::{
    ANY_CLASS, IpFamily, Local, PolicySwitch, Range, RuleKey, Ruling, service,
    wide::{Backend, ClientKey, Config, FrontendKey, Subject},
};

use super::{
    mirror::{group_key, trie_key},
    policy::subjects_in_force,
    table::{Table, Trie},
};

pub struct Lookups {
    configs: Table<(IpFamily, u32), Config>,
    locals: Table<IpAddr, Local>,
    host_ports: Table<FrontendKey, Backend>,
    ranges: Trie<IpAddr, Range>,
    stack_ranges: Trie<IpAddr, u8>,
    peers: Trie<ClientKey, u32>,
    rules: Trie<RuleKey, Ruling>,
    subjects: Vec<Subject>,
    pub policy: PolicySwitch,
}

impl Lookups {
    pub fn open() -> Result<Self> {
        let (policy, subjects) = subjects_in_force()?;
        Ok(Self {
            configs: Table::array("config")?,
            locals: Table::hash("locals")?,
            host_ports: Table::hash("host_ports")?,
            ranges: Table::trie("ranges")?,
            stack_ranges: Table::trie("stack_ranges")?,
            peers: Table::trie("peers")?,
            rules: Table::trie("policy_rules")?,
            subjects,
            policy,
        })
    }

    pub fn config(&self, family: IpFamily) -> Result<Config> {
        self.configs.get((family, 0)).context("the node does not carry that IP family")
    }

    pub fn local(&self, address: IpAddr) -> Option<Local> {
        self.locals.get(address)
    }

    pub fn host_port(&self, key: FrontendKey) -> Option<Backend> {
        let on_any = FrontendKey { address: IpFamily::of(key.address).any(), ..key };
        self.host_ports.get(key).or_else(|| self.host_ports.get(on_any))
    }

    /// How pods reach a destination.
    pub fn range(&self, destination: IpAddr) -> Range {
        self.ranges.get(trie_key(destination.into())).unwrap_or(Range { mtu: 1500, snat: 1 })
    }

    pub fn is_stack_range(&self, address: IpAddr) -> bool {
        let is_link_local = match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        is_link_local || self.stack_ranges.get(trie_key(address.into())).is_some()
    }

    /// The rule sets of a pod, unless no policy selects it.
    pub fn subject(&self, pod: IpAddr) -> Option<&Subject> {
        self.subjects.iter().find(|it| it.address == pod && (it.ingress != 0 || it.egress != 0))
    }

    /// What a rule set says of a connection whose other end is `peer`.
    pub fn ruling(&self, set: u32, peer: IpAddr, protocol: u8, port: u16) -> Ruling {
        let (generation, service) = (self.policy.generation, service(protocol, port).to_be_bytes());
        let class = self.peers.get(group_key(generation, peer.into())).unwrap_or(ANY_CLASS);
        let find =
            |class| self.rules.get((RuleKey { generation, set, class, service }, RuleKey::BITS));
        find(class).or_else(|| find(ANY_CLASS)).unwrap_or(Ruling::NO_RULES)
    }
}
