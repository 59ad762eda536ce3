//! What an operator is told when Services go wrong.

use podlane_tests::{
    BUSYBOX, Connection, Context, Echo, KubeProxy, Protocol, Result, Spec, TestLab, doctor_checks,
    ensure, eventually,
};
use serde_json::json;

use crate::{doctor::expect, find, inspect::cause_is_named};

#[test]
fn what_is_wrong_with_services_is_named() -> Result<()> {
    let mut cluster = KubeProxy::None.with_values(serde_json::json!({}));
    cluster.service_range = "10.0.240.0/24".parse()?;
    let lab = TestLab::up(Spec::workers(1).kubernetes(cluster))?;
    eventually("the finding", || {
        expect(&doctor_checks(&lab, "")?, &[("service-range", "fail", "10.0.240.0/24 overlaps")])
    })?;
    let cluster = lab.cluster()?;
    eventually("the Event", || {
        find(&cluster.list("events -A")?.into(), "reason", "ServiceRangeOverlapsVpc").map(drop)
    })?;
    a_service_without_endpoints_is_named(&lab)?;
    a_full_map_is_reported_and_spares_the_others(&lab)
}

fn a_service_without_endpoints_is_named(lab: &TestLab) -> Result<()> {
    let cluster = lab.cluster()?;
    cluster.install(&json!({"settings": {"services": {"mode": "ebpf"}}}))?;
    cluster.run("create service clusterip empty --tcp 80")?;
    cluster.run(&format!("run client --image {BUSYBOX} -- sleep 9999"))?;
    cluster.run("wait --for condition=Ready --timeout 120s pod/client")?;
    let address = eventually("the frontend", || {
        let services = lab.podlane("node1", &["services"])?;
        Ok(find(&services, "service", "default/empty:80")?["address"]
            .as_str()
            .context("no address")?
            .parse()?)
    })?;
    let client = lab.pod("client")?;
    let refused = || {
        Connection::once(&client.netns, Protocol::Tcp, (address, 80))
            .err()
            .map(drop)
            .context("somebody answered")
    };
    assert_eq!(
        cause_is_named(lab, "no-endpoints", refused)?["destination"]["name"],
        "default/empty:80"
    );
    Ok(())
}

fn a_full_map_is_reported_and_spares_the_others(lab: &TestLab) -> Result<()> {
    let (cluster, client) = (lab.cluster()?, lab.pod("client")?);
    let _server = Echo::start(&client.netns, 80)?;
    cluster.run("expose pod client --port 80")?;
    let address = cluster.get("service client")?["spec"]["clusterIP"]
        .as_str()
        .context("no address")?
        .parse()?;
    let connect = || Connection::once(&client.netns, Protocol::Tcp, (address, 80));
    eventually("the Service", connect)?;

    let ports: Vec<_> =
        (1..=270).map(|port| json!({"name": format!("p{port}"), "port": port})).collect();
    let addresses: Vec<_> = (1..=250).map(|host| format!("198.51.100.{host}")).collect();
    let spec = json!({"ports": ports, "externalIPs": addresses});
    cluster.apply(&[
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "huge"}, "spec": spec}),
    ])?;
    let is_full = |wanted: bool| {
        let page = lab.sh("node1", "podlane status")?;
        ensure!(page.contains("ServiceMapsFull") == wanted, "{page}");
        Ok(())
    };
    eventually("the report", || is_full(true))?;
    connect()?;
    cluster.run("delete service huge")?;
    eventually("the report to end", || is_full(false))
}
