//! aws-node's netfilter rules, in nftables and in legacy iptables.

use anyhow::{Context, Result};

use crate::host::{iptables, nftables};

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
    let is_hook = |chain: &str, text: &str| {
        let is_portmaps = has_host_ports && text.contains(PORTMAP_SIGN);
        !is_own_chain(chain) && (is_portmaps || SIGNS.iter().any(|sign| text.contains(sign)))
    };
    for table in ["nat", "mangle"] {
        nftables::rules(table)?
            .iter()
            .filter(|rule| is_hook(&rule.chain, &rule.text))
            .try_for_each(nftables::Rule::delete)?;
        iptables::delete(table, is_hook, |_| false)
            .with_context(|| format!("cannot change the legacy table {table}"))?;
    }
    nftables::delete_table("aws-cni")
}

/// Deletes the chains that [`unhook`] has cut off.
pub fn delete_chains() -> Result<()> {
    let is_theirs = |name: &str| is_own_chain(name) || name.starts_with("CNI-DN-");
    iptables::delete("nat", |_, _| false, is_theirs)
        .context("cannot change the legacy table nat")?;
    let rules = nftables::rules("nat")?;
    let is_cut_off =
        |name: &str| !rules.iter().any(|rule| rule.chain != name && rule.text.contains(name));
    let is_doomed = |name: &str| is_own_chain(name) || (is_theirs(name) && is_cut_off(name));
    rules.iter().filter(|rule| is_doomed(&rule.chain)).try_for_each(nftables::Rule::delete)?;
    let chains = nftables::chains()?;
    chains
        .iter()
        .filter(|chain| chain.table == "nat" && is_doomed(&chain.name))
        .try_for_each(nftables::Chain::delete)
}
