//! The DaemonSet's rolling updates, its permissions, and its behaviour while the API server is
//! down.

use std::fs;

use podlane_tests::{
    API_SERVER, Connection, Context, Echo, PEER, Protocol, Result, Run, Stream, ensure, eventually,
    xtask,
};
use serde_json::{Value, json};

use crate::objects::{PORT, pod};
use crate::table::service_of;
use crate::testbed::{NODES, PODS, Testbed};

const CONFLIST: &str = "/etc/cni/net.d/05-podlane.conflist";

/// One connection of each kind, over both protocols.
fn streams(testbed: &Testbed) -> Result<Vec<Stream>> {
    let service = service_of("far");
    let (_, node, host_port, _) = PODS[1];
    let mut streams = Vec::new();
    for (client, target) in [
        ("client", (testbed.ip("far"), PORT)),
        ("client", (PEER, PORT)),
        ("client", service.cluster_ip()),
        ("peer", (testbed.ip("node1"), service.node_port())),
        ("peer", (testbed.ip(node), host_port)),
    ] {
        for protocol in Protocol::BOTH {
            streams.push(Stream::start(testbed.netns(client), protocol, target)?);
        }
    }
    Ok(streams)
}

pub fn a_rolling_update_breaks_no_connection_and_holds_up_no_pod(testbed: &Testbed) -> Result<()> {
    let Testbed { lab, cluster, .. } = testbed;
    let entry = json!({"type": "tuning", "sysctl": {"net.core.somaxconn": "777"}});
    let mut conflist = lab.conflist("node1")?;
    conflist["plugins"].as_array_mut().context("there are no plugins")?.push(entry.clone());
    lab.install_plugin("node1", "tuning")?;
    fs::write(lab.path("node1", CONFLIST)?, conflist.to_string())?;

    let (streams, old) = (streams(testbed)?, cluster.agent_pod("node1")?);
    cluster.install(&json!({"settings": {"snat": {"exclude": ["10.200.0.0/16"]}}}))?;
    let newcomers = ["meanwhile1", "meanwhile2"];
    cluster.apply(&[0, 1].map(|index| pod(newcomers[index], NODES[index], &json!([]))))?;
    cluster.wait_until_ready()?;
    ensure!(cluster.agent_pod("node1")? != old, "a change to snat did not roll out");
    testbed.wait_for_pods(&newcomers)?;
    for stream in streams {
        stream.finish()?;
    }
    for newcomer in newcomers {
        Connection::once(&lab.netns(newcomer)?, Protocol::Tcp, service_of("near").cluster_ip())?;
    }
    let conflist = lab.conflist("node1")?;
    ensure!(conflist["plugins"][1] == entry, "{conflist:#}");
    cluster.run(&format!("delete pods {}", newcomers.join(" "))).map(drop)
}

pub fn a_static_pod_starts_with_the_api_server_down(testbed: &Testbed) -> Result<()> {
    let Testbed { lab, cluster, .. } = testbed;
    let streams = streams(testbed)?;
    cluster.stop_api_server()?;
    cluster.signal_agent("node1", "SIGKILL")?;
    let manifest = lab.path("node1", "/etc/kubernetes/manifests/static.json")?;
    fs::write(manifest, pod("static", "node1", &json!([])).to_string())?;
    let started = eventually("the static pod", || lab.pod("static-node1"))?;

    let _echo = Echo::start(&started.netns, PORT)?;
    Connection::once(testbed.netns("far"), Protocol::Tcp, (started.ip, PORT))?;
    for target in [(PEER, PORT), service_of("far").cluster_ip()] {
        Connection::once(&started.netns, Protocol::Tcp, target)?;
    }
    streams.into_iter().try_for_each(|stream| stream.finish().map(drop))
}

pub fn an_agent_may_change_only_its_own_node(testbed: &Testbed) -> Result<()> {
    let cluster = &testbed.cluster;
    let bound =
        format!("--bound-object-kind=Pod --bound-object-name={}", cluster.agent_pod("node1")?);
    let token = cluster.run(&format!("create token podlane --namespace=kube-system {bound}"))?;
    // kubectl would read the object first, which the agent may not do with a Node's status.
    let as_agent = |method: &str, path: &str, body: &Value| {
        (testbed.lab.command("node1", "curl")?.args([
            "--silent",
            "--show-error",
            "--fail-with-body",
            "--http1.1",
        ]))
        .args(["--request", method, "--oauth2-bearer", token.trim(), "--data", &body.to_string()])
        .args(["--header", "Content-Type: application/merge-patch+json", "--cacert"])
        .arg(testbed.lab.folder().join("cluster/apiserver.crt"))
        .arg(format!("https://{API_SERVER}/api/v1/{path}?dryRun=All"))
        .run()
    };
    let is_refused = |outcome: Result<String>, cause: &str| {
        let error = outcome.err().with_context(|| format!("allowed, instead of {cause:?}"))?;
        ensure!(error.to_string().contains(cause), error);
        Ok(())
    };
    for (part, change) in [
        ("", json!({"metadata": {"annotations": {"podlane.io/note": "x"}}})),
        ("/status", json!({"status": {"capacity": {"podlane.io/address": "1"}}})),
    ] {
        as_agent("PATCH", &format!("nodes/node1{part}"), &change)?;
        is_refused(
            as_agent("PATCH", &format!("nodes/node2{part}"), &change),
            "only the Node that it runs on",
        )?;
    }
    is_refused(as_agent("PATCH", "namespaces/default/pods/near", &json!({})), "cannot patch")?;
    // The admission policy restricts only the agents.
    cluster.run("label node node2 changed=true").map(drop)
}

pub fn a_service_range_in_the_vpc_is_reported(testbed: &Testbed) -> Result<()> {
    let spec = json!({"cidrs": ["10.0.200.0/24"]});
    testbed.cluster.apply(&[json!({"apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": {"name": "mistake"}, "spec": spec})])?;
    testbed.wait_for_warning("10.0.200.0/24 overlaps")?;
    testbed.wait_for_event("10.0.200.0/24 overlaps")
}

pub fn inspect_reaches_the_agents_pod(testbed: &Testbed) -> Result<()> {
    let name = testbed.lab.folder().file_name().context("a lab has a name")?;
    let pods = xtask()?
        .args(["inspect", "--name"])
        .arg(name)
        .args(["--node=node2", "pods", "--output=json"])
        .run()?;
    let pods: Vec<Value> = serde_json::from_str(&pods)?;
    let has = |host| pods.iter().any(|pod| pod["address"] == json!(testbed.ip(host)));
    ensure!(has("far") && !has("near"), "{pods:?}");
    Ok(())
}
