//! Names for the addresses in the maps.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Result, bail};
use podlane_abi::{IpFamily, protocol, wide::Tuple};
use podlane_ipam::SecurityGroupId;
pub use podlane_messages::flows::End;

use crate::{
    query,
    report::{PodReport, Report},
};

#[derive(Default)]
pub struct Names {
    pods: BTreeMap<IpAddr, String>,
    /// The pods' interfaces, each of which may have several addresses.
    interfaces: Vec<PodReport>,
    groups: BTreeMap<IpAddr, Vec<SecurityGroupId>>,
    node: Vec<IpAddr>,
    services: BTreeMap<(SocketAddr, u8), String>,
}

impl Names {
    pub fn of(report: &Report) -> Self {
        let mut names = Self::default();
        if let Ok((pods, pool)) = query::pods_and_pool(report) {
            let entries = |pod: &PodReport| {
                pod.all_addresses().map(|it| (it, pod.pod.clone())).collect::<Vec<_>>()
            };
            names.pods = pods.iter().flat_map(entries).collect();
            for (pod, branch) in pods.iter().filter_map(|pod| Some((pod, pod.branch.as_ref()?))) {
                names
                    .groups
                    .extend(pod.addresses.iter().map(|&it| (it, branch.security_groups.clone())));
            }
            names.interfaces = pods;
            names.node = pool.enis.iter().map(|eni| eni.address.into()).collect();
        }
        names.node.extend(report.node.iter().flat_map(|node| node.instance.addresses()));
        for service in &report.services {
            let frontend = SocketAddr::new(service.address, service.port);
            names.services.insert((frontend, service.protocol), service.name.clone());
        }
        names
    }

    /// The interface of a pod, given as NAME or NAMESPACE/NAME.
    pub fn interface_of(&self, pod: &str) -> Result<&PodReport> {
        let wanted = pod.trim();
        let is_meant = |name: &str| {
            [Some(name), name.rsplit('/').next()]
                .into_iter()
                .flatten()
                .any(|name| name.eq_ignore_ascii_case(wanted))
        };
        let found: Vec<_> = self
            .interfaces
            .iter()
            .filter(|it| it.network_card.is_none() && is_meant(&it.pod))
            .collect();
        match found[..] {
            [interface] => Ok(interface),
            [] => bail!("no pod {wanted:?} has an address on this node; see `podlane pods`"),
            _ => bail!("several pods are named {wanted:?}; give the namespace or the address"),
        }
    }

    /// The addresses of all its interfaces.
    pub fn addresses_of(&self, pod: &str) -> Result<Vec<IpAddr>> {
        let container = &self.interface_of(pod)?.container_id;
        let interfaces = self.interfaces.iter().filter(|it| it.container_id == *container);
        Ok(interfaces.flat_map(PodReport::all_addresses).collect())
    }

    pub fn pod(&self, address: IpAddr) -> Option<&str> {
        self.pods.get(&address).map(String::as_str)
    }

    pub fn interfaces(&self) -> &[PodReport] {
        &self.interfaces
    }

    pub fn service(&self, address: IpAddr, port: u16, protocol: u8) -> Option<&String> {
        self.services.get(&(SocketAddr::new(address, port), protocol))
    }

    pub fn is_node(&self, address: IpAddr) -> bool {
        self.node.contains(&address)
    }

    /// The name of the Service that has this frontend, or else `node` for an address of the node.
    pub fn service_or_node(&self, address: IpAddr, port: u16, protocol: u8) -> Option<&str> {
        let on_node = self.is_node(address).then(|| {
            self.service(IpFamily::of(address).any(), port, protocol).map_or("node", String::as_str)
        });
        self.service(address, port, protocol).map(String::as_str).or(on_node)
    }

    pub fn end(&self, address: IpAddr, port: u16, protocol: u8) -> End {
        let name = self
            .pod(address)
            .or_else(|| self.service_or_node(address, port, protocol))
            .map(str::to_owned);
        let security_groups = self.groups.get(&address).cloned().unwrap_or_default();
        End { address, port, name, host: None, security_groups }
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
        protocol::ICMPV6 => "icmpv6".to_owned(),
        protocol::SCTP => "sctp".to_owned(),
        other => other.to_string(),
    }
}
