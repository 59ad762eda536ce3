//! Reads a NetworkPolicy of `networking.k8s.io/v1`, or EKS's ApplicationNetworkPolicy, which adds
//! domain names to it.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    policy::{Action, Namespaces, Peer, PodSelector, Ports, Rule, Spec, Tier},
    read::{self, protocol_number},
    selector::Selector,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Head {
    pod_selector: Selector,
    policy_types: Vec<PolicyType>,
}

#[derive(PartialEq, Deserialize)]
enum PolicyType {
    Ingress,
    Egress,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WrittenRule {
    #[serde(alias = "to")]
    from: Vec<WrittenPeer>,
    ports: Vec<WrittenPort>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WrittenPeer {
    pod_selector: Option<Selector>,
    namespace_selector: Option<Selector>,
    ip_block: Option<IpBlock>,
    domain_names: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct IpBlock {
    cidr: String,
    #[serde(default)]
    except: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WrittenPort {
    protocol: Option<String>,
    port: Option<NumberOrName>,
    end_port: Option<u16>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum NumberOrName {
    Number(u16),
    Name(String),
}

/// A policy that does not say which pods it is for isolates all of its namespace.
pub fn read(namespace: &str, written: &Value, flaws: &mut Vec<String>) -> Spec {
    let subject = |pods| PodSelector { namespaces: Namespaces::Named(namespace.into()), pods };
    let spec = |subject, ingress, egress| Spec {
        tier: Tier::NetworkPolicy,
        priority: 0,
        subject,
        ingress,
        egress,
    };
    let head = read::part(written).and_then(|Head { pod_selector, policy_types }| {
        Ok((read::subject(subject(pod_selector))?, policy_types))
    });
    let (selected, types) = match head {
        Ok(head) => head,
        Err(cause) => {
            flaws.push(format!(
                "every pod of its namespace is isolated in both directions, because there is no telling which it selects: {cause}"
            ));
            return spec(subject(Selector::default()), Some(Vec::new()), Some(Vec::new()));
        }
    };
    let has_type = |wanted, by_default: bool| {
        (types.contains(&wanted) || (types.is_empty() && by_default)).then(Vec::new)
    };
    let egress = has_type(PolicyType::Egress, read::has_rules(written, "egress"));
    let mut spec = spec(selected, has_type(PolicyType::Ingress, true), egress);
    // A policy of this tier isolates by being there, so no rule need stand in for refused ones.
    read::fill_rules(&mut spec, written, &[], flaws, |written, flaws| {
        rule(namespace, written, flaws)
    });
    spec
}

fn rule(namespace: &str, written: &Value, flaws: &mut Vec<String>) -> Result<Rule, String> {
    let WrittenRule { from, ports } = read::part(written)?;
    let (has_peers, has_ports) = (!from.is_empty(), !ports.is_empty());
    let mut peers = Vec::new();
    for written in from {
        match &written.domain_names {
            None => peers.extend(peer(namespace, written)?),
            Some(_) if written.has_other_kind() => {
                flaws.push(
                    "a peer has domain names beside another kind, so it matches nothing".into(),
                );
            }
            Some(names) => peers.extend(read::domain_names(names, flaws)),
        }
    }
    Ok(Rule {
        name: None,
        action: Action::Accept,
        peers: has_peers.then_some(peers),
        ports: has_ports.then(|| ports.into_iter().filter_map(port).collect()),
        is_implied: false,
    })
}

impl WrittenPeer {
    fn has_other_kind(&self) -> bool {
        self.pod_selector.is_some() || self.namespace_selector.is_some() || self.ip_block.is_some()
    }
}

/// `None` for a peer that nothing can match.
fn peer(namespace: &str, written: WrittenPeer) -> Result<Option<Peer>, String> {
    if let Some(IpBlock { cidr, except }) = written.ip_block {
        let except = except.iter().map(|text| read::range(text));
        let except = except.collect::<Result<_, _>>()?;
        return Ok(Some(Peer::Block { range: read::range(&cidr)?, except }));
    }
    let namespaces = match (written.namespace_selector, &written.pod_selector) {
        (Some(selector), _) => Namespaces::Matching(selector),
        (None, Some(_)) => Namespaces::Named(namespace.into()),
        (None, None) => return Ok(None),
    };
    Ok(Some(Peer::Pods(PodSelector { namespaces, pods: written.pod_selector.unwrap_or_default() })))
}

fn port(written: WrittenPort) -> Option<Ports> {
    let protocol = protocol_number(written.protocol.as_deref())?;
    Some(match written.port {
        None => Ports::Range { protocol, numbers: 0..=u16::MAX },
        Some(NumberOrName::Number(first)) => {
            Ports::Range { protocol, numbers: first..=written.end_port.unwrap_or(first) }
        }
        Some(NumberOrName::Name(name)) => Ports::Named { protocol: Some(protocol), name },
    })
}
