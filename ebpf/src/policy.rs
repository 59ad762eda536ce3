//! Judges a connection by network policy, at its first packet and again after every change.

use aya_ebpf::bindings::BPF_NOEXIST;
use podlane_abi::{Config, Denial, DenialCause, DropReason, Note, Ruling};

use crate::{
    exchange,
    family::{Family, global},
    kernel::Skb,
    maps::{DENIAL_COUNTS, POLICY, policy_generation},
    packet::{CtClass, Origin, Packet},
    parties, remote, rules,
    shared::Lookup,
};

#[inline(always)]
fn is_audit() -> bool {
    POLICY.read(0).is_some_and(|switch| switch.is_audit != 0)
}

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
        if ruling != Ruling::ALLOW {
            // A stray FIN, reset or ICMP error is nobody's attempt to connect.
            let is_stray = matches!(packet.ct_class, CtClass::NeedsEntry | CtClass::IcmpError);
            if !is_stray {
                record(packet, &DenialCause { ruling, is_audit: is_audit().into() });
            }
            if !is_audit() {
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

global! {
    /// Returns a [`Ruling`].
    fn ask_local_ends<A>(packet: &Packet<A>) -> u32, else Ruling::NO_RULES.0, {
        let parties = &packet.parties;
        if parties.egress != 0 {
            let server = rules::class(parties.generation, &parties.tuple.dst);
            let ruling = rules::ask(packet, parties.generation, parties.egress, server);
            if ruling != Ruling::ALLOW && !(parties.is_for_own_node && spares_own_node(packet, ruling)) {
                return ruling.0;
            }
        }
        if parties.ingress == 0 {
            return Ruling::ALLOW.0;
        }
        if parties.is_client_lost {
            return Ruling::NO_RULES.0;
        }
        let client = rules::class(parties.generation, &parties.tuple.src);
        rules::ask(packet, parties.generation, parties.ingress, client).0
    }
}

/// Isolation, by a NetworkPolicy or by the mode `strict`, does not keep a pod from its own node.
#[inline(always)]
fn spares_own_node<A: Family>(packet: &Packet<A>, denial: Ruling) -> bool {
    denial != Ruling::NO_RULES
        && rules::note(packet.parties.generation, Note::IsClusterWide(denial)) == 0
}

global! {
    /// Notes a denied connection, and counts it unless it has been noted lately. Returns whether it
    /// is new. A failure here costs only the note.
    fn record<A>(packet: &Packet<A>, cause: &DenialCause) -> bool, else false, {
        let denial = Denial { connection: packet.parties.tuple, cause: *cause, at: packet.now };
        let key = exchange::key(packet, false);
        if let Some(known) = A::denials().lookup(key)
            && known.cause() == *cause
            && packet.now <= known.at() + Denial::LIFETIME
        {
            known.set_at(packet.now);
            return false;
        }
        let _ = A::denials().insert(key, denial, 0);
        match DENIAL_COUNTS.lookup(*cause) {
            Some(count) => count.add(1),
            None => drop(DENIAL_COUNTS.insert(*cause, 1, BPF_NOEXIST.into())),
        }
        true
    }
}
