//! What kube-proxy leaves in conntrack when podlane replaces it.
//!
//! Its entries outlive its rules, and stop translating once the node has no NAT chain. A socket of
//! the node's that then reuses such an entry's port is translated by podlane. Conntrack drops the
//! replies, which clash with the old entry, and each new datagram keeps that entry alive.

use anyhow::Result;
use podlane_abi::{IpFamily, protocol, wide::FrontendKey};

use crate::host::{
    conntrack::{self, Connection},
    nftables,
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
        conntrack::delete(|Connection { protocol, original, reply, .. }| {
            let frontends = [original.dst, IpFamily::of(original.dst).any()]
                .map(|at| FrontendKey::new(at, original.dst_port, protocol));
            let is_translated = (original.dst, original.dst_port) != (reply.src, reply.src_port);
            protocol == protocol::UDP && is_translated && frontends.iter().any(&is_frontend)
        })?;
        self.are_deleted = true;
        Ok(())
    }
}

fn has_kube_proxy_rules() -> Result<bool> {
    let chains = nftables::chains()?;
    Ok(chains
        .iter()
        .any(|chain| chain.table == "kube-proxy" || chain.name.starts_with("KUBE-SVC-")))
}
