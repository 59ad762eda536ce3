//! Writes a namespace's needs as policies.
//!
//! Each workload has one policy, with all that it needs in the directions that it isolates. The default-deny comes
//! last. So enforcing them one after another, in this order, denies nothing on the way.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ipnet::IpNet;
use podlane_abi::DNS_PORT;
use podlane_messages::output::plain;
use podlane_policy::{Direction, Kind, MODE_ANNOTATION};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    inventory::Inventory,
    needs::{Needs, Peer, Ports},
    selectors::{Labels, Workload},
};

/// It keeps an applied suggestion from replacing a policy that somebody has written.
const PREFIX: &str = "suggested";

pub struct Suggestion {
    pub notes: Vec<String>,
    pub policies: Vec<Manifest>,
}

// These are structs so that their fields come in the order in which people write them.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    api_version: String,
    kind: &'static str,
    metadata: Metadata,
    spec: Spec,
}

#[derive(Serialize)]
struct Metadata {
    name: String,
    namespace: String,
    annotations: Value,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    pod_selector: Value,
    policy_types: Vec<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ingress: Vec<Rule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    egress: Vec<Rule>,
}

#[derive(Serialize)]
struct Rule {
    /// It has the one key `from` or `to`.
    #[serde(flatten)]
    peers: BTreeMap<&'static str, Vec<Value>>,
    ports: Vec<Value>,
}

impl Rule {
    fn new(direction: Direction, peers: Vec<Value>, ports: &Ports) -> Self {
        let field = if direction == Direction::Ingress { "from" } else { "to" };
        let ports =
            ports.iter().map(|(protocol, port)| json!({"protocol": protocol, "port": port}));
        Self { peers: [(field, peers)].into(), ports: ports.collect() }
    }
}

fn selecting(labels: &Labels) -> Value {
    if labels.is_empty() { json!({}) } else { json!({"matchLabels": labels}) }
}

fn in_namespace(name: &str) -> Value {
    json!({"matchLabels": {"kubernetes.io/metadata.name": name}})
}

fn block(range: &IpNet) -> Value {
    json!({"ipBlock": {"cidr": range}})
}

struct Writer<'a> {
    needs: &'a Needs,
    inventory: &'a Inventory,
    workloads: BTreeSet<&'a Workload>,
    names: BTreeSet<String>,
    notes: BTreeSet<String>,
}

impl Suggestion {
    pub fn of(needs: &Needs, inventory: &Inventory, seconds: u64) -> Self {
        let workloads = inventory.pods.values().map(|pod| &pod.workload).collect();
        let (names, notes) = ([format!("{PREFIX}-default-deny")].into(), BTreeSet::new());
        let mut writer = Writer { needs, inventory, workloads, names, notes };
        let mut policies: Vec<_> =
            needs.by_workload.keys().map(|workload| writer.policy_of(workload)).collect();
        let spec = Spec {
            pod_selector: json!({}),
            policy_types: vec!["Ingress", "Egress"],
            egress: Vec::from_iter(writer.dns_rule()),
            ..Spec::default()
        };
        policies.push(writer.manifest(Kind::NetworkPolicy, format!("{PREFIX}-default-deny"), spec));
        let mut notes = vec![
            format!(
                "Watched the namespace {} for {seconds} s. What it did not do in that time is not allowed.",
                needs.namespace
            ),
            format!(
                "These policies are only audited until you remove their annotation {MODE_ANNOTATION}."
            ),
        ];
        notes.extend(writer.notes);
        notes.extend(needs.left_out.iter().map(|what| format!("Seen, and not allowed: {what}.")));
        Self { notes: notes.iter().map(|note| plain(note)).collect(), policies }
    }

    pub fn to_yaml(&self) -> Result<String> {
        let notes: Vec<_> = self.notes.iter().map(|note| format!("# {note}\n")).collect();
        let documents =
            self.policies.iter().map(serde_saphyr::to_string).collect::<Result<Vec<_>, _>>()?;
        Ok(notes.concat() + &documents.join("---\n"))
    }
}

impl Writer<'_> {
    fn manifest(&self, kind: Kind, name: String, spec: Spec) -> Manifest {
        let (namespace, annotations) =
            (self.needs.namespace.clone(), json!({MODE_ANNOTATION: "audit"}));
        let api_version = format!("{}/{}", kind.group(), kind.version());
        Manifest {
            api_version,
            kind: kind.name(),
            metadata: Metadata { name, namespace, annotations },
            spec,
        }
    }

    fn policy_of(&mut self, workload: &Workload) -> Manifest {
        let (labels, own) = (self.selector(workload), &self.needs.by_workload[workload]);
        let mut spec = Spec { pod_selector: selecting(&labels), ..Spec::default() };
        if let Some(peers) = own.get(&Direction::Ingress) {
            spec.policy_types.push("Ingress");
            spec.ingress = self.rules(Direction::Ingress, peers);
        }
        if let Some(peers) = own.get(&Direction::Egress) {
            spec.policy_types.push("Egress");
            spec.egress = self.rules(Direction::Egress, peers);
            spec.egress.extend(self.dns_rule());
        }
        let has_hosts =
            own.values().flat_map(BTreeMap::keys).any(|peer| matches!(peer, Peer::Host(_)));
        if has_hosts {
            let note = "Domain names take the kind ApplicationNetworkPolicy. If the cluster lacks it, set \
                        applicationNetworkPolicy.enabled in podlane's chart.";
            self.notes.insert(note.into());
        }
        let kind = if has_hosts { Kind::ApplicationNetworkPolicy } else { Kind::NetworkPolicy };
        let name = self.free_name(&labels);
        self.manifest(kind, name, spec)
    }

    fn free_name(&mut self, labels: &Labels) -> String {
        let words =
            labels.values().flat_map(|value| value.split(|c: char| !c.is_ascii_alphanumeric()));
        let words: Vec<_> =
            [PREFIX].into_iter().chain(words.filter(|word| !word.is_empty()).take(3)).collect();
        let plain = words.join("-").to_lowercase();
        let mut names = [plain.clone()]
            .into_iter()
            .chain((2..=u32::MAX).map(|number| format!("{plain}-{number}")));
        names.find(|name| self.names.insert(name.clone())).unwrap_or(plain)
    }

    fn selector(&mut self, workload: &Workload) -> Labels {
        // The other pods of another namespace are not known, so no label can be spared there.
        let (labels, is_exact) = if workload.namespace == self.needs.namespace {
            workload.selector(self.workloads.iter().copied())
        } else {
            (workload.labels.clone(), !workload.labels.is_empty())
        };
        if !is_exact {
            let (namespace, all) = (&workload.namespace, json!(workload.labels));
            self.notes.insert(format!(
                "The pods of {namespace} with the labels {all} have none of their own, so their rules also cover other pods."
            ));
        }
        labels
    }

    /// Peers that need the same ports share a rule.
    fn rules(&mut self, direction: Direction, peers: &BTreeMap<Peer, Ports>) -> Vec<Rule> {
        let mut by_ports = BTreeMap::<_, (Vec<_>, Vec<_>, Vec<_>)>::new();
        for (peer, ports) in peers {
            let (pods, ranges, hosts) = by_ports.entry(ports).or_default();
            match peer {
                Peer::Pods(workload) => {
                    let mut peer = json!({"podSelector": selecting(&self.selector(workload))});
                    if workload.namespace != self.needs.namespace {
                        peer["namespaceSelector"] = in_namespace(&workload.namespace);
                    }
                    pods.push(peer);
                }
                Peer::Address(address) => ranges.push(IpNet::from(*address)),
                Peer::Host(name) => hosts.push(name.to_string()),
            }
        }
        let mut rules = Vec::new();
        for (ports, (mut peers, ranges, hosts)) in by_ports {
            peers.extend(IpNet::aggregate(&ranges).iter().map(block));
            let by_name = (!hosts.is_empty()).then(|| vec![json!({"domainNames": hosts})]);
            let lists = Some(peers).filter(|peers| !peers.is_empty()).into_iter().chain(by_name);
            rules.extend(lists.map(|peers| Rule::new(direction, peers, ports)));
        }
        rules
    }

    fn dns_rule(&self) -> Option<Rule> {
        let cluster_dns = self.inventory.cluster_dns.iter();
        let pods = cluster_dns.map(|it| json!({"namespaceSelector": in_namespace("kube-system"), "podSelector": selecting(it)}));
        let peers: Vec<_> =
            pods.chain(self.needs.resolvers.iter().map(|&it| block(&it.into()))).collect();
        let ports = ["TCP", "UDP"].map(|protocol| (protocol.to_owned(), DNS_PORT)).into();
        (!peers.is_empty()).then(|| Rule::new(Direction::Egress, peers, &ports))
    }
}
