//! Pods without Kubernetes: the lab does what a container runtime would.

use std::fs::{self, File};
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cluster::cri_pods;
use crate::control::check_name;
use crate::fabric::offloads_off;
use crate::{Family, Lab, Netns, Run};

/// A plugin's error. Find it in an error with `downcast_ref`.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{}", json!(self))]
pub struct CniError {
    #[serde(default, rename = "cniVersion")]
    pub cni_version: String,
    pub code: u32,
    pub msg: String,
    #[serde(default)]
    pub details: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodSpec {
    pub name: String,
    pub namespace: String,
    /// That of the pod's object, if it has one. Otherwise the lab makes one up.
    pub uid: Option<String>,
    /// The runtime's arguments, by capability. Each plugin gets those whose capability it declares.
    pub runtime_config: Value,
}

impl From<&str> for PodSpec {
    fn from(name: &str) -> Self {
        Self {
            name: name.into(),
            namespace: "default".into(),
            uid: None,
            runtime_config: json!({"portMappings": []}),
        }
    }
}

impl From<&String> for PodSpec {
    fn from(name: &String) -> Self {
        name.as_str().into()
    }
}

impl PodSpec {
    /// `protocol` is `tcp` or `udp`.
    #[must_use]
    pub fn host_port(mut self, protocol: &str, host: u16, pod: u16) -> Self {
        if let Some(mappings) = self.runtime_config["portMappings"].as_array_mut() {
            mappings.push(json!({"hostPort": host, "containerPort": pod, "protocol": protocol}));
        }
        self
    }

    #[must_use]
    pub fn capability(mut self, name: &str, value: Value) -> Self {
        self.runtime_config[name] = value;
        self
    }
}

/// A pod's sandbox. Until an ADD has succeeded, its address is 0.0.0.0 and its result is null.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pod {
    pub name: String,
    pub node: String,
    /// The first of `ips`.
    pub ip: IpAddr,
    pub ips: Vec<IpAddr>,
    pub netns: Netns,
    pub namespace: String,
    #[serde(default)]
    pub uid: Option<String>,
    pub container_id: String,
    pub runtime_config: Value,
    pub result: Value,
}

/// The addresses in a CNI result.
pub fn addresses_in(result: &Value) -> Vec<IpAddr> {
    let listed = result["ips"].as_array().into_iter().flatten();
    listed.filter_map(|ip| Some(ip["address"].as_str()?.parse::<IpNet>().ok()?.addr())).collect()
}

impl Pod {
    /// Panics if it has no address of that family.
    pub fn ip_in(&self, family: Family) -> IpAddr {
        let found = family.find(self.ips.iter().copied());
        found.unwrap_or_else(|| panic!("{} has no {} address", self.name, family.name()))
    }

    /// The variables that a runtime gives a plugin.
    pub fn cni_env(&self, verb: &str) -> Vec<(&'static str, String)> {
        let Self { name, namespace, container_id, .. } = self;
        let uid = self.uid.clone().unwrap_or_else(|| format!("uid-{name}"));
        let args = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};\
             K8S_POD_INFRA_CONTAINER_ID={container_id};K8S_POD_UID={uid}"
        );
        vec![
            ("CNI_COMMAND", verb.into()),
            ("CNI_CONTAINERID", container_id.clone()),
            ("CNI_NETNS", format!("/run/netns/{name}")),
            ("CNI_IFNAME", "eth0".into()),
            ("CNI_PATH", "/opt/cni/bin".into()),
            ("CNI_ARGS", args),
        ]
    }

    /// The name of its veth's end in the node.
    pub fn host_link(&self) -> Option<&str> {
        let interfaces = self.result["interfaces"].as_array()?;
        interfaces.iter().find(|link| link["sandbox"].as_str().is_none_or(str::is_empty))?["name"]
            .as_str()
    }
}

impl Lab {
    fn pod_file(&self, name: &str) -> Result<PathBuf> {
        check_name("pod", name)?;
        Ok(self.folder().join("pods").join(name))
    }

    /// A pod that the lab made, or one that runs in the cluster.
    pub fn pod(&self, name: &str) -> Result<Pod> {
        if let Ok(record) = fs::read(self.pod_file(name)?) {
            return Ok(serde_json::from_slice(&record)?);
        }
        let found = self.pods()?.into_iter().find(|pod| pod.name == name);
        found.with_context(|| format!("no node, pod or host is named {name}"))
    }

    /// The pods that have an address, by name.
    pub fn pods(&self) -> Result<Vec<Pod>> {
        // A record that cannot be read belongs to a pod that is being added or deleted right now.
        let read = |file: PathBuf| serde_json::from_slice::<Pod>(&fs::read(file).ok()?).ok();
        let records = fs::read_dir(self.folder().join("pods"))?.flatten();
        let mut pods: Vec<_> = records
            .filter_map(|file| read(file.path()))
            .filter(|pod| !pod.ip.is_unspecified())
            .collect();
        let spec = self.spec()?;
        if spec.kubernetes.is_some() {
            let machines = self.machines()?;
            pods.extend(
                spec.nodes.iter().flat_map(|node| cri_pods(&node.name, machines[&node.name])),
            );
        }
        pods.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(pods)
    }

    /// Makes a pod's network namespace, and calls no plugin.
    pub fn add_sandbox(&self, node: &str, spec: impl Into<PodSpec>) -> Result<Pod> {
        let PodSpec { name, namespace, uid, runtime_config } = spec.into();
        ensure!(
            self.spec()?.nodes.iter().any(|known| known.name == node),
            "no node is named {node}"
        );
        let (machine, file) = (self.machine(node)?, self.pod_file(&name)?);
        ensure!(
            self.machine(&name).is_err() && File::create_new(&file).is_ok(),
            "the name {name} is taken"
        );
        let nanos = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos();
        let pod = Pod {
            netns: Netns(machine.path(&format!("/run/netns/{name}"))),
            container_id: format!("{nanos:032x}{:032x}", rustix::thread::gettid().as_raw_nonzero()),
            node: node.into(),
            ip: Family::V4.any(),
            ips: Vec::new(),
            result: Value::Null,
            name,
            namespace,
            uid,
            runtime_config,
        };
        fs::write(file, serde_json::to_vec(&pod)?)?;
        machine.command("ip").args(["netns", "add", &pod.name]).run()?;
        pod.netns.enter(|| Command::new("ip").args(["link", "set", "lo", "up"]).run())?;
        Ok(pod)
    }

    /// Removes a pod's network namespace, and calls no plugin.
    pub fn remove_sandbox(&self, pod: &Pod) -> Result<()> {
        if pod.netns.path().exists() {
            self.machine(&pod.node)?.command("ip").args(["netns", "delete", &pod.name]).run()?;
        }
        Ok(fs::remove_file(self.pod_file(&pod.name)?)?)
    }

    /// Makes a sandbox and runs ADD. After a failure it runs DEL, and removes the sandbox.
    pub fn add_pod(&self, node: &str, spec: impl Into<PodSpec>) -> Result<Pod> {
        let mut pod = self.add_sandbox(node, spec)?;
        match self.cni("ADD", &pod) {
            Ok(result) => pod.result = result,
            Err(error) => {
                self.cni("DEL", &pod).ok();
                self.remove_sandbox(&pod)?;
                return Err(error);
            }
        }
        pod.ips = addresses_in(&pod.result);
        pod.ip = *pod.ips.first().context("the result has no address")?;
        fs::write(self.pod_file(&pod.name)?, serde_json::to_vec(&pod)?)?;
        if !self.spec()?.offloads {
            self.command(&pod.name, "ethtool")?.args(offloads_off("eth0")).run()?;
            if let Some(link) = pod.host_link() {
                self.command(node, "ethtool")?.args(offloads_off(link)).run()?;
            }
        }
        Ok(pod)
    }

    /// Runs DEL, and removes the sandbox.
    pub fn del_pod(&self, name: &str) -> Result<()> {
        let pod = self.pod(name)?;
        ensure!(
            self.pod_file(name)?.exists(),
            "{name} belongs to the cluster: delete it with kubectl"
        );
        self.cni("DEL", &pod)?;
        self.remove_sandbox(&pod)
    }

    /// The first conflist of a node, which is the one that a runtime uses.
    pub fn conflist(&self, node: &str) -> Result<Value> {
        let files =
            fs::read_dir(self.path(node, "/etc/cni/net.d")?).into_iter().flatten().flatten();
        let first = files
            .map(|file| file.path())
            .filter(|path| path.extension().is_some_and(|e| e == "conflist"))
            .min();
        let first = first.with_context(|| format!("{node} has no conflist in /etc/cni/net.d"))?;
        serde_json::from_slice(&fs::read(first)?)
            .with_context(|| format!("the conflist of {node} is not JSON"))
    }

    /// Runs ADD, CHECK or DEL through the conflist's plugins. The pod need not exist any more.
    pub fn cni(&self, verb: &str, pod: &Pod) -> Result<Value> {
        let conflist = self.conflist(&pod.node)?;
        let mut plugins =
            conflist["plugins"].as_array().context("the conflist has no plugins")?.clone();
        if verb == "DEL" {
            plugins.reverse();
        }
        let mut result = if verb == "ADD" { Value::Null } else { pod.result.clone() };
        for mut config in plugins {
            for key in ["name", "cniVersion"] {
                config[key] = conflist[key].clone();
            }
            for (capability, value) in pod.runtime_config.as_object().into_iter().flatten() {
                if config["capabilities"][capability] == true {
                    config["runtimeConfig"][capability] = value.clone();
                }
            }
            if !result.is_null() {
                config["prevResult"] = result.clone();
            }
            let plugin = config["type"].as_str().context("a plugin has no type")?;
            let output =
                self.plugin(&pod.node, plugin, &pod.cni_env(verb), config.to_string().as_bytes())?;
            if verb == "ADD" {
                result = output;
            }
        }
        Ok(result)
    }

    /// Runs one plugin of `/opt/cni/bin`. Returns its result, null for none, or its [`CniError`].
    pub fn plugin(
        &self,
        node: &str,
        plugin: &str,
        env: &[(&str, String)],
        input: &[u8],
    ) -> Result<Value> {
        let output = self
            .command(node, format!("/opt/cni/bin/{plugin}"))?
            .envs(env.iter().cloned())
            .output_for(input)?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        if output.status.success() {
            let json = if stdout.trim().is_empty() { "null" } else { &stdout };
            return serde_json::from_str(json)
                .with_context(|| format!("{plugin} printed no JSON: {stdout}"));
        }
        match serde_json::from_str::<CniError>(&stdout) {
            Ok(error) => Err(error.into()),
            Err(_) => bail!(
                "{plugin} failed ({}): {stdout}{}",
                output.status,
                String::from_utf8_lossy(&output.stderr)
            ),
        }
    }
}
