//! Judges a connection by the rule sets of those of its ends that are pods of this node.

use podlane_abi::{NameFinding, Note, Ruling};

use crate::{
    family::{Family, global},
    names,
    packet::Packet,
    rules,
};

global! {
    /// Returns a [`Ruling`].
    pub fn ask_local_ends<A>(packet: &mut Packet<A>) -> u32, else Ruling::NO_RULES.0, {
        packet.parties.finding = NameFinding::NONE;
        let (generation, egress) = (packet.parties.generation, packet.parties.egress);
        if egress != 0 {
            let server = rules::class(generation, &packet.parties.tuple.dst);
            let ruling = rules::ask(packet, generation, egress, server);
            if ruling != Ruling::ALLOW
                && !(packet.parties.is_for_own_node && spares_own_node(packet, ruling))
                && !names::is_allowed_by_name(packet, &server)
            {
                return ruling.0;
            }
        }
        let parties = &packet.parties;
        if parties.ingress == 0 {
            return Ruling::ALLOW.0;
        }
        if parties.is_client_lost {
            return Ruling::NO_RULES.0;
        }
        let client = rules::class(generation, &parties.tuple.src);
        rules::ask(packet, generation, parties.ingress, client).0
    }
}

/// Isolation, by a NetworkPolicy or by the mode `strict`, does not keep a pod from its own node.
#[inline(always)]
fn spares_own_node<A: Family>(packet: &Packet<A>, denial: Ruling) -> bool {
    denial != Ruling::NO_RULES
        && rules::note(packet.parties.generation, Note::IsClusterWide(denial)) == 0
}
