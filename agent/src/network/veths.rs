//! Connects a pod that has an address: its veth, its programs and its entries in the maps.

use std::{
    net::{IpAddr, Ipv4Addr},
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result, ensure};
use podlane_abi::{Addr, Holder, Hook};
use podlane_cni::protocol::{Bandwidth, HostPort, PodName, Wired};
use podlane_ipam::Mac;

use super::Network;
use crate::{
    datapath::transport,
    host::{self, GATEWAY, Link, PodNamespace, Snapshot},
    pod::{Interface, Label, Pods, Veth},
    policy::Interfaces,
    state::{self, PodLink},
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
    /// `pods` are all that the node has, this one included.
    pub async fn connect(
        &mut self,
        pod: PodLink<'_>,
        name: Option<PodName>,
        pods: &Pods,
        options: VethOptions,
        namespace: &OwnedFd,
    ) -> Result<Wired> {
        let Interface { key, addresses, veth, .. } = pod.interface;
        let address = addresses.ipv4;
        let inside = PodNamespace::open(namespace.as_fd(), &key.interface)?;
        let link = self.host.create_veth(&veth.link, &inside, address, options.mtu.into()).await?;
        if options.disables_ipv6 {
            inside.disable_ipv6()?;
        }
        if let Some(limits) = options.bandwidth {
            self.host.shape_veth(&link, &inside, limits).await?;
        }
        self.configure_veth(&Snapshot::default(), &pod, &link).await?;
        self.maps.set_local(address.into(), pod.local(&link))?;
        if !veth.host_ports.is_empty() {
            self.set_host_ports(pods)?;
        }
        for &range in &veth.exceptions.sources {
            self.maps.allow_source(link.index, range)?;
        }
        let has_default_route = inside.configure(address, link.mac).await?;
        self.host.set_alias(&link, &Label { key: key.clone(), address, name }.alias()).await?;
        Ok(wired(address, &link, host::pod_mac(address), has_default_route))
    }

    pub(super) async fn configure_veth(
        &mut self,
        snapshot: &Snapshot,
        pod: &PodLink<'_>,
        link: &Link,
    ) -> Result<()> {
        self.attacher.ensure(&self.host, link, &POD_HOOKS).await?;
        let address = pod.interface.addresses.ipv4;
        self.host.configure_veth(snapshot, link, address, self.node_address).await
    }

    pub async fn check(&self, interface: &Interface, namespace: &OwnedFd) -> Result<Wired> {
        let (name, address) = (&interface.veth.link, interface.addresses.ipv4);
        let link = self.host.link(name).await?.with_context(|| format!("{name} has gone"))?;
        ensure!(link.is_up, "the host's end {name} is down");
        let inside = PodNamespace::open(namespace.as_fd(), &interface.key.interface)?;
        let (pods_end, has_default_route) = inside.check(address).await?;
        Ok(wired(address, &link, pods_end.mac, has_default_route))
    }

    /// Takes a pod whose veth has gone out of the maps. `pods` are those that remain.
    pub fn forget(&mut self, address: Ipv4Addr, pods: &Pods) -> Result<()> {
        let outcome = self.maps.vacate(address.into());
        self.sweeper.wake();
        outcome.and_then(|()| self.set_host_ports(pods))
    }

    fn set_host_ports(&mut self, pods: &Pods) -> Result<()> {
        self.maps.set_host_ports(&state::host_ports(pods))?;
        self.sync_loopback_ports()
    }

    /// The interfaces that are in the maps, and belong to pods of Kubernetes.
    pub fn named_interfaces(&self, pods: &Pods) -> Interfaces {
        let named = pods.interfaces().filter_map(|(pod, interface)| {
            let address = interface.addresses.ipv4;
            let local = self.maps.locals().get(&address.into()).filter(|local| local.is_pod())?;
            Some((address, (pod.name.clone()?, local.ifindex)))
        });
        named.collect()
    }

    /// What the maps know of a running pod's veth, for when the ledger is lost.
    pub fn recall_veth(&self, address: Ipv4Addr, link: &Link) -> Veth {
        let local = self.maps.locals().get(&address.into());
        let theirs = self.maps.host_ports().iter().filter(|(_, to)| to.address == address.into());
        let host_ports = theirs.filter_map(|(from, to)| {
            Some(HostPort {
                host_ip: (from.address != Addr::ANY).then(|| Ipv4Addr::from(from.address).into()),
                host_port: from.port,
                pod_port: to.port,
                protocol: transport(from.protocol)?,
            })
        });
        Veth {
            link: link.name.clone(),
            host_ports: host_ports.collect(),
            shaped: local.is_some_and(|local| local.holder == Holder::STACK_POD),
            inherited_mac: local.filter(|_| !host::is_our_veth(link)).map(|l| Mac(l.macs[0])),
            ..Veth::default()
        }
    }
}

fn wired(address: Ipv4Addr, link: &Link, pod_mac: [u8; 6], has_default_route: bool) -> Wired {
    Wired {
        address: IpAddr::from(address).into(),
        gateway: GATEWAY.into(),
        mtu: link.mtu,
        mac: Mac(pod_mac).to_string(),
        host_link: link.name.clone(),
        host_mac: Mac(link.mac).to_string(),
        lacks_default_route: !has_default_route,
    }
}
