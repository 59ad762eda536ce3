//! What the API server has said so far.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use podlane_cni_types::protocol::PodName;
use podlane_ipam::EniConfig;

use super::{NodeFacts, PodFacts};

/// The pods on this node that have not finished.
pub type BoundPods = BTreeMap<PodName, PodFacts>;

#[derive(Debug, PartialEq, Eq)]
pub struct UnschedulablePod {
    pub uid: Arc<str>,
    pub namespace: String,
}

/// A part that is `None` is not known yet.
#[derive(Debug, Default)]
pub struct View {
    pub node: Option<NodeFacts>,
    pub pods: Option<BoundPods>,
    pub eni_configs: Option<BTreeMap<String, EniConfig>>,
    /// Each namespace's labels. They are watched only if a network selects by labels.
    pub namespaces: Option<BTreeMap<Arc<str>, BTreeMap<String, String>>>,
    /// The pods that the scheduler has found no node for. They are watched only while a network is full here.
    pub unschedulable: Option<BTreeMap<Arc<str>, UnschedulablePod>>,
    pub service_ranges: Vec<IpNet>,
    /// How many nodes are closed for want of addresses. It is read only while this one lacks a subnet.
    pub waiting_nodes: Option<u32>,
    /// The API server's ClusterIP: all that a cluster before 1.33 tells of its Service range.
    pub first_service: Option<IpNet>,
    /// The ClusterIPs of each Service that has the DNS port.
    pub dns_services: Option<BTreeMap<Arc<str>, Vec<IpAddr>>>,
}

impl View {
    pub fn namespace_labels(&self, name: &str) -> Option<&BTreeMap<String, String>> {
        self.namespaces.as_ref()?.get(name)
    }

    pub fn pod(&self, name: &PodName) -> Option<&PodFacts> {
        self.pods.as_ref()?.get(name)
    }
}
