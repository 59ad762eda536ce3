//! Judges a connection by network policy, at its first packet and again after every change.

use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::lpm_trie::Key};
use podlane_abi::{
    ANY_CLASS, Config, Denial, DenialCause, DropReason, FlowKey, Route, RuleKey, Ruling, Side,
    State, service,
};

use crate::{
    family::{Family, global},
    kernel::Skb,
    maps::{DENIAL_COUNTS, POLICY, POLICY_RULES, policy_generation},
    packet::{Packet, Role},
    parties,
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
        let is_untracked = packet.role == Role::Untracked;
        packet.parties.is_reply =
            packet.route.has(Route::REPLY) || (is_untracked && answers_exchange(packet));
        let mut ruling = judge(skb, packet, config);
        if packet.parties.generation != policy_generation() {
            // The agent may have deleted some of the entries that were looked for.
            packet.parties.generation = policy_generation();
            ruling = judge(skb, packet, config);
        }
        if ruling != Ruling::ALLOW {
            // A stray FIN, reset or ICMP error is nobody's attempt to connect.
            let is_stray = matches!(packet.role, Role::Follows | Role::Reports);
            if !is_stray {
                record(packet, &DenialCause { ruling, is_audit: is_audit().into() });
            }
            if !is_audit() {
                packet.refusal = if is_stray { DropReason::NO_FLOW } else { DropReason::POLICY_DENIED };
                return false;
            }
        }
        if is_untracked && packet.parties.is_guarded {
            renew_exchange(packet, config);
        }
        true
    }
}

#[inline(always)]
fn judge<A: Family>(skb: &mut Skb, packet: &mut Packet<A>, config: &Config<A>) -> Ruling {
    Ruling(if parties::identify(skb, packet, config) { ask_both_ends(packet) } else { 0 })
}

global! {
    /// Returns a [`Ruling`].
    fn ask_both_ends<A>(packet: &Packet<A>) -> u32, else Ruling::NO_RULES.0, {
        let parties = &packet.parties;
        if parties.egress != 0 {
            let server = parties::class(parties.generation, parties.tuple.dst);
            let ruling = ask(packet, parties.egress, server);
            if ruling != Ruling::ALLOW {
                return ruling.0;
            }
        }
        if parties.ingress == 0 {
            return Ruling::ALLOW.0;
        }
        let client = match parties.hidden_class {
            0 => parties::class(parties.generation, parties.tuple.src),
            hidden => hidden - 1,
        };
        ask(packet, parties.ingress, client).0
    }
}

/// A fragment that is ahead of its first has the port 0, which only a rule without ports covers.
#[inline(never)]
fn ask<A: Family>(packet: &Packet<A>, set: u32, class: u32) -> Ruling {
    let (generation, port) = (packet.parties.generation, packet.parties.tuple.dst_port);
    let service = service(packet.key.protocol, port).to_be_bytes();
    let find = |class| {
        POLICY_RULES.get(&Key::new(RuleKey::BITS, RuleKey { generation, set, class, service }))
    };
    find(class).or_else(|| find(ANY_CLASS)).copied().unwrap_or(Ruling::NO_RULES)
}

/// The key under which a packet is noted here, whichever program sees it.
#[inline(always)]
fn key<A: Family>(packet: &Packet<A>, is_reversed: bool) -> FlowKey<A> {
    let tuple = if is_reversed { packet.key.tuple.reversed() } else { packet.key.tuple };
    FlowKey::new(tuple, packet.key.protocol, Side::POD)
}

#[inline(never)]
fn answers_exchange<A: Family>(packet: &Packet<A>) -> bool {
    A::exchanges().lookup(key(packet, true)).is_some_and(|until| packet.now <= until.get())
}

#[inline(never)]
fn renew_exchange<A: Family>(packet: &Packet<A>, config: &Config<A>) {
    let key = key(packet, packet.parties.is_reply);
    let until = packet.now + config.timeout(State::STREAM);
    match A::exchanges().lookup(key) {
        Some(known) => known.set(until),
        // Without the entry, a reply is judged as if it opened a connection.
        None => drop(A::exchanges().insert(key, until, 0)),
    }
}

global! {
    /// Notes a denied connection, and counts it unless it has been noted lately. Returns whether it
    /// is new. A failure here costs only the note.
    fn record<A>(packet: &Packet<A>, cause: &DenialCause) -> bool, else false, {
        let denial = Denial { connection: packet.parties.tuple, cause: *cause, at: packet.now };
        let key = key(packet, false);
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
