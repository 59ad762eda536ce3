//! Picks the backend of a connection to a host port or a Service.

use aya_ebpf::btf_maps::lpm_trie::Key;
use podlane_abi::{
    Affinity, Backend, BackendSet, ClientKey, Config, DropReason, FlowKey, Frontend, FrontendKey,
    Holder, Hook, MemberKey, Path, Route, Side, SlotKey, Tuple, maps::scalar, member, protocol,
};

use crate::{
    family::{Family, global},
    kernel, maps,
    packet::Packet,
    shared::{Lookup, Shared},
    table,
};

/// For how many seconds after the lease's end UDP flows stay with their backend. That outlasts a
/// restart of the agent.
const LEASE_GRACE: u32 = 120;
const TFTP_PORT: u16 = 69;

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
        let Some(frontend) = find_frontend(packet, is_local) else {
            if packet.key.tuple.dst == config.node {
                relate_tftp(packet);
            }
            return Ok(());
        };
        if frontend.has(Frontend::SHORTCUT) && !may_take_shortcut(packet, config) {
            return Ok(());
        }
        packet.is_shortcut = frontend.has(Frontend::SHORTCUT);
        serve(packet, frontend)?;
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

#[inline(always)]
fn frontend_key<A: Family>(packet: &Packet<A>, address: A) -> FrontendKey<A> {
    FrontendKey::new(address, packet.key.tuple.dst_port, packet.key.protocol)
}

#[inline(never)]
fn dnat_to_host_port<A: Family>(packet: &mut Packet<A>) -> bool {
    let find = |address| A::host_ports().lookup(frontend_key(packet, address));
    let pod = find(packet.key.tuple.dst).or_else(|| find(A::ANY));
    pod.map(|pod| set_backend(packet, pod.get(), Path::HOST_PORT)).is_some()
}

/// A `ClusterIP` that is also on the node is there to be served by it, as node-local DNS is.
#[inline(never)]
fn find_frontend<A: Family>(packet: &Packet<A>, is_local: bool) -> Option<Shared<Frontend>> {
    let find = |address| A::frontends().lookup(frontend_key(packet, address));
    let exact = find(packet.key.tuple.dst).filter(|it| !is_local || it.has(Frontend::EXTERNAL));
    exact.or_else(|| is_local.then(|| find(A::ANY))?)
}

/// Whether a connection that kube-proxy would translate can be translated here.
#[inline(never)]
fn may_take_shortcut<A: Family>(packet: &Packet<A>, config: &Config<A>) -> bool {
    let Tuple { src, dst, dst_port, .. } = packet.key.tuple;
    let current = &packet.current;
    let is_with_kube_proxy = current.address == dst && current.port == dst_port;
    packet.hook == Hook::FROM_POD
        && config.fast_path != 0
        && !is_with_kube_proxy
        && is_lease_valid(packet.now, current.port != 0)
        && maps::holder(src) == Holder::POD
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

/// A TFTP server answers from a new port. If the request crossed the stack before SNAT, the answer
/// is handed to the stack with the pod's address, where conntrack's helper expects it.
#[inline(never)]
fn relate_tftp<A: Family>(packet: &mut Packet<A>) {
    if packet.key.protocol != protocol::UDP || packet.key.side != Side::WIRE {
        return;
    }
    let tuple = Tuple { src_port: TFTP_PORT, ..packet.key.tuple };
    if let Some(request) = table::find(&FlowKey { tuple, ..packet.key })
        && request.has(Route::MASQUERADED)
        && request.exit() == Side::STACK
        && request.expires() >= packet.now
    {
        set_backend(
            packet,
            Backend::new(request.tuple().dst, request.tuple().dst_port),
            Path::SNAT,
        );
    }
}

#[inline(always)]
fn set_backend<A: Family>(packet: &mut Packet<A>, backend: Backend<A>, path: Path) {
    (packet.route.tuple.dst, packet.route.tuple.dst_port) = (backend.address, backend.port);
    packet.route.path = path;
}

/// Follows kube-proxy's rules. A Service with no endpoints gets port 0 as its backend, for which
/// the node's stack sends the refusal: a reset, or "port unreachable".
#[inline(always)]
fn serve<A: Family>(packet: &mut Packet<A>, frontend: Shared<Frontend>) -> Result<(), DropReason> {
    packet.route.path = Path::SERVICE;
    if frontend.sources() != 0
        && A::source_ranges()
            .get(&Key::new(
                32 + A::BITS,
                ClientKey { group: frontend.sources(), address: packet.key.tuple.src },
            ))
            .is_none()
    {
        return Err(DropReason::SOURCE_NOT_ALLOWED);
    }
    if frontend.has(Frontend::NO_ENDPOINTS) {
        packet.route.tuple.dst_port = 0;
        return Ok(());
    }
    let is_from_node = packet.is_from_stack() && !maps::is_pod(packet.key.tuple.src);
    if frontend.has(Frontend::EXTERNAL) && (is_from_node || !frontend.has(Frontend::KEEP_CLIENT)) {
        packet.route.flags = Route::MASQUERADED;
    }
    let set = if packet.key.side == Side::WIRE { frontend.outside() } else { frontend.inside() };
    if packet.current.port != 0 && membership(set, packet.current).is_some() {
        set_backend(packet, packet.current, Path::SERVICE);
        return Ok(());
    }
    pick(packet, frontend, set)
}

#[inline(never)]
fn pick<A: Family>(
    packet: &mut Packet<A>,
    frontend: Shared<Frontend>,
    set: BackendSet,
) -> Result<(), DropReason> {
    let client = ClientKey { group: frontend.affinity_group(), address: packet.key.tuple.src };
    let expires = packet.now + frontend.affinity_seconds();
    if frontend.affinity_seconds() != 0
        && let Some(last) = A::affinity().lookup(client)
        && last.expires() >= packet.now
        && membership(set, last.backend()) == Some(member::ACTIVE)
    {
        last.set_expires(expires);
        set_backend(packet, last.backend(), Path::SERVICE);
        return Ok(());
    }
    let index = kernel::random().checked_rem(set.len).ok_or(DropReason::NO_LOCAL_ENDPOINTS)?;
    let backend =
        A::backends().read(SlotKey { set: set.id, index }).ok_or(DropReason::NO_ENDPOINTS)?;
    if frontend.affinity_seconds() != 0 {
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
