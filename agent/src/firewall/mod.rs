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
use podlane_state::firewall::{known, kube_proxy, reachable, ruleset, ruleset::Chains, xtables};

use self::service_chains::ServiceChains;

/// Reads the node's rules again and again, at little cost while they do not change.
pub struct Reader {
    families: &'static [IpFamily],
    last: Option<(Basis, Chains)>,
    service_chains: Option<ServiceChains>,
    is_ipsec_loaded: bool,
}

/// While this stays the same, so do the chains.
#[derive(PartialEq)]
struct Basis {
    legacy: Vec<Chain>,
    /// That of nftables' ruleset.
    generation: Option<u32>,
    service_chains: Vec<Chain>,
}

impl Reader {
    /// Rules that cannot see packets of these families are left out.
    pub fn new(families: &'static [IpFamily]) -> Self {
        Self { families, last: None, service_chains: None, is_ipsec_loaded: false }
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

    fn chains(&mut self) -> Result<Chains> {
        let (legacy, generation) =
            (legacy::read(self.families)?, crate::host::nftables::generation()?);
        let service_chains =
            self.service_chains.as_mut().map(|it| it.foreign(generation)).transpose()?;
        let basis =
            Basis { legacy, generation, service_chains: service_chains.unwrap_or_default() };
        if let Some((_, chains)) = self.last.as_ref().filter(|(known, _)| *known == basis) {
            return Ok(chains.clone());
        }
        let nftables = generation.map(|_| nftables::read(self.families)).transpose()?;
        let all = basis.legacy.iter().cloned().chain(nftables.into_iter().flatten());
        let chains =
            Chains::from(all.chain(basis.service_chains.iter().cloned()).collect::<Vec<_>>());
        self.last = Some((basis, chains.clone()));
        Ok(chains)
    }
}
