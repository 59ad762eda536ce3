//! This node's part of `kubectl podlane connectivity`.
//!
//! A probe is sent from inside the network namespace of a pod that already runs, so it takes the way
//! that the pod's own packets do, and leaves nothing behind.

mod ping;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr, UdpSocket},
    os::{fd::AsFd, unix::fs::MetadataExt},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use podlane_abi::{IpFamily, protocol, wide::FlowKey};
use podlane_messages::probes::{Probe, ProbeReply, ProbeSource, ProbeSources, ProbeTarget};
use socket2::{Domain, Socket, Type};

use crate::{
    clock,
    datapath::{Denials, Lookups},
    host::within,
    query,
    report::NodeReport,
};

const PATIENCE: Duration = Duration::from_secs(3);
const OWN_NAMESPACE: &str = "/proc/self/ns/net";

fn node_report() -> Result<NodeReport> {
    let report = query::report();
    report.node.with_context(|| report.reason.unwrap_or_default())
}

/// Lists one pod for each ENI and family, by preference one that no policy selects. A node that has no such pod stands in itself.
pub fn list_sources() -> Result<ProbeSources> {
    let (node, maps) = (node_report()?, Lookups::open()?);
    // A pod's own security groups stop probes on purpose, and nothing on the node can tell that they have.
    let mut pods: Vec<_> = node.pods.iter().filter(|pod| pod.branch.is_none()).collect();
    pods.sort_by_key(|pod| maps.has_rules(pod.address));
    let candidates: Vec<_> =
        pods.into_iter().flat_map(|pod| pod.addresses.iter().map(move |&it| (pod, it))).collect();
    let namespaces = namespaces_of(&candidates.iter().map(|it| it.1).collect())?;
    let (primary, mut by_eni) = (&node.instance.primary.id, BTreeMap::new());
    for (pod, address) in candidates.into_iter().filter(|it| namespaces.contains_key(&it.1)) {
        let eni = pod.eni.as_ref().filter(|_| address.is_ipv4()).unwrap_or(primary).to_string();
        let source = ProbeSource { address, eni: eni.clone(), pod: Some(pod.pod.clone()) };
        by_eni.entry((eni, address.is_ipv6())).or_insert(source);
    }
    let mut sources: Vec<_> = by_eni.into_values().collect();
    if sources.is_empty() {
        let own = |address| ProbeSource { address, eni: primary.to_string(), pod: None };
        sources.extend(node.instance.addresses().take(2).map(own));
    }
    let firewall_rule = node.datapath.foreign_rule;
    Ok(ProbeSources { sources, pods: node.pods.len(), firewall_rule })
}

/// Sends the probes side by side, and returns their replies in the same order.
pub fn send_all(probes: &[Probe]) -> Result<Vec<ProbeReply>> {
    let (node, maps) = (node_report()?, Lookups::open()?);
    let namespaces = namespaces_of(&probes.iter().map(|probe| probe.from).collect())?;
    let send = |probe: &Probe| {
        let mtu = maps.path_mtu(probe.target.address()).min(node.datapath.pod_mtu);
        let namespace = namespaces.get(&probe.from).context("the pod has gone")?;
        within(namespace.as_fd(), || Ok(send(probe.target, mtu)?))
    };
    let start = clock::second();
    let replies: Vec<_> = thread::scope(|scope| {
        let running: Vec<_> = probes.iter().map(|probe| scope.spawn(|| send(probe))).collect();
        let outcomes =
            running.into_iter().map(|probe| probe.join().expect("a probe does not panic"));
        outcomes
            .map(|it| it.unwrap_or_else(|error| (ProbeReply::NotSent(format!("{error:#}")), 0)))
            .collect()
    });
    // A node judges both ends of its pods' connections, so it knows of every denial.
    let mut denials = Denials::open()?.recent()?;
    denials.retain(|_, denial| denial.at >= start);
    let judge = |(probe, (reply, port))| match reply {
        ProbeReply::Silent if denials.keys().any(|key| is_of(probe, port, key)) => {
            ProbeReply::Denied
        }
        other => other,
    };
    Ok(probes.iter().zip(replies).map(judge).collect())
}

/// A Service's address may have been translated before its packet was judged, so the probe's `port` tells.
fn is_of(probe: &Probe, port: u16, FlowKey { tuple, protocol: number, .. }: &FlowKey) -> bool {
    tuple.src == probe.from
        && match probe.target {
            ProbeTarget::Ping(to) => {
                tuple.dst == to && ![protocol::TCP, protocol::UDP].contains(number)
            }
            ProbeTarget::Tcp(_) => (*number, tuple.src_port) == (protocol::TCP, port),
            ProbeTarget::Dns(_) => (*number, tuple.src_port) == (protocol::UDP, port),
        }
}

/// The network namespaces that have these addresses, among those of the node's processes.
fn namespaces_of(addresses: &BTreeSet<IpAddr>) -> Result<BTreeMap<IpAddr, File>> {
    let others = fs::read_dir("/proc")?.flatten().map(|process| process.path().join("ns/net"));
    let (mut seen, mut found) = (BTreeSet::new(), BTreeMap::new());
    for namespace in others.chain([OWN_NAMESPACE.into()]).filter_map(|path| File::open(path).ok()) {
        if seen.insert(namespace.metadata()?.ino()) {
            let own = || Ok(addresses.iter().copied().filter(|&it| is_own(it)).collect::<Vec<_>>());
            for address in within(namespace.as_fd(), own)? {
                found.insert(address, namespace.try_clone()?);
            }
        }
    }
    Ok(found)
}

/// The kernel answers an address of its own from that same address. Asking sends nothing.
fn is_own(address: IpAddr) -> bool {
    udp_to((address, 9).into()).and_then(|it| it.local_addr()).is_ok_and(|it| it.ip() == address)
}

fn udp_to(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((IpFamily::of(address.ip()).any(), 0))?;
    socket.connect(address).map(|()| socket)
}

/// Also returns the source port of a probe that has one.
fn send(target: ProbeTarget, mtu: u16) -> io::Result<(ProbeReply, u16)> {
    let any = SocketAddr::new(IpFamily::of(target.address()).any(), 0);
    let kind = if matches!(target, ProbeTarget::Tcp(_)) { Type::STREAM } else { Type::DGRAM };
    let socket = Socket::new(Domain::for_address(any), kind, None)?;
    socket.bind(&any.into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |own| own.port());
    let outcome = match target {
        ProbeTarget::Ping(address) => ping::measure(address, mtu),
        ProbeTarget::Tcp(address) => {
            socket.connect_timeout(&address.into(), PATIENCE).map(|()| ProbeReply::Answered)
        }
        ProbeTarget::Dns(address) => {
            let socket = UdpSocket::from(socket);
            ask_dns(&socket, address).or_else(|_| ask_dns(&socket, address))
        }
    };
    let reply = outcome.unwrap_or_else(|error| match error.kind() {
        ErrorKind::ConnectionRefused => ProbeReply::Refused,
        ErrorKind::TimedOut | ErrorKind::WouldBlock | ErrorKind::HostUnreachable => {
            ProbeReply::Silent
        }
        _ => ProbeReply::NotSent(error.to_string()),
    });
    Ok((reply, port))
}

/// Any answer will do, since it is the way to the server that is tried.
fn ask_dns(socket: &UdpSocket, server: SocketAddr) -> io::Result<ProbeReply> {
    const HEADER: &[u8] = b"PL\x01\0\0\x01\0\0\0\0\0\0";
    const QUESTION: &[u8] = b"\x0akubernetes\x07default\x03svc\x07cluster\x05local\0\0\x01\0\x01";
    socket.connect(server)?;
    socket.set_read_timeout(Some(PATIENCE / 2))?;
    socket.send(&[HEADER, QUESTION].concat())?;
    socket.recv(&mut [0; 512]).map(|_| ProbeReply::Answered)
}
