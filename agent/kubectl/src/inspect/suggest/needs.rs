//! What each workload of a namespace needs, by the connections that were seen.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use podlane_abi::{Addr, Addr6, Address, DNS_PORT};
use podlane_messages::record::{Party, Record};
use podlane_policy::{Direction, DomainName};

use super::{
    inventory::{Inventory, KnownPod},
    selectors::Workload,
};

/// A connection, without what differs between two of the same kind.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Seen {
    /// As the API writes it.
    protocol: String,
    client: Party,
    called: Party,
    backend: Option<Party>,
}

impl Seen {
    pub fn of(record: Record) -> Self {
        Self {
            protocol: record.protocol.to_uppercase(),
            client: Party { port: 0, ..record.source },
            called: record.destination,
            backend: record.backend,
        }
    }

    /// The server that it has reached, and every other backend of the Service that it has called.
    fn servers(&self, inventory: &Inventory) -> Vec<Party> {
        let backends =
            inventory.backends((self.called.address, self.called.port, self.protocol.clone()));
        let reached = self.backend.as_ref().or(backends.is_none().then_some(&self.called));
        let others =
            backends.into_iter().flatten().map(|(address, port)| Party::new(address, port, None));
        reached.cloned().into_iter().chain(others).collect()
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Pods(Workload),
    Address(IpAddr),
    Host(DomainName),
}

/// Each is a protocol and a number.
pub type Ports = BTreeSet<(String, u16)>;

#[derive(Default)]
pub struct Needs {
    pub namespace: String,
    pub by_workload: BTreeMap<Workload, BTreeMap<Direction, BTreeMap<Peer, Ports>>>,
    /// The node-local and the VPC's resolvers that some pod has asked, and that every pod may ask.
    pub resolvers: BTreeSet<IpAddr>,
    /// What was seen, and no policy allows.
    pub left_out: BTreeSet<String>,
}

/// A domain name never opens these, since the instance's credentials are among them.
fn is_instance_service(address: IpAddr) -> bool {
    Addr::of(address).is_some_and(Addr::is_instance_service)
        || Addr6::of(address).is_some_and(Addr6::is_instance_service)
}

/// A pod can ask for any text, and one that a rule would read as a wildcard must not become a rule.
fn hosts_of(server: &Party) -> Vec<Peer> {
    let all =
        server.host.iter().chain(&server.other_hosts).filter_map(|it| DomainName::parse(it).ok());
    all.filter(|name| !name.is_wildcard() && !is_instance_service(server.address))
        .map(Peer::Host)
        .collect()
}

impl Needs {
    pub fn of(namespace: &str, seen: &BTreeSet<Seen>, inventory: &Inventory) -> Self {
        let mut needs = Self { namespace: namespace.into(), ..Self::default() };
        let ends = |it: &Seen| (it.client.address, it.called.address, it.called.port);
        let named: BTreeSet<_> =
            seen.iter().filter(|it| !hosts_of(&it.called).is_empty()).map(ends).collect();
        for connection in seen {
            let is_outside = connection.backend.as_ref().is_some_and(|it| it.workload.is_none());
            if let Some(service) = connection
                .called
                .name
                .as_ref()
                .filter(|it| is_outside && inventory.unread_services.contains(*it))
            {
                needs.left_out.insert(format!("the Service {service}, as far as it has further backends than those that were reached"));
            }
            // The client's look-up may have been just before the watch. Its next one covers this connection too.
            if connection.called.host.is_some() || !named.contains(&ends(connection)) {
                for server in connection.servers(inventory) {
                    needs.add(connection, &server, inventory);
                }
            }
        }
        needs
    }

    fn add(&mut self, connection: &Seen, server: &Party, inventory: &Inventory) {
        let Seen { protocol, client, called, .. } = connection;
        let [from, to] =
            [client, server].map(|party| inventory.pod(party.name.as_deref(), party.address));
        for (direction, subject, (peer, peer_pod)) in
            [(Direction::Egress, from, (server, to)), (Direction::Ingress, to, (client, from))]
        {
            let Some(KnownPod { workload, node }) =
                subject.filter(|it| it.workload.namespace == self.namespace)
            else {
                continue;
            };
            // Isolation does not stand between a pod and its own node. A Service may lead to any other next time.
            let is_own_node = peer.name.as_deref() == Some("node")
                || inventory.nodes.get(&peer.address).is_some_and(|it| Some(it) == node.as_ref());
            if is_own_node && (direction == Direction::Ingress || server.address == called.address)
            {
                continue;
            }
            if !["TCP", "UDP", "SCTP"].contains(&protocol.as_str()) {
                self.left_out.insert(format!("{protocol}, which a policy cannot name"));
                continue;
            }
            let is_lookup = direction == Direction::Egress && server.port == DNS_PORT;
            let peers = match peer_pod {
                Some(pod) if is_lookup && is_cluster_dns(&pod.workload, inventory) => continue,
                Some(pod) => vec![Peer::Pods(pod.workload.clone())],
                None if is_lookup && is_instance_service(peer.address) => {
                    self.resolvers.insert(peer.address);
                    continue;
                }
                None => self.outside_peers(peer),
            };
            let rules =
                self.by_workload.entry(workload.clone()).or_default().entry(direction).or_default();
            for peer in peers {
                rules.entry(peer).or_default().insert((protocol.clone(), server.port));
            }
        }
    }

    fn outside_peers(&mut self, party: &Party) -> Vec<Peer> {
        // Its address will be another pod's.
        if party.hidden {
            self.left_out.insert(format!(
                "{}, a pod of another namespace that did not accept the connection",
                party.address
            ));
            return Vec::new();
        }
        if let Some(name) = party.name.as_ref().filter(|name| name.contains('/')) {
            self.left_out.insert(format!("{name}, which had gone before its labels could be read"));
            return Vec::new();
        }
        Some(hosts_of(party))
            .filter(|hosts| !hosts.is_empty())
            .unwrap_or(vec![Peer::Address(party.address)])
    }
}

fn is_cluster_dns(workload: &Workload, inventory: &Inventory) -> bool {
    let has = |(key, value)| workload.labels.get(key) == Some(value);
    workload.namespace == "kube-system"
        && inventory.cluster_dns.as_ref().is_some_and(|all| all.iter().all(has))
}
