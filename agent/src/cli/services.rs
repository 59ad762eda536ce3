//! `podlane services`: frontends and backends, from the maps.

use std::net::Ipv4Addr;

use anyhow::Result;
use ipnet::Ipv4Net;
use podlane_abi::{Backend, Frontend};
use serde::Serialize;

use super::{
    names::{End, Names, protocol_name},
    output::{Output, joined},
    source,
};
use crate::{datapath::ServiceMaps, settings::ServiceMode};

/// List the frontends and backends of the Services that podlane translates
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Row {
    service: Option<String>,
    /// 0.0.0.0 for a NodePort.
    address: Ipv4Addr,
    port: u16,
    protocol: String,
    /// For this node and its pods.
    backends: Vec<End>,
    /// For clients on other machines.
    outside_backends: Vec<End>,
    keeps_client_address: bool,
    source_ranges: Vec<Ipv4Net>,
    affinity_seconds: u32,
}

impl Row {
    fn cells(&self) -> [String; 4] {
        let outside = (self.outside_backends != self.backends)
            .then(|| format!("from outside: {}", joined(&self.outside_backends)));
        let sources = (!self.source_ranges.is_empty())
            .then(|| format!("only from {}", joined(&self.source_ranges)));
        let affinity =
            (self.affinity_seconds > 0).then(|| format!("affinity {}s", self.affinity_seconds));
        let address =
            if self.address.is_unspecified() { "*".to_owned() } else { self.address.to_string() };
        [
            joined(&self.service),
            format!("{address}:{}/{}", self.port, self.protocol),
            joined(&self.backends),
            [outside, sources, affinity].into_iter().flatten().collect::<Vec<_>>().join("; "),
        ]
    }
}

pub fn run(args: &Args) -> Result<()> {
    let report = source::report_or_warn();
    if report.node.as_ref().is_some_and(|node| node.datapath.services == ServiceMode::KubeProxy) {
        eprintln!("Services are left to kube-proxy on this node; see the setting services.mode");
    }
    let (names, maps) = (Names::of(&report), ServiceMaps::open()?);
    let rows = maps.keys().filter_map(|key| {
        let target = maps.get(&key)?;
        let ends = |list: &[Backend]| {
            list.iter().map(|to| names.end(to.address, to.port, key.protocol)).collect()
        };
        Some(Row {
            service: names.service(key.address.into(), key.port, key.protocol).cloned(),
            address: key.address.into(),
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
    args.output.list(&rows, ["SERVICE", "FRONTEND", "BACKENDS", "NOTES"], Row::cells)
}
