//! Judges a new connection by the rules of its *remote end*, which is a pod of another node.
//!
//! That pod's own node judges the connection too. But its agent may be late or down, and it cannot see
//! the backend behind one of this node's ports. Where both nodes see the same two ends, all the pod's
//! rules apply. Where this node translates the connection, only the cluster-wide ones do: the API lets
//! a NetworkPolicy go by the addresses that the pod's own node sees.

use podlane_abi::{
    ANY_CLASS, IpFamily, Note, Path, RemoteGeneration, RemoteSets, Route, Ruling, Side,
    TransitGeneration,
};

use crate::{
    exchange,
    family::{Family, global},
    ip::Part,
    maps,
    packet::{CtClass, Packet, tcp},
    rules,
};

/// Whose rules a packet must pass, besides those of this node's pods.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
enum RemoteEnd {
    Nobody,
    /// The client has addressed a local pod.
    Client,
    /// The client has addressed something that this node translates.
    TranslatedClient,
    /// A local client leaves with its own address.
    Server,
    /// A local client has called a frontend of this node, and leaves with the node's address.
    TranslatedServer,
}

global! {
    /// Returns a [`Ruling`].
    pub fn ask_remote_end<A>(packet: &Packet<A>) -> u32, else Ruling::NO_RULES.0, {
        let end = if is_clients(packet) { remote_end(packet) } else { RemoteEnd::Nobody };
        let ruling = match end {
            RemoteEnd::Nobody => Ruling::ALLOW,
            // The remote pod's own node reports these, and nothing is at stake if it is late.
            RemoteEnd::Client | RemoteEnd::Server if maps::is_audit() => Ruling::ALLOW,
            RemoteEnd::TranslatedClient => ask_cluster_egress(packet),
            _ => ask_about_local_pod(packet, end),
        };
        if ruling != Ruling::ALLOW && packet.is_from_stack() {
            exchange::forget(packet);
        }
        ruling.0
    }
}

/// Whether the packet can open a connection, or its entry shows that the client has sent it. A fragment
/// that is ahead of its first has no port to be judged by, and is of no use without it.
#[inline(always)]
fn is_clients<A: Family>(packet: &Packet<A>) -> bool {
    let parties = &packet.parties;
    (matches!(packet.ct_class, CtClass::New | CtClass::Untracked)
        || (packet.ct_class == CtClass::MidStream && !parties.is_new))
        && packet.part != Part::Later
        && !(parties.is_reply || parties.is_known_reply || parties.is_hairpinned)
}

#[inline(never)]
fn remote_end<A: Family>(packet: &Packet<A>) -> RemoteEnd {
    let (route, parties) = (&packet.route, &packet.parties);
    let has_new_server = matches!(route.path, Path::HOST_PORT | Path::SERVICE);
    // It is for the remote pod's own node to cut an open connection, where that node sees both its ends.
    let is_first = parties.is_new || packet.has_flag(tcp::SYN);
    if packet.key.side == Side::WIRE {
        return if has_new_server {
            RemoteEnd::TranslatedClient
        } else if is_first && route.path != Path::SNAT && maps::is_pod(route.tuple.dst) {
            RemoteEnd::Client
        } else {
            RemoteEnd::Nobody
        };
    }
    if maps::is_pod(parties.tuple.src) {
        let is_hidden = route.tuple.src != parties.tuple.src || route.has(Route::MASQUERADE_LATER);
        let is_for_frontend = parties.is_masqueraded || has_new_server;
        return match (is_hidden, route.exit) {
            (true, _) if is_for_frontend => RemoteEnd::TranslatedServer,
            (false, Side::WIRE) if is_first => RemoteEnd::Server,
            _ => RemoteEnd::Nobody,
        };
    }
    // The stack does not tell whether kube-proxy has chosen a local backend. If it has not, the client
    // has passed the same rules on its way in.
    let link = packet.origin.link;
    let is_from_wire = link != 0 && !maps::is_routed_by(link, parties.tuple.src);
    if is_from_wire && (parties.is_masqueraded || route.exit == Side::POD) {
        RemoteEnd::TranslatedClient
    } else {
        RemoteEnd::Nobody
    }
}

#[inline(never)]
fn ask_about_local_pod<A: Family>(packet: &Packet<A>, end: RemoteEnd) -> Ruling {
    let Some(generation) = rules::remote_generation(packet) else { return Ruling::ALLOW };
    let tuple = &packet.parties.tuple;
    let (group, remote, local) = match end {
        RemoteEnd::Client => (generation.egress_group(), &tuple.src, &tuple.dst),
        _ => (generation.ingress_group(), &tuple.dst, &tuple.src),
    };
    let sets = RemoteSets(rules::class(group, remote));
    if sets == RemoteSets::default() {
        return Ruling::ALLOW;
    }
    let class = rules::class(generation.local_group(), local);
    match ask(packet, generation, sets.cluster_wide(), class) {
        Ruling::UNDECIDED if end == RemoteEnd::TranslatedServer || sets.namespaced() == 0 => {
            Ruling::ALLOW
        }
        Ruling::UNDECIDED => ask(packet, generation, sets.namespaced(), class),
        ruling => ruling,
    }
}

#[inline(always)]
fn ask<A: Family>(
    packet: &Packet<A>,
    generation: RemoteGeneration,
    set: u32,
    class: u32,
) -> Ruling {
    if set == 0 {
        return Ruling::UNDECIDED;
    }
    let family = RemoteGeneration::family_class(IpFamily::of(A::ANY.into()));
    let find = |class| rules::find(packet, generation.0, set, class);
    let mut ruling = if class == ANY_CLASS { Ruling::NO_RULES } else { find(class) };
    if ruling == Ruling::NO_RULES {
        ruling = find(family);
    }
    if ruling == Ruling::NO_RULES { find(ANY_CLASS) } else { ruling }
}

#[inline(never)]
fn ask_cluster_egress<A: Family>(packet: &Packet<A>) -> Ruling {
    let parties = &packet.parties;
    let transit = rules::note(parties.generation, Note::TransitGeneration);
    if transit == 0 {
        return Ruling::ALLOW;
    }
    if parties.is_client_lost {
        return Ruling::NO_RULES;
    }
    let set = rules::class(TransitGeneration(transit).client_group(), &parties.tuple.src);
    if set == 0 {
        return Ruling::ALLOW;
    }
    rules::ask(packet, transit, set, rules::class(transit, &parties.tuple.dst))
}
