//! Judges a connection by network policy, at its first packet and again after every change.

use podlane_abi::{Config, DenialCause, DropReason, Ruling};

use crate::{
    audit, denial, exchange,
    family::{Family, global},
    kernel::Skb,
    local_ends::ask_local_ends,
    maps::{is_audit, policy_generation},
    packet::{CtClass, Origin, Packet},
    parties, remote,
};

/// Whether the pod with this veth must get nothing that has not been judged.
#[inline(never)]
pub fn isolates<A: Family>(veth: u32) -> bool {
    !is_audit() && parties::subject::<A>(policy_generation(), veth).ingress != 0
}

/// Whether the replies to a packet that has been judged could be denied, if it had no entry.
#[inline(always)]
pub fn needs_entry<A: Family>(packet: &Packet<A>) -> bool {
    packet.parties.is_guarded && !is_audit()
}

global! {
    /// Returns whether the connection that `packet.route` describes may start or go on. If not,
    /// `packet.refusal` says why. A denial is never stored, as a peer may only be late.
    pub fn permits<A>([skb], packet: &mut Packet<A>, config: &Config<A>) -> bool, else false, {
        packet.parties.generation = policy_generation();
        if packet.parties.generation == 0 {
            return true;
        }
        exchange::recognise_reply(packet, config);
        let mut ruling = judge(skb, packet, config);
        if packet.parties.generation != policy_generation() {
            // The agent may have deleted some of the entries that were looked for.
            packet.parties.generation = policy_generation();
            ruling = judge(skb, packet, config);
        }
        if ruling == Ruling::ALLOW {
            audit::audit(skb, packet, config);
        } else {
            denial::note_denial(packet, &DenialCause { ruling, is_audit: is_audit().into() });
            if !is_audit() {
                let is_stray = denial::is_stray(packet);
                packet.refusal = if is_stray { DropReason::NO_FLOW } else { DropReason::POLICY_DENIED };
                return false;
            }
        }
        if packet.ct_class == CtClass::Untracked {
            exchange::note_untracked(packet, config);
        }
        true
    }
}

#[inline(always)]
fn judge<A: Family>(skb: &mut Skb, packet: &mut Packet<A>, config: &Config<A>) -> Ruling {
    let ruling = if parties::identify(skb, packet, config) { ask_local_ends(packet) } else { 0 };
    if packet.parties.is_client_lost && packet.origin.link == Origin::UNKNOWN_LINK {
        // The client may be any of the node's pods.
        return Ruling::NO_RULES;
    }
    Ruling(if ruling == Ruling::ALLOW.0 { remote::ask_remote_end(packet) } else { ruling })
}
