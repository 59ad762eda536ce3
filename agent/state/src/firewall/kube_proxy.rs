//! Tells kube-proxy's rules from those that somebody else has put into its chains.
//!
//! The rules are those of Kubernetes 1.30 and later, in all three modes. One that a later kube-proxy adds
//! counts as foreign, which costs the fast path and nothing else.

use std::collections::BTreeSet;

use super::ruleset::{Chain, Condition, Effect, Rule, RuleText};

/// The table of the nftables mode.
pub const TABLE: &str = "kube-proxy";
const SETS: [&str; 8] = [
    "cluster-ips",
    "firewall-ips",
    "hairpin-connections",
    "no-endpoint-nodeports",
    "no-endpoint-services",
    "nodeport-ips",
    "service-ips",
    "service-nodeports",
];

/// How the names begin of the chains that `KUBE-SERVICES` leads to in the iptables mode.
const FRONTEND_CHAINS: [&str; 5] =
    ["KUBE-EXT-", "KUBE-FW-", "KUBE-NODEPORTS", "KUBE-SVC-", "KUBE-SVL-"];
/// The chains that the IPVS mode leads the members of its ipsets to.
const IPVS_CHAINS: [&str; 3] =
    ["KUBE-LOAD-BALANCER", "KUBE-MARK-MASQ", "KUBE-SOURCE-RANGES-FIREWALL"];

/// Whether kube-proxy has written a rule that a hook leads to. Its other such rules only jump or accept,
/// and so do no harm.
pub fn has_written(chain: &Chain, rule: &Rule, text: RuleText<'_>) -> bool {
    if chain.table.name == TABLE {
        is_of_nftables_mode(&chain.name, rule, text)
    } else {
        is_of_iptables_mode(&chain.name, rule, text) || is_of_ipvs_mode(&chain.name, rule, text)
    }
}

fn is_of_nftables_mode(chain: &str, rule: &Rule, text: RuleText<'_>) -> bool {
    let names_only_marks = rule.conditions.iter().all(|it| matches!(it, Condition::Mark(_)));
    (!rule.names_address_or_link() && SETS.iter().any(|set| text.has_name(set)))
        || text.has_comment("Drop traffic to unallocated ClusterIPs")
        || (chain == "masquerading"
            && names_only_marks
            && (text.has_name("masq") || marks_for_masquerade(rule)))
}

fn is_of_iptables_mode(chain: &str, rule: &Rule, text: RuleText<'_>) -> bool {
    // Each of these comments is the name of a Service's port, and then a remark.
    let mut remarks = text.strings().filter_map(|comment| {
        let (port, remark) = comment.trim_start().split_once(' ')?;
        port.contains('/').then_some(remark)
    });
    match (chain, &rule.effect) {
        ("KUBE-SERVICES", Effect::Jump(name)) => {
            FRONTEND_CHAINS.iter().any(|start| name.starts_with(start))
        }
        ("KUBE-SERVICES" | "KUBE-EXTERNAL-SERVICES", _) => {
            remarks.any(|it| ["has no endpoints", "has no local endpoints"].contains(&it))
        }
        ("KUBE-PROXY-FIREWALL", _) => {
            remarks.any(|it| it.starts_with("traffic not accepted by KUBE-FW-"))
        }
        ("KUBE-FORWARD", _) => rule.conditions == [Condition::Invalid],
        ("KUBE-POSTROUTING", Effect::SetMark(_)) => {
            rule.conditions.is_empty() && marks_for_masquerade(rule)
        }
        ("KUBE-POSTROUTING", _) => text.has_comment("kubernetes service traffic requiring SNAT"),
        _ => false,
    }
}

fn is_of_ipvs_mode(chain: &str, rule: &Rule, text: RuleText<'_>) -> bool {
    const HAIRPIN: &str = "Kubernetes endpoints dst ip:port, source ip for solving hairpin purpose";
    match (chain, &rule.effect) {
        ("KUBE-SERVICES", Effect::Jump(name)) if name == "KUBE-NODE-PORT" => true,
        _ if !text.has_name("set") => false,
        ("KUBE-SERVICES" | "KUBE-PROXY-FIREWALL", Effect::Jump(name)) => {
            IPVS_CHAINS.contains(&&**name)
        }
        ("KUBE-SERVICES", Effect::Accept) => true,
        ("KUBE-POSTROUTING", _) => text.has_comment(HAIRPIN),
        _ => false,
    }
}

/// The bit for that is an option of kube-proxy's.
fn marks_for_masquerade(rule: &Rule) -> bool {
    match &rule.effect {
        Effect::Jump(name) => ["KUBE-MARK-MASQ", "mark-for-masquerade"].contains(&&**name),
        Effect::SetMark(bits) => bits.is_power_of_two(),
        _ => false,
    }
}

/// Whether this chain picks the backend of one ClusterIP, or leads to one backend. A pod's connection
/// skips such chains in `hybrid` mode.
pub fn is_service_chain(name: &str) -> bool {
    let starts_with_any = |starts: [&str; 3]| starts.iter().any(|start| name.starts_with(start));
    starts_with_any(["KUBE-SEP-", "KUBE-SVC-", "KUBE-SVL-"])
        || (starts_with_any(["endpoint-", "local-", "service-"]) && name.contains('/'))
}

/// Finds the chains of Services and backends that hold a foreign rule. They can be many, so it keeps
/// nothing of the others.
#[derive(Default)]
pub struct ServiceChainAudit {
    chain: String,
    /// What the rules of that chain have been for so far.
    purposes: Vec<Purpose>,
    pub foreign: BTreeSet<String>,
}

/// kube-proxy writes one rule of each kind into a chain at most, apart from the last kind.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Masquerade,
    /// It takes every packet that has come so far.
    LastChoice,
    /// It takes a share of the packets, keeps a client to its backend, or only counts.
    Other,
}

impl ServiceChainAudit {
    /// A chain's rules must come one after the other.
    pub fn add(&mut self, chain: &str, rule: &Rule, text: RuleText<'_>) {
        if self.chain != chain {
            (self.chain, self.purposes) = (chain.to_owned(), Vec::new());
        }
        match purpose(rule, text) {
            Some(Purpose::Other) => {}
            Some(purpose) if !self.purposes.contains(&purpose) => self.purposes.push(purpose),
            _ => self.foreign.extend([chain.to_owned()]),
        }
    }
}

fn purpose(rule: &Rule, text: RuleText<'_>) -> Option<Purpose> {
    // A Service with affinity is left to kube-proxy in any case.
    let is_for_affinity =
        text.has_name("recent") || text.strings().any(|name| name.starts_with("affinity-"));
    let chooses = match &rule.effect {
        Effect::Jump(name) | Effect::Goto(name) => is_service_chain(name),
        _ => ["DNAT", "nat", "numgen"].iter().any(|name| text.has_name(name)),
    };
    if rule.effect == Effect::None || is_for_affinity {
        Some(Purpose::Other)
    } else if rule.names_address_or_link() {
        marks_for_masquerade(rule).then_some(Purpose::Masquerade)
    } else {
        chooses
            .then(|| if text.has_name("statistic") { Purpose::Other } else { Purpose::LastChoice })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::firewall::ruleset::Table;

    fn rule(effect: Effect, address: Option<&str>) -> Rule {
        let conditions = address.map(|address| Condition::Address(address.parse().unwrap()));
        Rule { conditions: Vec::from_iter(conditions), effect }
    }

    fn is_kube_proxys((table, chain): (&str, &str), rule: &Rule, text: &str) -> bool {
        let chain = Chain::regular(Table { family: "ip", name: table.into() }, chain.into());
        has_written(&chain, rule, RuleText(format!("\0{text}\0").as_bytes()))
    }

    #[test]
    fn a_comment_that_only_sounds_like_kube_proxys_hides_no_rule() {
        let drop = rule(Effect::Other, Some("172.20.0.9/32"));
        for (chain, comment, expected) in [
            ("KUBE-SERVICES", "shop/web:http has no endpoints", true),
            ("KUBE-SERVICES", "this host has no business here", false),
            ("KUBE-SERVICES", "the old shop/web has no endpoints", false),
            ("KUBE-FORWARD", "shop/web:http has no endpoints", false),
            ("KUBE-FORWARD", "keep kubernetes pods from the database", false),
            ("KUBE-POSTROUTING", "kubernetes service traffic requiring SNAT", true),
            ("KUBE-POSTROUTING", "more kubernetes service traffic requiring SNAT", false),
        ] {
            assert_eq!(is_kube_proxys(("filter", chain), &drop, comment), expected, "{comment}");
        }
    }

    #[test]
    fn a_chain_or_a_set_with_a_similar_name_hides_no_rule() {
        let jump = |name: &str| rule(Effect::Jump(name.into()), None);
        assert!(is_kube_proxys(("nat", "KUBE-SERVICES"), &jump("KUBE-SVC-ABC"), ""));
        assert!(!is_kube_proxys(("nat", "KUBE-SERVICES"), &jump("KUBE-OUR-GUARD"), ""));
        let (place, drop) = ((TABLE, "services"), rule(Effect::Other, None));
        assert!(is_kube_proxys(place, &drop, "cluster-ips"));
        assert!(!is_kube_proxys(place, &drop, "banned-ips"));
        assert!(!is_kube_proxys(place, &rule(Effect::Other, Some("10.0.0.9/32")), "cluster-ips"));
    }

    #[test]
    fn a_services_chain_is_foreign_with_any_rule_beyond_kube_proxys() {
        let to_backend = || rule(Effect::Jump("KUBE-SEP-A".into()), None);
        let masquerade = |address| rule(Effect::Jump("KUBE-MARK-MASQ".into()), address);
        let own = [
            (masquerade(Some("172.20.0.9/32")), ""),
            (to_backend(), "statistic"),
            (to_backend(), ""),
        ];
        for (added, is_foreign) in [
            ((rule(Effect::None, None), ""), false),
            ((to_backend(), ""), true),
            ((masquerade(None), ""), true),
            ((rule(Effect::Return, None), ""), true),
            ((rule(Effect::Other, Some("10.0.0.9/32")), "DNAT"), true),
        ] {
            let mut audit = ServiceChainAudit::default();
            let rules = own.iter().map(|it| ("KUBE-SVC-A", it));
            for (chain, (rule, text)) in
                rules.chain([&added].into_iter().chain(&own).map(|it| ("KUBE-SVC-B", it)))
            {
                audit.add(chain, rule, RuleText(text.as_bytes()));
            }
            let expected = is_foreign.then(|| "KUBE-SVC-B".to_owned());
            assert_eq!(audit.foreign, BTreeSet::from_iter(expected), "{added:?}");
        }
    }
}
