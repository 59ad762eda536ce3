//! Following a packet from node to node, on what each node has said of it.

use std::{collections::BTreeMap, net::IpAddr};

use podlane_messages::predictions::{End, GroupRule, Packet, Passage, SecurityGroup, Step};
use serde::Serialize;

use super::groups::{self, Admission, Peer};
use crate::inspect::{directory::Directory, encryption::Encryption};

/// A Service's backend can be another node's port, but a longer chain than this is a loop.
const MAX_NODES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum JourneyEnd {
    Refused,
    Dropped,
    /// A node on the way gave no answer, or the VPC's routes cannot be read.
    Unknown,
    /// It is sent to a host outside the cluster.
    Leaves,
    Arrives,
}

#[derive(Clone, Serialize)]
pub struct Outcome {
    pub verdict: JourneyEnd,
    /// As it is at the end of its way, which is how its server sees it.
    pub packet: Packet,
    pub steps: Vec<Place>,
}

#[derive(Clone, Serialize)]
pub struct Place {
    pub on: String,
    #[serde(flatten)]
    pub step: Step,
}

/// What the nodes have said so far.
#[derive(Default)]
pub struct Knowledge {
    pub passages: BTreeMap<(String, Packet), Vec<Passage>>,
    /// The nodes of addresses that the directory may lack.
    pub nodes: BTreeMap<IpAddr, String>,
    pub groups: BTreeMap<String, Vec<SecurityGroup>>,
    pub groups_error: Option<String>,
    pub encryption: Encryption,
    /// Why a node has not answered.
    pub silent: BTreeMap<String, String>,
}

pub struct Walk<'a> {
    pub knowledge: &'a Knowledge,
    pub directory: &'a Directory,
    /// What the nodes have yet to be asked. The outcomes are complete only if this stays empty.
    pub wanted: Vec<(String, Packet)>,
}

impl Outcome {
    pub fn start(packet: Packet) -> Self {
        Self { verdict: JourneyEnd::Unknown, packet, steps: Vec::new() }
    }

    pub fn works(&self) -> bool {
        self.verdict >= JourneyEnd::Leaves
    }

    fn note(&mut self, on: &str, step: Step) {
        self.steps.push(Place { on: on.to_owned(), step });
    }

    fn ending(self, verdict: JourneyEnd) -> Vec<Self> {
        vec![Self { verdict, ..self }]
    }
}

impl Walk<'_> {
    /// `sender` is the ENI that the packet has left another node by, and `hops` counts those nodes.
    pub fn visit(
        &mut self,
        node: &str,
        mut so_far: Outcome,
        sender: Option<&str>,
        hops: usize,
    ) -> Vec<Outcome> {
        let (knowledge, key) = (self.knowledge, (node.to_owned(), so_far.packet));
        if let Some(cause) = knowledge.silent.get(node) {
            so_far.note(node, Step::new("Agent", format!("It gave no answer: {cause}")));
            return so_far.ending(JourneyEnd::Unknown);
        }
        if hops == MAX_NODES {
            so_far.note(node, Step::new("Path", "The packet goes round in a loop"));
            return so_far.ending(JourneyEnd::Dropped);
        }
        let Some(passages) = knowledge.passages.get(&key) else {
            self.wanted.push(key);
            return Vec::new();
        };
        let receiver = passages.first().and_then(|passage| passage.entered_by.as_deref());
        if !self.cross_vpc(&mut so_far, sender, receiver) {
            return so_far.ending(JourneyEnd::Dropped);
        }
        passages.iter().flat_map(|it| self.pass(node, it, so_far.clone(), hops)).collect()
    }

    fn pass(
        &mut self,
        node: &str,
        passage: &Passage,
        mut so_far: Outcome,
        hops: usize,
    ) -> Vec<Outcome> {
        passage.steps.iter().for_each(|step| so_far.note(node, step.clone()));
        let (packet, enis, verdict) = match &passage.end {
            End::Refused => return so_far.ending(JourneyEnd::Refused),
            End::Unknown => return so_far.ending(JourneyEnd::Unknown),
            End::Dropped => return so_far.ending(JourneyEnd::Dropped),
            End::Delivered { packet, hairpin_enis } => {
                let enis = hairpin_enis.as_ref().map_or([None; 2], |it| it.each_ref().map(Some));
                (packet, enis, JourneyEnd::Arrives)
            }
            End::Leaves { packet, eni } => (packet, [eni.as_ref(), None], JourneyEnd::Leaves),
        };
        so_far.packet = *packet;
        let [sender, receiver] = enis.map(|eni| eni.map(String::as_str));
        let (server, knowledge) = (packet.destination.ip(), self.knowledge);
        match self.directory.node_of(server).or(knowledge.nodes.get(&server).map(String::as_str)) {
            Some(next) if verdict == JourneyEnd::Leaves => {
                if sender.is_some() {
                    so_far.note(
                        "VPC",
                        Step::new("Encryption", knowledge.encryption.describe_hop([node, next])),
                    );
                }
                self.visit(next, so_far, sender, hops + 1)
            }
            _ if self.cross_vpc(&mut so_far, sender, receiver) => so_far.ending(verdict),
            _ => so_far.ending(JourneyEnd::Dropped),
        }
    }

    /// Notes what the security groups of the two ENIs say. Returns false if they stop the packet.
    fn cross_vpc(
        &self,
        so_far: &mut Outcome,
        sender: Option<&str>,
        receiver: Option<&str>,
    ) -> bool {
        let packet = so_far.packet;
        let groups_of = |eni: Option<&str>| self.knowledge.groups.get(eni?).map(Vec::as_slice);
        let mut check =
            |eni, way, rules: fn(&SecurityGroup) -> &[GroupRule], (address, other): (IpAddr, _)| {
                let Some(name) = eni else { return true };
                let peer = Peer { address, groups: groups_of(other) };
                let (text, passes) = match groups_of(eni) {
                    None => {
                        let cause =
                            self.knowledge.groups_error.as_deref().unwrap_or("EC2 omits it");
                        (format!("Those of {name} were not checked: {cause}"), true)
                    }
                    Some(own) => describe(&groups::judge(own, rules, packet, peer), own, name, way),
                };
                so_far.note("VPC", Step::new("Security groups", text));
                passes
            };
        check(sender, "out of", |it| &it.egress, (packet.destination.ip(), receiver))
            && check(receiver, "into", |it| &it.ingress, (packet.source, sender))
    }
}

fn describe(
    admission: &Admission<'_>,
    groups: &[SecurityGroup],
    eni: &str,
    way: &str,
) -> (String, bool) {
    let all = groups.iter().map(|group| group.id.as_str()).collect::<Vec<_>>().join(", ");
    match admission {
        Admission::By(group) => (format!("{group} lets it {way} {eni}"), true),
        Admission::Perhaps => {
            (format!("{all} may let it {way} {eni}, by a prefix list or another group"), true)
        }
        Admission::No => (format!("No rule of {all} lets it {way} {eni}"), false),
    }
}
