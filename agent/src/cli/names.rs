//! Names for the addresses in the maps, and picking packets by them.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddrV4},
};

use anyhow::{Result, bail};
use podlane_abi::{Addr, Tuple, protocol};
use serde::Serialize;

use super::source;
use crate::report::Report;

#[derive(Default)]
pub struct Names {
    pods: BTreeMap<Ipv4Addr, String>,
    node: Vec<Ipv4Addr>,
    services: BTreeMap<(SocketAddrV4, u8), String>,
}

/// One end of a connection.
#[derive(Clone, PartialEq, Eq, Serialize)]
pub struct End {
    pub address: Ipv4Addr,
    pub port: u16,
    pub name: Option<String>,
}

impl std::fmt::Display for End {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}:{}", self.address, self.port)?;
        self.name.as_ref().map_or(Ok(()), |name| write!(formatter, " ({name})"))
    }
}

impl Names {
    pub fn of(report: &Report) -> Self {
        let mut names = Self::default();
        if let Ok((pods, pool)) = source::pods_and_pool(report) {
            names.pods = pods.into_iter().map(|pod| (pod.address, pod.pod)).collect();
            names.node = pool.enis.iter().map(|eni| eni.address).collect();
        }
        for service in &report.services {
            let frontend = SocketAddrV4::new(service.address, service.port);
            names.services.insert((frontend, service.protocol), service.name.clone());
        }
        names
    }

    /// The address of a pod, given as NAME or NAMESPACE/NAME.
    pub fn address_of(&self, pod: &str) -> Result<Ipv4Addr> {
        let wanted = pod.trim();
        let is_meant = |name: &str| {
            [Some(name), name.rsplit('/').next()]
                .into_iter()
                .flatten()
                .any(|name| name.eq_ignore_ascii_case(wanted))
        };
        let found: Vec<_> = self.pods.iter().filter(|(_, name)| is_meant(name)).collect();
        match found[..] {
            [(address, _)] => Ok(*address),
            [] => bail!("no pod {wanted:?} has an address on this node; see `podlane pods`"),
            _ => bail!("several pods are named {wanted:?}; give the namespace or the address"),
        }
    }

    pub fn pods(&self) -> &BTreeMap<Ipv4Addr, String> {
        &self.pods
    }

    pub fn service(&self, address: Ipv4Addr, port: u16, protocol: u8) -> Option<&String> {
        self.services.get(&(SocketAddrV4::new(address, port), protocol))
    }

    pub fn end(&self, address: Addr, port: u16, protocol: u8) -> End {
        let address = Ipv4Addr::from(address);
        let on_node = self.node.contains(&address).then(|| {
            self.service(Ipv4Addr::UNSPECIFIED, port, protocol).map_or("node", String::as_str)
        });
        let name = self.pods.get(&address).or_else(|| self.service(address, port, protocol));
        End { address, port, name: name.map(String::as_str).or(on_node).map(str::to_owned) }
    }

    pub fn ends(&self, tuple: &Tuple, protocol: u8) -> [End; 2] {
        [
            self.end(tuple.src, tuple.src_port, protocol),
            self.end(tuple.dst, tuple.dst_port, protocol),
        ]
    }
}

pub fn protocol_name(number: u8) -> String {
    match number {
        protocol::TCP => "tcp".to_owned(),
        protocol::UDP => "udp".to_owned(),
        protocol::ICMP => "icmp".to_owned(),
        protocol::SCTP => "sctp".to_owned(),
        other => other.to_string(),
    }
}

#[derive(clap::Args)]
pub struct Selection {
    /// Only this pod, as NAME or NAMESPACE/NAME
    #[arg(long)]
    pod: Option<String>,
    /// Only this address, at either end, before or after translation
    #[arg(long)]
    address: Option<Ipv4Addr>,
    /// Only this port, likewise
    #[arg(long)]
    port: Option<u16>,
}

pub struct Filter {
    /// The pod's and the given one. A packet must have them all.
    pub addresses: Vec<Addr>,
    port: Option<u16>,
}

impl Selection {
    pub fn resolve(&self, names: &Names) -> Result<Filter> {
        let pod = self.pod.as_deref().map(|pod| names.address_of(pod)).transpose()?;
        Ok(Filter {
            addresses: pod.into_iter().chain(self.address).map(Addr::from).collect(),
            port: self.port,
        })
    }
}

impl Filter {
    pub fn admits(&self, tuples: [&Tuple; 2]) -> bool {
        self.addresses.iter().all(|address| tuples.iter().any(|t| [t.src, t.dst].contains(address)))
            && self
                .port
                .is_none_or(|port| tuples.iter().any(|t| [t.src_port, t.dst_port].contains(&port)))
    }
}
