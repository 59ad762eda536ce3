//! Reads a ClusterNetworkPolicy, in upstream's API or in EKS's. They differ in how they list ports.

use podlane_abi::protocol;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    labels::Selector,
    policy::{Action, Namespaces, Peer, PodSelector, Ports, Rule, Spec, Tier},
    read::{self, protocol_number},
};

#[derive(Deserialize)]
struct Head {
    tier: Tier,
    priority: u32,
    subject: WrittenPeer,
}

#[derive(Deserialize)]
struct WrittenRule {
    name: Option<String>,
    action: Action,
    #[serde(alias = "to")]
    from: Vec<WrittenPeer>,
    #[serde(default, alias = "ports")]
    protocols: Vec<WrittenPorts>,
}

/// Exactly one field is set. If none is, the peer is of a kind that podlane does not know.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WrittenPeer {
    namespaces: Option<Selector>,
    pods: Option<Pods>,
    nodes: Option<Selector>,
    networks: Option<Vec<String>>,
    domain_names: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Pods {
    namespace_selector: Selector,
    pod_selector: Selector,
}

/// Likewise. The first four are upstream's, and the others EKS's.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WrittenPorts {
    tcp: Option<Transport>,
    udp: Option<Transport>,
    sctp: Option<Transport>,
    #[serde(alias = "namedPort")]
    destination_named_port: Option<String>,
    port_number: Option<EksPorts>,
    port_range: Option<EksPorts>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Transport {
    destination_port: Option<Port>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Port {
    Number(u16),
    Range { start: u16, end: u16 },
}

#[derive(Deserialize)]
struct EksPorts {
    protocol: Option<String>,
    #[serde(alias = "port")]
    start: u16,
    end: Option<u16>,
}

/// Returns the policy, and whether all its rules could be read.
pub fn read(
    written: &Value,
    flaws: &mut Vec<String>,
) -> Result<(Spec, Result<(), String>), String> {
    let Head { tier, priority, subject } = read::part(written)?;
    let mut spec = Spec {
        tier,
        priority,
        subject: subject.pods().ok_or("its subject is neither namespaces nor pods")?,
        ingress: read::has_rules(written, "ingress").then(Vec::new),
        egress: read::has_rules(written, "egress").then(Vec::new),
    };
    let outcome = read::fill_rules(&mut spec, written, |rule| self::rule(rule, flaws));
    Ok((spec, outcome))
}

/// The API says how a rule fails closed: what is unknown is not accepted, and a rule that would deny
/// or pass it denies everything.
fn rule(written: &Value, flaws: &mut Vec<String>) -> Result<Rule, String> {
    let WrittenRule { name, action, from, protocols } = read::part(written)?;
    let (mut peers, mut unknown) = (Vec::new(), None);
    for peer in &from {
        if let Some(networks) = &peer.networks {
            for text in networks {
                peers.push(Peer::Block { range: read::range(text)?, except: vec![] });
            }
        } else if let Some(known) =
            peer.pods().map(Peer::Pods).or(peer.nodes.clone().map(Peer::Nodes))
        {
            peers.push(known);
        } else if peer.domain_names.is_some() {
            unknown = Some("domain names");
        } else {
            unknown = Some("peers of an unknown kind");
        }
    }
    let ports: Vec<_> = protocols.iter().filter_map(WrittenPorts::ports).collect();
    if ports.len() < protocols.len() {
        unknown = Some("ports of an unknown kind");
    }
    if let Some(what) = unknown {
        let rule = name.as_ref().map_or("a rule".to_owned(), |name| format!("the rule {name:?}"));
        let instead =
            if action == Action::Accept { "does not accept them" } else { "denies everything" };
        flaws.push(format!("{rule} has {what}, which podlane cannot enforce, so it {instead}"));
        if action != Action::Accept {
            return Ok(Rule { name, ..Rule::DENY_ALL });
        }
    }
    Ok(Rule { name, action, peers: Some(peers), ports: (!protocols.is_empty()).then_some(ports) })
}

impl WrittenPeer {
    fn pods(&self) -> Option<PodSelector> {
        let (namespaces, pods) = match &self.pods {
            Some(both) => (both.namespace_selector.clone(), both.pod_selector.clone()),
            None => (self.namespaces.clone()?, Selector::default()),
        };
        Some(PodSelector { namespaces: Namespaces::Matching(namespaces), pods })
    }
}

impl WrittenPorts {
    fn ports(&self) -> Option<Ports> {
        if let Some(name) = self.destination_named_port.clone() {
            return Some(Ports::Named { protocol: None, name });
        }
        if let Some(eks) = self.port_number.as_ref().or(self.port_range.as_ref()) {
            let protocol = protocol_number(eks.protocol.as_deref())?;
            return Some(Ports::Range {
                protocol,
                numbers: eks.start..=eks.end.unwrap_or(eks.start),
            });
        }
        let fields =
            [(protocol::TCP, &self.tcp), (protocol::UDP, &self.udp), (protocol::SCTP, &self.sctp)];
        fields.into_iter().find_map(|(protocol, transport)| {
            let numbers = match transport.as_ref()?.destination_port {
                None => 0..=u16::MAX,
                Some(Port::Number(number)) => number..=number,
                Some(Port::Range { start, end }) => start..=end,
            };
            Some(Ports::Range { protocol, numbers })
        })
    }
}
