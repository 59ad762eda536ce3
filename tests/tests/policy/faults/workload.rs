//! Pods that the test starts in kubelet's place.

use std::net::IpAddr;

use podlane_tests::{
    BUSYBOX, CniError, Context, Echo, Family, PEER, Pod, PodSpec, Resolver, Result, addresses_in,
    eventually,
};
use serde_json::{Value, json};

use super::rig::Rig;
use crate::kinds::POD;
use crate::probe::Call;

/// The port on which every workload listens.
pub const PORT: u16 = 8000;

/// A pod's object and its sandbox. Both go when this is dropped.
pub struct Workload<'a> {
    rig: &'a Rig,
    pub object: Value,
    pub pod: Pod,
    /// The names that it looks up at the host `peer` as soon as it has started.
    pub looks_up: Vec<String>,
    servers: Vec<Echo>,
}

/// A pod's object, named `NAMESPACE/NAME`.
pub fn pod_object(name: &str, node: &str, labels: &Value) -> Value {
    let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": BUSYBOX}]});
    POD.object(name, &json!({"metadata": {"labels": labels}, "spec": spec}))
}

impl Rig {
    /// Creates a pod's object and a sandbox that already listens, and runs no ADD.
    pub fn prepare(&self, object: Value) -> Result<Workload<'_>> {
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
        let spec = self.api.create_pod(namespace, &object)?;
        self.sandbox(object, spec)
    }

    /// Makes a sandbox for which the runtime says `spec`, whatever the API server knows.
    pub fn sandbox(&self, object: Value, spec: PodSpec) -> Result<Workload<'_>> {
        let pod =
            self.lab.add_sandbox(object["spec"]["nodeName"].as_str().unwrap_or_default(), spec)?;
        let mut workload =
            Workload { rig: self, object, pod, looks_up: Vec::new(), servers: Vec::new() };
        workload.listen([PORT])?;
        Ok(workload)
    }

    /// Starts a pod, and leaves its status without an address.
    pub fn start_unreported(&self, name: &str, node: &str, labels: &Value) -> Result<Workload<'_>> {
        let mut workload = self.prepare(pod_object(name, node, labels))?;
        workload.add()?;
        Ok(workload)
    }

    pub fn start(&self, name: &str, node: &str, labels: &Value) -> Result<Workload<'_>> {
        let workload = self.start_unreported(name, node, labels)?;
        workload.report_address()?;
        Ok(workload)
    }
}

impl Workload<'_> {
    pub fn listen(&mut self, ports: impl IntoIterator<Item = u16>) -> Result<()> {
        for port in ports {
            let address = (Family::V4.any(), port);
            self.servers.push(Echo::named(&self.pod.name, &self.pod.netns, address)?);
        }
        Ok(())
    }

    /// Runs ADD once, and returns the agent's refusal if there is one.
    pub fn try_add(&mut self) -> Result<Option<CniError>> {
        match self.rig.lab.cni("ADD", &self.pod) {
            Ok(result) => {
                self.pod.ips = addresses_in(&result);
                self.pod.ip = *self.pod.ips.first().context("the result has no address")?;
                self.pod.result = result;
                for name in &self.looks_up {
                    Resolver::open(&self.pod.netns, PEER)?.look_up(name, Family::V4)?;
                }
                Ok(None)
            }
            Err(error) => self.release().and(error.downcast().map(Some)),
        }
    }

    /// Runs ADD until it succeeds, as kubelet does.
    pub fn add(&mut self) -> Result<()> {
        eventually("the pod to start", || self.try_add()?.map_or(Ok(()), |error| Err(error.into())))
    }

    /// Runs DEL, and leaves the pod's object as it is. The next ADD is for a new container.
    pub fn release(&mut self) -> Result<()> {
        self.rig.lab.cni("DEL", &self.pod)?;
        self.pod.result = Value::Null;
        self.pod.container_id = format!("{:064x}", fastrand::u128(..));
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        !self.pod.result.is_null()
    }

    pub fn report_address(&self) -> Result<()> {
        let status = json!({"phase": "Running", "podIP": self.ip(), "podIPs": [{"ip": self.ip()}]});
        self.rig.api.patch(&self.object, &json!({"status": status}))
    }

    pub fn ip(&self) -> IpAddr {
        self.pod.ip
    }

    pub fn calls(&self, server: &Workload<'_>, is_allowed: bool) -> Call<'_> {
        (&self.pod.netns, (server.ip(), PORT), is_allowed)
    }
}

impl Drop for Workload<'_> {
    /// Goes on past errors: a failed check may have left the agent or the object in any state.
    fn drop(&mut self) {
        self.release().ok();
        self.rig.lab.remove_sandbox(&self.pod).ok();
        self.rig.api.delete(&self.object).ok();
    }
}
