//! `kubectl podlane traffic`, the series, and the warning about tools that read conntrack.

use podlane_tests::*;
use serde_json::{Value, json};

use super::{NODE_PORT, Site};
use crate::meter::{self, PORT, mixed_traffic};
use crate::{bytes_in, ensure_agreement, growth};

/// The backend is on node2, so node1 counts for the Service: once towards the client, and once towards node2.
pub fn a_node_counts_what_it_passes_on_for_a_node_port(site: &Site) -> Result<()> {
    let (lab, backend) = (&site.lab, site.pod("open", "node2")?);
    let (_server, client, node) =
        (Echo::start(&backend.netns, PORT)?, lab.netns("peer")?, lab.ip("node1")?);
    eventually("the NodePort", || Connection::once(&client, Protocol::Tcp, (node, NODE_PORT)))?;
    meter::segment_on_the_wire(lab)?;
    let before = lab.podlane("node1", &["traffic"])?;
    let [to_client, from_client] =
        meter::on_the_wire(lab, PEER, || mixed_traffic(&client, (node, NODE_PORT), &[1, 1200]))?;
    let after = lab.podlane("node1", &["traffic"])?;
    for (peer, metered) in
        [("peered", [to_client, from_client]), ("other-zone", [from_client, to_client])]
    {
        let [before, after] = [&before, &after].map(|it| bytes_in(it, "open", Some(peer)));
        ensure_agreement(peer, growth(before, after), metered)?;
    }
    // No pod of blue's is needed on a node for its developer to hear from it.
    let rows = site.json("blue", "traffic -n blue")?["traffic"].take();
    ensure!(
        rows.as_array()
            .into_iter()
            .flatten()
            .any(|row| row["workload_kind"] == "Service" && row["peer"] == "peered"),
        "{rows}"
    );
    Ok(())
}

pub fn traffic_ranks_prices_and_points_out_savings(site: &Site) -> Result<()> {
    let (web, redis) = (site.pod("web", "node1")?, site.pod("redis", "node2")?);
    let _servers =
        [Echo::start(&site.lab.netns("internet")?, PORT)?, Echo::start(&redis.netns, PORT)?];
    transfer(&redis.netns, (S3, PORT), 2_000_000)?;
    transfer(&web.netns, (redis.ip, PORT), 1_000_000)?;

    let line = "traffic -n red --price other-zone=0.01,nat-gateway=0.045";
    let report = site.json("red", line)?;
    let first = &report["traffic"][0];
    let named =
        ["namespace", "workload", "workload_kind", "peer"].map(|field| first[field].clone());
    ensure!(
        named == ["red", "redis", "DaemonSet", "nat-gateway"]
            && first["monthly_cost"].as_f64() > Some(1.0),
        "{report}"
    );
    ensure!(
        bytes_in(&report, "web", Some("other-zone"))
            .iter()
            .all(|it| (1_000_000..1_100_000).contains(it)),
        "{report}"
    );
    let kinds: Vec<_> =
        report["savings"].as_array().into_iter().flatten().map(|it| it["kind"].clone()).collect();
    ensure!(
        kinds == ["s3-through-nat-gateway", "nat-gateway-in-other-zone", "service-across-zones"],
        "{report}"
    );
    // Both ends of a connection cost the same, so this settles the order of their rows.
    let _on_node = Echo::start(&site.lab.netns("node2")?, PORT)?;
    transfer(&web.netns, (site.lab.ip("node2")?, PORT), 2_000_000)?;
    follow_the_guide(site)?;

    let (_, page) = site.lab.agent("node2")?.get(9712, "/metrics")?;
    let has_series =
        |words: &[&str]| page.lines().any(|line| words.iter().all(|word| line.contains(word)));
    let own = [
        "podlane_traffic_bytes_total{",
        r#"workload="redis""#,
        r#"peer="nat-gateway""#,
        r#"direction="sent"} 2"#,
    ];
    let open_cost = [
        "kubecost_pod_network_egress_bytes_total{",
        &redis.name,
        r#"same_zone="false""#,
        r#"internet="false""#,
    ];
    ensure!(has_series(&own) && has_series(&open_cost), page);
    Ok(())
}

/// As the developer of the namespace, who has no other right.
fn follow_the_guide(site: &Site) -> Result<()> {
    let mut guide = Guide::on(&site.cluster, "guides/traffic-cost.md")?
        .kubeconfig(&site.cluster.kubeconfig_of("red")?)?;
    guide.run_through("podlane map")?;
    let map = std::fs::read_to_string(guide.file("map.html"))?;
    ensure!(map.contains("<html"), map);
    guide.finish()
}

pub fn a_tool_that_reads_conntrack_is_named(site: &Site) -> Result<()> {
    let [mut daemon_set, _] = super::workload("default", "costs", None, None);
    let pod = json!({"hostNetwork": true, "containers": [{"name": "main", "image": "localhost/kubenetmon:1", "imagePullPolicy": "Never"}]});
    merge(&mut daemon_set["spec"]["template"]["spec"], &pod);
    let [mut aws_node, _] = super::workload("default", "aws-node", None, None);
    let pod = json!({"hostNetwork": true, "nodeSelector": {"no": "node"}, "containers": [{"name": "aws-node", "image": "localhost/amazon-k8s-cni:1"}]});
    merge(&mut aws_node["spec"]["template"]["spec"], &pod);
    site.cluster.apply(&[daemon_set, aws_node])?;
    eventually("the warning", || {
        let said = site.run("admin", "podlane doctor")?.output;
        ensure!(said.contains("runs kubenetmon, which reads conntrack"), said);
        Ok(())
    })?;
    let migration = site.run("admin", "podlane migrate --dry-run")?;
    let said = migration.output + &migration.errors;
    ensure!(said.contains("default/costs (kubenetmon) reads conntrack"), said);
    site.cluster.run("delete daemonset costs aws-node").map(drop)
}

pub fn a_deleted_workload_keeps_its_count(site: &Site) -> Result<()> {
    let count = |report: Value| bytes_in(&report, "redis", Some("nat-gateway"));
    let before = count(site.json("red", "traffic -n red")?);
    site.cluster.run("delete -n red daemonset/redis deployment/hidden-db --cascade=foreground")?;
    // No pod of the namespace is left on node2.
    ensure_agreement("after the deletion", count(site.json("red", "traffic -n red")?), before)
}
