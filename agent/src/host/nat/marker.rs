//! podlane's one rule in iptables, which it needs only while the owner's `nat POSTROUTING` may accept a packet.
//!
//! Such a rule exempts a connection from aws-node's SNAT, which is in the same chain. It does not stop a
//! chain of another table. So the marker, at the chain's end, sets a bit of the mark of each connection
//! that has come so far, and podlane's own table translates only those.

use anyhow::{Context, Result};
use netlink_packet_netfilter::nftables::Expressions as Expression;
use podlane_abi::{IpFamily, NODE_ROUTE_BIT};
use podlane_state::firewall::{Iptables, known::SNAT_MARKER};
use rtnetlink::packet_core::DefaultNla;

use super::expressions::padded;
use crate::host::{
    iptables::{self, Extension},
    nftables,
};

const TABLE: &str = "nat";
const CHAIN: &str = "POSTROUTING";

/// `-m comment --comment ... -j CONNMARK --set-xmark 0x80/0x80`
fn extensions() -> [Extension; 2] {
    let connmark = [NODE_ROUTE_BIT, NODE_ROUTE_BIT, 0, 0].map(u32::to_ne_bytes).concat();
    [
        Extension { name: "comment", revision: 0, options: padded::<256>(SNAT_MARKER.as_bytes()) },
        Extension { name: "CONNMARK", revision: 1, options: connmark },
    ]
}

fn in_nftables() -> Result<Vec<nftables::NftRule>> {
    let mut rules = nftables::rules(IpFamily::V4, TABLE, Some(CHAIN))?;
    rules.retain(|rule| rule.text.contains(SNAT_MARKER));
    Ok(rules)
}

/// Appends the marker, unless it is there.
pub fn add(to: Iptables) -> Result<()> {
    let [comment, connmark] = extensions();
    let added = match to {
        Iptables::Legacy => {
            iptables::append_once(IpFamily::V4, TABLE, CHAIN, &comment, &connmark, SNAT_MARKER)
        }
        Iptables::Nft if in_nftables()?.is_empty() => {
            let rule = vec![wrap("match", comment), wrap("target", connmark)];
            nftables::append(IpFamily::V4, TABLE, CHAIN, rule)
        }
        Iptables::Nft => Ok(()),
    };
    added.context("cannot add podlane's rule to iptables' nat POSTROUTING")
}

pub fn remove(from: Iptables) -> Result<()> {
    let is_marker = |_: &str, text: &str| text.contains(SNAT_MARKER);
    match from {
        Iptables::Legacy => iptables::delete(IpFamily::V4, TABLE, is_marker, |_| false),
        Iptables::Nft => in_nftables()?.iter().try_for_each(nftables::NftRule::delete),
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
