//! Brings the links that podlane works on into the state it needs.

use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use netlink_packet_route::{
    address::{AddressHeaderFlags, AddressScope},
    neighbour::NeighbourState,
};
use rtnetlink::LinkUnspec;

use super::{Host, Link, Originals, is_errno, sysctl};

impl Host {
    /// `address` is a secondary ENI's own. The primary's is the operating system's business.
    pub async fn configure_eni(
        &self,
        link: &Link,
        address: Option<IpAddr>,
        mtu: u32,
    ) -> Result<()> {
        sysctl::prepare_link(&link.name)?;
        if link.mtu != mtu {
            Originals::note(|originals| &mut originals.mtus, &link.name, link.mtu)?;
            self.set_mtu(link, mtu).await.context("lower mtu.eni")?;
        }
        if let Some(address) = address {
            self.ensure_address(link, address, AddressScope::Universe).await?;
        }
        self.ensure_up(link).await
    }

    pub async fn set_mtu(&self, link: &Link, mtu: u32) -> Result<()> {
        let request = self.0.link().set(LinkUnspec::new_with_index(link.index).mtu(mtu).build());
        request
            .execute()
            .await
            .with_context(|| format!("{} cannot carry an MTU of {mtu}", link.name))
    }

    pub(super) async fn ensure_up(&self, link: &Link) -> Result<()> {
        if link.is_up {
            return Ok(());
        }
        let request = self.0.link().set(LinkUnspec::new_with_index(link.index).up().build());
        request.execute().await.with_context(|| format!("cannot bring {} up", link.name))
    }

    pub(super) async fn ensure_address(
        &self,
        link: &Link,
        address: IpAddr,
        scope: AddressScope,
    ) -> Result<()> {
        if link.addresses.contains(&address) {
            return Ok(());
        }
        let length = IpNet::from(address).prefix_len();
        let mut request = self.0.address().add(link.index, address, length).replace();
        let message = request.message_mut();
        message.header.scope = scope;
        // Nobody else on the link can have it, and looking for a duplicate takes over a second.
        message.header.flags.set(AddressHeaderFlags::Nodad, address.is_ipv6());
        message.attributes.retain(|attribute| {
            !matches!(attribute, netlink_packet_route::address::AddressAttribute::Broadcast(_))
        });
        request
            .execute()
            .await
            .with_context(|| format!("cannot give {} the address {address}", link.name))
    }

    /// Spares a link the search for a neighbour.
    pub(super) async fn add_neighbour(
        &self,
        link: &Link,
        address: IpAddr,
        mac: [u8; 6],
    ) -> Result<()> {
        let request = self.0.neighbours().add(link.index, address).link_layer_address(&mac);
        let outcome = request.state(NeighbourState::Permanent).replace().execute().await;
        outcome.with_context(|| format!("cannot give {} the neighbour {address}", link.name))
    }

    pub async fn delete_address(&self, link: &Link, address: IpAddr) -> Result<()> {
        let request =
            self.0.address().get().set_link_index_filter(link.index).set_address_filter(address);
        for message in request.execute().try_collect::<Vec<_>>().await? {
            match self.0.address().del(message).execute().await {
                Err(error) if is_errno(&error, libc::EADDRNOTAVAIL) => {}
                deleted => {
                    deleted.with_context(|| format!("cannot take {address} off {}", link.name))?;
                }
            }
        }
        Ok(())
    }

    pub async fn set_group(&self, link: &Link, group: u32) -> Result<()> {
        let request =
            self.0.link().set(LinkUnspec::new_with_index(link.index).link_group(group).build());
        request.execute().await.with_context(|| format!("cannot set the group of {}", link.name))
    }

    pub async fn set_alias(&self, link: &Link, alias: &str) -> Result<()> {
        let request =
            self.0.link().set(LinkUnspec::new_with_index(link.index).alias(alias).build());
        request.execute().await.with_context(|| format!("cannot label {}", link.name))
    }
}
