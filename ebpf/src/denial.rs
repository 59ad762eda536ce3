//! Notes and counts the connections that network policy denies, or in an audit would.

use aya_ebpf::bindings::BPF_NOEXIST;
use podlane_abi::{Denial, DenialCause, FlowKey, NameFinding, Side};

use crate::{
    family::{Family, global},
    maps::DENIAL_COUNTS,
    packet::{CtClass, Origin, Packet},
    shared::Lookup,
};

/// A stray FIN, reset or ICMP error is nobody's attempt to connect.
#[inline(always)]
pub fn is_stray<A: Family>(packet: &Packet<A>) -> bool {
    matches!(packet.ct_class, CtClass::NeedsEntry | CtClass::IcmpError)
}

global! {
    /// Notes a denied connection, and counts it unless it has been noted already. Returns whether it
    /// is new. A failure here costs only the note.
    pub fn note_denial<A>(packet: &mut Packet<A>, cause: &DenialCause) -> bool, else false, {
        let is_audit = cause.is_audit != 0;
        if is_stray(packet) || (is_audit && packet.origin.flags & Origin::AUDITED != 0) {
            return false;
        }
        packet.parties.has_audited_denial = is_audit;
        let key = key(packet);
        // An audited connection stays open, and is judged again after every change.
        if let Some(known) = A::denials().lookup(key)
            && known.cause() == *cause
            && (packet.now <= known.at() + Denial::LIFETIME || (is_audit && packet.is_under_way()))
        {
            known.set_at(packet.now);
            return false;
        }
        let denial = Denial { connection: packet.parties.tuple, cause: *cause, at: packet.now };
        let _ = A::denials().insert(key, denial, 0);
        match DENIAL_COUNTS.lookup(*cause) {
            Some(count) => count.add(1),
            None => drop(DENIAL_COUNTS.insert(*cause, 1, BPF_NOEXIST.into())),
        }
        true
    }
}

global! {
    /// Forgets the denial of an open connection that is allowed by now. Returns whether there was one.
    pub fn forget_denial<A>(packet: &Packet<A>) -> bool, else false, {
        let mut was_noted = false;
        for finding in NameFinding::ALL {
            was_noted |= A::denials().remove(FlowKey { reserved: finding.0.into(), ..key(packet) }).is_ok();
        }
        was_noted
    }
}

/// The key of the client's packets, whichever end has sent this one.
#[inline(always)]
fn key<A: Family>(packet: &Packet<A>) -> FlowKey<A> {
    let tuple =
        if packet.parties.is_reply { packet.route.tuple.reversed() } else { packet.key.tuple };
    let reserved = packet.parties.finding.0.into();
    FlowKey { tuple, protocol: packet.key.protocol, side: Side::POD, reserved }
}
