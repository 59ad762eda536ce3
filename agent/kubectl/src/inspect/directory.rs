//! Who has which address, as the API server says.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::{Api, Client, ResourceExt, api::ListParams};

use crate::cluster::list_pages;

pub const RUNNING: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// Each pod's `namespace/name`, and its addresses.
pub type NamedPods<'a> = Vec<(&'a str, &'a [IpAddr])>;

/// A pod, a node or a Service.
struct Entry {
    kind: &'static str,
    /// With its namespace, if it has one.
    name: String,
    addresses: Vec<IpAddr>,
    /// The node that it is, or runs on.
    node: Option<String>,
    /// The kind and the name of the workload that a pod belongs to.
    workload: Option<(&'static str, String)>,
}

#[derive(Default)]
pub struct Directory {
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

/// A Deployment names its ReplicaSet after itself and the pods' template.
fn workload_of(pod: &Pod) -> Option<(&'static str, String)> {
    let owner = pod.owner_references().iter().find(|owner| owner.controller == Some(true))?;
    let (kind, name) = match owner.kind.as_str() {
        "ReplicaSet" => {
            let hash = pod.labels().get("pod-template-hash")?;
            ("deployment", owner.name.strip_suffix(hash)?.strip_suffix('-')?)
        }
        "StatefulSet" => ("statefulset", owner.name.as_str()),
        "DaemonSet" => ("daemonset", owner.name.as_str()),
        _ => return None,
    };
    Some((kind, format!("{}/{name}", pod.namespace()?)))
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
        _ => ("pod", text),
    }
}

impl Entry {
    /// Its name, if it is of that kind, or else that of its workload, if that is.
    fn name_as(&self, kind: &str) -> Option<&str> {
        let of_workload =
            self.workload.as_ref().filter(|(its, _)| *its == kind).map(|(_, name)| name);
        (self.kind == kind).then_some(&self.name).or(of_workload).map(String::as_str)
    }
}

impl Directory {
    pub async fn read(client: Client) -> Result<Self> {
        let pod = |pod: Pod| {
            let (name, workload) = (full_name(&pod), workload_of(&pod));
            let addresses = parse_all(pod.status?.pod_ips.into_iter().flatten().map(|it| it.ip));
            Some(Entry { kind: "pod", name, addresses, node: pod.spec?.node_name, workload })
        };
        let service = |service: Service| {
            let name = full_name(&service);
            let addresses = parse_all(service.spec?.cluster_ips?);
            Some(Entry { kind: "service", name, addresses, node: None, workload: None })
        };
        let node = |node: Node| {
            let name = node.name_any();
            let listed = node.status?.addresses?.into_iter().filter(|it| it.type_ == "InternalIP");
            let addresses = parse_all(listed.map(|it| it.address));
            Some(Entry { kind: "node", node: Some(name.clone()), name, addresses, workload: None })
        };
        let all = ListParams::default;
        let mut entries = list_pages(&Api::all(client.clone()), all().fields(RUNNING), pod).await?;
        entries.extend(list_pages(&Api::all(client.clone()), all(), service).await?);
        // Nodes come last, so that each takes its address back from its hostNetwork pods.
        entries.extend(list_pages(&Api::all(client), all(), node).await?);
        let places = entries.iter().enumerate();
        let by_address = places
            .flat_map(|(place, it)| it.addresses.iter().map(move |&ip| (ip, place)))
            .collect();
        Ok(Self { entries, by_address })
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
        let is_meant =
            |its: &str| its == name || its.split_once('/').is_some_and(|(_, it)| it == name);
        let found: Vec<_> =
            self.entries.iter().filter(|it| it.name_as(kind).is_some_and(is_meant)).collect();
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
            kind,
            name: name.into(),
            addresses: vec![[10, 0, 0, last].into()],
            node: None,
            workload: (kind == "pod").then(|| ("deployment", "shop/store".into())),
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
