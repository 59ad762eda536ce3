//! Reads a policy of any kind. What cannot be read, or is too large, fails closed.

use ipnet::IpNet;
use podlane_abi::protocol;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    cluster_policy, network_policy,
    policy::{Identity, Kind, Peer, Policy, Rule, Spec},
};

/// The most peers, exceptions and ports that one policy may list, all told.
pub const MAX_ITEMS: usize = 4096;

/// A protocol by the API's name for it, which is TCP if there is none.
pub fn protocol_number(name: Option<&str>) -> Option<u8> {
    match name {
        None | Some("TCP") => Some(protocol::TCP),
        Some("UDP") => Some(protocol::UDP),
        Some("SCTP") => Some(protocol::SCTP),
        Some(_) => None,
    }
}

/// A range without its host bits.
pub fn range(text: &str) -> Result<IpNet, String> {
    let range = text.parse().as_ref().map(IpNet::trunc).ok();
    range.ok_or_else(|| format!("{text:?} is not a range of addresses"))
}

pub fn part<'a, T: Deserialize<'a>>(value: &'a Value) -> Result<T, String> {
    T::deserialize(value).map_err(|error| error.to_string())
}

impl Policy {
    /// Reads the `spec` of an object. It is an error only if there is no telling which pods it is for.
    pub fn read(identity: Identity, spec: &Value) -> Result<Self, String> {
        let mut flaws = Vec::new();
        let (mut spec, outcome) = match identity.kind {
            Kind::NetworkPolicy => {
                network_policy::read(identity.namespace.as_deref().unwrap_or_default(), spec)?
            }
            _ => cluster_policy::read(spec, &mut flaws)?,
        };
        let items = count_items(&spec);
        let refusal = outcome.err().or_else(|| {
            (items > MAX_ITEMS).then(|| {
                format!(
                    "it lists {items} peers, exceptions and ports, and the limit is {MAX_ITEMS}"
                )
            })
        });
        if let Some(cause) = refusal {
            // A NetworkPolicy isolates by being there.
            let closed = (identity.kind != Kind::NetworkPolicy).then_some(Rule::DENY_ALL);
            for rules in [&mut spec.ingress, &mut spec.egress].into_iter().flatten() {
                *rules = closed.clone().into_iter().collect();
            }
            flaws = vec![format!("its rules are refused, and its pods stay isolated: {cause}")];
        }
        Ok(Self { identity, flaw: (!flaws.is_empty()).then(|| flaws.join("; ")), spec })
    }
}

fn count_items(spec: &Spec) -> usize {
    let of_peer =
        |peer: &Peer| if let Peer::Block { except, .. } = peer { 1 + except.len() } else { 1 };
    let of_rule = |rule: &Rule| {
        (rule.peers().map(of_peer).sum::<usize>() + rule.ports.iter().flatten().count()).max(1)
    };
    spec.ingress.iter().chain(&spec.egress).flatten().map(of_rule).sum()
}

/// Fills in each list of rules that is `Some` from the field of its direction.
pub fn fill_rules(
    spec: &mut Spec,
    written: &Value,
    mut read: impl FnMut(&Value) -> Result<Rule, String>,
) -> Result<(), String> {
    for (rules, field) in [(&mut spec.ingress, "ingress"), (&mut spec.egress, "egress")] {
        if let Some(rules) = rules {
            let listed = written[field].as_array().into_iter().flatten();
            *rules = listed.map(&mut read).collect::<Result<_, _>>()?;
        }
    }
    Ok(())
}

pub fn has_rules(written: &Value, field: &str) -> bool {
    written[field].as_array().is_some_and(|rules| !rules.is_empty())
}
