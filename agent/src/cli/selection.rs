//! The flags that pick packets and flows by their pod, address or port.

use std::net::IpAddr;

use anyhow::Result;

use crate::{inspect::flows, names::Names};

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

impl Selection {
    pub fn resolve(&self, names: &Names) -> Result<flows::Selection> {
        let pod = self.pod.as_deref().map(|pod| names.addresses_of(pod)).transpose()?;
        let addresses =
            (self.address.map(|address| vec![address]).into_iter()).chain(pod).collect();
        Ok(flows::Selection { addresses, port: self.port, among: None })
    }
}
