//! Who has which address, as the API server says.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::{Api, Client, ResourceExt, api::ListParams};

use crate::cluster::list_pages;

pub const RUNNING: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// A pod, a node or a Service.
struct Entry {
    kind: &'static str,
    /// With its namespace, if it has one.
    name: String,
    addresses: Vec<IpAddr>,
    /// The node that it is, or runs on.
    node: Option<String>,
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

impl Directory {
    pub async fn read(client: Client) -> Result<Self> {
        let pod = |pod: Pod| {
            let name = full_name(&pod);
            let addresses = parse_all(pod.status?.pod_ips?.into_iter().map(|it| it.ip));
            Some(Entry { kind: "pod", name, addresses, node: pod.spec?.node_name })
        };
        let service = |service: Service| {
            let name = full_name(&service);
            let addresses = parse_all(service.spec?.cluster_ips?);
            Some(Entry { kind: "service", name, addresses, node: None })
        };
        let node = |node: Node| {
            let name = node.name_any();
            let listed = node.status?.addresses?.into_iter().filter(|it| it.type_ == "InternalIP");
            let addresses = parse_all(listed.map(|it| it.address));
            Some(Entry { kind: "node", node: Some(name.clone()), name, addresses })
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

    /// The addresses of `[pod/|service/][NAMESPACE/]NAME` or `node/NAME`. An address stands for itself.
    pub fn resolve(&self, text: &str, namespace: &str) -> Result<Vec<IpAddr>> {
        if let Ok(address) = text.trim_matches(['[', ']']).parse() {
            return Ok(vec![address]);
        }
        let text = text.to_lowercase();
        let (kind, name) = match text.split_once('/') {
            Some(("service" | "svc", name)) => ("service", name),
            Some((kind @ ("pod" | "node"), name)) => (kind, name),
            _ => ("pod", text.as_str()),
        };
        let is_whole = kind == "node" || name.contains('/');
        let name = if is_whole { name.to_owned() } else { format!("{namespace}/{name}") };
        let found = self.entries.iter().find(|entry| entry.kind == kind && entry.name == name);
        let found = found.with_context(|| format!("no {kind} {name:?} has an address"))?;
        ensure!(!found.addresses.is_empty(), "the {kind} {name:?} has no address of its own");
        Ok(found.addresses.clone())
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
        };
        let entries = vec![
            entry("pod", "shop/db", 1),
            entry("service", "shop/db", 2),
            entry("node", "db", 3),
        ];
        let directory = Directory { entries, ..Directory::default() };
        for (text, last) in
            [("DB", 1), ("shop/db", 1), ("svc/db", 2), ("service/shop/db", 2), ("node/db", 3)]
        {
            assert_eq!(directory.resolve(text, "shop").unwrap(), [IpAddr::from([10, 0, 0, last])]);
        }
        let error = directory.resolve("db", "default").unwrap_err().to_string();
        assert_eq!(error, r#"no pod "default/db" has an address"#);
    }
}
