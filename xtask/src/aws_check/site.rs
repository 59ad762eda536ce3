//! The namespace and the pods that the checks use.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use podlane_lab::{Run, has_condition, tools, wait_for};
use serde_json::{Value, json};

use super::Args;

pub const PATIENCE: Duration = Duration::from_mins(2);
pub const PORT: u16 = 8080;
pub const HOST_PORT: u16 = 31_717;
/// Serves a megabyte over HTTP, and echoes on the next port.
const SERVER: &str = "dd if=/dev/zero of=/tmp/large bs=1000 count=1000; httpd -p 8080 -h /tmp; exec nc -ll -p 8081 -e cat";

pub struct Site {
    context: String,
    namespace: String,
    image: String,
    pub outside: String,
    pub security_group: Option<String>,
    /// The pods `client` and `near` run on the first, and `far` on the second.
    pub nodes: [String; 2],
}

impl Site {
    pub fn set_up(Args { context, image, outside, security_group }: &Args) -> Result<Self> {
        let namespace = format!("podlane-check-{}", std::process::id());
        let mut site = Self {
            context: context.into(),
            namespace,
            image: image.into(),
            outside: outside.into(),
            security_group: security_group.clone(),
            nodes: Default::default(),
        };
        site.nodes = site.choose_nodes()?;
        let [here, there] = &site.nodes;
        let labels = json!({"pod-security.kubernetes.io/enforce": "privileged"});
        site.apply(&[json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": site.namespace, "labels": labels}})])?;
        let mut far = site.pod("far", there);
        far["spec"]["containers"][0]["ports"] =
            json!([{"containerPort": PORT, "hostPort": HOST_PORT}]);
        let spec =
            json!({"type": "NodePort", "selector": {"name": "far"}, "ports": [{"port": PORT}]});
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "far"}, "spec": spec});
        let objects = [site.pod("client", here), site.pod("near", here), far, service];
        wait_for("the namespace to take pods", PATIENCE, || site.apply(&objects))?;
        Ok(site)
    }

    /// Two open nodes whose agent is ready.
    fn choose_nodes(&self) -> Result<[String; 2]> {
        let agents = self.get("pods --all-namespaces --selector app.kubernetes.io/name=podlane")?;
        let ready = agents["items"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|pod| has_condition(pod, "Ready"));
        let names = ready.filter_map(|pod| pod["spec"]["nodeName"].as_str());
        let is_open = |name: &&str| {
            self.get(&format!("node {name}")).is_ok_and(|node| node["spec"]["taints"].is_null())
        };
        match names.filter(is_open).take(2).collect::<Vec<_>>()[..] {
            [first, second] => Ok([first.into(), second.into()]),
            _ => bail!("the check needs two nodes that have a ready podlane agent and no taint"),
        }
    }

    pub fn kubectl(&self, line: &str) -> Result<Command> {
        let mut kubectl = Command::new(tools::find("kubectl")?);
        kubectl
            .args([
                format!("--context={}", self.context),
                format!("--namespace={}", self.namespace),
            ])
            .args(line.split_whitespace());
        Ok(kubectl)
    }

    pub fn get(&self, words: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&format!("get {words} --output json"))?.run()?)?)
    }

    /// One field of an object, named by a JSON pointer.
    pub fn field(&self, object: &str, pointer: &str) -> Result<String> {
        let found = self
            .get(object)?
            .pointer(pointer)
            .cloned()
            .with_context(|| format!("{object} has no {pointer}"))?;
        Ok(found.as_str().map_or_else(|| found.to_string(), String::from))
    }

    pub fn apply(&self, objects: &[Value]) -> Result<()> {
        self.kubectl("apply --filename -")?
            .feed(&json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string())
            .map(drop)
    }

    pub fn pod(&self, name: &str, node: &str) -> Value {
        let container = json!({"name": "main", "image": self.image, "imagePullPolicy": "IfNotPresent", "command": ["sh", "-c", SERVER]});
        let spec = json!({"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [container]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"name": name}}, "spec": spec})
    }

    pub fn await_pods(&self) -> Result<()> {
        self.kubectl("wait pods --all --for condition=Ready --timeout 120s")?.run().map(drop)
    }

    /// A script in a pod. `arguments` are its `$1` and so on.
    pub fn sh(&self, pod: &str, script: &str, arguments: &[&str]) -> Result<String> {
        self.kubectl(&format!("exec {pod} -- sh -ec"))?.args([script, "sh"]).args(arguments).run()
    }

    /// The words that name a node's agent to kubectl, with its namespace.
    pub fn agent(&self, node: &str) -> Result<String> {
        let found = self.get(&format!("pods --all-namespaces --selector app.kubernetes.io/name=podlane --field-selector spec.nodeName={node}"))?;
        let pod = Some(&found["items"][0]).filter(|pod| {
            has_condition(pod, "Ready") && pod["metadata"]["deletionTimestamp"].is_null()
        });
        let names = pod.and_then(|pod| {
            pod["metadata"]["namespace"].as_str().zip(pod["metadata"]["name"].as_str())
        });
        names
            .map(|(namespace, name)| format!("--namespace={namespace} pod/{name}"))
            .with_context(|| format!("{node} has no ready agent"))
    }

    pub fn podlane(&self, node: &str, line: &str) -> Result<String> {
        self.kubectl(&format!("exec {} -- podlane {line}", self.agent(node)?))?.run()
    }

    pub fn podlane_json(&self, node: &str, command: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.podlane(node, &format!("{command} --output json"))?)?)
    }

    /// What a bug report needs, each part with its title.
    pub fn evidence(&self) -> Vec<(String, String)> {
        let kubectl = |line: &str| self.kubectl(line)?.run();
        let mut parts = vec![
            (
                "Nodes".to_owned(),
                kubectl("get nodes --output wide --label-columns node.kubernetes.io/instance-type"),
            ),
            (
                "Warnings about the check's pods".to_owned(),
                kubectl("get events --field-selector type=Warning"),
            ),
        ];
        for node in &self.nodes {
            parts.extend(["status", "drops"].map(|command| {
                (format!("`podlane {command}` on {node}"), self.podlane(node, command))
            }));
            parts.push((
                format!("The agent's log on {node}"),
                self.agent(node).and_then(|agent| kubectl(&format!("logs --tail 40 {agent}"))),
            ));
        }
        parts
            .into_iter()
            .map(|(title, text)| (title, text.unwrap_or_else(|error| format!("{error:#}"))))
            .collect()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let line = format!("delete namespace {} --ignore-not-found --wait=false", self.namespace);
        if let Err(error) = self.kubectl(&line).and_then(|mut kubectl| kubectl.run()) {
            eprintln!("The namespace {} may be left: {error:#}", self.namespace);
        }
    }
}
