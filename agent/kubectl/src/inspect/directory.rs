//! Who has which address, as the API server says. The directory of a namespace reads no object outside it, unless the
//! user names one.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::{Api, Client, ResourceExt, api::ListParams};

use podlane_messages::workload::Workload;

use crate::cluster::{if_allowed, list_pages};

pub const RUNNING: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// Each pod's `namespace/name`, and its addresses.
pub type NamedPods<'a> = Vec<(&'a str, &'a [IpAddr])>;

/// A pod, a node or a Service.
#[derive(Clone)]
struct Entry {
    kind: &'static str,
    /// With its namespace, if it has one.
    name: String,
    addresses: Vec<IpAddr>,
    /// The node that it is, or runs on.
    node: Option<String>,
    /// That node has no agent, since it is Fargate's or runs Windows.
    is_beyond_agents: bool,
    /// What a pod belongs to.
    workload: Option<Workload>,
}

#[derive(Clone, Default)]
pub struct Directory {
    /// The namespaces that it has read, unless it has read all.
    namespaces: Option<BTreeSet<String>>,
    entries: Vec<Entry>,
    /// Places in `entries`.
    by_address: BTreeMap<IpAddr, usize>,
}

fn parse_all(addresses: impl IntoIterator<Item = String>) -> Vec<IpAddr> {
    addresses.into_iter().filter_map(|address| address.parse().ok()).collect()
}

fn full_name(object: &impl ResourceExt) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

/// The kind that a name begins with, in any of kubectl's spellings, and the rest. A pod needs none.
fn split_kind(text: &str) -> (&'static str, &str) {
    match text.split_once('/') {
        Some(("pod" | "pods" | "po", name)) => ("pod", name),
        Some(("service" | "services" | "svc", name)) => ("service", name),
        Some(("node" | "nodes", name)) => ("node", name),
        Some(("deployment" | "deployments" | "deploy", name)) => ("deployment", name),
        Some(("statefulset" | "statefulsets" | "sts", name)) => ("statefulset", name),
        Some(("daemonset" | "daemonsets" | "ds", name)) => ("daemonset", name),
        Some(("cronjob" | "cronjobs" | "cj", name)) => ("cronjob", name),
        _ => ("pod", text),
    }
}

impl Entry {
    fn new(kind: &'static str, name: String, addresses: Vec<IpAddr>) -> Self {
        Self { kind, name, addresses, node: None, is_beyond_agents: false, workload: None }
    }

    fn node(name: String, addresses: Vec<IpAddr>) -> Self {
        Self { node: Some(name.clone()), ..Self::new("node", name, addresses) }
    }

    fn of_node(node: Node) -> Option<Self> {
        let name = node.name_any();
        let listed = node.status?.addresses?.into_iter().filter(|it| it.type_ == "InternalIP");
        Some(Self::node(name, parse_all(listed.map(|it| it.address))))
    }

    fn of_service(service: Service) -> Option<Self> {
        Some(Self::new("service", full_name(&service), parse_all(service.spec?.cluster_ips?)))
    }

    /// A pod, and what it says of its node.
    fn of_pod(pod: Pod) -> Option<(Self, Option<Self>)> {
        let (name, workload) = (full_name(&pod), Some(Workload::of(&pod.metadata)));
        let is_on_fargate = pod.labels().contains_key("eks.amazonaws.com/fargate-profile");
        let (spec, status) = (pod.spec?, pod.status?);
        let system =
            spec.os.map(|it| it.name).or_else(|| spec.node_selector?.remove("kubernetes.io/os"));
        let host_addresses =
            status.host_ips.into_iter().flatten().map(|it| it.ip).chain(status.host_ip);
        let host = spec
            .node_name
            .clone()
            .filter(|_| !is_on_fargate)
            .map(|name| Self::node(name, parse_all(host_addresses)));
        let own =
            Self::new("pod", name, parse_all(status.pod_ips.into_iter().flatten().map(|it| it.ip)));
        let is_beyond_agents = is_on_fargate || system.as_deref() == Some("windows");
        Some((Self { node: spec.node_name, is_beyond_agents, workload, ..own }, host))
    }

    /// Whether it is of that kind, or its workload is, and goes by that name with or without its namespace.
    fn is(&self, kind: &str, wanted: &str) -> bool {
        let (namespace, own) = self.name.split_once('/').unwrap_or(("", &self.name));
        let of_workload = self.workload.as_ref().filter(|it| it.kind.eq_ignore_ascii_case(kind));
        let name = (self.kind == kind).then_some(own).or(of_workload.map(|it| it.name.as_str()));
        name.is_some_and(|name| wanted == name || wanted.split_once('/') == Some((namespace, name)))
    }
}

impl Directory {
    pub async fn read(client: &Client, namespace: Option<&str>) -> Result<Self> {
        let mut directory =
            Self { namespaces: namespace.map(|_| BTreeSet::new()), ..Self::default() };
        if let Some(namespace) = namespace {
            directory.add_namespace(client, namespace).await?;
        } else {
            directory.add_pods(&Api::all(client.clone()), RUNNING).await?;
            directory.add(
                list_pages(&Api::all(client.clone()), ListParams::default(), Entry::of_service)
                    .await?,
            );
            directory.add(
                list_pages(&Api::all(client.clone()), ListParams::default(), Entry::of_node)
                    .await?,
            );
        }
        Ok(directory)
    }

    /// Reads whatever these names or addresses mean outside the namespaces that it has.
    pub async fn add_named(
        &mut self,
        client: &Client,
        texts: impl IntoIterator<Item = &str>,
    ) -> Result<()> {
        let wanted = texts.into_iter().filter(|_| self.namespaces.is_some());
        for text in wanted.map(|text| text.trim().to_lowercase()).collect::<BTreeSet<_>>() {
            let (kind, name) = split_kind(&text);
            if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
                if self.at(address).is_none() {
                    if_allowed(
                        self.add_pods(
                            &Api::all(client.clone()),
                            &format!("status.podIP={address},{RUNNING}"),
                        )
                        .await,
                    )?;
                }
            } else if kind == "node" && self.find(&text, None).is_err() {
                let named = ListParams::default().fields(&format!("metadata.name={name}"));
                self.add(list_pages(&Api::all(client.clone()), named, Entry::of_node).await?);
            } else if let Some((namespace, _)) = name.split_once('/') {
                self.add_namespace(client, namespace).await?;
            }
        }
        Ok(())
    }

    async fn add_namespace(&mut self, client: &Client, namespace: &str) -> Result<()> {
        if self.namespaces.as_mut().is_some_and(|read| read.insert(namespace.to_owned())) {
            self.add_pods(&Api::namespaced(client.clone(), namespace), RUNNING).await?;
            let services = Api::namespaced(client.clone(), namespace);
            self.add(list_pages(&services, ListParams::default(), Entry::of_service).await?);
        }
        Ok(())
    }

    async fn add_pods(&mut self, api: &Api<Pod>, fields: &str) -> Result<()> {
        let (pods, hosts): (Vec<_>, Vec<_>) =
            list_pages(api, ListParams::default().fields(fields), Entry::of_pod)
                .await?
                .into_iter()
                .unzip();
        self.add(pods);
        // The directory of the whole cluster reads the nodes themselves.
        let hosts = hosts
            .into_iter()
            .flatten()
            .filter(|it| self.namespaces.is_some() && !it.addresses.is_empty());
        self.add(hosts.map(|it| (it.name.clone(), it)).collect::<BTreeMap<_, _>>().into_values());
        Ok(())
    }

    /// A node comes after its hostNetwork pods, and so takes its address back from them.
    fn add(&mut self, entries: impl IntoIterator<Item = Entry>) {
        for entry in entries {
            self.by_address
                .extend(entry.addresses.iter().map(|&address| (address, self.entries.len())));
            self.entries.push(entry);
        }
    }

    /// The nodes that its pods run on, each with whether it can have an agent.
    pub fn hosts(&self) -> BTreeMap<&str, bool> {
        let pods = self.entries.iter().filter(|it| it.kind == "pod");
        pods.filter_map(|it| Some((it.node.as_deref()?, !it.is_beyond_agents))).collect()
    }

    pub fn workload_at(&self, address: IpAddr) -> Option<&Workload> {
        self.at(address)?.workload.as_ref()
    }

    fn at(&self, address: IpAddr) -> Option<&Entry> {
        self.by_address.get(&address).map(|&place| &self.entries[place])
    }

    pub fn node_of(&self, address: IpAddr) -> Option<&str> {
        self.at(address)?.node.as_deref()
    }

    pub fn is_pod(&self, address: IpAddr) -> bool {
        self.at(address).is_some_and(|entry| entry.kind == "pod")
    }

    pub fn name_of(&self, address: IpAddr) -> Option<&str> {
        self.at(address).map(|entry| entry.name.as_str())
    }

    /// An address, with its holder's name if that is known.
    pub fn describe(&self, address: IpAddr) -> String {
        self.name_of(address).map_or(address.to_string(), |name| format!("{name} ({address})"))
    }

    /// The addresses of `[KIND/][NAMESPACE/]NAME`. One of its pods stands for a workload, and an address
    /// for itself.
    pub fn resolve(&self, text: &str, namespace: &str) -> Result<Vec<IpAddr>> {
        if let Ok(address) = text.trim_matches(['[', ']']).parse() {
            return Ok(vec![address]);
        }
        let found = self.find(text, Some(namespace))?;
        let with_address = found.into_iter().find(|entry| !entry.addresses.is_empty());
        Ok(with_address.with_context(|| format!("{text:?} has no address"))?.addresses.clone())
    }

    /// The full names of the pods that `text` means. Without a namespace, any will do.
    pub fn names_of(&self, text: &str, namespace: Option<&str>) -> Result<BTreeSet<String>> {
        Ok(self.find(text, namespace)?.into_iter().map(|entry| entry.name.clone()).collect())
    }

    /// The names and the addresses of the pods that `text` means, or without it of all in the namespace.
    pub fn pods(&self, text: Option<&str>, namespace: Option<&str>) -> Result<NamedPods<'_>> {
        let is_inside = |it: &&Entry| it.kind == "pod" && it.name.split('/').next() == namespace;
        let found = match text {
            Some(text) => self.find(text, namespace)?,
            None => self.entries.iter().filter(is_inside).collect(),
        };
        ensure!(
            !found.is_empty(),
            "no pod runs in the namespace {:?}",
            namespace.unwrap_or_default()
        );
        // A pod on the host's network has its node's address, and not every connection of that is its own.
        let is_own = |it: &&Entry| {
            it.addresses.iter().all(|&address| it.kind != "pod" || self.is_pod(address))
        };
        Ok(found
            .into_iter()
            .filter(is_own)
            .map(|it| (it.name.as_str(), &it.addresses[..]))
            .collect())
    }

    /// Fails if there is nothing of that name.
    fn find(&self, text: &str, namespace: Option<&str>) -> Result<Vec<&Entry>> {
        let text = text.trim().to_lowercase();
        let (kind, name) = split_kind(&text);
        let namespace = namespace.filter(|_| kind != "node" && !name.contains('/'));
        let name =
            namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}/{name}"));
        let found: Vec<_> = self.entries.iter().filter(|it| it.is(kind, &name)).collect();
        let has_pods =
            if ["pod", "service", "node"].contains(&kind) { "" } else { " that has a pod" };
        ensure!(!found.is_empty(), "there is no {kind} {name:?}{has_pods}");
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_found_in_each_of_its_forms() {
        let entry = |kind, name: &str, last: u8| Entry {
            workload: (kind == "pod").then(|| Workload::new("Deployment", "store")),
            ..Entry::new(kind, name.into(), vec![[10, 0, 0, last].into()])
        };
        let entries = vec![
            entry("pod", "shop/db", 1),
            entry("service", "shop/db", 2),
            entry("node", "db", 3),
        ];
        let directory = Directory { entries, ..Directory::default() };
        for (text, last) in [
            ("DB", 1),
            ("deploy/store", 1),
            ("shop/db", 1),
            ("svc/db", 2),
            ("service/shop/db", 2),
            ("node/db", 3),
        ] {
            assert_eq!(directory.resolve(text, "shop").unwrap(), [IpAddr::from([10, 0, 0, last])]);
        }
        let error = directory.resolve("db", "default").unwrap_err().to_string();
        assert_eq!(error, r#"there is no pod "default/db""#);
    }
}
