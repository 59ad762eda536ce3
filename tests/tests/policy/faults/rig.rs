//! A cluster in which each agent reaches the API server through a fault proxy of its own.
//!
//! The agents are plain processes with the chart's rights. No kubelet or controller runs, so a test
//! decides exactly when a pod starts, and when its address shows in its status.

use std::collections::BTreeMap;

use podlane_tests::{
    Api, ApiFault, Cluster, Context, FaultProxy, KubeProxy, NodeSpec, PEER, Result, Spec, TestLab,
    eventually, raise_file_limit,
};
use serde_json::{Value, json};

use crate::kinds::Kind;

pub const NODES: [&str; 3] = ["node1", "node2", "node3"];
/// A node with four network cards. The first has two addresses for pods, and cannot get more.
pub const SMALL_NODE: &str = "small";

pub struct Rig {
    proxies: BTreeMap<&'static str, FaultProxy>,
    pub api: Api,
    pub cluster: Cluster,
    pub lab: TestLab,
}

/// Clears a proxy's faults when it is dropped, so that a failed check leaves none behind.
pub struct Faults<'a>(&'a FaultProxy);

impl Drop for Faults<'_> {
    fn drop(&mut self) {
        self.0.clear();
    }
}

/// An object that is deleted when this is dropped.
pub struct Temporary<'a>(&'a Api, Value);

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        // A check may have deleted it already.
        self.0.delete(&self.1).ok();
    }
}

impl Rig {
    /// Installs the chart, and starts no agent.
    pub fn up() -> Result<Self> {
        raise_file_limit()?;
        let small = NodeSpec::new(SMALL_NODE).instance_type("p4d.24xlarge");
        let spec = Spec::of(NODES.map(NodeSpec::new)).node(small).no_agent();
        let lab = TestLab::up(spec.kubernetes(KubeProxy::None))?;
        let cluster = lab.cluster()?;
        cluster.prepare_for_plain_agents()?;
        let mut proxies = BTreeMap::new();
        for (node, port) in NODES.into_iter().chain([SMALL_NODE]).zip(6441..) {
            let (proxy, agent) = (cluster.start_fault_proxy(port)?, lab.agent(node)?);
            let pool = if node == SMALL_NODE {
                "multiNic: true, pool: {minimumIps: 2, maxIps: 2}"
            } else {
                "pool: {prefixDelegation: true, minimumIps: 48}"
            };
            cluster.mount_service_account(node, "podlane")?;
            agent.set_settings(&format!(
                "{{cooldownSeconds: 1, services: {{mode: ebpf}}, policy: {{dnsServers: [{PEER}]}}, {pool}}}"
            ))?;
            agent.set_env([("CLUSTER_ENDPOINT", &*proxy.endpoint())])?;
            proxies.insert(node, proxy);
        }
        Ok(Self { proxies, api: cluster.api()?, cluster, lab })
    }

    pub fn proxy(&self, node: &str) -> &FaultProxy {
        &self.proxies[node]
    }

    pub fn inject(&self, node: &str, kinds: &[Kind], fault: ApiFault) -> Faults<'_> {
        for kind in kinds {
            self.proxy(node).inject(kind.resource, fault);
        }
        Faults(self.proxy(node))
    }

    pub fn namespaces<const N: usize>(&self, names: [&str; N]) -> Result<()> {
        names.iter().try_for_each(|name| self.api.create_namespace(name, &json!({})).map(drop))
    }

    /// Creates an object. A kind that has just been defined takes a moment to be served.
    pub fn create(&self, object: Value) -> Result<Temporary<'_>> {
        eventually("the object to be accepted", || self.api.create(&object))?;
        Ok(Temporary(&self.api, object))
    }

    /// The resource version of the cluster's present state.
    pub fn version(&self) -> Result<u64> {
        let list = self.api.call("GET", "/api/v1/namespaces?limit=1", &Value::Null)?;
        Ok(list["metadata"]["resourceVersion"].as_str().context("it has no version")?.parse()?)
    }
}
