//! The flags that pick packets and flows by their pod, address or port.

use std::net::IpAddr;

use anyhow::Result;
use podlane_abi::wide::Tuple;

use crate::{names::Names, report::PodReport};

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

pub struct PacketFilter {
    /// The given address, and those of the pod. A packet must have one from each list.
    pub addresses: Vec<Vec<IpAddr>>,
    port: Option<u16>,
}

impl Selection {
    pub fn resolve(&self, names: &Names) -> Result<PacketFilter> {
        let pod = self.pod.as_deref().map(|pod| names.interface_of(pod)).transpose()?;
        Ok(PacketFilter {
            addresses: (self.address.map(|address| vec![address]).into_iter())
                .chain(pod.map(|pod| {
                    let interfaces =
                        names.interfaces().iter().filter(|it| it.container_id == pod.container_id);
                    interfaces.flat_map(PodReport::all_addresses).collect()
                }))
                .collect(),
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
