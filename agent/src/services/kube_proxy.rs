//! Whether kube-proxy is configured to do as podlane would: to keep a pod's address when the pod connects to a
//! ClusterIP, and to serve NodePorts on the node's primary address.

use std::{net::IpAddr, path::Path};

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde::Deserialize;

use crate::host::processes::Process;

/// Where the node's pods have their addresses, and how their links are named.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodNetwork {
    pub subnets: Vec<IpNet>,
    pub veth_prefix: String,
    /// The node's primary address of each family.
    pub node_addresses: Vec<IpAddr>,
}

/// The part of kube-proxy's configuration that decides whom it masquerades, and where it serves NodePorts.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Config {
    mode: String,
    #[serde(rename = "clusterCIDR")]
    cluster_cidr: String,
    bind_address: String,
    node_port_addresses: Option<Vec<String>>,
    detect_local_mode: String,
    detect_local: DetectLocal,
    iptables: Backend,
    nftables: Backend,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DetectLocal {
    interface_name_prefix: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Backend {
    masquerade_all: bool,
}

impl Config {
    /// With a file, kube-proxy ignores these flags.
    pub fn of(process: &Process) -> Result<Self> {
        let flag = |name| process.flag(name).pop().unwrap_or_default().to_owned();
        let file = flag("config");
        if !file.is_empty() {
            let config = || anyhow::Ok(serde_saphyr::from_str(&process.read(Path::new(&file))?)?);
            return config().with_context(|| format!("cannot read kube-proxy's {file}"));
        }
        let is_on =
            |word: &String| word.starts_with("--masquerade-all") && !word.ends_with("=false");
        let backend = Backend { masquerade_all: process.arguments.iter().any(is_on) };
        Ok(Self {
            mode: flag("proxy-mode"),
            cluster_cidr: flag("cluster-cidr"),
            bind_address: flag("bind-address"),
            node_port_addresses: Some(
                process
                    .flag("nodeport-addresses")
                    .iter()
                    .flat_map(|it| it.split(','))
                    .map(Into::into)
                    .collect(),
            ),
            detect_local_mode: flag("detect-local-mode"),
            detect_local: DetectLocal { interface_name_prefix: flag("pod-interface-name-prefix") },
            iptables: backend.clone(),
            nftables: backend,
        })
    }

    fn cluster_ranges(&self) -> Vec<IpNet> {
        self.cluster_cidr.split(',').filter_map(|range| range.trim().parse().ok()).collect()
    }

    pub fn masquerades_all(&self) -> bool {
        if self.mode == "nftables" { &self.nftables } else { &self.iptables }.masquerade_all
    }

    /// `listed` are the addresses in the Node's status, of which kube-proxy takes each family's first for the primary one.
    pub fn serves_node_ports_at(&self, address: IpAddr, listed: &[IpAddr]) -> bool {
        let bound = self.bind_address.parse().ok().filter(|it: &IpAddr| !it.is_unspecified());
        let primary = bound.iter().chain(listed).find(|it| it.is_ipv4() == address.is_ipv4());
        match self.node_port_addresses.as_deref().unwrap_or_default() {
            [] => self.mode != "nftables" || primary == Some(&address),
            ranges => ranges.iter().any(|range| match range.parse::<IpNet>() {
                Ok(range) => range.contains(&address),
                Err(_) => range == "primary" && primary == Some(&address),
            }),
        }
    }

    /// Whether kube-proxy takes a client for a pod. `None` if it has no way to tell.
    pub fn takes_for_pod(&self, client: IpAddr, is_pod_of_node: bool) -> Option<bool> {
        if self.detect_local_mode == "InterfaceNamePrefix" {
            return Some(is_pod_of_node);
        }
        let mut ranges = self.cluster_ranges().into_iter();
        Some(ranges.find(|range| range.addr().is_ipv4() == client.is_ipv4())?.contains(&client))
    }

    /// How kube-proxy would treat a pod's connection otherwise than podlane, if it would.
    pub fn difference(&self, pods: &PodNetwork) -> Option<String> {
        let backend = match self.mode.as_str() {
            "" | "iptables" => &self.iptables,
            "nftables" => &self.nftables,
            other => return Some(format!("kube-proxy runs in {other:?} mode")),
        };
        let ranges = self.cluster_ranges();
        let knows_pods = match self.detect_local_mode.as_str() {
            "" | "ClusterCIDR" => pods.subnets.iter().all(|subnet| {
                let mut of_family =
                    ranges.iter().filter(|range| range.addr().is_ipv4() == subnet.addr().is_ipv4());
                of_family.clone().next().is_none() || of_family.any(|range| range.contains(subnet))
            }),
            "InterfaceNamePrefix" => {
                pods.veth_prefix.starts_with(&self.detect_local.interface_name_prefix)
            }
            _ => false,
        };
        if backend.masquerade_all {
            Some("kube-proxy has masqueradeAll set".to_owned())
        } else {
            let cause = "kube-proxy masquerades pods, because its clusterCIDR or detectLocalMode does not cover them";
            (!knows_pods).then(|| cause.to_owned())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn differs(yaml: &str) -> bool {
        let pods = PodNetwork {
            subnets: vec!["10.0.0.0/19".parse().unwrap()],
            veth_prefix: "eni".into(),
            node_addresses: Vec::new(),
        };
        serde_saphyr::from_str::<Config>(yaml).unwrap().difference(&pods).is_some()
    }

    #[test]
    fn a_kube_proxy_that_keeps_pods_addresses_can_be_bypassed() {
        assert!(!differs(
            r#"{mode: iptables, clusterCIDR: "", iptables: {masqueradeAll: false, masqueradeBit: null}}"#
        ));
        assert!(!differs(r#"{clusterCIDR: "fd00::/56,10.0.0.0/16"}"#));
        assert!(!differs("{mode: nftables, iptables: {masqueradeAll: true}}"));
        assert!(!differs(
            "{detectLocalMode: InterfaceNamePrefix, detectLocal: {interfaceNamePrefix: eni}}"
        ));
    }

    #[test]
    fn node_ports_are_served_where_kube_proxy_is_told_to() {
        let [own, other] = [4, 5].map(|last| IpAddr::from([10, 0, 0, last]));
        for (yaml, first, is_served) in [
            ("{mode: iptables, nodePortAddresses: null}", other, true),
            ("{mode: nftables, bindAddress: 0.0.0.0}", own, true),
            ("{mode: nftables}", other, false),
            ("{mode: nftables, bindAddress: 10.0.0.5}", own, false),
            ("nodePortAddresses: [primary]", own, true),
            ("nodePortAddresses: [primary]", other, false),
            ("nodePortAddresses: [10.0.0.0/24]", other, true),
            ("nodePortAddresses: [192.168.0.0/16]", own, false),
        ] {
            let config: Config = serde_saphyr::from_str(yaml).unwrap();
            assert_eq!(config.serves_node_ports_at(own, &[first, own]), is_served, "{yaml}");
        }
    }

    #[test]
    fn one_that_masquerades_them_or_balances_otherwise_cannot() {
        for yaml in [
            "iptables: {masqueradeAll: true}",
            "clusterCIDR: 192.168.0.0/16",
            "detectLocalMode: NodeCIDR",
            "mode: ipvs",
        ] {
            assert!(differs(yaml), "{yaml}");
        }
    }
}
