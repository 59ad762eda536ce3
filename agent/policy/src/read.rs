//! Reads and measures the parts that all kinds of policy have.

use std::sync::Arc;

use ipnet::IpNet;
use podlane_abi::protocol;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    addresses::parse_range,
    budget::{MAX_ITEMS, text_items},
    domain::DomainName,
    policy::{Peer, PodSelector, Ports, Rule, Spec},
};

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

/// A name that cannot be read is left out, and so matches nothing.
pub fn domain_names(written: &[String], flaws: &mut Vec<String>) -> Vec<Peer> {
    let read = |text: &String| {
        let name = DomainName::parse(text);
        name.map_err(|cause| flaws.push(format!("{cause}, so it matches nothing"))).ok()
    };
    written.iter().filter_map(read).map(Peer::Domain).collect()
}

/// Reads a part of a policy that must be an object.
pub fn part<'a, T: Deserialize<'a>>(value: &'a Value) -> Result<T, String> {
    if !value.is_object() {
        return Err("an object is missing or malformed".into());
    }
    T::deserialize(value).map_err(|error| error.to_string())
}

pub fn count_items(spec: &Spec) -> usize {
    let of_peer = |peer: &Peer| match peer {
        Peer::Pods(selector) => selector.items().max(1),
        Peer::Nodes(selector) => selector.items().max(1),
        Peer::Block { except, .. } => 1 + except.len(),
        Peer::Domain(_) => 1,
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
