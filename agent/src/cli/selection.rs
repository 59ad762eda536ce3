//! The flags that pick packets and flows by their pod, address or port.

use std::{collections::BTreeSet, io, net::IpAddr};

use anyhow::Result;
use podlane_abi::wide::Tuple;

use crate::names::Names;

#[derive(clap::Args)]
pub struct Selection {
    /// Only this pod, as NAME or NAMESPACE/NAME
    #[arg(long)]
    pod: Option<String>,
    /// Only this address, at either end, before or after translation
    #[arg(long)]
    address: Option<IpAddr>,
    /// Only this port, at either end, before or after translation
    #[arg(long)]
    port: Option<u16>,
}

/// The flag by which `kubectl podlane` asks about some pods. An agent knows only its own node's by name.
#[derive(clap::Args)]
pub struct Among {
    /// Only what has one of the addresses in the JSON array on standard input
    #[arg(long, hide = true)]
    among_addresses: bool,
}

impl Among {
    pub fn read(&self) -> Result<Option<BTreeSet<IpAddr>>> {
        Ok(self.among_addresses.then(|| serde_json::from_reader(io::stdin().lock())).transpose()?)
    }
}

pub struct PacketFilter {
    /// The given address, and those of the pod. A packet must have one from each list.
    pub addresses: Vec<Vec<IpAddr>>,
    port: Option<u16>,
}

impl Selection {
    pub fn resolve(&self, names: &Names) -> Result<PacketFilter> {
        let pod = self.pod.as_deref().map(|pod| names.addresses_of(pod)).transpose()?;
        Ok(PacketFilter {
            addresses: (self.address.map(|address| vec![address]).into_iter()).chain(pod).collect(),
            port: self.port,
        })
    }
}

impl PacketFilter {
    pub fn admits(&self, tuples: [&Tuple; 2]) -> bool {
        let has = |address| tuples.iter().any(|t| [t.src, t.dst].contains(address));
        self.addresses.iter().all(|list| list.iter().any(has))
            && self
                .port
                .is_none_or(|port| tuples.iter().any(|t| [t.src_port, t.dst_port].contains(&port)))
    }
}
