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
const FRONTEND_CHAINS: [&str; 5] = ["KUBE-EXT-", "KUBE-FW-", NODE_PORTS, "KUBE-SVC-", "KUBE-SVL-"];
const NODE_PORTS: &str = "KUBE-NODEPORTS";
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

/// Whether this chain picks the backend of one Service, or leads to one backend.
fn chooses_backend(name: &str) -> bool {
    let starts_with_any = |starts: [&str; 3]| starts.iter().any(|start| name.starts_with(start));
    starts_with_any(["KUBE-SEP-", "KUBE-SVC-", "KUBE-SVL-"])
        || (starts_with_any(["endpoint-", "local-", "service-"]) && name.contains('/'))
}

/// Whether this chain takes the connections to one Service's NodePort and external addresses.
fn is_external_chain(name: &str) -> bool {
    name.starts_with("KUBE-EXT-") || (name.starts_with("external-") && name.contains('/'))
}

/// Whether this is one of the chains for single Services, which connections skip in `hybrid` mode.
pub fn is_service_chain(name: &str) -> bool {
    chooses_backend(name) || is_external_chain(name) || name == NODE_PORTS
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
    /// It gives pods, or the node, the backends on every node.
    PodsChoice,
    NodesChoice,
    /// It takes a share of the packets, keeps a client to its backend, or only counts.
    Other,
}

impl ServiceChainAudit {
    /// A chain's rules must come one after the other.
    pub fn add(&mut self, chain: &str, rule: &Rule, text: RuleText<'_>) {
        if self.chain != chain {
            (self.chain, self.purposes) = (chain.to_owned(), Vec::new());
        }
        match purpose(chain, rule, text) {
            Some(Purpose::Other) => {}
            Some(purpose) if !self.purposes.contains(&purpose) => self.purposes.push(purpose),
            _ => self.foreign.extend([chain.to_owned()]),
        }
    }
}

fn purpose(chain: &str, rule: &Rule, text: RuleText<'_>) -> Option<Purpose> {
    let leads_to = |is_meant: fn(&str) -> bool| matches!(&rule.effect, Effect::Jump(name) | Effect::Goto(name) if is_meant(name));
    if rule.effect == Effect::None {
        Some(Purpose::Other)
    } else if chain == NODE_PORTS {
        leads_to(is_external_chain).then_some(Purpose::Other)
    } else if !is_external_chain(chain) {
        purpose_among_backends(rule, text, leads_to(chooses_backend))
    } else if marks_for_masquerade(rule) {
        (!rule.names_address_or_link()).then_some(Purpose::Masquerade)
    } else if !leads_to(chooses_backend) {
        None
    } else if text.strings().any(|comment| comment.contains("pod traffic")) {
        Some(Purpose::PodsChoice)
    } else if text.has_name("addrtype") || text.has_name("fib") {
        Some(Purpose::NodesChoice)
    } else {
        Some(Purpose::LastChoice)
    }
}

fn purpose_among_backends(rule: &Rule, text: RuleText<'_>, leads_on: bool) -> Option<Purpose> {
    // A Service with affinity is left to kube-proxy in any case.
    let is_for_affinity =
        text.has_name("recent") || text.strings().any(|name| name.starts_with("affinity-"));
    let chooses = match &rule.effect {
        Effect::Jump(_) | Effect::Goto(_) => leads_on,
        _ => ["DNAT", "nat", "numgen"].iter().any(|name| text.has_name(name)),
    };
    if is_for_affinity {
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
    fn the_chains_for_outside_clients_are_foreign_with_any_rule_beyond_kube_proxys() {
        let jump = |name: &str, address| rule(Effect::Jump(name.into()), address);
        let own = [
            ("KUBE-NODEPORTS", jump("KUBE-EXT-A", Some("127.0.0.0/8")), ""),
            ("KUBE-NODEPORTS", jump("KUBE-EXT-A", None), ""),
            (
                "KUBE-EXT-A",
                jump("KUBE-SVC-A", Some("10.0.0.0/16")),
                "pod traffic for a/b external destinations",
            ),
            ("KUBE-EXT-A", jump("KUBE-MARK-MASQ", None), "addrtype"),
            ("KUBE-EXT-A", jump("KUBE-SVC-A", None), "addrtype"),
            ("KUBE-EXT-A", jump("KUBE-SVL-A", None), ""),
        ];
        for (chain, added, is_foreign) in [
            ("KUBE-NODEPORTS", rule(Effect::None, None), false),
            ("KUBE-NODEPORTS", rule(Effect::Return, Some("198.51.100.0/24")), true),
            ("KUBE-EXT-A", rule(Effect::Other, Some("198.51.100.0/24")), true),
            ("KUBE-EXT-A", jump("KUBE-SVC-B", Some("198.51.100.0/24")), true),
        ] {
            let mut rules = Vec::from(own.clone());
            rules.insert(if chain == NODE_PORTS { 0 } else { 2 }, (chain, added, ""));
            let mut audit = ServiceChainAudit::default();
            for (chain, rule, text) in &rules {
                audit.add(chain, rule, RuleText(text.as_bytes()));
            }
            assert_eq!(
                audit.foreign,
                BTreeSet::from_iter(is_foreign.then(|| chain.to_owned())),
                "{rules:?}"
            );
        }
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
