//! Whether the node's firewall has a rule that the fast path would skip.
//!
//! Rules are not interpreted. One is harmless if it cannot change a packet's fate, cannot match a
//! packet that takes the fast path, or belongs to a program whose work podlane does itself. Any
//! other is *foreign*, and sends new connections through the stack.

mod ipsec;
mod legacy;
mod nftables;

use anyhow::Result;
use podlane_abi::IpFamily;
pub use podlane_state::firewall::{Chain, FastTraffic, Ruleset};
use podlane_state::firewall::{known, reachable, ruleset, xtables};

/// Reads the node's rules again and again, at little cost while they do not change.
pub struct Reader {
    families: &'static [IpFamily],
    /// nftables' chains, and the generation of its ruleset that they are from.
    nftables: Option<(u32, Vec<Chain>)>,
    is_ipsec_loaded: bool,
}

impl Reader {
    /// Rules that cannot see packets of these families are left out.
    pub fn new(families: &'static [IpFamily]) -> Self {
        Self { families, nftables: None, is_ipsec_loaded: false }
    }

    /// This blocks.
    pub fn read(&mut self) -> Ruleset {
        match (self.chains(), self.has_ipsec_policies()) {
            (Ok(chains), Ok(false)) => Ruleset::Chains(chains),
            (Ok(chains), Ok(true)) => Ruleset::WithIpsec(chains),
            (Err(error), _) | (_, Err(error)) => Ruleset::Unreadable(format!("{error:#}")),
        }
    }

    fn has_ipsec_policies(&mut self) -> Result<bool> {
        // The look at the module takes far longer than the one at the policies.
        self.is_ipsec_loaded = self.is_ipsec_loaded || ipsec::is_loaded()?;
        Ok(self.is_ipsec_loaded && ipsec::has_policies()?)
    }

    fn chains(&mut self) -> Result<Vec<Chain>> {
        let mut chains = legacy::read(self.families)?;
        if let Some(generation) = crate::host::nftables::generation()? {
            if self.nftables.as_ref().is_none_or(|(known, _)| *known != generation) {
                self.nftables = Some((generation, nftables::read(self.families)?));
            }
            chains.extend(self.nftables.iter().flat_map(|(_, chains)| chains.clone()));
        }
        Ok(chains)
    }
}
