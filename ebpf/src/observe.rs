//! Counters, trace events and log lines.

use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::PerCpuArray};
use aya_log_ebpf::warn;
use podlane_abi::{
    Config, DropReason, Hook, Local, Path, Side, State, TableEvent, TraceEvent, maps::scalar,
    pod_drop_key,
};

use crate::{
    family::{Family, global},
    kernel::Skb,
    maps::{self, COUNTERS, DROPS, POD_DROPS, SCALARS},
    packet::Packet,
    shared::Lookup,
};

#[inline(always)]
pub fn count<const SIZE: usize>(counters: &PerCpuArray<u64, SIZE>, place: u32) {
    if let Some(counter) = counters.lookup(place) {
        counter.set(counter.get() + 1);
    }
}

/// Accounts for a packet that has been through the pipeline.
#[inline(always)]
pub fn record<A: Family>(skb: &mut Skb, packet: &Packet<A>) {
    if packet.refusal != DropReason::NONE {
        core::hint::cold_path();
        count(&DROPS, packet.refusal.0.into());
        // Every pod's kernel tries IPv6 when its link comes up, which says nothing about the pod.
        if packet.refusal != DropReason::NOT_IPV4 {
            count_pods_drop(skb, packet);
        }
    } else if packet.route.path == Path::STACK
        && matches!(
            (packet.hook, packet.route.exit),
            (Hook::LOOPBACK, Side::STACK) | (Hook::FROM_LINK | Hook::TO_LINK, _)
        )
    {
        // The node is talking to itself, or the packet only passes a link that is not podlane's.
        return;
    } else {
        count(&COUNTERS, packet.route.path.counter());
    }
    if let Some(filter) = A::trace_filter().read(0)
        && packet.now < filter.until
    {
        trace(packet, filter.address);
    }
}

global! {
    /// Counts a drop for the pod whose veth the packet is on, or else for the pod at either of its
    /// ends. Returns whether there is such a pod.
    fn count_pods_drop<A>([skb], packet: &Packet<A>) -> bool, else false, {
        let veth_of = |address| maps::local(address).filter(Local::is_pod).map(|pod| pod.ifindex);
        let veth = match packet.hook {
            Hook::FROM_POD | Hook::TO_POD => Some(skb.ifindex()),
            _ => veth_of(packet.route.tuple.dst)
                .or_else(|| veth_of(packet.key.tuple.dst))
                .or_else(|| veth_of(packet.key.tuple.src)),
        };
        let Some(veth) = veth else { return false };
        let key = pod_drop_key(veth, packet.refusal);
        match POD_DROPS.lookup(key) {
            Some(count) => count.add(1),
            None => drop(POD_DROPS.insert(key, 1, BPF_NOEXIST.into())),
        }
        true
    }
}

#[inline(never)]
fn trace<A: Family>(packet: &Packet<A>, address: A) {
    let (arrived, left) = (&packet.key.tuple, &packet.route.tuple);
    if address == A::ANY || [arrived.src, arrived.dst, left.src, left.dst].contains(&address) {
        let event = TraceEvent {
            arrived: packet.key,
            left: *left,
            length: packet.size,
            hook: packet.hook,
            exit: packet.route.exit,
            path: packet.route.path,
            reason: packet.refusal,
        };
        // A reader that falls behind loses events, and the packet is not held up.
        let _ = A::trace().output(event, 0);
    }
}

global! {
    /// Notes that a connection had to go without an entry, and for how long conntrack may know of
    /// it. Returns whether that was logged, as it is once a second.
    pub fn table_overflowed<A>(packet: &Packet<A>, config: &Config<A>) -> bool, else false, {
        let is_full = packet.refusal == DropReason::TABLE_FULL;
        let event = if is_full { TableEvent::OVERFLOWED } else { TableEvent::OUT_OF_MEMORY };
        count(&COUNTERS, event.counter());
        let Some(last) = SCALARS.lookup(scalar::UNRECORDED_UNTIL) else { return false };
        let until = packet.now + config.timeout(State::STREAM);
        let is_news = last.get() != until;
        last.set(until);
        if is_news && is_full {
            warn!(&(), "the flow table is full, so new NAT connections are refused: raise datapath.maxFlows");
        }
        is_news
    }
}
