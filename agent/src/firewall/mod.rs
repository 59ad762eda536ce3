//! Whether the node's firewall has a rule that the fast path would skip.
//!
//! Rules are not interpreted. One is harmless if it cannot change a packet's fate, cannot match a
//! packet that takes the fast path, or belongs to a program whose work podlane does itself. Any
//! other is *foreign*, and sends new connections through the stack.

mod ipsec;
mod legacy;
mod nftables;
mod service_chains;

use anyhow::Result;
use podlane_abi::IpFamily;
pub use podlane_state::firewall::{Chain, Exemptions, FastTraffic, Ruleset};
use podlane_state::firewall::{known, kube_proxy, reachable, ruleset, xtables};

use self::service_chains::ServiceChains;

/// Reads the node's rules again and again, at little cost while they do not change.
pub struct Reader {
    families: &'static [IpFamily],
    /// nftables' chains, and the generation of its ruleset that they are from.
    nftables: Option<(u32, Vec<Chain>)>,
    service_chains: Option<ServiceChains>,
    is_ipsec_loaded: bool,
}

impl Reader {
    /// Rules that cannot see packets of these families are left out.
    pub fn new(families: &'static [IpFamily]) -> Self {
        Self { families, nftables: None, service_chains: None, is_ipsec_loaded: false }
    }

    /// Also reads kube-proxy's chains for single Services, which only `hybrid` mode skips. This blocks.
    pub fn include_service_chains(&mut self) {
        self.service_chains = Some(ServiceChains::new(self.families));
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
        let generation = crate::host::nftables::generation()?;
        if let Some(generation) = generation {
            if self.nftables.as_ref().is_none_or(|(known, _)| *known != generation) {
                self.nftables = Some((generation, nftables::read(self.families)?));
            }
            chains.extend(self.nftables.iter().flat_map(|(_, chains)| chains.clone()));
        }
        if let Some(service_chains) = &mut self.service_chains {
            chains.extend(service_chains.foreign(generation)?);
        }
        Ok(chains)
    }
}
