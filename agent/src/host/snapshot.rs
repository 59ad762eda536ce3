//! Reading the kernel's links, routes, rules and filters.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use netlink_packet_route::{
    address::{AddressAttribute, AddressMessage},
    link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage},
    tc::{TcAttribute, TcFilterBpfOption, TcMessage, TcOption},
};
use podlane_abi::IpFamily;

use super::{Framing, Host, Link, Snapshot, is_errno, kernels_families};

fn parse_link(message: LinkMessage) -> Link {
    let mut link = Link {
        index: message.header.index,
        is_up: message.header.flags.contains(LinkFlags::Up),
        has_carrier: message.header.flags.contains(LinkFlags::LowerUp),
        framing: match message.header.link_layer_type {
            LinkLayerType::Ether => Framing::Ethernet,
            LinkLayerType::None
            | LinkLayerType::Rawip
            | LinkLayerType::Tunnel
            | LinkLayerType::Ipgre
            | LinkLayerType::Ppp => Framing::Raw,
            _ => Framing::Other,
        },
        ..Link::default()
    };
    let (mut namespace, mut peer) = (None, None);
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::IfAlias(alias) => link.alias = alias,
            LinkAttribute::Address(mac) => link.mac = mac.try_into().unwrap_or_default(),
            LinkAttribute::Controller(index) => link.master = Some(index),
            LinkAttribute::LinkInfo(info) => {
                link.is_bridge = info.contains(&LinkInfo::Kind(InfoKind::Bridge));
            }
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::LinkNetNsId(id) => namespace = Some(id),
            LinkAttribute::Link(index) => peer = Some(index),
            _ => {}
        }
    }
    Link { peer: namespace.zip(peer), ..link }
}

/// A classic tc filter.
pub struct TcFilter {
    pub handle: u32,
    /// The id of its eBPF program, if it has one.
    pub program: Option<u32>,
    /// What its owner calls that program.
    pub name: String,
}

impl Host {
    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.snapshot_expecting(kernels_families(), &[]).await
    }

    /// The kernel's list can skip a link while another is being deleted, so each that is expected
    /// and not listed is asked for by name.
    pub async fn snapshot_expecting(
        &self,
        families: &[IpFamily],
        names: &[&str],
    ) -> Result<Snapshot> {
        let mut addresses = BTreeMap::<u32, Vec<IpAddr>>::new();
        let mut messages = self.0.address().get().execute();
        while let Some(message) = messages.try_next().await.context("cannot list addresses")? {
            let address =
                local_address(&message).filter(|&it| families.contains(&IpFamily::of(it)));
            addresses.entry(message.header.index).or_default().extend(address);
        }
        let listed = self
            .0
            .link()
            .get()
            .execute()
            .map_ok(parse_link)
            .map_ok(|link| (link.name.clone(), link));
        let mut links: BTreeMap<_, _> = listed.try_collect().await.context("cannot list links")?;
        for &name in names {
            if !links.contains_key(name) {
                links.extend(self.link(name).await?.map(|link| (name.to_owned(), link)));
            }
        }
        for link in links.values_mut() {
            link.addresses = addresses.remove(&link.index).unwrap_or_default();
        }
        Ok(Snapshot {
            links,
            routes: self.routes(families).await?,
            rules: self.rules(families).await?,
        })
    }

    pub async fn link(&self, name: &str) -> Result<Option<Link>> {
        one(self.0.link().get().match_name(name))
            .await
            .with_context(|| format!("cannot look up the link {name}"))
    }

    /// The other end of a veth.
    pub async fn peer(&self, link: &Link) -> Result<Option<Link>> {
        let Some((namespace, index)) = link.peer else { return Ok(None) };
        let mut request = self.0.link().get().match_index(index);
        request.message_mut().attributes.push(LinkAttribute::IfNetnsId(namespace));
        one(request).await.with_context(|| format!("cannot look up the other end of {}", link.name))
    }

    /// The classic tc filters of one direction, in the order in which they run.
    pub async fn filters(&self, link: &Link, is_ingress: bool) -> Result<Vec<TcFilter>> {
        let request = self.0.traffic_filter(link.index.cast_signed()).get();
        let filters: Vec<_> = if is_ingress { request.ingress() } else { request.egress() }
            .execute()
            .try_collect()
            .await?;
        let read = |message: TcMessage| {
            let mut filter = TcFilter {
                handle: message.header.handle.into(),
                program: None,
                name: String::new(),
            };
            let options = message.attributes.into_iter().flat_map(|attribute| {
                if let TcAttribute::Options(options) = attribute { options } else { vec![] }
            });
            for option in options {
                match option {
                    TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => filter.program = Some(id),
                    TcOption::Bpf(TcFilterBpfOption::ProgName(name)) => filter.name = name,
                    _ => {}
                }
            }
            filter
        };
        // The kernel heads each priority with an entry that has no handle.
        Ok(filters.into_iter().map(read).filter(|filter| filter.handle != 0).collect())
    }

    /// The id of the program in the classic tc filter with this handle.
    pub async fn filter_program(
        &self,
        link: &Link,
        is_ingress: bool,
        handle: u32,
    ) -> Result<Option<u32>> {
        let filters = self.filters(link, is_ingress).await?;
        Ok(filters
            .into_iter()
            .find(|filter| filter.handle == handle)
            .and_then(|filter| filter.program))
    }

    pub async fn qdisc_kinds(&self, link: &Link) -> Result<Vec<String>> {
        let qdiscs: Vec<_> = self.0.qdisc().get().execute().try_collect().await?;
        let own = qdiscs.into_iter().filter(|qdisc| qdisc.header.index == link.index.cast_signed());
        let kind =
            |attribute| if let TcAttribute::Kind(kind) = attribute { Some(kind) } else { None };
        Ok(own.flat_map(|qdisc| qdisc.attributes).filter_map(kind).collect())
    }
}

async fn one(request: rtnetlink::LinkGetRequest) -> Result<Option<Link>> {
    match request.execute().try_next().await {
        Err(error) if is_errno(&error, libc::ENODEV) => Ok(None),
        message => Ok(message?.map(parse_link)),
    }
}

/// IPv6 gives a `Local` only if the address has a peer, and then gives it first.
fn local_address(message: &AddressMessage) -> Option<IpAddr> {
    message.attributes.iter().find_map(|attribute| match *attribute {
        AddressAttribute::Local(IpAddr::V6(address))
        | AddressAttribute::Address(IpAddr::V6(address)) => {
            (!address.is_unicast_link_local()).then_some(address.into())
        }
        AddressAttribute::Local(address) => Some(address),
        _ => None,
    })
}
