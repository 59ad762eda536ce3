//! Reads a NetworkPolicy of `networking.k8s.io/v1`.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    labels::Selector,
    policy::{Action, Namespaces, Peer, PodSelector, Ports, Rule, Spec, Tier},
    read::{self, protocol_number},
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Head {
    pod_selector: Selector,
    policy_types: Vec<String>,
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

/// Returns the policy, and whether all its rules could be read.
pub fn read(namespace: &str, written: &Value) -> Result<(Spec, Result<(), String>), String> {
    let Head { pod_selector, policy_types } = read::part(written)?;
    let has_type = |name: &str, by_default: bool| {
        let is_listed = policy_types.iter().any(|listed| listed == name);
        (is_listed || (policy_types.is_empty() && by_default)).then(Vec::new)
    };
    let mut spec = Spec {
        tier: Tier::NetworkPolicy,
        priority: 0,
        subject: PodSelector {
            namespaces: Namespaces::Named(namespace.into()),
            pods: pod_selector,
        },
        ingress: has_type("Ingress", true),
        egress: has_type("Egress", read::has_rules(written, "egress")),
    };
    let outcome = read::fill_rules(&mut spec, written, |rule| self::rule(namespace, rule));
    Ok((spec, outcome))
}

fn rule(namespace: &str, written: &Value) -> Result<Rule, String> {
    let WrittenRule { from, ports } = read::part(written)?;
    let (has_peers, has_ports) = (!from.is_empty(), !ports.is_empty());
    let peers = from.into_iter().filter_map(|written| peer(namespace, written).transpose());
    Ok(Rule {
        name: None,
        action: Action::Accept,
        peers: has_peers.then_some(peers.collect::<Result<_, _>>()?),
        ports: has_ports.then(|| ports.into_iter().filter_map(port).collect()),
    })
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
