//! Random clusters that keep changing, judged by the programs and by the specification.

use std::net::IpAddr;

use fastrand::Rng;
use podlane_abi::{Frontend, protocol};
use podlane_policy::Kind as PolicyKind;
use podlane_tests::packet::*;
use serde_json::{Value, json};

use super::Guarded;
use super::specification::{Connection, RemoteRules};
use super::world::{OTHER_NODE, Pod, World, Written};
use crate::node::{A, B, FROM_A, INTERNET, NODE, REMOTE, ip, range};

const NAMESPACES: [&str; 2] = ["x", "y"];
pub const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];
pub const PORTS: [u16; 6] = [1, 79, 80, 81, 4096, 65_535];
pub const PODS: [IpAddr; 5] = [A, B, REMOTE, ip(10, 0, 9, 10), ip(10, 0, 130, 4)];
/// Each lies in the one before it. The last has host bits.
const RANGES: [&str; 5] = ["0.0.0.0/0", "10.0.0.0/16", "10.0.0.0/17", "10.0.9.0/24", "10.0.9.9/31"];

const PATTERNS: [&str; 5] = ["a.one.test", "b.one.test", "*.one.test", "one.test", "*.test"];
/// A name can lead anywhere, and an address can have several names.
const LOOKUPS: [(IpAddr, &str, IpAddr); 7] = [
    (A, "a.one.test", INTERNET),
    (A, "two.test", INTERNET),
    (A, "b.one.test", OTHER_NODE),
    (A, "a.one.test", B),
    (B, "one.test", INTERNET),
    (B, "two.test", PODS[2]),
    (B, "c.b.one.test", OTHER_NODE),
];

pub struct Maker {
    pub random: Rng,
    /// It keeps to what network-config-analyzer knows.
    pub is_for_analyzer: bool,
}

impl Maker {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn some(
        &mut self,
        counts: std::ops::Range<usize>,
        mut make: impl FnMut(&mut Self) -> Value,
    ) -> Vec<Value> {
        (0..self.random.usize(counts)).map(|_| make(self)).collect()
    }

    fn labels(&mut self) -> Value {
        let keys: Vec<_> =
            ["app", "tier"].into_iter().filter(|_| self.random.u8(..4) > 0).collect();
        keys.into_iter()
            .map(|key| (key.to_owned(), Value::from(self.pick(&["one", "two"]))))
            .collect()
    }

    fn selector(&mut self) -> Value {
        let (key, value) = (self.pick(&["app", "tier"]), self.pick(&["one", "two"]));
        let listing = json!({"key": key, "operator": self.pick(&["In", "NotIn"]), "values": [value, "three"]});
        match self.random.u8(..6) {
            0 | 1 => json!({}),
            2 => json!({"matchLabels": {key: value}}),
            3 => json!({"matchExpressions": [listing]}),
            4 if !self.is_for_analyzer => {
                json!({"matchExpressions": [{"key": key, "operator": self.pick(&["Exists", "DoesNotExist"])}]})
            }
            _ => {
                json!({"matchLabels": {"app": self.pick(&["one", "two"])}, "matchExpressions": [listing]})
            }
        }
    }

    fn pod(&mut self, name: String, address: IpAddr) -> Pod {
        let port = |maker: &mut Self, name| json!({"name": name, "protocol": maker.pick(&PROTOCOLS[..2]), "containerPort": maker.pick(&PORTS)});
        let ports = ["web", "dns"].map(|name| port(self, name))[self.random.usize(..2)..].to_vec();
        Pod {
            name,
            namespace: self.pick(&NAMESPACES).into(),
            address,
            labels: self.labels(),
            ports,
            is_published: self.is_for_analyzer || self.random.u8(..6) > 0,
        }
    }

    fn port_range(&mut self) -> (u16, u16) {
        let (one, other) = (self.pick(&PORTS), self.pick(&PORTS));
        (one.min(other), one.max(other))
    }

    fn peer(&mut self) -> Value {
        match self.random.u8(..if self.is_for_analyzer { 3 } else { 5 }) {
            0 => json!({"podSelector": self.selector()}),
            1 => json!({"namespaceSelector": self.selector()}),
            2 => json!({"namespaceSelector": self.selector(), "podSelector": self.selector()}),
            3 if self.random.u8(..4) == 0 => {
                let other_family = crate::FAMILY.pick("::/0", "0.0.0.0/0").to_owned();
                let ranges = [other_family, range("10.0.0.12/32"), range("10.0.9.9/32")];
                json!({"ipBlock": {"cidr": self.random.choice(ranges)}})
            }
            _ => {
                let place = self.random.usize(..RANGES.len());
                let except: Vec<_> = RANGES[place + 1..]
                    .iter()
                    .filter(|_| self.random.u8(..3) == 0)
                    .map(|hole| range(hole))
                    .collect();
                json!({"ipBlock": {"cidr": range(RANGES[place]), "except": except}})
            }
        }
    }

    fn port(&mut self) -> Value {
        let (protocol, (first, last)) = (self.pick(&PROTOCOLS), self.port_range());
        match self.random.u8(..5) {
            0 => json!({"port": first}),
            1 => json!({"protocol": protocol}),
            2 => json!({"protocol": protocol, "port": first, "endPort": last}),
            _ => {
                json!({"protocol": self.pick(&PROTOCOLS[..2]), "port": self.pick(&["web", "dns"])})
            }
        }
    }

    fn network_policy(&mut self) -> Value {
        let mut spec = json!({"podSelector": self.selector()});
        for (rules, peers) in [("ingress", "from"), ("egress", "to")] {
            let rule = |maker: &mut Self| json!({peers: maker.some(0..3, Self::peer), "ports": maker.some(0..3, Self::port)});
            spec[rules] = self.some(0..3, rule).into();
        }
        let types = self.pick::<&[&str]>(&[&[], &["Ingress"], &["Egress"], &["Ingress", "Egress"]]);
        spec["policyTypes"] = json!(types);
        if self.is_for_analyzer {
            // It refuses a policy that has rules of a type which it does not list.
            spec["policyTypes"] = json!(if types.is_empty() { &["Ingress"] } else { types });
            for (field, name) in [("ingress", "Ingress"), ("egress", "Egress")] {
                if !spec["policyTypes"].to_string().contains(name) {
                    spec.as_object_mut().unwrap().remove(field);
                }
            }
        }
        spec
    }

    fn pods_of_cluster(&mut self) -> Value {
        if self.random.bool() {
            json!({"namespaces": self.selector()})
        } else {
            json!({"pods": {"namespaceSelector": self.selector(), "podSelector": self.selector()}})
        }
    }

    fn cluster_port(&mut self, is_eks: bool) -> Value {
        let (protocol, (start, end)) = (self.pick(&PROTOCOLS), self.port_range());
        match (is_eks, self.random.u8(..3)) {
            (true, 0) => json!({"namedPort": "web"}),
            (true, 1) => json!({"portNumber": {"protocol": protocol, "port": start}}),
            (true, _) => json!({"portRange": {"protocol": protocol, "start": start, "end": end}}),
            (false, 0) => json!({"destinationNamedPort": "web"}),
            (false, 1) => json!({protocol.to_lowercase(): {"destinationPort": {"number": start}}}),
            (false, _) => {
                json!({protocol.to_lowercase(): {"destinationPort": {"range": {"start": start, "end": end}}}})
            }
        }
    }

    fn cluster_policy(&mut self, is_eks: bool, priority: usize) -> Value {
        let mut spec = json!({"tier": self.pick(&["Admin", "Baseline"]), "priority": priority, "subject": self.pods_of_cluster()});
        for (rules, peers) in [("ingress", "from"), ("egress", "to")] {
            let peer = |maker: &mut Self| match maker.random.u8(..4) {
                0 if peers == "to" => json!({"networks": [range(maker.pick(&RANGES))]}),
                1 if peers == "to" && !is_eks => json!({"nodes": maker.selector()}),
                _ => maker.pods_of_cluster(),
            };
            let rule = |maker: &mut Self| {
                let mut rule = json!({"action": maker.pick(&["Accept", "Deny", "Pass"]), peers: maker.some(1..3, peer)});
                if maker.random.bool() {
                    rule[if is_eks { "ports" } else { "protocols" }] =
                        maker.some(1..3, |maker| maker.cluster_port(is_eks)).into();
                }
                rule
            };
            spec[rules] = self.some(0..4, rule).into();
        }
        spec
    }

    /// Gives some of the egress rules that accept a further peer with domain names.
    fn add_names(&mut self, policy: &mut Written) {
        for rule in policy.spec["egress"].as_array_mut().into_iter().flatten() {
            if rule.get("action").is_none_or(|action| action == "Accept") && self.random.u8(..4) > 0
            {
                let names = self.some(1..3, |maker| maker.pick(&PATTERNS).into());
                rule["to"].as_array_mut().unwrap().push(json!({"domainNames": names}));
            }
        }
        if policy.kind == PolicyKind::NetworkPolicy {
            policy.kind = PolicyKind::ApplicationNetworkPolicy;
        }
    }

    /// The API leaves ties open, so only EKS's policies share a priority, and only with each other.
    fn policy(&mut self, place: usize) -> Written {
        let (kind, spec) = match self.random.u8(..if self.is_for_analyzer { 1 } else { 5 }) {
            3 => (PolicyKind::ClusterNetworkPolicy, self.cluster_policy(false, 11 - 2 * place)),
            4 => {
                (PolicyKind::EksClusterNetworkPolicy, self.cluster_policy(true, 4 + place / 3 * 4))
            }
            _ => (PolicyKind::NetworkPolicy, self.network_policy()),
        };
        Written { kind, namespace: self.pick(&NAMESPACES).into(), name: format!("p{place}"), spec }
    }

    pub fn world(&mut self) -> World {
        World {
            namespaces: NAMESPACES.map(|name| (name.to_owned(), self.labels())).into(),
            pods: PODS
                .iter()
                .zip(0..)
                .map(|(&address, number)| self.pod(format!("pod{number}"), address))
                .collect(),
            node: self.labels(),
            own_node: self.labels(),
            policies: (0..self.random.usize(2..6)).map(|place| self.policy(place)).collect(),
            is_strict: !self.is_for_analyzer && self.random.u8(..8) == 0,
            ..World::default()
        }
    }

    fn change(&mut self, world: &mut World) {
        let replaceable = world.policies.iter().filter(|it| it.name.starts_with('p')).count();
        let (pod, policy) =
            (self.random.usize(..world.pods.len()), self.random.usize(..replaceable));
        match self.random.u8(..7) {
            0 => world.policies[policy] = self.policy(policy),
            1 => drop(world.namespaces.insert(self.pick(&NAMESPACES).into(), self.labels())),
            2 => (world.node, world.own_node) = (self.labels(), self.labels()),
            // A pod elsewhere may get the address of one that is still listed.
            3 => {
                let (name, address) =
                    (format!("later{}", self.random.u32(..)), self.pick(&PODS[2..]));
                world.pods.push(self.pod(name, address));
            }
            4 if !world.pods[pod].is_local() => drop(world.pods.remove(pod)),
            _ => world.pods[pod].labels = self.labels(),
        }
    }

    /// One of its ends is on the node under test.
    fn connection(&mut self) -> Connection {
        let (local, sibling) = self.pick(&[(A, B), (B, A)]);
        let other = self.pick(&[sibling, PODS[2], PODS[3], PODS[4], OTHER_NODE, INTERNET]);
        let (client, server) = self.pick(&[(local, other), (other, local)]);
        let server = if client == local && self.random.u8(..6) == 0 { NODE } else { server };
        // SNAT cannot translate SCTP.
        let protocol = self.pick(if other == INTERNET {
            &["TCP", "UDP"]
        } else {
            &["TCP", "TCP", "UDP", "SCTP", "ICMP"]
        });
        Connection { client, server, protocol, port: self.pick(&PORTS) }
    }

    /// It is for a port of the node under test, and the server is the backend.
    fn translated_connection(&mut self) -> Connection {
        let client = self.pick(&[A, PODS[2], PODS[3], PODS[4]]);
        let backends = [B, PODS[2], PODS[3], PODS[4], OTHER_NODE, INTERNET];
        let others: Vec<_> = backends.into_iter().filter(|&it| it != client).collect();
        let server = self.pick(&others);
        let (protocol, port) = (self.pick(&PROTOCOLS[..2]), self.pick(&PORTS));
        Connection { client, server, protocol, port }
    }

    /// It has more cluster-wide policies than most.
    fn administered_world(&mut self) -> World {
        let mut world = self.world();
        for number in 0..2 {
            let (name, spec) = (format!("extra{number}"), self.cluster_policy(false, 20 + number));
            let kind = PolicyKind::ClusterNetworkPolicy;
            world.policies.push(Written { kind, namespace: String::new(), name, spec });
        }
        world
    }
}

pub fn first_packet(
    Connection { client, server, protocol, port }: Connection,
    source_port: u16,
) -> Packet {
    let (from, to) = ((client, source_port), (server, port));
    match protocol {
        "TCP" => syn(from, to),
        "UDP" => udp(from, to),
        "SCTP" => packet(from, to, Kind::Other(protocol::SCTP)),
        _ => ping(from, server),
    }
}

/// The same connections are tried after every change, so some are new and some are open.
#[test]
fn the_programs_agree_with_the_specification_while_the_cluster_changes() {
    let mut verdicts = [0; 2];
    for seed in 0..120 {
        let mut maker = Maker { random: Rng::with_seed(seed), is_for_analyzer: false };
        let mut world = maker.world();
        let mut guarded = Guarded::new(&world);
        let mut connections: Vec<_> =
            (20_000..20_024).map(|port| (maker.connection(), port, RemoteRules::All)).collect();
        for step in 0..6 {
            for &mut (connection, port, ref mut remote_rules) in &mut connections {
                let is_allowed = world.allows(connection, *remote_rules);
                // Every packet of the other protocols here could open a connection.
                if is_allowed && ["UDP", "ICMP"].contains(&connection.protocol) {
                    *remote_rules = RemoteRules::None;
                }
                let found = guarded.lets_pass(&first_packet(connection, port));
                assert_eq!(
                    found, is_allowed,
                    "seed {seed}, step {step}: {connection:?} in {world:?}"
                );
                verdicts[usize::from(is_allowed)] += 1;
            }
            maker.change(&mut world);
            guarded.follow(&world);
        }
    }
    assert!(verdicts.iter().all(|&count| count > 3000), "the verdicts are one-sided: {verdicts:?}");
}

#[test]
fn domain_names_have_their_rules_places_and_audited_policies_only_report() {
    let (mut by_name, mut reported) = (0, 0);
    for seed in 0..150 {
        let mut maker = Maker { random: Rng::with_seed(seed), is_for_analyzer: false };
        let mut world = World { lookups: LOOKUPS.into(), ..maker.administered_world() };
        world.policies.iter_mut().for_each(|policy| maker.add_names(policy));
        let mut guarded = Guarded::observed();
        for (client, name, address) in LOOKUPS {
            guarded.look_up(client, name, &[address]);
        }
        let mut ports = 20_000..;
        for step in 0..3 {
            guarded.follow(&world);
            for port in ports.by_ref().take(16) {
                let (client, _, server) = maker.pick(&LOOKUPS);
                let to_host = Connection {
                    client,
                    server,
                    protocol: maker.pick(&PROTOCOLS[..2]),
                    port: maker.pick(&PORTS),
                };
                let connection = if port % 4 == 0 { maker.connection() } else { to_host };
                let is_allowed = world.allows(connection, RemoteRules::All);
                let all_enforced = World { audited: [].into(), ..world.clone() };
                let is_reported = is_allowed && !all_enforced.allows(connection, RemoteRules::None);
                guarded.node.clear("DENIALS");
                let found = (
                    guarded.lets_pass(&first_packet(connection, port)),
                    !guarded.audited().is_empty(),
                );
                assert_eq!(
                    found,
                    (is_allowed, is_reported),
                    "seed {seed}, step {step}: {connection:?} in {world:?}"
                );
                let unasked = World { lookups: Vec::new(), ..world.clone() };
                by_name += u32::from(is_allowed && !unasked.allows(connection, RemoteRules::All));
                reported += u32::from(is_reported);
            }
            let names = world.policies.iter().map(|policy| policy.name.clone());
            world.audited = names.filter(|_| maker.random.u8(..3) == 0).collect();
        }
    }
    assert!(
        by_name > 200 && reported > 200,
        "{by_name} were allowed by a name, {reported} audited"
    );
}

#[test]
fn translated_connections_agree_with_the_specification_whoever_translates_them() {
    let mut verdicts = [0; 2];
    for seed in 0..60 {
        let mut maker = Maker { random: Rng::with_seed(seed), is_for_analyzer: false };
        let mut world = maker.administered_world();
        let mut guarded = Guarded::new(&world);
        let mut ports = 20_000..;
        for step in 0..6 {
            for port in ports.by_ref().take(12) {
                let connection = maker.translated_connection();
                let direct = first_packet(connection, port);
                let called = direct.to((NODE, port));
                let found = if maker.random.bool() {
                    let frontend = Frontend { flags: Frontend::EXTERNAL, ..Frontend::default() };
                    guarded.node.serve(called.dst, &[direct.dst], frontend);
                    guarded.lets_in(&called)
                } else if connection.client == A {
                    // On its way into the stack it is still a connection to the node.
                    guarded.lets_out(
                        super::exit(connection.server),
                        &direct.from((NODE, port)),
                        FROM_A.1,
                    )
                } else {
                    let keeps_client = connection.server == B && maker.random.bool();
                    let source = if keeps_client { direct.src } else { (NODE, port) };
                    guarded.lets_through(&called, &direct.from(source))
                };
                let is_allowed = world.allows(connection, RemoteRules::ClusterWide);
                assert_eq!(
                    found, is_allowed,
                    "seed {seed}, step {step}: {connection:?} in {world:?}"
                );
                verdicts[usize::from(is_allowed)] += 1;
            }
            maker.change(&mut world);
            guarded.follow(&world);
        }
    }
    assert!(verdicts.iter().all(|&count| count > 500), "the verdicts are one-sided: {verdicts:?}");
}

/// Some changes come with a restart of the agent.
#[test]
fn while_the_maps_are_written_a_verdict_that_stays_the_same_never_wavers() {
    for seed in 0..40 {
        let mut maker = Maker { random: Rng::with_seed(seed), is_for_analyzer: false };
        let mut world = maker.administered_world();
        let mut guarded = Guarded::new(&world);
        let connections: Vec<_> =
            (0..12).map(|_| Connection { protocol: "TCP", ..maker.connection() }).collect();
        for step in 0..4 {
            let before = world.clone();
            maker.change(&mut world);
            if step == 2 {
                guarded.restart();
            }
            // Either end's rules may change first, so each must keep its verdict.
            let verdicts = |world: &World, it| {
                [RemoteRules::All, RemoteRules::None].map(|rules| world.allows(it, rules))
            };
            let steady = connections.iter().zip(20_000..).filter_map(|(&connection, port)| {
                let (old, new) = (verdicts(&before, connection), verdicts(&world, connection));
                let is_between_locals =
                    [connection.client, connection.server].iter().all(|end| [A, B].contains(end));
                (old == new && new[1] && !is_between_locals)
                    .then(|| (first_packet(connection, port), new[0]))
            });
            let steady: Vec<_> = steady.collect();
            let mut turns = steady.iter().cycle();
            guarded.follow_in_steps(&world, |guarded| {
                for (packet, is_allowed) in turns.by_ref().take(2) {
                    let found = guarded.lets_in(packet);
                    assert_eq!(found, *is_allowed, "seed {seed}, step {step}: {packet:?}");
                }
            });
        }
    }
}
