//! The lookups that the programs make for a new connection, for commands that change nothing.

use std::net::IpAddr;

use anyhow::{Context, Result};
use podlane_abi::{
    ANY_CLASS, IpFamily, Local, Note, PolicySwitch, Range, RemoteGeneration, RemoteSets, RuleKey,
    Ruling, TransitGeneration,
    wide::{Backend, ClientKey, Config, FrontendKey, Subject},
};
use podlane_policy::Direction;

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
    pub fn ruling(&self, set: u32, peer: IpAddr, service: u32) -> Ruling {
        let generation = self.policy.generation;
        self.ask(generation, set, &[self.class(generation, peer)], service)
    }

    /// Whether a denial keeps a pod from its own node too.
    pub fn is_cluster_wide(&self, denial: Ruling) -> bool {
        denial == Ruling::NO_RULES || self.note(Note::IsClusterWide(denial)).is_some()
    }

    /// What the rules of a pod on another node say about a local pod, in one direction. The second
    /// verdict is that of the cluster-wide rules alone.
    pub fn remote_rulings(
        &self,
        direction: Direction,
        remote: IpAddr,
        local: IpAddr,
        service: u32,
    ) -> [Ruling; 2] {
        let Some(generation) = self.note(Note::RemoteGeneration).map(RemoteGeneration) else {
            return [Ruling::ALLOW; 2];
        };
        let group = match direction {
            Direction::Ingress => generation.ingress_group(),
            Direction::Egress => generation.egress_group(),
        };
        let sets = RemoteSets(self.class(group, remote));
        let family = RemoteGeneration::family_class(IpFamily::of(local));
        let classes = [self.class(generation.local_group(), local), family];
        let classes = &classes[usize::from(classes[0] == ANY_CLASS)..];
        let ask = |set| {
            let ruling = (set != 0).then(|| self.ask(generation.0, set, classes, service));
            ruling.filter(|&ruling| ruling != Ruling::UNDECIDED)
        };
        let cluster_wide = ask(sets.cluster_wide());
        [cluster_wide.or_else(|| ask(sets.namespaced())), cluster_wide]
            .map(|ruling| ruling.unwrap_or(Ruling::ALLOW))
    }

    /// What the cluster-wide egress rules of a pod on another node say about a backend.
    pub fn transit_ruling(&self, client: IpAddr, backend: IpAddr, service: u32) -> Ruling {
        let Some(transit) = self.note(Note::TransitGeneration) else { return Ruling::ALLOW };
        match self.class(TransitGeneration(transit).client_group(), client) {
            0 => Ruling::ALLOW,
            set => self.ask(transit, set, &[self.class(transit, backend)], service),
        }
    }

    fn class(&self, group: u32, address: IpAddr) -> u32 {
        self.peers.get(group_key(group, address.into())).unwrap_or(ANY_CLASS)
    }

    fn note(&self, note: Note) -> Option<u32> {
        self.rules.get((note.key(self.policy.generation), Note::BITS)).map(|number| number.0)
    }

    /// The verdict of the first of `classes` that has one, or else the general one.
    fn ask(&self, generation: u32, set: u32, classes: &[u32], service: u32) -> Ruling {
        let service = service.to_be_bytes();
        let find =
            |&class| self.rules.get((RuleKey { generation, set, class, service }, RuleKey::BITS));
        classes.iter().chain(&[ANY_CLASS]).find_map(find).unwrap_or(Ruling::NO_RULES)
    }
}
