//! A namespace's pods with their labels, their peers and their nodes, and where the Services lead that they call.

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
use podlane_messages::record::{Party, Record};
use podlane_policy::parse_address;

use super::selectors::{Labels, Workload};
use crate::cluster::{if_allowed, list_pages};

const CLUSTER_DNS: &str = "kube-system/kube-dns";
const SERVICE_LABEL: &str = "kubernetes.io/service-name";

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
    /// The Services of other namespaces that the caller may not read.
    pub unread_services: BTreeSet<String>,
}

fn addresses(texts: impl IntoIterator<Item = String>) -> Vec<IpAddr> {
    texts.into_iter().filter_map(|text| parse_address(&text)).collect()
}

fn full_name(object: &impl ResourceExt) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

impl Inventory {
    pub async fn learn(&mut self, client: &Client, namespace: &str) -> Result<()> {
        let all = ListParams::default;
        list_pages(&Api::namespaced(client.clone(), namespace), all(), |it| self.add_pod(it))
            .await?;
        list_pages(&Api::namespaced(client.clone(), namespace), all(), |it| self.add_service(it))
            .await?;
        list_pages(&Api::namespaced(client.clone(), namespace), all(), |it| self.add_slice(it))
            .await
            .map(drop)
    }

    /// Other namespaces' pods are known by what the agents have said. Their Services are read if the caller may.
    pub async fn learn_peers(&mut self, client: &Client, records: &[Record]) -> Result<()> {
        let mut services = BTreeSet::from([CLUSTER_DNS]);
        for party in records.iter().flat_map(Record::parties) {
            self.add_party(party);
            let service =
                party.workload.as_ref().filter(|it| it.is_service()).and(party.name.as_ref());
            // The name of its port may follow.
            services.extend(service.and_then(|name| name.split(':').next()));
        }
        if_allowed(
            list_pages(&Api::all(client.clone()), ListParams::default(), |it| self.add_node(it))
                .await,
        )?;
        for service in services {
            if if_allowed(self.learn_service(client, service).await)?.is_none() {
                self.unread_services.insert(service.to_owned());
            }
        }
        if self.unread_services.contains(CLUSTER_DNS) {
            // EKS and kubeadm label it so.
            self.cluster_dns = Some([("k8s-app".into(), "kube-dns".into())].into());
        }
        Ok(())
    }

    async fn learn_service(&mut self, client: &Client, service: &str) -> Result<()> {
        let ((namespace, name), all) =
            (service.split_once('/').unwrap_or_default(), ListParams::default);
        let (named, labelled) = (
            all().fields(&format!("metadata.name={name}")),
            all().labels(&format!("{SERVICE_LABEL}={name}")),
        );
        list_pages(&Api::namespaced(client.clone(), namespace), named, |it| self.add_service(it))
            .await?;
        list_pages(&Api::namespaced(client.clone(), namespace), labelled, |it| self.add_slice(it))
            .await
            .map(drop)
    }

    fn add_party(&mut self, party: &Party) -> Option<()> {
        let workload = Workload::new(party.namespace()?.to_owned(), party.labels.clone()?);
        self.pods
            .entry(party.name.clone()?)
            .or_insert(KnownPod { workload, node: party.node.clone() });
        self.pod_addresses.entry(party.address).or_insert(party.name.clone()?);
        Some(())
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
        let host =
            addresses(status.host_ips.into_iter().flatten().map(|it| it.ip).chain(status.host_ip));
        self.nodes.extend(
            host.into_iter().filter_map(|address| Some((address, spec.node_name.clone()?))),
        );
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
        if name == CLUSTER_DNS {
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
        let service = format!("{}/{}", slice.namespace()?, slice.labels().get(SERVICE_LABEL)?);
        let mut all = Vec::new();
        for endpoint in slice.endpoints {
            // A pod whose labels are not known must not become a rule for its address, which will be another pod's.
            let is_pod = endpoint.target_ref.is_some_and(|it| it.kind.as_deref() == Some("Pod"));
            let own = addresses(endpoint.addresses).into_iter();
            all.extend(own.filter(|it| {
                !is_pod || self.pod_addresses.contains_key(it) || self.nodes.contains_key(it)
            }));
        }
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
