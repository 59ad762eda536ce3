//! Connects a pod that has an address: its veth, its programs and its entries in the maps.

use std::{
    net::{IpAddr, Ipv4Addr},
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result, ensure};
use podlane_abi::{Addr, Backend, FrontendKey, Holder, Hook, Local, NO_ENI};
use podlane_cni::{
    error::{Code, Error},
    link,
    protocol::{HostPort, Wired},
};
use podlane_ipam::{Allocation, Eni, Key, Lease, Mac};
use tracing::info;

use super::{Agent, Pod, calls::Waiter, pod::Label};
use crate::{
    clock,
    datapath::{transport, transport_number},
    host::{self, GATEWAY, Link, PodNamespace, Snapshot},
    notices::Subject,
};

pub const POD_HOOKS: [Hook; 2] = [Hook::TO_POD, Hook::FROM_POD];

impl Agent {
    pub(super) async fn finish_add(&mut self, waiter: Waiter, lease: &Lease) {
        let Some((_, held)) = self.pool.ledger().get(&waiter.key) else { return };
        let held = held.clone();
        let present = self.host.link(&held.record.link).await.ok().flatten();
        if present.and_then(|link| Label::parse(&link.alias)).is_some_and(|l| l.key == held.key) {
            // The plugin asks again if it did not hear the answer.
            return waiter.reply.send(self.check(&held.key, &waiter.namespace).await);
        }
        match self.wire(&held, lease.address, &waiter.namespace).await {
            Ok(_) if waiter.reply.is_abandoned() => self.start_del(held.key, None),
            Ok(wired) => {
                let pod = held.record.title(&held.key);
                info!(pod, address = %lease.address, eni = %lease.eni, "added a pod");
                waiter.reply.accept(wired);
            }
            Err(error) => {
                if link::delete(&held.record.link).is_ok() {
                    self.release(&held.key);
                }
                self.refuse(waiter, ("WiringFailed", Code::WIRING.because(format!("{error:#}"))));
            }
        }
    }

    /// The pod's end comes up last, so no packet of its passes without the programs.
    async fn wire(
        &mut self,
        held: &Allocation<Pod>,
        address: Ipv4Addr,
        namespace: &OwnedFd,
    ) -> Result<Wired> {
        let pod = PodNamespace::open(namespace.as_fd(), &held.key.interface)?;
        let mtu = self.settings.mtu.pod.into();
        let link = self.host.create_veth(&held.record.link, &pod, address, mtu).await?;
        self.attacher.ensure(&self.host, &link, &POD_HOOKS).await?;
        let node = self.memory.instance.primary.address;
        self.host.configure_veth(&Snapshot::default(), &link, address, node).await?;
        self.maps.set_local(address.into(), self.local(address, held, &link))?;
        if !held.record.host_ports.is_empty() {
            self.write_host_ports()?;
        }
        pod.configure(address, link.mac).await?;
        let label = Label { key: held.key.clone(), address, name: held.record.name.clone() };
        self.host.set_alias(&link, &label.alias()).await?;
        Ok(wired(address, &link, host::pod_mac(address)))
    }

    pub(super) async fn check(&self, key: &Key, namespace: &OwnedFd) -> Result<Wired, Error> {
        let unknown = || Code::UNKNOWN_CONTAINER.because(format!("{key} has no address here"));
        let (address, held) = self.pool.ledger().get(key).ok_or_else(unknown)?;
        let inspect = async {
            let name = &held.record.link;
            let link = self.host.link(name).await?.with_context(|| format!("{name} has gone"))?;
            ensure!(link.is_up, "the host's end {name} is down");
            let inside =
                PodNamespace::open(namespace.as_fd(), &key.interface)?.check(address).await?;
            Ok(wired(address, &link, inside.mac))
        };
        inspect.await.map_err(|error| Code::WIRING.because(format!("{error:#}")))
    }

    /// A pod's entry in the map of the node's addresses.
    pub(super) fn local(&self, address: Ipv4Addr, held: &Allocation<Pod>, link: &Link) -> Local {
        let eni = held.eni.as_ref().and_then(|id| self.pool.ledger().eni(id));
        // Without a ledger, the map knows the ENI until EC2 has answered.
        let earlier =
            self.maps.locals().get(&address.into()).filter(|old| old.ifindex == link.index);
        let mac = held.record.inherited_mac.map_or(host::pod_mac(address), |mac| mac.0);
        Local {
            macs: [mac, link.mac],
            ifindex: link.index,
            since: 0,
            mtu: link.mtu.try_into().unwrap_or(u16::MAX),
            eni: eni.and_then(device_index).or(earlier.map(|old| old.eni)).unwrap_or(NO_ENI),
            holder: if held.record.shaped { Holder::SHAPED_POD } else { Holder::POD },
        }
    }

    pub(super) fn write_host_ports(&mut self) -> Result<()> {
        let entries = self.pool.ledger().allocations().flat_map(|(address, held)| {
            held.record.host_ports.iter().filter_map(move |port| {
                let host = match port.host_ip {
                    None => Addr::ANY,
                    Some(IpAddr::V4(host)) => host.into(),
                    Some(IpAddr::V6(_)) => return None,
                };
                let key = FrontendKey::new(host, port.host_port, transport_number(port.protocol));
                Some((key, Backend::new(address.into(), port.pod_port)))
            })
        });
        self.maps.set_host_ports(&entries.collect())
    }

    /// Squares the ledger with the pods that really run: it may be older than they are, or lost.
    pub(super) fn recover_pods(&mut self, snapshot: &Snapshot) -> Result<()> {
        let mut unfinished = Vec::new();
        for (address, held) in self.pool.ledger().allocations() {
            let label = snapshot.links.get(&held.record.link).and_then(|l| Label::parse(&l.alias));
            if label.is_none_or(|label| (label.address, &label.key) != (address, &held.key)) {
                unfinished.push(held.key.clone());
            }
        }
        for key in unfinished {
            self.release(&key);
        }
        for link in snapshot.links.values() {
            if let Some(Label { key, address, name }) = Label::parse(&link.alias) {
                let record = Pod { name, ..self.pod_in_maps(address, link) };
                if let Err(clash) = self.pool.adopt(&key, address, record, clock::millis()) {
                    let message = format!("{key} gets no network: {clash}; delete its pod");
                    self.notices.tell(Subject::Node, "WiringFailed", message);
                }
            } else if host::is_our_veth(link) {
                link::delete(&link.name).context("cannot delete the veth of an unfinished ADD")?;
            }
        }
        Ok(())
    }

    fn pod_in_maps(&self, address: Ipv4Addr, link: &Link) -> Pod {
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
        Pod {
            name: None,
            link: link.name.clone(),
            host_ports: host_ports.collect(),
            shaped: local.is_some_and(|local| local.holder == Holder::SHAPED_POD),
            inherited_mac: local.filter(|_| !host::is_our_veth(link)).map(|l| Mac(l.macs[0])),
        }
    }
}

pub fn device_index(eni: &Eni) -> Option<u8> {
    eni.device_index()?.try_into().ok()
}

fn wired(address: Ipv4Addr, link: &Link, pod_mac: [u8; 6]) -> Wired {
    Wired {
        address: IpAddr::from(address).into(),
        gateway: GATEWAY.into(),
        mtu: link.mtu,
        mac: Mac(pod_mac).to_string(),
        host_link: link.name.clone(),
        host_mac: Mac(link.mac).to_string(),
    }
}
