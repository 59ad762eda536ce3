//! The cluster's pods with their labels, its nodes, and where its Services lead.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::Result;
use k8s_openapi::api::{
    core::v1::{Node, Pod, Service},
    discovery::v1::EndpointSlice,
};
use kube::{Api, Client, ResourceExt, api::ListParams};
use podlane_policy::parse_address;

use super::selectors::{Labels, Workload};
use crate::cluster::list_pages;

/// An address, a port and a protocol as the API writes it.
pub type Socket = (IpAddr, u16, String);

#[derive(Clone)]
pub struct KnownPod {
    pub workload: Workload,
    pub node: Option<String>,
}

/// It keeps what it has learnt earlier, so it also knows the pods that have gone since.
#[derive(Default)]
pub struct Inventory {
    /// By `namespace/name`.
    pub pods: BTreeMap<String, KnownPod>,
    pod_addresses: BTreeMap<IpAddr, String>,
    pub nodes: BTreeMap<IpAddr, String>,
    /// The Service and the name of its port. A NodePort has no address.
    frontends: BTreeMap<(Option<IpAddr>, u16, String), (String, String)>,
    backends: BTreeMap<(String, String), BTreeSet<(IpAddr, u16)>>,
    /// The selector of the Service `kube-system/kube-dns`.
    pub cluster_dns: Option<Labels>,
}

fn addresses(texts: impl IntoIterator<Item = String>) -> Vec<IpAddr> {
    texts.into_iter().filter_map(|text| parse_address(&text)).collect()
}

fn full_name(object: &impl ResourceExt) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

impl Inventory {
    pub async fn learn(&mut self, client: Client) -> Result<()> {
        let all = ListParams::default;
        list_pages(&Api::all(client.clone()), all(), |it| self.add_pod(it)).await?;
        list_pages(&Api::all(client.clone()), all(), |it| self.add_node(it)).await?;
        list_pages(&Api::all(client.clone()), all(), |it| self.add_service(it)).await?;
        list_pages(&Api::all(client), all(), |it| self.add_slice(it)).await.map(drop)
    }

    pub fn add_pod(&mut self, pod: Pod) -> Option<()> {
        let (name, workload) =
            (full_name(&pod), Workload::new(pod.namespace()?, pod.labels().clone()));
        let (spec, status) =
            (pod.spec.filter(|spec| spec.host_network != Some(true))?, pod.status?);
        // A pod that has finished still lists the address that it has lost.
        let has_finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        for address in addresses(status.pod_ips.into_iter().flatten().map(|it| it.ip)) {
            if !has_finished || !self.pod_addresses.contains_key(&address) {
                self.pod_addresses.insert(address, name.clone());
            }
        }
        self.pods.insert(name, KnownPod { workload, node: spec.node_name });
        Some(())
    }

    pub fn add_node(&mut self, node: Node) -> Option<()> {
        let name = node.name_any();
        let own = addresses(node.status?.addresses?.into_iter().map(|it| it.address));
        self.nodes.extend(own.into_iter().map(|address| (address, name.clone())));
        Some(())
    }

    pub fn add_service(&mut self, service: Service) -> Option<()> {
        let (name, spec) = (full_name(&service), service.spec?);
        if name == "kube-system/kube-dns" {
            self.cluster_dns = spec.selector;
        }
        let balancers =
            service.status.and_then(|it| it.load_balancer?.ingress).into_iter().flatten();
        let listed = [spec.cluster_ips, spec.external_ips].into_iter().flatten().flatten();
        let own = addresses(listed.chain(balancers.filter_map(|it| it.ip)));
        for port in spec.ports? {
            let on_node = port.node_port.map(|number| (None, number));
            for (address, number) in own.iter().map(|&it| (Some(it), port.port)).chain(on_node) {
                let key = (
                    address,
                    number.try_into().ok()?,
                    port.protocol.clone().unwrap_or("TCP".into()),
                );
                self.frontends.insert(key, (name.clone(), port.name.clone().unwrap_or_default()));
            }
        }
        Some(())
    }

    pub fn add_slice(&mut self, slice: EndpointSlice) -> Option<()> {
        let service =
            format!("{}/{}", slice.namespace()?, slice.labels().get("kubernetes.io/service-name")?);
        let all = addresses(slice.endpoints.into_iter().flat_map(|it| it.addresses));
        for port in slice.ports? {
            let number = port.port?.try_into().ok()?;
            let backends =
                self.backends.entry((service.clone(), port.name.unwrap_or_default())).or_default();
            backends.extend(all.iter().map(|&address| (address, number)));
        }
        Some(())
    }

    /// `name` is what the pod's own node has called it, which counts before the address.
    pub fn pod(&self, name: Option<&str>, address: IpAddr) -> Option<&KnownPod> {
        let by_address = || self.pods.get(self.pod_addresses.get(&address)?);
        name.and_then(|name| self.pods.get(name)).or_else(by_address)
    }

    /// Every backend of the Service that has this frontend, if there is one.
    pub fn backends(&self, (address, port, protocol): Socket) -> Option<Vec<(IpAddr, u16)>> {
        let find = |address| self.frontends.get(&(address, port, protocol.clone()));
        let service = find(Some(address))
            .or_else(|| find(None).filter(|_| self.nodes.contains_key(&address)))?;
        let all = self.backends.get(service).into_iter().flatten().copied();
        Some(all.filter(|(backend, _)| backend.is_ipv4() == address.is_ipv4()).collect())
    }
}
