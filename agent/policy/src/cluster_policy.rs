//! Reads a ClusterNetworkPolicy, in upstream's API or in EKS's. They differ in how they list ports.

use std::sync::Arc;

use podlane_abi::protocol;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    policy::{Action, Namespaces, Peer, PodSelector, Ports, Rule, Spec, Tier},
    read::{self, protocol_number},
    selector::Selector,
};

#[derive(Deserialize)]
struct Rank {
    tier: WrittenTier,
    priority: u32,
}

#[derive(Deserialize)]
enum WrittenTier {
    Admin,
    Baseline,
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

/// A peer has one of these fields, unless it is of an unknown kind.
/// The first four are upstream's, and the others EKS's.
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

/// A policy that does not say which pods it is for applies to all, and one that does not say where it
/// ranks comes first. Either way it only denies: its Accept rules match nothing, and its Pass rules deny.
pub fn read(written: &Value, flaws: &mut Vec<String>) -> Spec {
    let all = Namespaces::Matching(Selector::default());
    let rules = |field| (!written.is_object() || read::has_rules(written, field)).then(Vec::new);
    let mut spec = Spec {
        tier: Tier::Admin,
        priority: 0,
        subject: PodSelector { namespaces: all, pods: Selector::default() },
        ingress: rules("ingress"),
        egress: rules("egress"),
    };
    if !written.is_object() {
        flaws.push("it cannot be read, so it denies every connection of every pod".into());
        let closed = Some(vec![Arc::new(Rule::DENY_ALL)]);
        return Spec { ingress: closed.clone(), egress: closed, ..spec };
    }
    match read::part(written) {
        Ok(Rank { tier: WrittenTier::Admin, priority }) => spec.priority = priority,
        Ok(Rank { tier: WrittenTier::Baseline, priority }) => {
            (spec.tier, spec.priority) = (Tier::Baseline, priority);
        }
        Err(cause) => flaws.push(format!(
            "it comes before all other policies and only denies, because its tier or priority cannot be read: {cause}"
        )),
    }
    match subject(&written["subject"]) {
        Ok(subject) => spec.subject = subject,
        Err(cause) => flaws.push(format!(
            "it applies to every pod and only denies, because its subject cannot be read: {cause}"
        )),
    }
    let only_denies = !flaws.is_empty();
    read::fill_rules(&mut spec, written, &[Rule::DENY_ALL], flaws, |written, flaws| {
        let rule = rule(written, flaws)?;
        Ok(match rule.action {
            Action::Accept if only_denies => Rule { peers: Some(Vec::new()), ..rule },
            Action::Pass if only_denies => Rule { action: Action::Deny, ..rule },
            _ => rule,
        })
    });
    spec
}

fn subject(written: &Value) -> Result<PodSelector, String> {
    let pods = read::part::<WrittenPeer>(written)?.pods();
    read::subject(pods.ok_or("it is neither namespaces nor pods")?)
}

/// The API says how a rule with a peer of an unknown kind fails closed: an Accept rule matches
/// nothing, and a Deny or Pass rule denies everything. Domain names are only for Accept rules, so
/// another rule that has them denies everything too.
fn rule(written: &Value, flaws: &mut Vec<String>) -> Result<Rule, String> {
    let WrittenRule { name, action, from, protocols } = read::part(written)?;
    let (mut peers, mut has_unknown_peer, mut unenforced) = (Vec::new(), false, None);
    for peer in &from {
        if let Some(networks) = &peer.networks {
            for text in networks {
                peers.push(Peer::Block { range: read::range(text)?, except: vec![] });
            }
        } else if let Some(known) =
            peer.pods().map(Peer::Pods).or(peer.nodes.clone().map(Peer::Nodes))
        {
            peers.push(known);
        } else if let Some(names) = &peer.domain_names {
            if action == Action::Accept {
                peers.extend(read::domain_names(names, flaws));
            } else {
                unenforced = Some(("domain names without the action Accept", ""));
            }
        } else {
            has_unknown_peer = true;
        }
    }
    let ports: Vec<_> = protocols.iter().filter_map(WrittenPorts::ports).collect();
    if ports.len() < protocols.len() {
        unenforced = Some(("ports of an unknown kind", "does not accept them"));
    }
    if has_unknown_peer {
        unenforced = Some(("peers of an unknown kind", "matches nothing"));
        peers.clear();
    }
    if let Some((what, if_accepting)) = unenforced {
        let rule = name.as_ref().map_or("a rule".to_owned(), |name| format!("the rule {name:?}"));
        let instead = if action == Action::Accept { if_accepting } else { "denies everything" };
        flaws.push(format!("{rule} has {what}, which podlane cannot enforce, so it {instead}"));
        if action != Action::Accept {
            return Ok(Rule { name, ..Rule::DENY_ALL });
        }
    }
    let ports = (!protocols.is_empty()).then_some(ports);
    Ok(Rule { name, action, peers: Some(peers), ports, is_implied: false })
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
