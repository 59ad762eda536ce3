//! aws-node's netfilter rules, where iptables keeps them in nftables.

use anyhow::Result;

use crate::host::{
    iptables,
    nftables::{self, Rule},
};

/// What the rules that lead into aws-node's chains, or mark for it, contain.
const SIGNS: [&str; 4] =
    ["AWS-SNAT-CHAIN", "AWS-CONNMARK-CHAIN", "AWS, primary ENI", "AWS, CONNMARK"];
/// What portmap's comment says of a pod of aws-node's.
const PORTMAP_SIGN: &str = "name: \"aws-cni\"";

fn is_own_chain(name: &str) -> bool {
    name.starts_with("AWS-SNAT-CHAIN") || name.starts_with("AWS-CONNMARK-CHAIN")
}

/// Keeps new connections away from aws-node's chains, and from portmap's if podlane has taken over
/// the host ports. Those that are open are not affected.
pub fn unhook(has_host_ports: bool) -> Result<()> {
    let is_hook = |rule: &Rule| {
        let is_portmaps = has_host_ports && rule.mentions(PORTMAP_SIGN);
        !is_own_chain(&rule.chain) && (is_portmaps || SIGNS.iter().any(|sign| rule.mentions(sign)))
    };
    for table in ["nat", "mangle"] {
        nftables::rules(table)?.iter().filter(|rule| is_hook(rule)).try_for_each(Rule::delete)?;
    }
    nftables::delete_table("aws-cni")
}

/// Deletes the chains that [`unhook`] has cut off.
pub fn delete_chains() -> Result<()> {
    let rules = nftables::rules("nat")?;
    let is_cut_off = |name: &str| {
        name.starts_with("CNI-DN-") && !rules.iter().any(|r| r.chain != name && r.mentions(name))
    };
    let is_doomed = |name: &str| is_own_chain(name) || is_cut_off(name);
    rules.iter().filter(|rule| is_doomed(&rule.chain)).try_for_each(Rule::delete)?;
    let chains = nftables::chains()?;
    chains
        .iter()
        .filter(|chain| chain.table == "nat" && is_doomed(&chain.name))
        .try_for_each(nftables::Chain::delete)
}

/// Whether legacy iptables has this table. podlane cannot change it.
pub fn has_legacy_table(name: &str) -> bool {
    iptables::table_names().iter().any(|table| table == name)
}
