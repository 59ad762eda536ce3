//! Looks addresses and rules up in the maps of network policy.

use aya_ebpf::btf_maps::lpm_trie::Key;
use podlane_abi::{ANY_CLASS, ClientKey, Note, RemoteGeneration, RuleKey, Ruling, service};

use crate::{
    family::{Family, global},
    maps::POLICY_RULES,
    packet::Packet,
};

/// What a group of the `PEERS` trie says of an address. In a generation's group that is its class.
#[inline(never)]
pub fn class<A: Family>(group: u32, address: &A) -> u32 {
    let key = Key::new(32 + A::BITS, ClientKey { group, address: *address });
    A::peers().get(&key).copied().unwrap_or(ANY_CLASS)
}

#[inline(always)]
pub fn note(generation: u32, note: Note) -> u32 {
    let RuleKey { set, class, .. } = note.key(generation);
    read_note(generation, set, class)
}

#[inline(never)]
fn read_note(generation: u32, set: u32, class: u32) -> u32 {
    let key = Key::new(Note::BITS, RuleKey { generation, set, class, service: [0; 4] });
    POLICY_RULES.get(&key).map_or(0, |number| number.0)
}

#[inline(always)]
pub fn ask<A: Family>(packet: &Packet<A>, generation: u32, set: u32, class: u32) -> Ruling {
    match find(packet, generation, set, class) {
        Ruling::NO_RULES => find(packet, generation, set, ANY_CLASS),
        ruling => ruling,
    }
}

/// A fragment that is ahead of its first has the port 0, which only a rule without ports covers.
#[inline(never)]
pub fn find<A: Family>(packet: &Packet<A>, generation: u32, set: u32, class: u32) -> Ruling {
    let service = service(packet.key.protocol, packet.parties.tuple.dst_port).to_be_bytes();
    let key = Key::new(RuleKey::BITS, RuleKey { generation, set, class, service });
    POLICY_RULES.get(&key).copied().unwrap_or(Ruling::NO_RULES)
}

#[inline(always)]
pub fn remote_generation<A: Family>(packet: &Packet<A>) -> Option<RemoteGeneration> {
    Some(RemoteGeneration(note(packet.parties.generation, Note::RemoteGeneration)))
        .filter(|it| it.0 != 0)
}

global! {
    /// Whether the remote end has rules for the direction that the packet's replies take.
    pub fn could_deny_replies<A>(packet: &Packet<A>) -> bool, else true, {
        let Some(generation) = remote_generation(packet) else { return false };
        let tuple = &packet.parties.tuple;
        class(generation.egress_group(), &tuple.dst) != 0
            || class(generation.ingress_group(), &tuple.src) != 0
    }
}
