//! aws-node's netfilter rules, in nftables and in legacy iptables.

use anyhow::{Context, Result};
use podlane_abi::IpFamily;

use crate::host::{iptables, nftables};

/// How the names of aws-node's chains begin. The last two hold the SNAT of an egress address.
const CHAINS: [&str; 4] = ["AWS-SNAT-CHAIN", "AWS-CONNMARK-CHAIN", "CNI-E4-", "CNI-E6-"];
/// What the comments of its other rules contain.
const COMMENTS: [&str; 3] = ["AWS, primary ENI", "AWS, CONNMARK", "Block Node Local Pod access"];
/// What portmap's comment says of a pod of aws-node's.
const PORTMAP_SIGN: &str = "name: \"aws-cni\"";

fn is_own_chain(name: &str) -> bool {
    CHAINS.iter().any(|start| name.starts_with(start))
}

/// Keeps new connections away from aws-node's chains, and from portmap's if podlane has taken over
/// the host ports. Those that are open are not affected.
pub fn unhook(family: IpFamily, has_host_ports: bool) -> Result<()> {
    let is_hook = |chain: &str, text: &str| {
        let is_portmaps = has_host_ports && text.contains(PORTMAP_SIGN);
        !is_own_chain(chain)
            && (is_portmaps || CHAINS.iter().chain(&COMMENTS).any(|sign| text.contains(sign)))
    };
    for table in ["nat", "mangle", "filter"] {
        nftables::rules(family, table, None)?
            .iter()
            .filter(|rule| is_hook(&rule.chain, &rule.text))
            .try_for_each(nftables::NftRule::delete)?;
        iptables::delete(family, table, is_hook, |_| false)
            .with_context(|| format!("cannot change the legacy table {table}"))?;
    }
    nftables::delete_table(IpFamily::V4, "aws-cni")
}

/// Deletes the chains that [`unhook`] has cut off.
pub fn delete_chains(family: IpFamily) -> Result<()> {
    let is_theirs = |name: &str| is_own_chain(name) || name.starts_with("CNI-DN-");
    iptables::delete(family, "nat", |_, _| false, is_theirs)
        .context("cannot change the legacy table nat")?;
    let rules = nftables::rules(family, "nat", None)?;
    let is_cut_off =
        |name: &str| !rules.iter().any(|rule| rule.chain != name && rule.text.contains(name));
    let is_doomed = |name: &str| is_own_chain(name) || (is_theirs(name) && is_cut_off(name));
    rules.iter().filter(|rule| is_doomed(&rule.chain)).try_for_each(nftables::NftRule::delete)?;
    let chains = nftables::chains()?;
    chains
        .iter()
        .filter(|chain| {
            (chain.family, &*chain.table) == (family.pick("ip", "ip6"), "nat")
                && is_doomed(&chain.name)
        })
        .try_for_each(nftables::NftChain::delete)
}
