//! Whether the node's firewall has a rule that the fast path would skip.
//!
//! Rules are not interpreted. One is harmless if it cannot change a packet's fate, cannot match a
//! packet that takes the fast path, or belongs to a program whose work podlane does itself. Any
//! other is *foreign*, and sends new connections through the stack.

mod ipsec;
mod known;
mod legacy;
mod nftables;
mod ruleset;

use anyhow::Result;
pub use ruleset::{Chain, FastTraffic, Ruleset};

/// Reads the node's rules again and again, at little cost while they do not change.
#[derive(Default)]
pub struct Reader {
    /// nftables' chains, and the generation of its ruleset that they are from.
    nftables: Option<(u32, Vec<Chain>)>,
}

impl Reader {
    /// This blocks.
    pub fn read(&mut self) -> Ruleset {
        match (self.chains(), ipsec::has_policies()) {
            (Ok(chains), Ok(false)) => Ruleset::Chains(chains),
            (Ok(chains), Ok(true)) => Ruleset::WithIpsec(chains),
            (Err(error), _) | (_, Err(error)) => Ruleset::Unreadable(format!("{error:#}")),
        }
    }

    fn chains(&mut self) -> Result<Vec<Chain>> {
        let mut chains = legacy::read()?;
        if let Some(generation) = crate::host::nftables::generation()? {
            if self.nftables.as_ref().is_none_or(|(known, _)| *known != generation) {
                self.nftables = Some((generation, nftables::read()?));
            }
            chains.extend(self.nftables.iter().flat_map(|(_, chains)| chains.clone()));
        }
        Ok(chains)
    }
}
