//! The tables, chains and rules of programs that the fast path may skip.

use super::{
    kube_proxy,
    ruleset::{Chain, Effect, Marker, Rule, RuleText},
};

/// nftables tables that one program has to itself.
const TABLES: [&str; 6] =
    ["aws-cni", "cni_hostport", "crio-hostports", "docker-bridges", "podlane", "podlane-sctp"];

/// aws-node's and portmap's.
const CNI_PREFIXES: [&str; 5] =
    ["AWS-SNAT-CHAIN", "AWS-CONNMARK-CHAIN", "CNI-E4-", "CNI-E6-", "CNI-HOSTPORT-"];

/// The chains of `nat` in which Docker and CRI-O publish ports of the node's own addresses. Connections
/// to those take the stack anyway.
const PUBLISHED_PORTS: [&str; 3] = ["DOCKER", "KUBE-HOSTPORTS", "CRIO-HOSTPORTS-MASQ"];

pub fn is_table(name: &str) -> bool {
    TABLES.contains(&name)
}

pub fn is_chain(table: &str, name: &str) -> bool {
    CNI_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || (table == "nat" && PUBLISHED_PORTS.contains(&name))
}

/// Returns a rule unless kube-proxy has written it.
pub fn screen(chain: &Chain, rule: Rule, text: RuleText<'_>) -> Option<Rule> {
    match Marker::BOTH.into_iter().find(|marker| text.has_comment(marker.comment())) {
        Some(marker) => Some(Rule { effect: Effect::Marker(marker), ..rule }),
        None => (!kube_proxy::has_written(chain, &rule, text)).then_some(rule),
    }
}
