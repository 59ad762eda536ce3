//! A small world in which each watched kind decides the verdicts on ports of its own.
//!
//! A *gate* is three ports, of which one is open. The world's *phase* says which, for all gates. A
//! change of the phase edits an object of each kind, and so closes one port of each gate and opens the
//! next. A leak therefore names the kind that caused it. The third port, which was open in the phase
//! before, shows whether a node has gone back in time.

use std::net::IpAddr;

use podlane_tests::{Echo, PEER, Result, ZONE_NAME, host_records, ipv4};
use serde_json::{Value, json};

use super::rig::{NODES, Rig, SMALL_NODE, Temporary};
use super::rules::service;
use super::workload::{PORT, Workload, pod_object};
use crate::kinds::{
    APPLICATION_POLICY, CLUSTER_POLICY, EKS_CLUSTER_POLICY, NAMESPACE, NETWORK_POLICY, NODE,
    admin_spec, deny_rule, in_namespace, namespace_named, tcp_and_udp,
};
use crate::probe::Probe;
use crate::site::{labelled, only, with};

const CLUSTER_IP: IpAddr = ipv4(172, 20, 1, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Phase(u16);

impl Phase {
    pub const ALL: [Self; 3] = [Self(0), Self(1), Self(2)];

    pub fn next(self) -> Self {
        Self((self.0 + 1) % 3)
    }

    fn label(self) -> Value {
        json!({"phase": self.0.to_string()})
    }

    fn host_name(self) -> String {
        format!("phase{}.{ZONE_NAME}", self.0)
    }

    fn selector(self) -> Value {
        labelled("phase", &self.0.to_string())
    }
}

/// What decides whether a port is open.
#[derive(Clone, Copy, Debug)]
enum Gate {
    NetworkPolicy = 1,
    ApplicationPolicy,
    ClusterPolicy,
    EksClusterPolicy,
    NamespaceLabel,
    ClientLabel,
    ServerLabel,
    /// The port is the small node's own.
    NodeLabel,
    /// The port is the host `peer`'s, which each phase allows by another name.
    DomainName,
    /// The port is the Service's, and so is the next one. Neither forbids anything.
    Service,
    EndpointSlice,
}

impl Gate {
    const OF_PODS: [Self; 7] = [
        Self::NetworkPolicy,
        Self::ApplicationPolicy,
        Self::ClusterPolicy,
        Self::EksClusterPolicy,
        Self::NamespaceLabel,
        Self::ClientLabel,
        Self::ServerLabel,
    ];

    fn port(self, phase: Phase) -> u16 {
        PORT + 10 * self as u16 + phase.0
    }

    fn ports(self) -> [u16; 3] {
        Phase::ALL.map(|phase| self.port(phase))
    }

    /// A NetworkPolicy's rule that opens one port to these peers.
    fn rule(self, phase: Phase, from: &Value) -> Value {
        json!({"from": [from], "ports": tcp_and_udp([self.port(phase)])})
    }

    fn closed_ports(self, phase: Phase) -> [u16; 2] {
        [self.port(phase.next()), self.port(phase.next().next())]
    }
}

fn clients() -> Value {
    json!({"namespaceSelector": namespace_named("clients")})
}

fn upstream_protocols(ports: &[u16]) -> Value {
    let both = |port| ["tcp", "udp"].map(|it| json!({it: {"destinationPort": {"number": port}}}));
    json!({"protocols": ports.iter().flat_map(both).collect::<Value>()})
}

/// The policies that never change. They make labels decide, and let through what the others deny.
fn fixed_policies() -> Vec<Value> {
    let denied_elsewhere = [Gate::ClusterPolicy.ports(), Gate::EksClusterPolicy.ports()].concat();
    let open = tcp_and_udp(denied_elsewhere.into_iter().chain([PORT]));
    let mut rules = vec![json!({"from": [clients()], "ports": open})];
    let (mut policies, mut fences) = (Vec::new(), Vec::new());
    for phase in Phase::ALL {
        let labelled_clients = with(clients(), &json!({"podSelector": phase.selector()}));
        rules.push(Gate::ClientLabel.rule(phase, &labelled_clients));
        rules.push(
            Gate::NamespaceLabel.rule(phase, &json!({"namespaceSelector": phase.selector()})),
        );
        let spec = json!({"podSelector": phase.selector(), "ingress": [Gate::ServerLabel.rule(phase, &clients())]});
        policies.push(NETWORK_POLICY.with_spec(&format!("servers/phase{}", phase.0), &spec));
        let other = json!({"key": "phase", "operator": "NotIn", "values": [phase.0.to_string()]});
        let fence = deny_rule("egress", &json!({"nodes": {"matchExpressions": [other]}}));
        fences.push(with(fence, &upstream_protocols(&[Gate::NodeLabel.port(phase)])));
    }
    policies.extend([
        NETWORK_POLICY.with_spec("servers/base", &json!({"podSelector": {}, "ingress": rules})),
        CLUSTER_POLICY.with_spec("nodes", &admin_spec("clients", "egress", &fences.into())),
    ]);
    policies
}

fn policy_with_name(phase: Phase) -> Value {
    let to = json!([{"domainNames": [phase.host_name()]}]);
    let by_name = json!({"name": "by-name", "action": "Accept", "to": to});
    let fence = deny_rule("egress", &json!({"networks": [only(PEER)]}));
    let rules = json!([
        with(by_name, &upstream_protocols(&[Gate::DomainName.port(phase)])),
        with(fence, &upstream_protocols(&Gate::DomainName.ports())),
    ]);
    CLUSTER_POLICY.with_spec("names", &admin_spec("clients", "egress", &rules))
}

/// One policy of each kind, and one with a domain name. That one and EKS's cluster-wide one are for egress.
fn changing_policies(phase: Phase) -> [Value; 5] {
    let opening =
        |gate: Gate| json!({"podSelector": {}, "ingress": [gate.rule(phase, &clients())]});
    let upstream = with(
        deny_rule("ingress", &in_namespace("clients")),
        &upstream_protocols(&Gate::ClusterPolicy.closed_ports(phase)),
    );
    let closed = tcp_and_udp(Gate::EksClusterPolicy.closed_ports(phase));
    let ports = closed.as_array().into_iter().flatten().map(|port| json!({"portNumber": port}));
    let eks = deny_rule("egress", &in_namespace("servers"));
    let eks = with(eks, &json!({"ports": ports.collect::<Value>()}));
    [
        NETWORK_POLICY.with_spec("servers/gate", &opening(Gate::NetworkPolicy)),
        APPLICATION_POLICY.with_spec("servers/gate", &opening(Gate::ApplicationPolicy)),
        CLUSTER_POLICY.with_spec("gate", &admin_spec("servers", "ingress", &json!([upstream]))),
        EKS_CLUSTER_POLICY.with_spec("gate", &admin_spec("clients", "egress", &json!([eks]))),
        policy_with_name(phase),
    ]
}

/// The Service also leads to the port that is always open, and to the gate of NetworkPolicy.
fn changing_service(phase: Phase, backend: &Workload<'_>) -> [Value; 2] {
    let mut ports = vec![("steady", PORT, PORT), ("moving", Gate::Service.port(phase), PORT)];
    let judged = ["judged0", "judged1", "judged2"].into_iter().zip(Gate::NetworkPolicy.ports());
    ports.extend(judged.map(|(name, port)| (name, port, port)));
    let sliced = ["sliced0", "sliced1", "sliced2"].into_iter().zip(Gate::EndpointSlice.ports());
    let sliced: Vec<_> = sliced.map(|(name, port)| (name, port, PORT)).collect();
    let [whole, _] = service("servers/gate", backend, &[&ports[..], &sliced].concat());
    ports.push(sliced[usize::from(phase.0)]);
    let [_, slice] = service("servers/gate", backend, &ports);
    [with(whole, &json!({"spec": {"clusterIP": CLUSTER_IP}})), slice]
}

pub struct World<'a> {
    rig: &'a Rig,
    /// A client and a server on each node, which run throughout. The last is the Service's backend.
    pub residents: Vec<Workload<'a>>,
    small_node: IpAddr,
    _servers: Vec<Echo>,
    _objects: Vec<Temporary<'a>>,
}

/// A client and a server for each node, whose ADDs have not run.
pub fn prepare_pods<'a>(rig: &'a Rig, name: &str, phase: Phase) -> Result<Vec<Workload<'a>>> {
    let mut pods = Vec::new();
    for node in NODES {
        let prepare = |role: &str| {
            rig.prepare(pod_object(&format!("{role}s/{name}-{role}-{node}"), node, &phase.label()))
        };
        let mut server = prepare("server")?;
        server.listen(Gate::OF_PODS.into_iter().flat_map(Gate::ports))?;
        let mut client = prepare("client")?;
        client.looks_up = Phase::ALL.map(Phase::host_name).into();
        pods.extend([client, server]);
    }
    Ok(pods)
}

impl<'a> World<'a> {
    pub fn new(rig: &'a Rig, phase: Phase) -> Result<Self> {
        rig.namespaces(["clients", "servers"])?;
        let records = Phase::ALL.map(|it| host_records(&(it.host_name() + "."), 3600, PEER));
        rig.lab.start_peer_resolver(&records.concat())?;
        // A look-up counts only if its pod has a rule with a name by then.
        let policies = fixed_policies().into_iter().chain(changing_policies(phase));
        let mut objects = policies.map(|object| rig.create(object)).collect::<Result<Vec<_>>>()?;
        let mut residents = prepare_pods(rig, "old", phase)?;
        residents.iter_mut().try_for_each(|pod| pod.add().and_then(|()| pod.report_address()))?;
        for object in changing_service(phase, &residents[residents.len() - 1]) {
            objects.push(rig.create(object)?);
        }
        let (small_node, mut servers) = (rig.lab.ip(SMALL_NODE)?, Vec::new());
        for (gate, host, address) in
            [(Gate::NodeLabel, SMALL_NODE, small_node), (Gate::DomainName, "peer", PEER)]
        {
            for port in gate.ports() {
                servers.push(Echo::named(host, &rig.lab.netns(host)?, (address, port))?);
            }
        }
        let world = Self { rig, residents, small_node, _servers: servers, _objects: objects };
        world.change_to(phase).map(|()| world)
    }

    fn backend(&self) -> &Workload<'a> {
        &self.residents[self.residents.len() - 1]
    }

    pub fn change_to(&self, phase: Phase) -> Result<()> {
        let (api, label) = (&self.rig.api, json!({"metadata": {"labels": phase.label()}}));
        let edited =
            changing_policies(phase).into_iter().chain(changing_service(phase, self.backend()));
        edited.into_iter().try_for_each(|object| api.patch(&object, &object))?;
        let labelled = [NAMESPACE.named("clients"), NODE.named(SMALL_NODE)];
        let pods = self.residents.iter().map(|pod| &pod.object);
        labelled.iter().chain(pods).try_for_each(|object| api.patch(object, &label))
    }

    /// Where a client can call a server in a phase. The gates of hosts go with the backend.
    fn gates_of(&self, server: &Workload<'_>, phase: Phase) -> Vec<(Gate, IpAddr, u16)> {
        let mut gates = Gate::OF_PODS.map(|gate| (gate, server.ip())).to_vec();
        if server.ip() == self.backend().ip() {
            gates.extend([
                (Gate::NetworkPolicy, CLUSTER_IP),
                (Gate::NodeLabel, self.small_node),
                (Gate::DomainName, PEER),
            ]);
        }
        gates.into_iter().map(|(gate, address)| (gate, address, gate.port(phase))).collect()
    }

    /// Calls on every policy's port of one phase, for these pairs of a client and a server.
    pub fn probes<'p>(&self, pairs: &[Pair<'p>], phase: Phase, is_allowed: bool) -> Vec<Probe<'p>> {
        let mut probes = Vec::new();
        for (client, server) in pairs {
            for (gate, address, port) in self.gates_of(server, phase) {
                let label = format!("{} to {}, by {gate:?}", client.pod.name, server.pod.name);
                probes
                    .extend(Probe::both(&label, (&client.pod.netns, (address, port), is_allowed)));
            }
        }
        probes
    }

    /// Calls on the ports that are closed in a phase.
    pub fn forbidden<'p>(&self, pairs: &[Pair<'p>], phase: Phase) -> Vec<Probe<'p>> {
        let others = [phase.next(), phase.next().next()];
        others.into_iter().flat_map(|other| self.probes(pairs, other, false)).collect()
    }

    /// The forbidden connections of new pods, among themselves and with the residents.
    pub fn forbidden_with<'p>(&'p self, new: &'p [Workload<'p>], phase: Phase) -> Vec<Probe<'p>> {
        let old = &self.residents;
        self.forbidden(&[pairs(new, old), pairs(new, new), pairs(old, new)].concat(), phase)
    }

    /// Calls that are allowed in every phase.
    pub fn steady_probes<'p>(&self, pairs: &[Pair<'p>]) -> Vec<Probe<'p>> {
        let mut probes = Vec::new();
        for (client, server) in pairs {
            let label = format!("{} to {}, always allowed", client.pod.name, server.pod.name);
            probes.extend(Probe::both(&label, client.calls(server, true)));
            if server.ip() == self.backend().ip() {
                probes.extend(Probe::both(&label, (&client.pod.netns, (CLUSTER_IP, PORT), true)));
            }
        }
        probes
    }

    /// Every verdict, once all nodes have caught up with a phase.
    pub fn settled_probes<'p>(&self, pairs: &[Pair<'p>], present: Phase) -> Vec<Probe<'p>> {
        let mut probes = self.steady_probes(pairs);
        for phase in Phase::ALL {
            probes.extend(self.probes(pairs, phase, phase == present));
            for (client, _) in pairs.iter().filter(|pair| pair.1.ip() == self.backend().ip()) {
                for gate in [Gate::Service, Gate::EndpointSlice] {
                    let call =
                        (&client.pod.netns, (CLUSTER_IP, gate.port(phase)), phase == present);
                    probes.extend(Probe::both(&format!("{}, by {gate:?}", client.pod.name), call));
                }
            }
        }
        probes
    }
}

/// A client and a server.
pub type Pair<'a> = (&'a Workload<'a>, &'a Workload<'a>);

/// Each running client of `from` with each running server of `to`.
pub fn pairs<'a>(from: &'a [Workload<'a>], to: &'a [Workload<'a>]) -> Vec<Pair<'a>> {
    let running = |pods: &'a [Workload<'a>], namespace: &'static str| {
        pods.iter().filter(move |pod| pod.is_running() && pod.pod.namespace == namespace)
    };
    let with_servers = |client| running(to, "servers").map(move |server| (client, server));
    running(from, "clients").flat_map(with_servers).collect()
}
