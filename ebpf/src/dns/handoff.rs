//! The pipeline's part: picks the packets that the DNS program is to read, and describes them.

use podlane_abi::{
    Addr6, Carrier, DNS_PORT, DnsPacket, DropReason, Hook, Local, Note, Side, dns_client_group,
    maps::scalar, protocol,
};

use crate::{
    family::{Family, global},
    ip::Part,
    kernel::{Skb, Verdict},
    maps::{self, DNS_HANDOFF},
    packet::{CtClass, Packet, tcp},
    parties, rules,
    shared::Lookup,
};

const UDP_HEADER: u8 = 8;

/// Returns whether the DNS program is to run next.
#[inline(always)]
pub fn prepare<A: Family>(skb: &mut Skb, packet: &Packet<A>, verdict: Verdict) -> bool {
    (packet.key.tuple.dst_port == DNS_PORT
        || packet.route.tuple.src_port == DNS_PORT
        || packet.part == Part::Later)
        && matches!(packet.hook, Hook::FROM_POD | Hook::TO_POD | Hook::FROM_ENI | Hook::LOOPBACK)
        && verdict != Verdict::DROP
        && hand_over(skb, packet, &verdict.0)
}

global! {
    fn hand_over<A>([skb], packet: &Packet<A>, verdict: &i32) -> bool, else false, {
        describe(skb, packet, *verdict).is_some()
    }
}

/// A query is read as its pod has sent it, and an answer as its pod gets it.
#[inline(always)]
fn describe<A: Family>(skb: &Skb, packet: &Packet<A>, verdict: i32) -> Option<()> {
    let (generation, is_observed) =
        (maps::policy_generation(), packet.now <= maps::scalar(scalar::OBSERVER_LEASE));
    if (generation == 0 && !is_observed) || packet.refusal != DropReason::NONE {
        return None;
    }
    let carrier = match (packet.key.protocol, packet.part) {
        (protocol::UDP, Part::Whole) => Carrier::DATAGRAM,
        (protocol::UDP, _) => Carrier::FRAGMENT,
        (protocol::TCP, Part::Whole) => Carrier::SEGMENT,
        _ => return None,
    };
    let (arrived, left) = (&packet.key.tuple, &packet.route.tuple);
    // A fragment that is ahead of its first has no ports.
    let is_answer = packet.route.exit == Side::POD
        && (left.src_port == DNS_PORT || packet.ct_class == CtClass::Untracked);
    let is_query =
        packet.hook == Hook::FROM_POD && arrived.dst_port == DNS_PORT && packet.part == Part::Whole;
    let (client, server, client_port) = match (is_answer, is_query) {
        (true, _) => (&left.dst, &left.src, left.dst_port),
        (_, true) => (&arrived.src, &arrived.dst, arrived.src_port),
        _ => return None,
    };
    let mut told = DnsPacket { verdict, carrier, client_port, ..DnsPacket::default() };
    let veth = maps::local(*client).filter(Local::is_pod)?.ifindex;
    if generation != 0 {
        let generations = [generation, rules::note(generation, Note::AuditGeneration)];
        for (set, generation) in told.sets.iter_mut().zip(generations) {
            let pod = if generation == 0 {
                0
            } else {
                rules::class(dns_client_group(generation), client)
            };
            if pod != 0 {
                (told.pod, *set) = (pod, [generation, egress_set::<A>(generation, veth)]);
            }
        }
    }
    if told.pod == 0 {
        told.pod = is_observed.then_some(veth)?;
    }
    (told.server, told.is_answer) = (Addr6::mapped((*server).into()), is_answer.into());
    locate_payload(skb, packet, &mut told)?;
    DNS_HANDOFF.lookup(0).map(|slot| slot.set(told))
}

#[inline(never)]
fn egress_set<A: Family>(generation: u32, veth: u32) -> u32 {
    parties::subject::<A>(generation, veth).egress
}

#[inline(always)]
fn locate_payload<A: Family>(skb: &Skb, packet: &Packet<A>, told: &mut DnsPacket) -> Option<()> {
    let (mut header, mut end) = (0, u32::from(packet.network) + packet.size);
    match told.carrier {
        Carrier::DATAGRAM => header = UDP_HEADER,
        Carrier::SEGMENT => {
            (header, told.tcp_flags) = (packet.tcp_length, packet.tcp_flags);
            told.position = packet.seq.wrapping_add(packet.has_flag(tcp::SYN).into());
            if skb.gso_size() != 0 {
                end = skb.len();
            }
        }
        _ => told.datagram_id = packet.id,
    }
    if packet.part == Part::Later {
        told.position = A::fragment_offset(skb, packet.transport).ok()?.into();
    }
    told.start = u32::from(packet.transport) + u32::from(header);
    told.length = end.checked_sub(told.start)?;
    Some(())
}
