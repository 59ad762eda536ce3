//! podlane's only rules in iptables, which it needs while a chain of the owner's `nat` may accept a packet.
//!
//! Such a rule keeps a connection from aws-node's SNAT or from portmap's host ports, which are in the same
//! chains. It does not stop a chain of another table. The [`Marker`]s tell podlane's table of it.

use anyhow::{Context, Result};
use netlink_packet_netfilter::nftables::Expressions as Expression;
use podlane_abi::NODE_ROUTE_BIT;
use podlane_state::firewall::{Iptables, NatChain, ruleset::Marker};
use rtnetlink::packet_core::DefaultNla;

use super::expressions::padded;
use crate::host::{
    ChainEnd,
    iptables::{self, Extension},
    nftables,
};

const TABLE: &str = "nat";

/// Puts the markers around a chain's rules. The first marker is never there alone, since it would exempt
/// every connection.
pub fn enclose(chain: NatChain) -> Result<()> {
    add(chain, Marker::Last)
        .and_then(|()| delete(chain, Marker::First))
        .and_then(|()| add(chain, Marker::First))
        .with_context(|| format!("cannot add podlane's rules to iptables' nat {}", chain.name()))
}

pub fn remove(chain: NatChain) -> Result<()> {
    Marker::BOTH.into_iter().try_for_each(|marker| delete(chain, marker))
}

/// `-m comment --comment ... -j CONNMARK --set-xmark ...`
fn extensions(marker: Marker) -> [Extension; 2] {
    let bit = if marker == Marker::First { NODE_ROUTE_BIT } else { 0 };
    let connmark = [bit, NODE_ROUTE_BIT, 0, 0].map(u32::to_ne_bytes).concat();
    let comment = padded::<256>(marker.comment().as_bytes());
    [
        Extension { name: "comment", revision: 0, options: comment },
        Extension { name: "CONNMARK", revision: 1, options: connmark },
    ]
}

fn in_nftables(chain: NatChain, marker: Marker) -> Result<Vec<nftables::NftRule>> {
    let mut rules = nftables::rules(chain.family, TABLE, Some(chain.name()))?;
    rules.retain(|rule| rule.text.contains(marker.comment()));
    Ok(rules)
}

/// Does nothing if the chain has that marker.
fn add(chain: NatChain, marker: Marker) -> Result<()> {
    let end = if marker == Marker::First { ChainEnd::Top } else { ChainEnd::Bottom };
    let (family, names, parts) = (chain.family, (TABLE, chain.name()), extensions(marker));
    match chain.iptables {
        Iptables::Legacy => iptables::add_once(family, names, end, &parts, marker.comment()),
        Iptables::Nft if in_nftables(chain, marker)?.is_empty() => {
            let [comment, connmark] = parts;
            let rule = vec![wrap("match", comment), wrap("target", connmark)];
            nftables::add_rule(family, names, end, rule)
        }
        Iptables::Nft => Ok(()),
    }
}

fn delete(chain: NatChain, marker: Marker) -> Result<()> {
    let is_it = |name: &str, text: &str| name == chain.name() && text.contains(marker.comment());
    match chain.iptables {
        Iptables::Legacy => iptables::delete(chain.family, TABLE, is_it, |_| false),
        Iptables::Nft => in_nftables(chain, marker)?.iter().try_for_each(nftables::NftRule::delete),
    }
}

/// The attributes are those of `linux/netfilter/nf_tables_compat.h`.
fn wrap(kind: &str, Extension { name, revision, options }: Extension) -> Expression {
    const NAME: u16 = 1;
    const REVISION: u16 = 2;
    const INFO: u16 = 3;
    let attributes = vec![
        DefaultNla::new(NAME, [name.as_bytes(), &[0]].concat()),
        DefaultNla::new(REVISION, u32::from(revision).to_be_bytes().into()),
        DefaultNla::new(INFO, options),
    ];
    Expression::Other { expression_type: kind.into(), attributes }
}
