//! `podlane services`: frontends and backends, from the maps.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use podlane_abi::{Frontend, wide::Backend};
use serde::Serialize;

use super::{
    output::{Output, joined},
    report_or_warn,
};
use crate::{
    datapath::ServiceMaps,
    names::{End, Names, protocol_name},
    settings::ServiceMode,
};

/// List the frontends and backends of the Services that podlane translates
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct ListedFrontend {
    service: Option<String>,
    /// 0.0.0.0 or :: for a NodePort.
    address: IpAddr,
    port: u16,
    protocol: String,
    /// For this node and its pods.
    backends: Vec<End>,
    /// For clients on other machines.
    outside_backends: Vec<End>,
    keeps_client_address: bool,
    source_ranges: Vec<IpNet>,
    affinity_seconds: u32,
}

impl ListedFrontend {
    fn cells(&self) -> [String; 4] {
        let outside = (self.outside_backends != self.backends)
            .then(|| format!("from outside: {}", joined(&self.outside_backends)));
        let sources = (!self.source_ranges.is_empty())
            .then(|| format!("only from {}", joined(&self.source_ranges)));
        let affinity =
            (self.affinity_seconds > 0).then(|| format!("affinity {}s", self.affinity_seconds));
        let address = match self.address {
            IpAddr::V4(address) if address.is_unspecified() => "*".to_owned(),
            IpAddr::V4(address) => address.to_string(),
            IpAddr::V6(address) => format!("[{address}]"),
        };
        [
            joined(&self.service),
            format!("{address}:{}/{}", self.port, self.protocol),
            joined(&self.backends),
            [outside, sources, affinity].into_iter().flatten().collect::<Vec<_>>().join("; "),
        ]
    }
}

pub fn run(args: &Args) -> Result<()> {
    let report = report_or_warn();
    if report.node.as_ref().is_some_and(|node| node.datapath.services == ServiceMode::KubeProxy) {
        eprintln!("Services are left to kube-proxy on this node; see the setting services.mode");
    }
    let (names, maps) = (Names::of(&report), ServiceMaps::open()?);
    let rows = maps.keys().filter_map(|key| {
        let target = maps.get(&key)?;
        let ends = |list: &[Backend]| {
            list.iter().map(|to| names.end(to.address, to.port, key.protocol)).collect()
        };
        Some(ListedFrontend {
            service: names.service(key.address, key.port, key.protocol).cloned(),
            address: key.address,
            port: key.port,
            protocol: protocol_name(key.protocol),
            backends: ends(&target.inside),
            outside_backends: ends(&target.outside),
            keeps_client_address: target.flags & (Frontend::EXTERNAL | Frontend::KEEP_CLIENT)
                != Frontend::EXTERNAL,
            source_ranges: target.sources.to_vec(),
            affinity_seconds: target.affinity_seconds,
        })
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by(|a, b| a.service.cmp(&b.service));
    args.output.list(&rows, ["SERVICE", "FRONTEND", "BACKENDS", "NOTES"], ListedFrontend::cells)
}
