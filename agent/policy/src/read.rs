//! Reads a policy of any kind. What cannot be read, or is too large, fails closed.

use std::sync::Arc;

use ipnet::IpNet;
use podlane_abi::protocol;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    addresses::parse_range,
    budget::{ITEMS_PER_POLICY, MAX_ITEMS, text_items},
    cluster_policy, network_policy,
    policy::{Identity, Peer, PodSelector, Policy, Ports, Rule, Spec},
};

/// A flaw can quote the policy, so it is cut to what an Event can hold.
const MAX_FLAW_BYTES: usize = 900;

/// A protocol by the API's name for it, which is TCP if there is none.
pub fn protocol_number(name: Option<&str>) -> Option<u8> {
    match name {
        None | Some("TCP") => Some(protocol::TCP),
        Some("UDP") => Some(protocol::UDP),
        Some("SCTP") => Some(protocol::SCTP),
        Some(_) => None,
    }
}

pub fn range(text: &str) -> Result<IpNet, String> {
    parse_range(text).ok_or_else(|| format!("{text:?} is not a range of addresses"))
}

/// Reads a part of a policy that must be an object.
pub fn part<'a, T: Deserialize<'a>>(value: &'a Value) -> Result<T, String> {
    if !value.is_object() {
        return Err("an object is missing or malformed".into());
    }
    T::deserialize(value).map_err(|error| error.to_string())
}

impl Policy {
    /// Reads the `spec` of an object, which is `Value::Null` if the object could not be parsed.
    pub fn read(identity: Identity, spec: &Value) -> Self {
        let mut flaws = Vec::new();
        let spec = if identity.kind.is_namespaced() {
            let namespace = identity.namespace.as_deref().unwrap_or_default();
            network_policy::read(namespace, spec, &mut flaws)
        } else {
            cluster_policy::read(spec, &mut flaws)
        };
        flaws.dedup();
        let mut flaw = flaws.join("; ");
        flaw.truncate(flaw.floor_char_boundary(MAX_FLAW_BYTES));
        flaw.shrink_to_fit();
        let items = ITEMS_PER_POLICY + spec.subject.items() + count_items(&spec);
        Self { identity, flaw: (!flaw.is_empty()).then_some(flaw), spec, items }
    }
}

fn count_items(spec: &Spec) -> usize {
    let of_peer = |peer: &Peer| match peer {
        Peer::Pods(selector) => selector.items().max(1),
        Peer::Nodes(selector) => selector.items().max(1),
        Peer::Block { except, .. } => 1 + except.len(),
    };
    let of_ports = |ports: &Ports| match ports {
        Ports::Range { .. } => 1,
        Ports::Named { name, .. } => text_items(name),
    };
    let of_rule = |rule: &Arc<Rule>| {
        let ports = rule.ports.iter().flatten().map(of_ports);
        rule.peers().map(of_peer).chain(ports).sum::<usize>().max(1)
    };
    spec.all_rules().map(of_rule).sum()
}

fn within_limit(items: usize) -> Result<(), String> {
    if items > MAX_ITEMS {
        return Err(format!(
            "it lists {items} peers, exceptions, ports and selector values, and the limit is {MAX_ITEMS}"
        ));
    }
    Ok(())
}

pub fn subject(selector: PodSelector) -> Result<PodSelector, String> {
    within_limit(selector.items()).map(|()| selector)
}

/// Fills in each list of rules that is `Some` from the field of its direction. If one cannot be read,
/// or they are too large, each list becomes `instead`.
pub fn fill_rules(
    spec: &mut Spec,
    written: &Value,
    instead: &[Rule],
    flaws: &mut Vec<String>,
    mut read: impl FnMut(&Value, &mut Vec<String>) -> Result<Rule, String>,
) {
    let mut of_rules = Vec::new();
    let mut fill = || {
        for (rules, field) in [(&mut spec.ingress, "ingress"), (&mut spec.egress, "egress")] {
            let (Some(rules), false) = (rules, written[field].is_null()) else { continue };
            for rule in written[field].as_array().ok_or(format!("{field} is not a list"))? {
                let mut rule = read(rule, &mut of_rules)?;
                rule.peers.iter_mut().for_each(Vec::shrink_to_fit);
                rule.ports.iter_mut().for_each(Vec::shrink_to_fit);
                rules.push(Arc::new(rule));
            }
            rules.shrink_to_fit();
        }
        within_limit(count_items(spec))
    };
    match fill() {
        Ok(()) => flaws.append(&mut of_rules),
        Err(cause) => {
            for rules in [&mut spec.ingress, &mut spec.egress].into_iter().flatten() {
                *rules = instead.iter().cloned().map(Arc::new).collect();
            }
            flaws.push(format!("its rules are refused, and its pods stay isolated: {cause}"));
        }
    }
}

/// What is there and is no list counts as rules that cannot be read.
pub fn has_rules(written: &Value, field: &str) -> bool {
    !written[field].is_null() && written[field].as_array().is_none_or(|rules| !rules.is_empty())
}
