//! Reports the connections that would be denied if the audited policies were enforced too.

use podlane_abi::{Config, DenialCause, Note, Ruling};

use crate::{denial, family::global, local_ends::ask_local_ends, packet::Packet, parties, rules};

global! {
    /// Judges an allowed connection once more, by the audit's generation. That changes no verdict. Returns
    /// whether there is such a generation.
    pub fn audit<A>([skb], packet: &mut Packet<A>, config: &Config<A>) -> bool, else false, {
        let (enforced, is_guarded) = (packet.parties.generation, packet.parties.is_guarded);
        let audited = rules::note(enforced, Note::AuditGeneration);
        if audited == 0 {
            return false;
        }
        packet.parties.generation = audited;
        let ruling = if parties::identify(skb, packet, config) { Ruling(ask_local_ends(packet)) } else { Ruling::ALLOW };
        // Rules are missing if the agent has just replaced this generation.
        if ruling != Ruling::ALLOW && ruling != Ruling::NO_RULES {
            denial::note_denial(packet, &DenialCause { ruling, is_audit: 1 });
        }
        if ruling == Ruling::ALLOW && packet.is_under_way() {
            denial::forget_denial(packet);
        }
        let parties = &mut packet.parties;
        (parties.generation, parties.is_audited, parties.is_guarded) = (enforced, parties.is_guarded, is_guarded);
        true
    }
}
