//! A node whose maps are tables in memory, which are looked up as the programs look theirs up.

use std::{collections::BTreeMap, net::IpAddr};

use podlane_abi::{ANY_CLASS, Note, RuleKey, Ruling, protocol, service, wide::Subject};
use podlane_policy::{
    Compiler, Edit, Identity, Kind, Labels, LocalPod, NamedPort, Pod, Policy, RemotePod,
};
use serde_json::{Value, json};

pub const INTERNET: IpAddr = address(203, 0x71_01);

/// The address `first`.0.0.0, counted on by `number`.
pub const fn address(first: u8, number: u32) -> IpAddr {
    IpAddr::V4(std::net::Ipv4Addr::from_bits((first as u32) << 24 | number))
}

pub fn labels(labels: &Value) -> Labels {
    serde_json::from_value::<BTreeMap<String, String>>(labels.clone()).unwrap().into()
}

pub fn pod(namespace: &str, written: &Value) -> Pod {
    Pod { namespace: namespace.into(), labels: labels(written), ports: Box::default() }
}

pub fn with_port(pod: Pod, name: &str, number: u16) -> Pod {
    Pod { ports: [NamedPort { name: name.into(), protocol: protocol::TCP, number }].into(), ..pod }
}

/// A NetworkPolicy that isolates for egress alone.
pub fn egress(selected: &Value, rules: impl Into<Value>) -> Value {
    json!({"podSelector": {"matchLabels": selected}, "policyTypes": ["Egress"], "egress": rules.into()})
}

/// A ClusterNetworkPolicy of the Admin tier for all pods.
pub fn admin(rules: impl Into<Value>) -> Value {
    json!({"tier": "Admin", "priority": 1, "subject": {"namespaces": {}}, "egress": rules.into()})
}

pub struct Node {
    pub compiler: Compiler,
    pub generation: u32,
    locals: BTreeMap<IpAddr, LocalPod>,
    remotes: u32,
    rules: BTreeMap<(RuleKey, u32), Ruling>,
    peers: BTreeMap<(IpAddr, u32), u32>,
    subjects: BTreeMap<u32, Subject>,
}

fn edit<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

impl Node {
    pub fn new() -> Self {
        let (locals, rules, peers, subjects) = Default::default();
        Self {
            compiler: Compiler::new(0),
            generation: 0,
            locals,
            remotes: 0,
            rules,
            peers,
            subjects,
        }
    }

    pub fn local(&mut self, pod: Pod) -> IpAddr {
        let veth = u32::try_from(self.locals.len() + 1).unwrap();
        self.locals.insert(address(10, veth), LocalPod { pod, veth, last_veth: veth });
        self.compiler.facts.set_local_pods(self.locals.clone());
        address(10, veth)
    }

    /// The pod's name is its address.
    pub fn remote(&mut self, pod: Pod) -> IpAddr {
        self.remotes += 1;
        let own = address(11, self.remotes);
        let pod = RemotePod { pod, addresses: [own].into(), created: 0, is_published: true };
        self.compiler.facts.set_remote_pod(own.to_string().into(), Some(pod));
        own
    }

    pub fn namespace(&mut self, name: &str, written: &Value) {
        self.compiler.facts.set_namespace(name.into(), Some(labels(written)));
    }

    /// A NetworkPolicy if `name` is `namespace/name`, and otherwise a ClusterNetworkPolicy.
    pub fn policy(&mut self, name: &str, spec: &Value) {
        let kind =
            if name.contains('/') { Kind::NetworkPolicy } else { Kind::ClusterNetworkPolicy };
        self.policy_of(kind, name, spec);
    }

    pub fn policy_of(&mut self, kind: Kind, key: &str, spec: &Value) {
        let (namespace, name) =
            key.split_once('/').map_or((None, key), |(a, b)| (Some(a.into()), b));
        let identity = Identity { kind, namespace, name: name.into(), uid: String::new() };
        self.compiler.facts.set_policy(kind, key.into(), Some(Policy::read(identity, spec, None)));
    }

    pub fn delete(&mut self, name: &str) {
        self.compiler.facts.set_policy(Kind::NetworkPolicy, name.into(), None);
    }

    /// Keeps the verdicts for the node's own pods, and returns how many edits those took.
    pub fn update(&mut self) -> usize {
        let mut update = self.compiler.update();
        update.edits.retain(|edit| match edit {
            Edit::Rule((key, _), _) => {
                key.generation == update.generation && key.set < Note::FIRST_SET
            }
            Edit::Peer((key, _), _) => key.group == update.generation,
            Edit::Subject(..) => true,
        });
        if std::mem::replace(&mut self.generation, update.generation) != update.generation {
            (self.rules, self.peers, self.subjects) = Default::default();
        }
        for &change in &update.edits {
            match change {
                Edit::Rule(key, ruling) => edit(&mut self.rules, key, ruling),
                Edit::Peer((key, bits), class) => {
                    edit(&mut self.peers, (key.address, bits - 32), class);
                }
                Edit::Subject((_, key), subject) => edit(&mut self.subjects, key.veth, subject),
            }
        }
        update.edits.len()
    }

    pub fn wait_a_minute(&mut self) {
        for _ in 0..61 {
            self.compiler.collect();
            self.update();
        }
    }

    pub fn entries(&mut self) -> usize {
        self.update();
        self.rules.len() + self.peers.len()
    }

    /// Each refused policy, as `namespace/name`, with the message.
    pub fn refusals(&mut self) -> Vec<(String, String)> {
        self.update();
        let name = |policy: Identity| policy.to_string().split_once(' ').unwrap().1.to_owned();
        self.compiler.refusals().into_iter().map(|(policy, cause)| (name(policy), cause)).collect()
    }

    pub fn subject(&mut self, local: IpAddr) -> Subject {
        self.update();
        self.subjects[&self.locals[&local].veth]
    }

    pub fn lets_out(&mut self, local: IpAddr, server: IpAddr, port: u16) -> bool {
        self.allows(local, |subject| subject.egress, server, port)
    }

    pub fn lets_in(&mut self, client: IpAddr, local: IpAddr, port: u16) -> bool {
        self.allows(local, |subject| subject.ingress, client, port)
    }

    fn allows(&mut self, local: IpAddr, set: fn(&Subject) -> u32, peer: IpAddr, port: u16) -> bool {
        self.update();
        let (generation, set) =
            (self.generation, self.subjects.get(&self.locals[&local].veth).map_or(0, set));
        let class = (0..=32).rev().find_map(|length| {
            let network = ipnet::IpNet::new(peer, length).unwrap().network();
            self.peers.get(&(network, length.into())).copied()
        });
        let find = |class| {
            (0..=24).find_map(|open_bits| {
                let service =
                    (service(protocol::TCP, port) >> open_bits << open_bits).to_be_bytes();
                self.rules
                    .get(&(RuleKey { generation, set, class, service }, RuleKey::BITS - open_bits))
            })
        };
        set == 0 || class.and_then(find).or(find(ANY_CLASS)) == Some(&Ruling::ALLOW)
    }
}
