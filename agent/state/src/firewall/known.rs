//! The tables, chains and rules of programs that the fast path may skip.

use super::ruleset::{Chain, Condition, Effect, Rule};

/// nftables tables that one program has to itself.
const TABLES: [&str; 6] =
    ["aws-cni", "cni_hostport", "crio-hostports", "docker-bridges", "podlane", "podlane-sctp"];

/// kubelet's and kube-proxy's chains that a built-in chain leads to. They are listed in full,
/// because policy engines such as kube-router also name their chains `KUBE-`.
const KUBERNETES: [&str; 6] = [
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-FIREWALL",
    "KUBE-FORWARD",
    "KUBE-POSTROUTING",
    "KUBE-PROXY-FIREWALL",
    "KUBE-SERVICES",
];

/// What the comments of their rules contain.
const KUBERNETES_COMMENTS: [&str; 5] = [
    "kubernetes ",
    "Kubernetes ",
    "block incoming localnet connections",
    " has no ",
    " traffic not accepted by ",
];

/// The table of kube-proxy's nftables mode.
const KUBE_PROXY_TABLE: &str = "kube-proxy";
/// How the names of its sets end, and what the comment of its one rule with a plain range contains.
const KUBE_PROXY_SIGNS: [&str; 5] =
    ["-ips\0", "-nodeports\0", "-services\0", "-connections\0", "unallocated ClusterIPs"];

/// aws-node's and portmap's.
const CNI_PREFIXES: [&str; 5] =
    ["AWS-SNAT-CHAIN", "AWS-CONNMARK-CHAIN", "CNI-E4-", "CNI-E6-", "CNI-HOSTPORT-"];

/// The chains of `nat` in which Docker and CRI-O publish ports of the node's own addresses. Connections
/// to those take the stack anyway.
const PUBLISHED_PORTS: [&str; 3] = ["DOCKER", "KUBE-HOSTPORTS", "CRIO-HOSTPORTS-MASQ"];

/// The comment of the rule that podlane puts at the end of iptables' `nat POSTROUTING`.
pub const SNAT_MARKER: &str = "podlane: not exempt from SNAT";

pub fn is_table(name: &str) -> bool {
    TABLES.contains(&name)
}

pub fn is_chain(table: &str, name: &str) -> bool {
    CNI_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || (table == "nat" && PUBLISHED_PORTS.contains(&name))
}

/// Returns a rule unless kubelet or kube-proxy has written it. `bytes` are the rule as the kernel stores
/// it, in which its comment and the names of its matches stand as text.
pub fn screen(chain: &Chain, rule: Rule, bytes: &[u8]) -> Option<Rule> {
    let text = String::from_utf8_lossy(bytes);
    if text.contains(SNAT_MARKER) {
        return Some(Rule { effect: Effect::SnatMarker, ..rule });
    }
    let is_theirs = if chain.table.name == KUBE_PROXY_TABLE {
        is_nftables_mode_rule(&chain.name, &rule, &text)
    } else {
        KUBERNETES.contains(&&*chain.name) && is_iptables_mode_rule(&chain.name, &rule, &text)
    };
    (!is_theirs).then_some(rule)
}

/// Its other rules only jump, and so do no harm.
fn is_nftables_mode_rule(chain: &str, rule: &Rule, text: &str) -> bool {
    let names_only_marks = rule.conditions.iter().all(|it| matches!(it, Condition::Mark(_)));
    KUBE_PROXY_SIGNS.iter().any(|sign| text.contains(sign))
        || (chain == "masquerading" && names_only_marks)
}

fn is_iptables_mode_rule(chain: &str, rule: &Rule, text: &str) -> bool {
    KUBERNETES_COMMENTS.iter().any(|words| text.contains(words))
        || match (chain, &rule.effect) {
            (_, Effect::Jump(name)) => name.starts_with("KUBE-"),
            ("KUBE-FORWARD", _) => rule.conditions == [Condition::Invalid],
            ("KUBE-POSTROUTING", Effect::SetMark(_)) => rule.conditions.is_empty(),
            ("KUBE-SERVICES", Effect::Accept) => text.contains("set\0"),
            _ => false,
        }
}
