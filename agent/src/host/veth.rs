//! A pod's veth pair: both its ends.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsRawFd, BorrowedFd},
    os::unix::net::UnixDatagram,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::try_join_all;
use netlink_packet_route::{
    address::AddressScope,
    link::{InfoData, InfoVeth},
};
use podlane_abi::IpFamily;
use podlane_cni::protocol::Bandwidth;
use podlane_state::host::{MAIN, PODS, Route, everywhere, gateway, host_mac, pod_mac};
use rtnetlink::{LinkUnspec, LinkVeth};
use rustix::{
    io::Errno,
    net::netdevice,
    thread::{LinkNameSpaceType, move_into_link_name_space},
};

use super::{Host, Link, Snapshot, is_errno, sysctl};

/// Inside a pod, the metric and the table of a further interface are this plus its index.
const ADDITIONAL_LINKS: u32 = 7100;

/// Deletes a veth pair, and calls `report` as soon as it is down and its name is free. It returns
/// later, since the kernel then waits several times for its other CPUs.
pub fn delete_veth(name: &str, report: impl FnOnce(io::Result<()>)) {
    thread::scope(|scope| {
        let until_gone = || {
            let socket = UnixDatagram::unbound()?;
            let deletion =
                thread::Builder::new().spawn_scoped(scope, || podlane_cni::link::delete(name))?;
            // Unlike netlink, this request does not need the lock that the deletion holds.
            while !deletion.is_finished() {
                if netdevice::name_to_index(&socket, name) == Err(Errno::NODEV) {
                    return Ok(());
                }
                thread::sleep(Duration::from_millis(1));
            }
            deletion.join().unwrap_or_else(|_| Err(io::Error::other("a thread panicked")))
        };
        report(until_gone());
    });
}

/// Does some work on a thread that ends in another network namespace.
pub fn within<T: Send>(
    namespace: BorrowedFd<'_>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let enter = || {
        move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network))
            .context("CNI_NETNS is not a network namespace")?;
        work()
    };
    thread::scope(|scope| scope.spawn(enter).join()).map_err(|_| anyhow!("a thread panicked"))?
}

/// A pod's network namespace, and the name of its link there.
pub struct PodNamespace<'a> {
    descriptor: BorrowedFd<'a>,
    inside: Host,
    ifname: &'a str,
}

impl<'a> PodNamespace<'a> {
    pub fn open(descriptor: BorrowedFd<'a>, ifname: &'a str) -> Result<Self> {
        let runtime = tokio::runtime::Handle::current();
        // A socket stays in the namespace that it was made in.
        let inside = within(descriptor, || {
            let _context = runtime.enter();
            Host::connect()
        })?;
        Ok(Self { descriptor, inside, ifname })
    }

    pub fn disable_ipv6(&self) -> Result<()> {
        // A kernel without IPv6 has no such setting.
        let settings = ["ipv6/conf/all/disable_ipv6", "ipv6/conf/default/disable_ipv6"];
        within(self.descriptor, || {
            settings
                .iter()
                .filter(|name| sysctl::get(name).is_some())
                .try_for_each(|name| sysctl::set(name, 1))
        })
    }

    async fn link(&self) -> Result<Link> {
        self.inside
            .link(self.ifname)
            .await?
            .with_context(|| format!("the pod has no link {}", self.ifname))
    }

    /// Sets up the pod's end. `host_mac` is that of the other. Returns whether it has become the pod's
    /// default route, which it does unless the pod has one.
    pub async fn configure(&self, addresses: &[IpAddr], host_mac: [u8; 6]) -> Result<bool> {
        let link = self.link().await?;
        self.inside.ensure_up(&link).await?;
        let families: Vec<_> = addresses.iter().map(|&address| IpFamily::of(address)).collect();
        let routes = self.inside.routes(&families).await?;
        let is_first = |address: IpAddr| {
            !routes.iter().any(|route| route.is_default() && route.family().has(address))
        };
        let add = |&address| self.add_address(&link, address, host_mac, is_first(address));
        try_join_all(addresses.iter().map(add)).await?;
        Ok(addresses.first().copied().is_some_and(is_first))
    }

    async fn add_address(
        &self,
        link: &Link,
        address: IpAddr,
        host_mac: [u8; 6],
        is_first: bool,
    ) -> Result<()> {
        let (inside, family) = (&self.inside, IpFamily::of(address));
        inside.ensure_address(link, address, AddressScope::Universe).await?;
        let direct = Route::direct(gateway(family), link.index);
        if is_first {
            self.add_routes(direct).await?;
        } else {
            // The first serve sockets that are bound to the link, and the others its address.
            let own = ADDITIONAL_LINKS + link.index;
            self.add_routes(Route { metric: own, ..direct }).await?;
            self.add_routes(Route { table: own, ..direct }).await?;
            inside.add_source_rule(address, own).await?;
        }
        inside.add_neighbour(link, gateway(family), host_mac).await
    }

    /// Adds the route to the gateway, and a default route like it. IPv6's gateway is link-local, and
    /// so needs none.
    async fn add_routes(&self, direct: Route) -> Result<()> {
        let family = direct.family();
        if family == IpFamily::V4 {
            self.inside.add_route(&direct).await?;
        }
        let (destination, gateway) = (everywhere(family), Some(gateway(family)));
        self.inside.add_route(&Route { destination, gateway, ..direct }).await
    }

    /// Checks that the pod's end is up and has its addresses. Returns it, and whether it has a default
    /// route for each in any table, since a chained plugin may move or replace routes.
    pub async fn check(&self, addresses: &[IpAddr]) -> Result<(Link, bool)> {
        let mut snapshot = self.inside.snapshot().await?;
        let link = snapshot
            .links
            .remove(self.ifname)
            .with_context(|| format!("the pod has no link {}", self.ifname))?;
        ensure!(link.is_up, "the pod's link {} is down", link.name);
        if let Some(address) = addresses.iter().find(|address| !link.addresses.contains(address)) {
            bail!("the pod's link {} lacks its address {address}", link.name);
        }
        let has_way_out = |&address: &IpAddr| {
            let wanted = (everywhere(IpFamily::of(address)), link.index);
            snapshot.routes.iter().any(|route| (route.destination, route.link) == wanted)
        };
        let has_default_routes = addresses.iter().all(has_way_out);
        Ok((link, has_default_routes))
    }
}

impl Host {
    /// Makes the pair with each end in its place, since moving one would wait for RCU.
    pub async fn create_veth(
        &self,
        name: &str,
        pod: &PodNamespace<'_>,
        address: IpAddr,
        mtu: u32,
    ) -> Result<Link> {
        let peer = LinkUnspec::new_with_name(pod.ifname).address(pod_mac(address).into()).mtu(mtu);
        let peer = peer.setns_by_fd(pod.descriptor.as_raw_fd()).build();
        let pair =
            LinkVeth::new(name, pod.ifname).set_info_data(InfoData::Veth(InfoVeth::Peer(peer)));
        match self
            .0
            .link()
            .add(pair.address(host_mac(address).into()).mtu(mtu).build())
            .execute()
            .await
        {
            Err(error) if is_errno(&error, libc::EEXIST) => {
                bail!("the pod already has a link named {}", pod.ifname)
            }
            created => created.with_context(|| format!("cannot create the veth {name}"))?,
        }
        self.link(name).await?.with_context(|| format!("{name} has gone again, and so has the pod"))
    }

    /// Each direction is limited at the end that sends it.
    pub async fn shape_veth(
        &self,
        link: &Link,
        pod: &PodNamespace<'_>,
        limits: Bandwidth,
    ) -> Result<()> {
        self.limit_rate(link, limits.ingress).await?;
        pod.inside.limit_rate(&pod.link().await?, limits.egress).await
    }

    /// Sets up the host's end for one of the pod's addresses, as far as `snapshot` shows it to be lacking.
    pub async fn configure_veth(
        &self,
        snapshot: &Snapshot,
        link: &Link,
        (pod, pods_mac): (IpAddr, [u8; 6]),
        node: IpAddr,
    ) -> Result<()> {
        if pod.is_ipv4() {
            sysctl::prepare_veth(&link.name)?;
            self.ensure_address(link, gateway(IpFamily::V4), AddressScope::Host).await?;
            self.ensure_up(link).await?;
        } else if !snapshot.routes.iter().any(|route| {
            (route.table, route.destination, route.link) == (PODS, pod.into(), link.index)
        }) {
            sysctl::prepare_veth_for_ipv6(&link.name)?;
            self.ensure_up(link).await?;
            // The link cannot ask for the pod until its own link-local address has been checked.
            self.add_neighbour(link, pod, pods_mac).await?;
        }
        for table in [MAIN, PODS] {
            // Under `route_localnet`, which kube-proxy sets, the node would otherwise send from the gateway's address.
            let plain = Route { table, ..Route::direct(pod, link.index) };
            let route = Route { source: Some(node), ..plain };
            // The kernel refuses a source while no link has it.
            let is_routed = snapshot.routes.contains(&route)
                || self.add_route(&route).await.is_ok()
                || snapshot.routes.contains(&plain);
            if !is_routed {
                self.add_route(&plain).await?;
            }
        }
        Ok(())
    }
}
