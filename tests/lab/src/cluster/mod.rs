//! Real Kubernetes in the lab.
//!
//! As on EKS, the control plane runs outside the VPC, on the host that serves EC2. Each node runs
//! containerd, kubelet and kube-proxy, and podlane is installed from its chart and image.

mod api;
mod containerd;
mod control_plane;
mod dns;
mod etcd;
mod fault_proxy;
mod node;
mod plain;
mod release;
pub mod resource_controller;

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

pub use self::api::Api;
pub use self::containerd::Containerd;
pub use self::dns::NODE_LOCAL_DNS;
pub use self::fault_proxy::{ApiFault, FaultProxy, UNPARSABLE};
pub use self::node::cri_pods;
use crate::{
    API_SERVER, ClusterSpec, Dns, Families, Lab, NodeSpec, Run, Spec, in_parallel, tools, wait_for,
};

/// How long any step of a cluster's start may take on a busy machine.
const PATIENCE: Duration = Duration::from_mins(4);
/// Nothing outside the lab's namespaces can reach the API server, so this is no secret.
const TOKEN: &str = "lab-admin";

#[derive(Clone)]
pub struct Cluster {
    lab: Lab,
    spec: ClusterSpec,
    families: Families,
}

impl Lab {
    pub fn cluster(&self) -> Result<Cluster> {
        let Spec { kubernetes, ip_family: families, .. } = self.spec()?;
        let spec =
            kubernetes.context("this lab has no cluster; `lab up --kubernetes` starts one")?;
        Ok(Cluster { lab: self.clone(), spec, families })
    }
}

impl Cluster {
    pub(crate) fn start(&self, spec: &Spec) -> Result<()> {
        fs::create_dir(self.file(""))?;
        let steps: [&(dyn Fn() -> Result<()> + Sync); 2] =
            [&|| self.start_control_plane(), &|| self.write_images(spec)];
        in_parallel(steps, |step| step()).into_iter().collect::<Result<()>>()?;
        in_parallel(&spec.nodes, |node| self.join(node)).into_iter().collect::<Result<()>>()?;
        wait_for("the default service account", PATIENCE, || self.get("serviceaccount default"))?;
        if spec.resource_controller {
            self.install_resource_controller()?;
        }
        if self.spec.dns != Dns::None {
            self.deploy_dns()?;
        }
        if spec.agents {
            self.install(&json!({}))?;
            self.await_nodes(&spec.nodes)?;
        }
        Ok(())
    }

    pub(crate) fn add(&self, spec: &Spec, node: &NodeSpec) -> Result<()> {
        self.join(node)?;
        if spec.agents { self.await_nodes(std::slice::from_ref(node)) } else { Ok(()) }
    }

    /// Waits until new nodes take pods, and can give them DNS if the cluster has it.
    fn await_nodes(&self, nodes: &[NodeSpec]) -> Result<()> {
        self.wait_until_ready()?;
        if self.spec.dns != Dns::None {
            self.await_dns_server()?;
        }
        if self.spec.dns == Dns::NodeLocal {
            nodes.iter().try_for_each(|node| self.start_dns_cache(&node.name))?;
        }
        Ok(())
    }

    /// The API server has an address of the cluster's primary family.
    fn api_server(&self) -> IpAddr {
        self.families.list()[0].twin(API_SERVER)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.lab.folder().join("cluster").join(name)
    }

    /// A kubeconfig for the administrator, acting as `user` of `group` if they are given.
    fn kubeconfig(&self, acting_as: Option<(&str, &str)>) -> String {
        let mut user = json!({"token": TOKEN});
        if let Some((name, group)) = acting_as {
            user =
                json!({"token": TOKEN, "as": name, "as-groups": [group, "system:authenticated"]});
        }
        let cluster = json!({"server": format!("https://{}", SocketAddr::new(self.api_server(), 443)), "certificate-authority": self.file("apiserver.crt")});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        });
        serde_saphyr::to_string(&config).expect("JSON is valid as YAML")
    }

    /// `kubectl` or `helm`, aimed at this cluster. It sees the caller's files.
    pub fn client(&self, program: &str) -> Result<Command> {
        // kubectl looks for `kubectl-podlane` on the PATH, and the plugin looks for kubectl there.
        let beside_kubectl = tools::find("kubectl")?.parent().map(PathBuf::from);
        let inherited = env::var_os("PATH").unwrap_or_default();
        let folders = self.lab.spec()?.bin_dir.into_iter().chain(beside_kubectl);
        let mut command = Command::new("nsenter");
        command
            .env("PATH", env::join_paths(folders.chain(env::split_paths(&inherited)))?)
            .arg(format!("--net={}", self.lab.netns("aws")?.path().display()))
            .arg(tools::find(program)?)
            .env("KUBECONFIG", self.file("admin.conf"))
            .env("KUBECACHEDIR", self.file("cache"))
            .env("NO_PROXY", "*");
        Ok(command)
    }

    /// A kubeconfig whose requests have only the rights of this user.
    pub fn kubeconfig_of(&self, user: &str) -> Result<PathBuf> {
        let mut kubeconfig: Value = serde_json::from_str(&self.run("config view --raw -o json")?)?;
        kubeconfig["users"][0]["user"]["as"] = user.into();
        let file = self.file(&format!("user-{user}.conf"));
        std::fs::write(&file, kubeconfig.to_string())?;
        Ok(file)
    }

    /// Runs kubectl, and returns what it printed.
    pub fn kubectl(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
        self.client("kubectl")?.args(args).run()
    }

    /// Runs kubectl with the words of `line`, which has no quoting.
    pub fn run(&self, line: &str) -> Result<String> {
        self.kubectl(line.split_whitespace())
    }

    /// `kubectl get WORDS`, as JSON.
    pub fn get(&self, words: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.run(&format!("get {words} --output json"))?)?)
    }

    /// The items of the list that `kubectl get WORDS` gives.
    pub fn list(&self, words: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(words)?["items"].take())?)
    }

    pub fn apply(&self, objects: &[Value]) -> Result<()> {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        self.client("kubectl")?
            .args(["apply", "--validate=false", "--filename", "-"])
            .feed(&list.to_string())
            .map(drop)
    }

    /// Waits until every node runs the current, ready agent and takes pods.
    pub fn wait_until_ready(&self) -> Result<()> {
        let nodes = self.lab.spec()?.nodes;
        let ready = wait_for("podlane and the nodes to be ready", PATIENCE, || {
            let set = self.get("daemonset podlane --namespace kube-system")?;
            let status = &set["status"];
            ensure!(
                status["observedGeneration"] == set["metadata"]["generation"],
                "the rollout has not begun"
            );
            let all = |count: &str| status[count] == nodes.len();
            ensure!(
                all("updatedNumberScheduled") && all("numberReady"),
                "the DaemonSet is at {status}"
            );
            for node in self.list("nodes")? {
                let mut taints = node["spec"]["taints"].as_array().into_iter().flatten();
                let tainted = taints.any(|taint| taint["key"] == "node.kubernetes.io/not-ready");
                ensure!(
                    has_condition(&node, "Ready") && !tainted,
                    "{} is not Ready",
                    node["metadata"]["name"]
                );
            }
            Ok(())
        });
        ready.with_context(|| {
            let logs = nodes
                .iter()
                .map(|node| format!("{}:\n{}", node.name, self.agent_log_tail(&node.name, 15)));
            format!("the agents' logs end:\n{}", logs.collect::<Vec<_>>().join("\n"))
        })
    }
}

/// Whether a condition of a Node or a Pod is true.
pub fn has_condition(object: &Value, kind: &str) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == kind && condition["status"] == "True")
}

/// Lays `overrides` over `base`, key by key, as Helm does with values.
pub fn merge(base: &mut Value, overrides: &Value) {
    match (base.as_object_mut(), overrides) {
        (Some(base), Value::Object(fields)) => {
            for (key, value) in fields {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        _ => *base = overrides.clone(),
    }
}
