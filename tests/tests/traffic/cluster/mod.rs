//! Two tenants in one cluster of two zones.
//!
//! Only `web` of the namespace `red` and `open` of `blue` have a connection with each other. The names of all other
//! workloads are private to their namespace.

mod costs;
mod map;
mod records;
mod tenants;

use std::net::{IpAddr, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use podlane_tests::*;
use serde_json::{Value, json};

use crate::meter::PORT;

const NODE_PORT: u16 = 30_700;

pub struct Site {
    lab: TestLab,
    cluster: Cluster,
}

/// What a command has printed.
struct Said {
    has_succeeded: bool,
    output: String,
    errors: String,
}

impl Site {
    /// `kubectl`, as the administrator or as the developer of the namespace `user`.
    fn kubectl(&self, user: &str) -> Result<Command> {
        let mut command = self.cluster.client("kubectl")?;
        if user != "admin" {
            command.env("KUBECONFIG", self.cluster.kubeconfig_of(user)?);
        }
        Ok(command)
    }

    fn run(&self, user: &str, line: &str) -> Result<Said> {
        let ran = self.kubectl(user)?.args(line.split(' ')).output_for(b"")?;
        Ok(Said {
            has_succeeded: ran.status.success(),
            output: String::from_utf8(ran.stdout)?,
            errors: String::from_utf8(ran.stderr)?,
        })
    }

    /// The output of `kubectl podlane LINE`, which must succeed.
    fn podlane(&self, user: &str, line: &str) -> Result<String> {
        let said = self.run(user, &format!("podlane {line}"))?;
        ensure!(said.has_succeeded, "{line}: {}{}", said.output, said.errors);
        Ok(said.output)
    }

    fn json(&self, user: &str, line: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.podlane(user, &format!("{line} -o json"))?)?)
    }

    /// The pod of a workload on a node.
    fn pod(&self, workload: &str, node: &str) -> Result<Pod> {
        let mut pods = self.lab.pods()?.into_iter();
        pods.find(|pod| pod.name.starts_with(workload) && pod.node == node)
            .with_context(|| format!("{workload} has no pod on {node}"))
    }

    fn cluster_ip(&self, namespace: &str, service: &str) -> Result<IpAddr> {
        Ok(serde_json::from_value(
            self.cluster.get(&format!("service -n {namespace} {service}"))?["spec"]["clusterIP"]
                .take(),
        )?)
    }
}

/// Gives up sooner than [`connects`], since these connections are meant to be denied, and are repeated.
fn knock(client: &Pod, server: (IpAddr, u16)) -> Result<bool> {
    client.netns.enter(|| {
        Ok(TcpStream::connect_timeout(&server.into(), Duration::from_millis(200)).is_ok())
    })
}

/// An observer shows only what happens after its start, so `traffic` is repeated for as long as `check` runs.
fn with_traffic<T>(
    traffic: impl Fn() -> Result<()> + Sync,
    check: impl FnOnce() -> Result<T>,
) -> Result<T> {
    traffic()?;
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let sender = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                traffic()?;
                thread::sleep(Duration::from_millis(300));
            }
            anyhow::Ok(())
        });
        let outcome = check();
        is_over.store(true, Ordering::Relaxed);
        sender.join().expect("it does not panic").and(outcome)
    })
}

/// A workload with its Service. It is a DaemonSet if it has no node.
fn workload(namespace: &str, name: &str, node: Option<&str>, node_port: Option<u16>) -> [Value; 2] {
    let (labels, metadata) = (json!({"app": name}), json!({"namespace": namespace, "name": name}));
    let container = json!({"name": "main", "image": BUSYBOX, "command": ["sleep", "9999"]});
    let template = json!({"metadata": {"labels": labels}, "spec": {"nodeName": node, "containers": [container], "terminationGracePeriodSeconds": 0}});
    let kind = if node.is_some() { "Deployment" } else { "DaemonSet" };
    let ports = ["TCP", "UDP"].map(|protocol| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": PORT, "nodePort": node_port}));
    let service =
        json!({"selector": labels, "ports": ports, "type": node_port.map(|_| "NodePort")});
    [
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": {"selector": {"matchLabels": labels}, "template": template}}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}),
    ]
}

fn closed(namespace: &str, workload: &str) -> Value {
    let metadata = json!({"namespace": namespace, "name": format!("{workload}-rule")});
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": {"podSelector": {"matchLabels": {"app": workload}}}})
}

fn populate(site: &Site) -> Result<()> {
    for (namespace, role) in [("red", "edit"), ("blue", "admin")] {
        site.cluster.run(&format!("create namespace {namespace}"))?;
        site.cluster.run(&format!(
            "create rolebinding developer --clusterrole {role} --user {namespace} -n {namespace}"
        ))?;
    }
    let workloads = [
        workload("red", "web", Some("node1"), None),
        workload("red", "redis", None, None),
        workload("red", "hidden-db", Some("node2"), None),
        workload("blue", "open", Some("node2"), Some(NODE_PORT)),
        workload("blue", "secret-db", None, None),
        [closed("red", "hidden-db"), closed("blue", "secret-db")],
    ];
    site.cluster.apply(workloads.as_flattened())?;
    eventually("the pods and their Services", || {
        let slices = site.cluster.list(
            "endpointslices --all-namespaces --selector kubernetes.io/service-name!=kubernetes",
        )?;
        let endpoints = slices.iter().filter_map(|it| it["endpoints"].as_array()).flatten();
        ensure!(
            endpoints.filter(|it| it["conditions"]["ready"] == true).count() == 7,
            "{slices:?}"
        );
        site.podlane("red", "explain -n red deploy/web service/redis:7000").map(drop)
    })
}

#[test]
fn each_team_sees_its_traffic_and_nothing_of_the_others() -> Result<()> {
    let spec =
        Spec::workers(2).zones(2)?.nat_gateway().settings("traffic: {openCostMetrics: true}");
    let lab = TestLab::up(spec.kubernetes(KubeProxy::Iptables))?;
    let site = Site { cluster: lab.cluster()?, lab };
    populate(&site)?;
    let all = checks![
        costs::a_node_counts_what_it_passes_on_for_a_node_port,
        costs::traffic_ranks_prices_and_points_out_savings,
        records::each_connection_is_shown_once_with_its_outcome_bytes_workloads_and_zones,
        tenants::no_command_query_event_or_port_gives_a_further_name,
        tenants::a_refusal_is_one_line_that_names_the_right,
        tenants::a_reader_of_the_whole_cluster_needs_no_exec,
        map::graphviz_and_chromium_draw_it,
        costs::a_tool_that_reads_conntrack_is_named,
        costs::a_deleted_workload_keeps_its_count,
        tenants::a_node_that_hangs_is_named_and_no_query_is_left,
    ];
    run_checks(&site, "traffic", all)
}
