//! A naive reading of the APIs' specifications. It works on the JSON, one connection at a time, and
//! shares no code with the product.

use std::net::IpAddr;

use ipnet::IpNet;
use podlane_policy::Kind;
use serde_json::Value;

use super::world::{OTHER_NODE, Pod, World, Written};
use crate::node::NODE;

#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub client: IpAddr,
    pub server: IpAddr,
    /// As the API writes it.
    pub protocol: &'static str,
    pub port: u16,
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn selects(selector: &Value, labels: &Value) -> bool {
    let mut equalities = selector["matchLabels"].as_object().into_iter().flatten();
    equalities.all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).iter().all(|expression| {
            let value = &labels[expression["key"].as_str().unwrap()];
            match expression["operator"].as_str().unwrap() {
                "In" => items(&expression["values"]).contains(value),
                "NotIn" => !items(&expression["values"]).contains(value),
                "Exists" => !value.is_null(),
                _ => value.is_null(),
            }
        })
}

fn contains(range: &Value, address: IpAddr) -> bool {
    range.as_str().unwrap().parse::<IpNet>().unwrap().contains(&address)
}

/// Which rules of a pod on another node count on the node under test.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RemoteRules {
    /// The connection is direct.
    All,
    /// The node translates it.
    ClusterWide,
    /// It is direct, and open already.
    None,
}

/// One end's view of a connection.
struct Question<'a> {
    world: &'a World,
    connection: Connection,
    subject: &'a Pod,
    peer: IpAddr,
    /// The names of the list of rules, of a rule's peers, and of the policy type.
    fields: [&'static str; 3],
}

impl World {
    fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.pods.iter().rfind(|pod| pod.address == address)
    }

    fn enforced(&self) -> impl Iterator<Item = &Written> {
        self.policies.iter().filter(|policy| !self.audited.contains(&policy.name))
    }

    /// The verdict of the node under test.
    pub fn allows(&self, connection: Connection, remote_rules: RemoteRules) -> bool {
        let Connection { client, server, .. } = connection;
        let ends = [
            (client, server, ["egress", "to", "Egress"]),
            (server, client, ["ingress", "from", "Ingress"]),
        ];
        let has_local_end = |end| self.pod_at(end).is_some_and(Pod::is_local);
        ends.into_iter().all(|(subject, peer, fields)| {
            let Some(subject) = self.pod_at(subject) else { return true };
            let question = Question { world: self, connection, subject, peer, fields };
            if subject.is_local() {
                return question.answer(peer != NODE);
            }
            let is_judged = subject.is_published
                && remote_rules != RemoteRules::None
                && (subject.address == client || has_local_end(client));
            !is_judged || question.answer(remote_rules == RemoteRules::All)
        })
    }
}

impl Question<'_> {
    /// Unless `isolation_denies`, only a cluster-wide rule can.
    fn answer(&self, isolation_denies: bool) -> bool {
        let selecting: Vec<_> = self
            .world
            .enforced()
            .filter(|policy| {
                policy.kind.is_namespaced() && policy.namespace == self.subject.namespace
            })
            .filter(|policy| selects(&policy.spec["podSelector"], &self.subject.labels))
            .collect();
        let isolating: Vec<_> =
            selecting.iter().filter(|policy| self.has_type(&policy.spec)).collect();
        let by_network_policy = (!isolating.is_empty()).then(|| {
            let mut rules = isolating.iter().flat_map(|policy| items(&policy.spec[self.fields[0]]));
            rules.any(|rule| self.matches_rule(rule)) || !isolation_denies
        });
        let by_default = !self.world.is_strict || !selecting.is_empty() || !isolation_denies;
        self.ask_tier("Admin")
            .or(by_network_policy)
            .or(self.ask_tier("Baseline"))
            .unwrap_or(by_default)
    }

    fn has_type(&self, spec: &Value) -> bool {
        match items(&spec["policyTypes"]) {
            [] => self.fields[0] == "ingress" || !items(&spec["egress"]).is_empty(),
            types => types.iter().any(|listed| listed == self.fields[2]),
        }
    }

    fn matches_rule(&self, rule: &Value) -> bool {
        let (peers, ports) = (items(&rule[self.fields[1]]), items(&rule["ports"]));
        (peers.is_empty() || peers.iter().any(|peer| self.is_peer(peer)))
            && (ports.is_empty() || ports.iter().any(|port| self.is_port(port)))
    }

    /// Only the client's own node knows its look-ups, and it lets no name lead to a pod.
    fn is_found_by(&self, patterns: &Value) -> bool {
        let matches = |name: &str| {
            items(patterns).iter().map(|pattern| pattern.as_str().unwrap()).any(|pattern| {
                pattern.strip_prefix('*').map_or(pattern == name, |parent| name.ends_with(parent))
            })
        };
        let mut lookups = self.world.lookups.iter();
        self.world.pod_at(self.peer).is_none()
            && lookups.any(|&(pod, name, address)| {
                (pod, address) == (self.subject.address, self.peer) && matches(name)
            })
    }

    fn is_peer(&self, peer: &Value) -> bool {
        if let Some(patterns) = peer.get("domainNames") {
            return self.is_found_by(patterns);
        }
        if let block @ Value::Object(_) = &peer["ipBlock"] {
            let is_excepted =
                items(&block["except"]).iter().any(|range| contains(range, self.peer));
            return contains(&block["cidr"], self.peer) && !is_excepted;
        }
        self.world.pod_at(self.peer).is_some_and(|pod| {
            let is_in_namespace = match &peer["namespaceSelector"] {
                Value::Null => pod.namespace == self.subject.namespace,
                selector => selects(selector, &self.world.namespaces[&pod.namespace]),
            };
            is_in_namespace && selects(&peer["podSelector"], &pod.labels)
        })
    }

    fn is_port(&self, port: &Value) -> bool {
        port["protocol"].as_str().unwrap_or("TCP") == self.connection.protocol
            && match &port["port"] {
                Value::Null => true,
                name @ Value::String(_) => self.is_named(name),
                first => self.is_between(first, port.get("endPort").unwrap_or(first)),
            }
    }

    fn is_between(&self, first: &Value, last: &Value) -> bool {
        (first.as_u64()..=last.as_u64()).contains(&Some(self.connection.port.into()))
    }

    fn is_named(&self, name: &Value) -> bool {
        let mut ports =
            self.world.pod_at(self.connection.server).into_iter().flat_map(|pod| &pod.ports);
        ports.any(|port| {
            port["name"] == *name
                && port["protocol"] == self.connection.protocol
                && port["containerPort"] == self.connection.port
        })
    }

    /// The policies of one tier have different priorities, or are all EKS's.
    fn ask_tier(&self, tier: &str) -> Option<bool> {
        let applies = |policy: &&Written| {
            policy.spec["tier"] == tier && self.is_among(&policy.spec["subject"], self.subject)
        };
        let mut matching = Vec::new();
        for policy in self.world.enforced().filter(applies) {
            for (place, rule) in items(&policy.spec[self.fields[0]]).iter().enumerate() {
                let action = rule["action"].as_str().unwrap();
                let by_action =
                    ["Deny", "Accept", "Pass"].iter().position(|other| *other == action).unwrap();
                let rank =
                    if policy.kind == Kind::EksClusterNetworkPolicy { by_action } else { place };
                matching.extend(self.matches_cluster_rule(rule).then_some((
                    policy.spec["priority"].as_u64(),
                    rank,
                    action,
                )));
            }
        }
        let (.., action) = matching.into_iter().min()?;
        (action != "Pass").then_some(action == "Accept")
    }

    fn is_among(&self, peer: &Value, pod: &Pod) -> bool {
        let namespace = &self.world.namespaces[&pod.namespace];
        match (&peer["namespaces"], &peer["pods"]) {
            (Value::Null, Value::Null) => false,
            (Value::Null, both) => {
                selects(&both["namespaceSelector"], namespace)
                    && selects(&both["podSelector"], &pod.labels)
            }
            (selector, _) => selects(selector, namespace),
        }
    }

    fn matches_cluster_rule(&self, rule: &Value) -> bool {
        let is_peer = |peer: &Value| {
            self.world.pod_at(self.peer).is_some_and(|pod| self.is_among(peer, pod))
                || self.is_found_by(&peer["domainNames"])
                || items(&peer["networks"]).iter().any(|range| contains(range, self.peer))
                || [(OTHER_NODE, &self.world.node), (NODE, &self.world.own_node)].iter().any(
                    |(node, labels)| {
                        self.peer == *node
                            && peer.get("nodes").is_some_and(|nodes| selects(nodes, labels))
                    },
                )
        };
        let ports = rule.get("protocols").or(rule.get("ports"));
        items(&rule[self.fields[1]]).iter().any(is_peer)
            && ports.is_none_or(|ports| items(ports).iter().any(|port| self.is_cluster_port(port)))
    }

    fn is_cluster_port(&self, port: &Value) -> bool {
        let (field, value) = port.as_object().unwrap().iter().next().unwrap();
        let protocol = self.connection.protocol;
        match field.as_str() {
            "destinationNamedPort" | "namedPort" => self.is_named(value),
            "portNumber" => value["protocol"] == protocol && value["port"] == self.connection.port,
            "portRange" => {
                value["protocol"] == protocol && self.is_between(&value["start"], &value["end"])
            }
            _ if field.to_uppercase() != protocol => false,
            _ => match &value["destinationPort"]["range"] {
                Value::Null => value["destinationPort"]["number"] == self.connection.port,
                range => self.is_between(&range["start"], &range["end"]),
            },
        }
    }
}
