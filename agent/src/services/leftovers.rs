//! What kube-proxy leaves in conntrack and in the flow table when podlane replaces it.
//!
//! Its entries outlive its rules, and go on leading a UDP client to a backend that may have gone.
//!
//! The programs first saw an outside client's flow to a NodePort when kube-proxy's reply left the
//! node, and recorded it as a flow that the node had opened. The client's datagrams count as that
//! flow's replies, so they are not translated, the node refuses them, and they keep the entry alive.

use anyhow::{Context, Result};
use podlane_abi::{IpFamily, Side, protocol, wide::FrontendKey};

use crate::{
    datapath::FlowTable,
    host::{
        conntrack::{self, Connection},
        iptables, nftables,
    },
};

#[derive(Default)]
pub struct Leftovers {
    are_deleted: bool,
}

impl Leftovers {
    /// Deletes kube-proxy's UDP entries, once each time that it and its rules have gone.
    pub fn clear(
        &mut self,
        kube_proxy_runs: bool,
        is_frontend: impl Fn(&FrontendKey) -> bool,
    ) -> Result<()> {
        self.are_deleted &= !kube_proxy_runs;
        if self.are_deleted || kube_proxy_runs || has_kube_proxy_rules()? {
            return Ok(());
        }
        let is_udp_frontend = |protocol, address, port| {
            let frontends = [address, IpFamily::of(address).any()];
            protocol == protocol::UDP
                && frontends.iter().any(|&at| is_frontend(&FrontendKey::new(at, port, protocol)))
        };
        FlowTable::remove_where(|key, flow| {
            let own_end = match (key.side, flow.exit, flow.is_reply()) {
                (Side::STACK, Side::WIRE, false) => (key.tuple.src, key.tuple.src_port),
                (Side::WIRE, Side::STACK, true) => (key.tuple.dst, key.tuple.dst_port),
                _ => return false,
            };
            flow.tuple == key.tuple && is_udp_frontend(key.protocol, own_end.0, own_end.1)
        })?;
        conntrack::delete(|Connection { protocol, original, reply, .. }| {
            let is_translated = (original.dst, original.dst_port) != (reply.src, reply.src_port);
            is_translated && is_udp_frontend(protocol, original.dst, original.dst_port)
        })?;
        self.are_deleted = true;
        Ok(())
    }
}

fn has_kube_proxy_rules() -> Result<bool> {
    let is_service = |chain: &str| chain.starts_with("KUBE-SVC-");
    let mut is_found = (nftables::chains()?.iter())
        .any(|chain| chain.table == "kube-proxy" || is_service(&chain.name));
    for family in IpFamily::BOTH {
        if let Some(table) = iptables::read_if_used(family, "nat")? {
            let entries = table.parse().context("a short rule")?;
            is_found |= entries.iter().filter_map(iptables::Entry::heading).any(is_service);
        }
    }
    Ok(is_found)
}
