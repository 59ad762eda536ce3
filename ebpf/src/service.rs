//! Picks the backend of a connection to a host port or a Service.

use aya_ebpf::btf_maps::lpm_trie::Key;
use podlane_abi::{
    Affinity, Backend, BackendSet, ClientKey, Config, DropReason, Frontend, FrontendKey, Holder,
    Hook, MemberKey, Path, Route, Side, SlotKey, Tuple, maps::scalar, member,
};

use crate::{
    family::{Family, global},
    kernel, maps,
    packet::Packet,
    shared::{Lookup, Shared},
};

/// For how many seconds after the lease's end UDP flows stay with their backend. That outlasts a
/// restart of the agent.
const LEASE_GRACE: u32 = 120;

global! {
    /// If the packet is for a frontend, points `packet.route` at a backend, and says in its flags
    /// whether the client is to be hidden behind the node. Returns false if the packet is refused.
    pub fn pick_backend<A>(packet: &mut Packet<A>, config: &Config<A>) -> bool, else false, {
        let outcome = translate(packet, config);
        packet.passes(outcome)
    }
}

#[inline(always)]
fn translate<A: Family>(packet: &mut Packet<A>, config: &Config<A>) -> Result<(), DropReason> {
    if packet.key.tuple.dst.is_loopback() && !packet.is_from_stack() {
        return Ok(());
    }
    let is_local = maps::holder(packet.key.tuple.dst) == Holder::NODE;
    if !(is_local && dnat_to_host_port(packet)) {
        let Some(frontend) = find_frontend(packet, is_local) else { return Ok(()) };
        packet.frontend = frontend.get();
        if has(packet, Frontend::SHORTCUT)
            && !(is_shortcut_for_client(packet, config) && may_take_shortcut(packet, config))
        {
            return Ok(());
        }
        packet.is_shortcut = has(packet, Frontend::SHORTCUT);
        serve(packet)?;
        if packet.route.tuple.dst_port == 0 {
            packet.route.tuple.dst = config.node;
        }
    }
    // A pod would not answer these sources through the node.
    let client = &packet.key.tuple.src;
    if *client == packet.route.tuple.dst || client.is_loopback() {
        packet.route.flags = Route::MASQUERADED;
    }
    Ok(())
}

/// Whether the packet's frontend has one of [`Frontend`]'s flags.
#[inline(always)]
fn has<A>(packet: &Packet<A>, flag: u32) -> bool {
    packet.frontend.flags & flag != 0
}

#[inline(always)]
fn frontend_key<A: Family>(packet: &Packet<A>, address: A) -> FrontendKey<A> {
    FrontendKey::new(address, packet.key.tuple.dst_port, packet.key.protocol)
}

/// Whether the firewall keeps a connection from kube-proxy, so that the node serves it.
#[inline(never)]
pub fn is_untracked<A: Family>(tuple: &Tuple<A>, protocol: u8) -> bool {
    A::untracked_ports().lookup(FrontendKey::new(tuple.dst, tuple.dst_port, protocol)).is_some()
}

/// The pod behind the host port that a connection is for.
#[inline(never)]
pub fn find_host_port<A: Family>(tuple: &Tuple<A>, protocol: u8) -> Option<Shared<Backend<A>>> {
    let find = |at| A::host_ports().lookup(FrontendKey::new(at, tuple.dst_port, protocol));
    find(tuple.dst).or_else(|| find(A::ANY))
}

#[inline(never)]
fn dnat_to_host_port<A: Family>(packet: &mut Packet<A>) -> bool {
    let Some(pod) = find_host_port(&packet.key.tuple, packet.key.protocol) else { return false };
    // A flow that has been left to netfilter stays there. Conntrack's entry would clash with the programs' replies.
    if !packet.is_from_stack() && packet.current.address == packet.key.tuple.dst {
        return true;
    }
    set_backend(packet, pod.get(), Path::HOST_PORT);
    // Conntrack knows a flow that the programs have translated by the pod's address, so it stays theirs.
    packet.is_shortcut =
        !packet.is_from_stack() && packet.current.address != packet.route.tuple.dst;
    true
}

#[inline(never)]
fn find_frontend<A: Family>(packet: &Packet<A>, is_local: bool) -> Option<Shared<Frontend>> {
    let find = |address| A::frontends().lookup(frontend_key(packet, address));
    if is_local && is_untracked(&packet.key.tuple, packet.key.protocol) {
        return None;
    }
    find(packet.key.tuple.dst).or_else(|| is_local.then(|| find(A::ANY))?)
}

/// kube-proxy has other rules for the node's own pods and for the node, and may serve a NodePort on no other of its addresses.
#[inline(never)]
fn is_shortcut_for_client<A: Family>(packet: &Packet<A>, config: &Config<A>) -> bool {
    let (arrived, client) = (&packet.key.tuple, maps::holder(packet.key.tuple.src));
    if !has(packet, Frontend::EXTERNAL) {
        return packet.hook == Hook::FROM_POD && client == Holder::POD;
    }
    packet.hook == Hook::FROM_ENI
        && client == Holder::VACANT
        && (arrived.dst == config.node || maps::holder(arrived.dst) == Holder::VACANT)
}

/// Whether a connection that kube-proxy would translate can be translated here.
#[inline(never)]
fn may_take_shortcut<A: Family>(packet: &Packet<A>, config: &Config<A>) -> bool {
    let Tuple { src, dst, dst_port, .. } = packet.key.tuple;
    let current = &packet.current;
    let is_with_kube_proxy = current.address == dst && current.port == dst_port;
    config.fast_path != 0
        && !is_with_kube_proxy
        && is_lease_valid(packet.now, current.port != 0)
        && !maps::is_stack_range(src)
        && !maps::is_stack_range(dst)
}

/// Whether the maps can be trusted to say what kube-proxy would. Without the agent they go stale.
#[inline(always)]
pub fn is_lease_valid(now: u32, is_under_way: bool) -> bool {
    let grace = if is_under_way { LEASE_GRACE } else { 0 };
    let until = maps::scalar(scalar::FRONTENDS_LEASE);
    until == 0 || now < until + grace
}

#[inline(always)]
fn set_backend<A: Family>(packet: &mut Packet<A>, backend: Backend<A>, path: Path) {
    (packet.route.tuple.dst, packet.route.tuple.dst_port) = (backend.address, backend.port);
    packet.route.path = path;
}

/// Follows kube-proxy's rules. A Service with no endpoints gets port 0 as its backend, for which
/// the node's stack sends the refusal: a reset, or "port unreachable".
#[inline(always)]
fn serve<A: Family>(packet: &mut Packet<A>) -> Result<(), DropReason> {
    packet.route.path = Path::SERVICE;
    if packet.frontend.sources != 0
        && A::source_ranges()
            .get(&Key::new(
                32 + A::BITS,
                ClientKey { group: packet.frontend.sources, address: packet.key.tuple.src },
            ))
            .is_none()
    {
        return Err(DropReason::SOURCE_NOT_ALLOWED);
    }
    if has(packet, Frontend::NO_ENDPOINTS) {
        packet.route.tuple.dst_port = 0;
        return Ok(());
    }
    let is_from_node = packet.is_from_stack() && !maps::is_pod(packet.key.tuple.src);
    // The node sends from a `ClusterIP` that is also one of its own addresses.
    if (has(packet, Frontend::EXTERNAL) && (is_from_node || !has(packet, Frontend::KEEP_CLIENT)))
        || packet.key.tuple.src == packet.key.tuple.dst
    {
        packet.route.flags = Route::MASQUERADED;
    }
    let set = if packet.key.side == Side::WIRE {
        packet.frontend.outside
    } else {
        packet.frontend.inside
    };
    if packet.current.port != 0 && membership(set, packet.current).is_some() {
        set_backend(packet, packet.current, Path::SERVICE);
        return Ok(());
    }
    pick(packet, set)
}

#[inline(never)]
fn pick<A: Family>(packet: &mut Packet<A>, set: BackendSet) -> Result<(), DropReason> {
    let client = ClientKey { group: packet.frontend.affinity_group, address: packet.key.tuple.src };
    let expires = packet.now + packet.frontend.affinity_seconds;
    if packet.frontend.affinity_seconds != 0
        && let Some(last) = A::affinity().lookup(client)
        && last.expires() >= packet.now
    {
        let backend = last.backend();
        last.set_expires(expires);
        if membership(set, backend) == Some(member::ACTIVE) {
            set_backend(packet, backend, Path::SERVICE);
            return Ok(());
        }
    }
    let index = kernel::random().checked_rem(set.len).ok_or(DropReason::NO_LOCAL_ENDPOINTS)?;
    let backend =
        A::backends().read(SlotKey { set: set.id, index }).ok_or(DropReason::NO_ENDPOINTS)?;
    if packet.frontend.affinity_seconds != 0 {
        // Without the entry, the client is only placed afresh.
        let _ = A::affinity().insert(client, Affinity { backend, expires }, 0);
    }
    set_backend(packet, backend, Path::SERVICE);
    Ok(())
}

#[inline(always)]
fn membership<A: Family>(set: BackendSet, backend: Backend<A>) -> Option<u8> {
    A::members().read(MemberKey { set: set.id, backend })
}
