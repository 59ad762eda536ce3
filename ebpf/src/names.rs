//! Judges a connection by the domain names through which its client has learnt the server's address.
//!
//! [`crate::dns`] stores what pods have looked up, and `podlane_abi::Lookup` says how.

use podlane_abi::{
    Addr6, Grant, LookupKey, NameDigest, NameFinding, NameRanks, RuleKey, Side, dns_client_group,
    remote_pod_group,
};

use crate::{
    exchange,
    family::{Family, global},
    maps::{self, LOOKUPS},
    packet::{CtClass, Packet},
    rules,
    shared::{Entry, Lookup},
    table,
};

global! {
    /// Whether a rule with a domain name allows a connection that the client's other rules deny. `class` is
    /// the server's. If not, `packet.parties.finding` says why.
    pub fn is_allowed_by_name<A>(packet: &mut Packet<A>, class: &u32) -> bool, else false, {
        let parties = &packet.parties;
        let pod = rules::class(dns_client_group(parties.generation), &parties.tuple.src);
        // Whoever runs an allowed name's DNS must not get to lead the client to other pods or its node's credentials.
        if pod == 0
            || parties.tuple.dst.is_instance_service()
            || maps::is_pod(parties.tuple.dst)
            || rules::class(remote_pod_group(parties.generation), &parties.tuple.dst) != 0
        {
            return false;
        }
        let reach = rules::ask(packet, parties.generation, NameRanks::reach_set(parties.egress), *class);
        packet.parties.reach = NameRanks(reach.0);
        if packet.parties.reach == NameRanks::default() {
            return false;
        }
        packet.parties.finding = NameFinding::NEVER_ASKED;
        let is_allowed = has_grant(packet, pod) || (!packet.parties.is_new && has_allowed_tag(packet));
        if is_allowed {
            packet.parties.finding = NameFinding::NONE;
        }
        is_allowed
    }
}

#[inline(always)]
fn has_grant<A: Family>(packet: &mut Packet<A>, pod: u32) -> bool {
    for index in (0..).take(podlane_abi::Lookup::GRANTS) {
        match try_grant(packet, &[pod, index]) {
            GrantCheck::Allows => return true,
            GrantCheck::Fails => {}
            GrantCheck::IsMissing => break,
        }
    }
    false
}

#[derive(Clone, Copy)]
#[repr(u32)]
enum GrantCheck {
    Allows,
    Fails,
    IsMissing,
}

global! {
    /// Tries the grant at an index of a pod's look-up. An open connection outlasts its grant.
    fn try_grant<A>(packet: &mut Packet<A>, place: &[u32; 2]) -> GrantCheck, else GrantCheck::IsMissing, {
        let key = LookupKey { pod: place[0], address: Addr6::mapped(packet.parties.tuple.dst.into()) };
        // The grant is copied at once, since another look-up may get this one's memory.
        let Some(Grant { name, expires, priority: 1.. }) = LOOKUPS.lookup(key).map(|it| it.grant(place[1])) else {
            return GrantCheck::IsMissing;
        };
        if !is_in_rule(packet, name) {
            if packet.parties.finding == NameFinding::NEVER_ASKED {
                packet.parties.finding = NameFinding::OTHER_NAME;
            }
            return GrantCheck::Fails;
        }
        if packet.now > expires && !is_open(packet) {
            packet.parties.finding = NameFinding::EXPIRED;
            return GrantCheck::Fails;
        }
        if packet.parties.name_tag == 0 {
            packet.parties.name_tag = name.tag();
        }
        GrantCheck::Allows
    }
}

#[inline(always)]
fn is_open<A: Family>(packet: &Packet<A>) -> bool {
    if packet.ct_class == CtClass::Untracked {
        exchange::is_under_way(packet)
    } else {
        packet.is_under_way()
    }
}

/// Whether a rule that has this name, and the connection's port, comes before those that deny the server.
#[inline(always)]
fn is_in_rule<A: Family>(packet: &Packet<A>, name: NameDigest) -> bool {
    let RuleKey { generation, set, class, .. } =
        name.key(packet.parties.generation, packet.parties.egress);
    NameRanks(rules::find(packet, generation, set, class).0).is_within(packet.parties.reach)
}

global! {
    /// Whether the name that has allowed an open connection still does. Its look-up may have given way.
    fn has_allowed_tag<A>(packet: &Packet<A>) -> bool, else false, {
        packet.is_under_way()
            && replies_entry(packet).is_some_and(|entry| is_in_rule(packet, NameDigest::of_tag(entry.name_tag())))
    }
}

/// Has the entry of a connection that a name has allowed say which.
#[inline(always)]
pub fn remember<A: Family>(packet: &Packet<A>) {
    if packet.parties.name_tag != 0 {
        store_tag(packet);
    }
}

global! {
    /// Returns whether the connection has an entry for the tag.
    fn store_tag<A>(packet: &Packet<A>) -> bool, else false, {
        replies_entry(packet).inspect(|entry| entry.set_name_tag(packet.parties.name_tag)).is_some()
    }
}

#[inline(always)]
fn replies_entry<A: Family>(packet: &Packet<A>) -> Option<Entry<A>> {
    let entry = if packet.parties.is_reply {
        table::get(&packet.key)
    } else {
        table::get_reply_entry(packet)
    };
    entry.filter(|entry| entry.exit() != Side::WIRE)
}
