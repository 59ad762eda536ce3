//! Joining a node to the cluster: kubelet, kube-proxy, and the pods that result.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Cluster, PATIENCE, merge};
use crate::machine::Machine;
use crate::pod::addresses_in;
use crate::{KubeProxy, Netns, NodeSpec, Pod, Run, tools, wait_for};

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

impl Cluster {
    pub(super) fn write(&self, node: &str, path: &str, content: &str) -> Result<()> {
        let path = self.lab.path(node, path)?;
        fs::create_dir_all(path.parent().context("a file has a folder")?)?;
        Ok(fs::write(path, content)?)
    }

    /// Returns when the node is registered and labelled. It is not Ready until it has a CNI.
    pub(super) fn join(&self, node: &NodeSpec) -> Result<()> {
        let name = &node.name;
        self.start_containerd(node)?;
        self.start_kubelet(node)?;
        self.start_kube_proxy(name, self.spec.kube_proxy)?;
        let kubelet = self.lab.service(name, "kubelet")?;
        wait_for("the node to register", PATIENCE, || self.get(&format!("node {name}")))
            .with_context(|| {
                format!("the log of kubelet on {name} ends:\n{}", kubelet.log_tail(10))
            })?;
        // The labels are set after registration, as under kubeadm, because a kubelet may not give
        // itself a role.
        let role = node.control_plane.then(|| format!("{CONTROL_PLANE}="));
        let labels: Vec<_> =
            node.labels.iter().map(|(key, value)| format!("{key}={value}")).chain(role).collect();
        if !labels.is_empty() {
            self.run(&format!("label --overwrite node {name} {}", labels.join(" ")))?;
        }
        if node.cordoned {
            self.run(&format!("cordon {name}"))?;
        }
        Ok(())
    }

    /// Starts a node's kubelet again, with the flags and configuration of `node`.
    pub fn restart_kubelet(&self, node: &NodeSpec) -> Result<()> {
        self.lab.service(&node.name, "kubelet")?.stop()?;
        self.start_kubelet(node)
    }

    /// Starts kubelet, with its files where kubeadm puts them.
    fn start_kubelet(&self, node: &NodeSpec) -> Result<()> {
        let name = &node.name;
        let status = self.lab.status()?.node(name).clone();
        let mut config = kubelet_config();
        config["providerID"] = format!("aws:///{}/{}", status.zone, status.instance_id).into();
        if node.control_plane {
            config["registerWithTaints"] = json!([{"key": CONTROL_PLANE, "effect": "NoSchedule"}]);
        }
        merge(&mut config, &self.kubelet_dns());
        merge(&mut config, &node.kubelet_config);
        self.write(name, "/var/lib/kubelet/config.yaml", &serde_saphyr::to_string(&config)?)?;
        let kubeconfig = self.kubeconfig(Some((&format!("system:node:{name}"), "system:nodes")));
        self.write(name, "/etc/kubernetes/kubelet.conf", &kubeconfig)?;
        fs::create_dir_all(self.lab.path(name, "/etc/kubernetes/manifests")?)?;
        let addresses = self.families.list().iter().filter_map(|family| family.find(status.ips()));
        let addresses: Vec<_> = addresses.map(|address| address.to_string()).collect();
        let labels = format!(
            "topology.kubernetes.io/zone={},node.kubernetes.io/instance-type={}",
            status.zone, status.instance_type
        );
        (self.lab.service(name, "kubelet")?.launcher(tools::find("kubelet")?)?)
            .args([
                "--config=/var/lib/kubelet/config.yaml",
                "--kubeconfig=/etc/kubernetes/kubelet.conf",
            ])
            .args([format!("--node-ip={}", addresses.join(",")), format!("--node-labels={labels}")])
            .args(&node.kubelet_flags)
            .run()
            .map(drop)
    }

    /// Starts kube-proxy as the node's service `kube-proxy`, through which it can be stopped.
    pub fn start_kube_proxy(&self, node: &str, mode: KubeProxy) -> Result<()> {
        if mode == KubeProxy::None {
            return Ok(());
        }
        // The zeros keep it from writing settings that belong to the whole machine.
        let mut config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": "/var/lib/kube-proxy/kubeconfig.conf"},
            "mode": mode,
            "oomScoreAdj": 0,
            "conntrack": {"maxPerCore": 0, "min": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        });
        // By default kube-proxy cannot tell pods from outside clients. It is told how in nftables
        // mode only, so that the tests cover both cases.
        if mode == KubeProxy::Nftables {
            config["detectLocalMode"] = "InterfaceNamePrefix".into();
            config["detectLocal"] = json!({"interfaceNamePrefix": "eni"});
        }
        self.write(node, "/var/lib/kube-proxy/config.conf", &config.to_string())?;
        let kubeconfig = self.kubeconfig(Some(("system:kube-proxy", "system:node-proxier")));
        self.write(node, "/var/lib/kube-proxy/kubeconfig.conf", &kubeconfig)?;
        let mut launcher =
            self.lab.service(node, "kube-proxy")?.launcher(tools::find("kube-proxy")?)?;
        launcher.arg("--config=/var/lib/kube-proxy/config.conf").run().map(drop)
    }
}

/// A kubelet that manages no resources, since its cgroup has no controllers.
fn kubelet_config() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "staticPodPath": "/etc/kubernetes/manifests",
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": ["none"],
        "oomScoreAdj": 0,
        "failSwapOn": false,
        "resolvConf": "",
        "localStorageCapacityIsolation": false,
        "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "syncFrequency": "10s",
    })
}

/// The pods that containerd has networked on a node, from its cache of CNI results.
pub fn cri_pods(node: &str, machine: Machine) -> Vec<Pod> {
    let read = |file: &Path| {
        let record: Value = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
        let argument = |key: &str| {
            record["cniArgs"].as_array()?.iter().find(|pair| pair[0] == key)?[1].as_str()
        };
        let result = Some(&record["result"]).filter(|_| record["ifName"] == "eth0")?;
        let mut links = result["interfaces"].as_array()?.iter();
        let sandbox =
            links.find_map(|link| link["sandbox"].as_str().filter(|path| !path.is_empty()))?;
        Some(Pod {
            name: argument("K8S_POD_NAME")?.into(),
            node: node.into(),
            ip: *addresses_in(result).first()?,
            ips: addresses_in(result),
            netns: Netns(machine.path(sandbox)),
            namespace: argument("K8S_POD_NAMESPACE")?.into(),
            uid: argument("K8S_POD_UID").map(Into::into),
            container_id: record["containerId"].as_str()?.into(),
            runtime_config: record["capabilityArgs"].clone(),
            result: result.clone(),
        })
    };
    let files = fs::read_dir(machine.path("/var/lib/cni/results")).into_iter().flatten().flatten();
    files.filter_map(|file| read(&file.path())).filter(|pod| pod.netns.path().exists()).collect()
}
