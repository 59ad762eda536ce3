//! Connects a pod that has an address: its veth, its programs and its entries in the maps.

use std::{
    net::IpAddr,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result, ensure};
use podlane_abi::{Holder, Hook, IpFamily};
use podlane_cni::protocol::{Bandwidth, HostPort, PodName, Wired};
use podlane_ipam::Mac;
use tokio::task::block_in_place;

use super::Network;
use crate::{
    datapath::transport,
    host::{self, Link, PodNamespace, Snapshot},
    pod::{Addresses, EgressLink, Interface, Label, Pods, Veth},
    policy::Interfaces,
    state::{self, Inventory, PodLink},
};

const POD_HOOKS: [Hook; 2] = [Hook::TO_POD, Hook::FROM_POD];

/// What the settings and the runtime ask of a new veth. These are not repaired later.
#[derive(Clone, Copy)]
pub struct VethOptions {
    pub mtu: u16,
    pub disables_ipv6: bool,
    pub bandwidth: Option<Bandwidth>,
}

impl Network {
    /// Whether an earlier ADD of this interface was completed.
    pub async fn is_connected(&self, interface: &Interface) -> bool {
        let link = self.host.link(&interface.veth.link).await.ok().flatten();
        link.and_then(|link| Label::parse(&link.alias))
            .is_some_and(|label| label.key == interface.key)
    }

    /// The pod's end comes up last, so that none of its packets passes without the programs.
    pub async fn connect(
        &mut self,
        interface: &Interface,
        name: Option<PodName>,
        inventory: &Inventory,
        options: VethOptions,
        namespace: &OwnedFd,
    ) -> Result<Wired> {
        let Interface { key, addresses, veth, .. } = interface;
        let inside = PodNamespace::open(namespace.as_fd(), &key.interface)?;
        let mtu = options.mtu.into();
        let mut link = self.host.create_veth(&veth.link, &inside, addresses.first, mtu).await?;
        if options.disables_ipv6 && addresses.all().all(|address| address.is_ipv4()) {
            inside.disable_ipv6()?;
        }
        if let Some(limits) = options.bandwidth {
            self.host.shape_veth(&link, &inside, limits).await?;
        }
        if let Some(branch) = interface.carrier.branch() {
            self.add_branch(branch, link.index)?;
        }
        if let Some(kind) = PodLink::all_of(interface, inventory).find_map(|pod| pod.network_kind())
        {
            self.maps.add_network_link(link.index, kind)?;
            self.host.set_group(&link, state::nat::NETWORK_LINK_GROUP).await?;
        }
        for pod in PodLink::all_of(interface, inventory) {
            self.configure_veth(&Snapshot::default(), &pod, &link).await?;
            if let Some(rule) = pod.source_rule() {
                let shared = self.shared_rules.iter().filter(|it| it.family() == rule.family());
                for &rule in [&rule].into_iter().chain(shared) {
                    self.host.add_own_source_rule(rule).await?;
                }
            }
            self.maps.set_local(pod.address, pod.local(&link))?;
            link.is_up = true;
        }
        if !veth.host_ports.is_empty() || interface.carrier.branch().is_some() {
            self.set_translations(inventory.pods())?;
        }
        for &range in &veth.exceptions.sources {
            self.maps.allow_source(link.index, range)?;
        }
        let all: Vec<_> = addresses.all().collect();
        let has_default_route = inside.configure(&all, link.mac).await?;
        self.host.set_alias(&link, &Label::of(name, interface).alias()).await?;
        Ok(wired(*addresses, &link, host::pod_mac(addresses.first), has_default_route))
    }

    pub(super) async fn configure_veth(
        &mut self,
        snapshot: &Snapshot,
        pod: &PodLink<'_>,
        link: &Link,
    ) -> Result<()> {
        if pod.address == pod.interface.addresses.first || link.name != pod.interface.veth.link {
            self.attacher.ensure(&self.host, link, &POD_HOOKS).await?;
        }
        let family = IpFamily::of(pod.address);
        let node = self.node_addresses.iter().copied().find(|&address| family.has(address));
        let node = node.with_context(|| format!("the node has no {family} address"))?;
        self.host.configure_veth(snapshot, link, (pod.address, pod.mac()), node).await
    }

    pub async fn check(&self, interface: &Interface, namespace: &OwnedFd) -> Result<Wired> {
        let (name, addresses) = (&interface.veth.link, interface.addresses);
        let link = self.host.link(name).await?.with_context(|| format!("{name} has gone"))?;
        ensure!(link.is_up, "the host's end {name} is down");
        let inside = PodNamespace::open(namespace.as_fd(), &interface.key.interface)?;
        let (pods_end, has_default_route) =
            inside.check(&addresses.own().collect::<Vec<_>>()).await?;
        Ok(wired(addresses, &link, pods_end.mac, has_default_route))
    }

    /// Takes a pod whose veth has gone out of the maps. `inventory` has released it.
    pub fn forget(&mut self, addresses: Addresses, inventory: &Inventory) -> Result<()> {
        let pods = inventory.pods();
        let mut left = addresses.all().filter(|&address| !pods.has_address(address));
        let outcome = left.try_for_each(|address| {
            let unused = inventory.sources().unused_addresses().find(|it| address == it.0);
            self.maps.vacate(address, unused.map(|(_, eni)| eni))
        });
        self.sweeper.wake();
        outcome.and_then(|()| self.set_translations(pods))
    }

    /// Tells both paths of the pods' host ports, and netfilter of the pods that keep their addresses.
    fn set_translations(&mut self, pods: &Pods) -> Result<()> {
        self.maps.set_host_ports(&state::nat::host_ports(pods))?;
        block_in_place(|| self.nat.set_pods(pods))
    }

    /// The interfaces that are in the maps, and belong to pods of Kubernetes.
    pub fn named_interfaces(&self, pods: &Pods) -> Interfaces {
        let addresses = pods.interfaces().flat_map(|(pod, interface)| {
            interface.addresses.all().map(move |address| (pod, address))
        });
        let named = addresses.filter_map(|(pod, address)| {
            let local = self.maps.locals().get(&address).filter(|local| local.is_pod())?;
            Some((address, (pod.name.clone()?, local.ifindex)))
        });
        named.collect()
    }

    /// What the maps know of a running pod's veth, for when the ledger is lost.
    pub fn recall_veth(&self, snapshot: &Snapshot, addresses: Addresses, link: &Link) -> Veth {
        let local = self.maps.locals().get(&addresses.first);
        let theirs = self.maps.host_ports().iter().filter(|(_, to)| addresses.contains(to.address));
        let mut host_ports = Vec::new();
        for (from, to) in theirs {
            let host_ip = (!from.address.is_unspecified()).then_some(from.address);
            let port = transport(from.protocol).map(|protocol| HostPort {
                host_ip,
                host_port: from.port,
                pod_port: to.port,
                protocol,
            });
            host_ports.extend(port.filter(|port| !host_ports.contains(port)));
        }
        let egress_link = addresses.egress().and_then(|address| {
            let other = self.maps.locals().get(&address).filter(|it| it.ifindex != link.index)?;
            let link = snapshot.links.values().find(|link| link.index == other.ifindex)?;
            Some(EgressLink { link: link.name.clone(), mac: Mac(other.macs[0]) })
        });
        Veth {
            link: link.name.clone(),
            host_ports,
            shaped: local.is_some_and(|local| local.holder == Holder::STACK_POD),
            inherited_mac: local.filter(|_| !host::is_our_veth(link)).map(|l| Mac(l.macs[0])),
            egress_link,
            ..Veth::default()
        }
    }
}

/// An egress address is left out, so that nobody takes it for the pod's.
fn wired(addresses: Addresses, link: &Link, pod_mac: [u8; 6], has_default_route: bool) -> Wired {
    let with_gateway = |address: IpAddr| (address.into(), host::gateway(IpFamily::of(address)));
    let (address, gateway) = with_gateway(addresses.first);
    Wired {
        address,
        gateway,
        second: addresses.own().nth(1).map(with_gateway),
        mtu: link.mtu,
        mac: Mac(pod_mac).to_string(),
        host_link: link.name.clone(),
        host_mac: Mac(link.mac).to_string(),
        lacks_default_route: !has_default_route,
        further: Vec::new(),
    }
}
