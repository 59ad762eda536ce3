//! What network policy costs one agent, and the API server for that agent, in a large cluster.

mod commands;
mod identities;
mod pods;
mod policies;

use std::ops::Range;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use podlane_lab::{Api, BUSYBOX, KubeProxy, Lab, Server, Spec, in_parallel, wait_for};
use serde_json::{Value, json};

use self::pods::{PODS_PER_NAMESPACE, namespace_name};
use super::lifecycle::{Process, call_plugin};
use super::report::{PODLANE, Report};

const NODE: &str = "node1";
const PATIENCE: Duration = Duration::from_mins(5);
/// The sandboxes that run throughout, and those whose ADDs are timed.
const RESIDENTS: Range<u32> = 0..30;
const VISITORS: Range<u32> = 30..51;
/// Of how many pods' lives the mean is taken.
const LIVES: u32 = 50;
/// The headers of IPv4 and of TCP with timestamps, which are not counted.
const HEADERS: f64 = 52.0;

struct LargeCluster {
    lab: Lab,
    api: Api,
    pods: u32,
}

pub fn measure(bin_dir: &Path, pods: u32, report: &mut Report) -> Result<()> {
    eprintln!("Starting a cluster of {pods} pods");
    let name = format!("bench-scale-{}", std::process::id());
    let spec = Spec::workers(1).no_agent().bin_dir(bin_dir).kubernetes(KubeProxy::None);
    let _server = Server::start(&name, spec)?;
    let cluster = LargeCluster::start(Lab::open(&name)?, pods)?;
    let title = format!("{},{:03} pods", pods / 1000, pods % 1000);
    report.add_own(&format!("A pod's size as JSON, {title}"), "kB", cluster.pod_sizes()?, None);
    cluster.measure(&title, report)?;
    commands::measure(&cluster.lab, &title, report)?;

    let memory = cluster.memory_with_hostile_policies()?;
    let measure = format!("Agent's peak resident memory, {title}, hostile policies");
    report.add_own(&measure, "MiB", vec![memory], Some(64.0));

    let namespaces = 0..pods / PODS_PER_NAMESPACE;
    cluster.api.restore(&namespaces.flat_map(policies::of_namespace).collect::<Vec<_>>())?;
    cluster.measure(&format!("{title}, policies in every namespace"), report)
}

fn local_pod(name: &str) -> Value {
    let spec = json!({"nodeName": NODE, "containers": [{"name": "main", "image": BUSYBOX}]});
    json!({"metadata": {"name": name, "labels": {"app": "local"}}, "spec": spec})
}

fn number(count: usize) -> Result<f64> {
    Ok(u32::try_from(count)?.into())
}

impl LargeCluster {
    fn start(lab: Lab, pods: u32) -> Result<Self> {
        lab.provision()?;
        let cluster = lab.cluster()?;
        cluster.prepare_for_plain_agents()?;
        let this = Self { api: cluster.api()?, lab, pods };
        this.fill()?;

        let (lab, address) = (&this.lab, this.lab.status()?.node(NODE).primary_ip);
        let hook = "type filter hook output priority 0;";
        let rule = format!("ip daddr {address} tcp sport 443 counter name sent;");
        lab.sh("aws", &format!("echo 'table ip bench {{ counter sent {{}}; chain out {{ {hook} {rule} }}; }}' | nft -f -"))?;
        lab.sh(NODE, &format!("seq -f 'netns add sandbox%g' 0 {} | ip -batch -", VISITORS.end))?;
        for number in 0..=VISITORS.end {
            this.api.create_pod("default", &local_pod(&format!("pod{number}")))?;
        }
        this.api.create(&policies::of_local_pods())?;
        let agent = lab.agent(NODE)?;
        cluster.mount_service_account(NODE, "podlane")?;
        agent.set_settings("pool: {prefixDelegation: true, minimumIps: 200}")?;
        agent.set_env([("CLUSTER_ENDPOINT", &*podlane_lab::API_SERVER.to_string())])?;
        this.restart_agent()?;
        call_plugin(lab, (PODLANE, NODE), "apart", "ADD", RESIDENTS)?;
        Ok(this)
    }

    /// Stores the pods of the other nodes, each with the identity that its agent would have published.
    fn fill(&self) -> Result<()> {
        let fill_namespace = |number: u32| {
            let labels = policies::namespace_labels(number);
            self.api.create_namespace(&namespace_name(number), &labels)?;
            let first = number * PODS_PER_NAMESPACE;
            let pods: Vec<_> = (first..first + PODS_PER_NAMESPACE).map(pods::running).collect();
            let stored = pods.iter().zip(first..).map(|(pod, it)| identities::stored(pod, it));
            self.api.restore(&stored.collect::<Vec<_>>())?;
            self.api.restore(&pods)
        };
        let namespaces = 0..self.pods / PODS_PER_NAMESPACE;
        let share = |share| namespaces.clone().skip(share).step_by(2).try_for_each(fill_namespace);
        in_parallel(0..2, share).into_iter().collect::<Result<()>>()?;
        // The API server answers these from its caches, once those have caught up.
        for path in ["/api/v1/pods", identities::PATH] {
            let none = format!("{path}?labelSelector=none");
            wait_for("the API server's cache", PATIENCE, || self.api.list(&none))?;
        }
        Ok(())
    }

    fn pod_sizes(&self) -> Result<Vec<f64>> {
        let pods = self.api.list(&format!("/api/v1/namespaces/{}/pods", namespace_name(0)))?;
        pods.iter().map(|pod| Ok(number(pod.to_string().len())? / 1e3)).collect()
    }

    fn measure(&self, title: &str, report: &mut Report) -> Result<()> {
        self.lab.agent(NODE)?.stop()?;
        let start = self.bytes_for(|| self.restart_agent())? / 1e6;
        let measure = format!("From the API server for an agent's start, {title}");
        report.add_own(&measure, "MB", vec![start], Some(10.0));

        // The namespace after the first is not among those that the local rules name.
        let mut lives = (PODS_PER_NAMESPACE..).take(LIVES as usize);
        let slot = identities::stored(&pods::running(PODS_PER_NAMESPACE), PODS_PER_NAMESPACE);
        self.bytes_for(|| self.api.patch(&slot, &identities::patch(&Value::Null)))?;
        let life = self.bytes_for(|| lives.try_for_each(|number| self.live(number, &slot)))?;
        let measure = format!("From the API server for an unrelated pod's life, {title}");
        report.add_own(&measure, "kB", vec![life / f64::from(LIVES) / 1e3], Some(1.0));

        let (requests, mut adds) = (self.requests()?, Vec::new());
        let bytes = self.bytes_for(|| {
            adds = call_plugin(&self.lab, (PODLANE, NODE), "apart", "ADD", VISITORS)?;
            call_plugin(&self.lab, (PODLANE, NODE), "apart", "DEL", VISITORS).map(drop)
        })?;
        let (count, requests) = (number(adds.len())?, self.requests()? - requests);
        report.add_own(&format!("ADD under policy, {title}"), "ms", adds, Some(50.0));
        let measure = format!("From the API server for an ADD and its DEL, {title}");
        report.add_own(&measure, "kB", vec![bytes / count / 1e3], None);
        let measure = format!("To the API server for an ADD and its DEL, {title}");
        report.add_own(&measure, "requests", vec![requests / count], None);

        let memory = Process::agent(&self.lab, NODE)?.mib("VmHWM")?;
        let measure = format!("Agent's peak resident memory, {title}");
        report.add_own(&measure, "MiB", vec![memory], Some(100.0));
        Ok(())
    }

    /// Returns once the agent has served an ADD, for which it must have all that its rules need.
    fn restart_agent(&self) -> Result<()> {
        let agent = self.lab.agent(NODE)?;
        agent.stop()?;
        agent.start()?;
        let call = |verb| {
            call_plugin(&self.lab, (PODLANE, NODE), "apart", verb, VISITORS.end..VISITORS.end + 1)
        };
        wait_for("the agent to serve an ADD", PATIENCE, || call("ADD").and(call("DEL"))).map(drop)
    }

    /// What the API server sends to the node during `work` and its aftermath, TLS included.
    fn bytes_for(&self, work: impl FnOnce() -> Result<()>) -> Result<f64> {
        let sent = || {
            let counter = self.lab.sh("aws", "nft --json list counter ip bench sent")?;
            let counter = &serde_json::from_str::<Value>(&counter)?["nftables"][1]["counter"];
            let (bytes, packets) = counter["bytes"]
                .as_f64()
                .zip(counter["packets"].as_f64())
                .context("nft printed no counter")?;
            anyhow::Ok(bytes - HEADERS * packets)
        };
        let before = sent()?;
        work()?;
        let after = wait_for("the API server to fall silent", PATIENCE, || {
            let earlier = sent()?;
            sleep(Duration::from_secs(2));
            let later = sent()?;
            ensure!(later - earlier < 2000.0, "it is still sending");
            Ok(later)
        })?;
        Ok(after - before)
    }

    /// How many requests the API server has admitted to the agents' priority level.
    fn requests(&self) -> Result<f64> {
        let page = self.api.call_for_text("GET", "/metrics", &Value::Null)?;
        let ours = page.lines().filter(|line| {
            line.starts_with("apiserver_flowcontrol_dispatched_requests_total")
                && line.contains("podlane")
        });
        ours.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
    }

    /// Does what a controller, the scheduler, a kubelet and that node's agent do for one pod.
    fn live(&self, replica_of: u32, slot: &Value) -> Result<()> {
        let mut pod = pods::running(replica_of);
        let (status, node) = (pod["status"].take(), pod["spec"]["nodeName"].take());
        pod["metadata"]["name"] = format!("short-lived-{replica_of}").into();
        let namespace = pod["metadata"]["namespace"].as_str().unwrap_or_default().to_owned();
        let created = self.api.create_pod(&namespace, &pod)?;
        let binding = json!({"metadata": {"name": created.name}, "target": {"name": node}});
        let path = format!("/api/v1/namespaces/{namespace}/pods/{}", created.name);
        self.api.call("POST", &format!("{path}/binding"), &binding)?;
        self.api.patch(&pod, &json!({"status": {"hostIP": status["hostIP"]}}))?;
        let address = format!("10.9.0.{}", replica_of % 250 + 1);
        (pod["status"], pod["metadata"]["uid"]) = (status, created.uid.into());
        pod["status"]["podIP"] = address.as_str().into();
        pod["status"]["podIPs"] = json!([{"ip": address}]);
        self.api.patch(slot, &identities::patch(&identities::spec(&pod, replica_of)))?;
        self.api.patch(&pod, &json!({"status": pod["status"]}))?;
        self.api.call("DELETE", &path, &json!({}))?;
        self.api.patch(slot, &identities::patch(&Value::Null))?;
        self.api.delete(&pod)
    }

    /// The policies arrive while the agent runs, and a pod of their namespace then starts.
    fn memory_with_hostile_policies(&self) -> Result<f64> {
        self.restart_agent()?;
        self.api.create_namespace("hostile", &json!({}))?;
        let policies = policies::hostile("hostile");
        policies.iter().try_for_each(|policy| self.api.create(policy).map(drop))?;
        let pod = self.api.create_pod("hostile", &local_pod("hostile"))?;
        wait_for("the pod to start", PATIENCE, || self.lab.add_pod(NODE, pod.clone()))?;
        let memory = Process::agent(&self.lab, NODE)?.mib("VmHWM")?;
        self.lab.del_pod("hostile")?;
        policies.iter().try_for_each(|policy| self.api.delete(policy))?;
        Ok(memory)
    }
}
