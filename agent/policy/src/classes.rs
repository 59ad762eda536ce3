//! Works out which of the rules' peers an address is.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use crate::{
    budget::{Exceeded, Meter},
    facts::Facts,
    objects::{NamedPort, Pod},
    policy::{Action, Direction, Namespaces, Peer, Rule, Tier},
    ranges::{Blocks, PeerId, Ranges},
    rule_set::RuleSet,
    selector::{Selector, SelectorIndex},
};

/// The work of filing one peer, and each value of its selectors.
const WORK_PER_ITEM: usize = 8;

/// Where a rule is: the place of a set, and its place among that set's steps.
pub type Position = (usize, usize);

/// All that the rules can see of an address. Addresses with equal signatures form a class.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signature {
    /// In ascending order.
    pub peers: Vec<PeerId>,
    /// Its pod's ports that are named by an egress rule which matches it.
    pub ports: Vec<NamedPort>,
}

/// What an address has matched. It is quicker to find and to compare than the signature that
/// follows from it.
#[derive(PartialEq, Eq, Hash)]
pub struct Matches<'a> {
    range: Option<usize>,
    /// The address is all of that range.
    is_range: bool,
    /// The places of selectors, each with whether it counts only for the rules that deny.
    selectors: Vec<(usize, bool)>,
    ports: Vec<&'a NamedPort>,
}

/// The selectors of the pods in some namespaces, each with its place in [`Classifier::listers`].
type PodSelectors = SelectorIndex<usize>;

/// The pod selectors that count in one namespace, and whether they count only for the rules that deny.
pub type Applicable<'a> = Vec<(&'a PodSelectors, bool)>;

/// The peers of all rules on the node.
#[derive(Default)]
pub struct Classifier {
    pub ranges: Ranges,
    /// Where the rule of each peer is.
    positions: Vec<Vec<Position>>,
    /// For each distinct selector, the peers that list it, and whether their rule denies.
    listers: Vec<Vec<(PeerId, bool)>>,
    named_namespaces: BTreeMap<Box<str>, PodSelectors>,
    selected_namespaces: SelectorIndex<PodSelectors>,
    nodes: SelectorIndex<usize>,
    /// The port names of egress rules, with those rules' peers. `None` stands for every peer.
    port_names: BTreeMap<Box<str>, BTreeSet<Option<PeerId>>>,
    /// The egress rules that name a port and match every peer.
    general_with_names: Vec<Position>,
    needs_ports_of_all: bool,
}

/// Each distinct rule of some sets, in the order in which they come, with all its positions.
fn distinct_rules(sets: &[RuleSet]) -> Vec<(&Rule, Vec<Position>)> {
    let (mut rules, mut places) = (Vec::new(), HashMap::new());
    for (set, steps) in sets.iter().map(|set| &set.steps).enumerate() {
        for (place, step) in steps.iter().enumerate() {
            let known = *places.entry(Arc::as_ptr(&step.rule)).or_insert_with(|| {
                rules.push((&*step.rule, Vec::new()));
                rules.len() - 1
            });
            rules[known].1.push((set, place));
        }
    }
    rules
}

impl Classifier {
    pub fn new(sets: &[RuleSet], meter: &mut Meter) -> Result<Self, Exceeded> {
        let (mut classifier, mut blocks) = (Self::default(), Blocks::default());
        let mut merged = HashMap::new();
        for (rule, positions) in distinct_rules(sets) {
            let (set, step) = positions[0];
            let direction = sets[set].key.direction;
            classifier.needs_ports_of_all |= rule.names_ports_of_any_pod(direction);
            meter.work(rule.ports.as_ref().map_or(0, Vec::len))?;
            let peer = if rule.peers.is_none() {
                if rule.names_ports_of_any_pod(direction) {
                    classifier.general_with_names.extend(positions);
                }
                None
            } else if sets[set].steps[step].tier == Tier::NetworkPolicy {
                let in_sets: Vec<_> = positions.iter().map(|(set, _)| *set).collect();
                let known = merged.entry((in_sets, &rule.ports));
                Some(*known.or_insert_with(|| classifier.add_peer(positions)))
            } else {
                Some(classifier.add_peer(positions))
            };
            for name in rule.port_names().filter(|_| direction == Direction::Egress) {
                classifier.port_names.entry(name.into()).or_default().insert(peer);
            }
            if let Some(peer) = peer {
                classifier.learn(rule, peer, &mut blocks, meter)?;
            }
        }
        classifier.ranges = blocks.into_ranges(meter)?;
        Ok(classifier)
    }

    fn add_peer(&mut self, positions: Vec<Position>) -> PeerId {
        self.positions.push(positions);
        PeerId::try_from(self.positions.len() - 1).expect("the budget of work bounds the rules")
    }

    fn learn(
        &mut self,
        rule: &Rule,
        id: PeerId,
        blocks: &mut Blocks,
        meter: &mut Meter,
    ) -> Result<(), Exceeded> {
        for peer in rule.peers() {
            let (index, selector, items): (_, &Selector, _) = match peer {
                Peer::Block { range, except } => {
                    blocks.add(id, *range, except);
                    continue;
                }
                Peer::Domain(_) => continue,
                Peer::Nodes(selector) => (&mut self.nodes, selector, selector.items()),
                Peer::Pods(both) => {
                    let index = match &both.namespaces {
                        Namespaces::Named(name) => {
                            self.named_namespaces.entry(name.as_str().into()).or_default()
                        }
                        Namespaces::Matching(namespaces) => {
                            self.selected_namespaces.entry(namespaces, PodSelectors::default)
                        }
                    };
                    (index, &both.pods, both.items())
                }
            };
            meter.work(WORK_PER_ITEM * (1 + items))?;
            let place = *index.entry(selector, || {
                self.listers.push(Vec::new());
                self.listers.len() - 1
            });
            self.listers[place].push((id, rule.action == Action::Deny));
        }
        Ok(())
    }

    /// The namespaces whose pods some rule may tell from the addresses around them.
    pub fn candidate_namespaces<'a>(&'a self, facts: &'a Facts) -> Vec<&'a str> {
        if self.needs_ports_of_all || !self.selected_namespaces.is_empty() {
            facts.pods.by_namespace.keys().map(|name| &**name).collect()
        } else {
            self.named_namespaces.keys().map(|name| &**name).collect()
        }
    }

    pub fn selects_nodes(&self) -> bool {
        !self.nodes.is_empty()
    }

    /// `None` if no rule can tell the namespace's pods from the addresses around them.
    pub fn applicable(
        &self,
        namespace: &str,
        facts: &Facts,
        meter: &mut Meter,
    ) -> Result<Option<Applicable<'_>>, Exceeded> {
        let named = self.named_namespaces.get(namespace);
        let mut found: Vec<_> = named.map(|pods| (pods, false)).into_iter().collect();
        if let Some(labels) = facts.namespaces.get(namespace) {
            self.selected_namespaces.find(labels, meter, |pods| found.push((pods, false)))?;
        } else {
            let all = self.selected_namespaces.iter();
            found.extend(all.map(|(namespaces, pods)| (pods, !namespaces.is_empty())));
            meter.work(found.len())?;
        }
        Ok((self.needs_ports_of_all || !found.is_empty()).then_some(found))
    }

    /// `pod` is the one that has the address, with what [`Self::applicable`] gave for its namespace.
    pub fn matches<'a>(
        &self,
        address: IpAddr,
        pod: Option<(&'a Pod, &Applicable<'_>)>,
        facts: &Facts,
        meter: &mut Meter,
    ) -> Result<Matches<'a>, Exceeded> {
        let (mut selectors, mut ports) = (Vec::new(), Vec::new());
        if let Some((pod, applicable)) = pod {
            for &(index, only_denies) in applicable {
                index.find(&pod.labels, meter, |&place| selectors.push((place, only_denies)))?;
            }
            ports.extend(pod.ports.iter().filter(|port| self.port_names.contains_key(&port.name)));
        }
        if self.selects_nodes()
            && let Some(node) = facts.node_at(address)
        {
            self.nodes.find(&node.labels, meter, |&place| selectors.push((place, false)))?;
        }
        meter.work(4 + selectors.len() + ports.len())?;
        selectors.sort_unstable();
        let range = self.ranges.around(address);
        let is_range = range.is_some_and(|place| self.ranges.0[place].addresses == address.into());
        Ok(Matches { range, is_range, selectors, ports })
    }

    /// The signature of an address, or `None` if that of the range around it will do.
    pub fn signature(
        &self,
        matches: &Matches<'_>,
        meter: &mut Meter,
    ) -> Result<Option<Signature>, Exceeded> {
        let of_range = matches.range.map_or(&[][..], |place| &self.ranges.0[place].peers);
        let mut peers = of_range.to_vec();
        for &(place, only_denies) in &matches.selectors {
            meter.work(self.listers[place].len())?;
            let counting = self.listers[place].iter().filter(|(_, denies)| *denies || !only_denies);
            peers.extend(counting.map(|(peer, _)| peer));
        }
        peers.sort_unstable();
        peers.dedup();
        meter.work(peers.len() * (1 + matches.ports.len()))?;
        let is_named = |port: &&NamedPort| {
            let naming = &self.port_names[&port.name];
            naming.contains(&None) || peers.iter().any(|&peer| naming.contains(&Some(peer)))
        };
        let ports: Vec<_> = matches.ports.iter().copied().filter(is_named).cloned().collect();
        let is_own = matches.is_range || peers.len() > of_range.len() || !ports.is_empty();
        Ok(is_own.then_some(Signature { peers, ports }))
    }

    /// The rules that can give a class other verdicts than the general ones, in ascending order.
    pub fn positions(&self, class: &Signature) -> Vec<Position> {
        let listing = class.peers.iter().flat_map(|&peer| &self.positions[peer as usize]);
        let naming = if class.ports.is_empty() { &[][..] } else { &self.general_with_names };
        let mut positions: Vec<_> = listing.chain(naming).copied().collect();
        positions.sort_unstable();
        positions
    }
}
