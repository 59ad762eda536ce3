//! `explain`, `connectivity` and `observe`.

use std::{
    net::{IpAddr, TcpStream},
    thread,
    time::Duration,
};

use podlane_tests::*;
use serde_json::{Value, json};

use super::Site;

const CONNECTIVITY: &str = "connectivity --outside 203.0.113.10:80";

fn add_service(site: &Site, name: &str, selected: &str) -> Result<IpAddr> {
    let spec = json!({"selector": {"name": selected}, "ports": [{"port": 80}]});
    let service = json!({"metadata": {"name": name}, "spec": spec});
    let made = site.cluster.api()?.call("POST", "/api/v1/namespaces/default/services", &service)?;
    Ok(made["spec"]["clusterIP"].as_str().context("it has no ClusterIP")?.parse()?)
}

fn connects(site: &Site, from: &str, to: IpAddr) -> Result<bool> {
    let connect = || TcpStream::connect_timeout(&(to, 80).into(), Duration::from_secs(1));
    site.lab.netns(from)?.enter(|| Ok(connect().is_ok()))
}

/// Runs `check` while a policy lets nothing into the pod `web`.
fn while_web_is_closed(site: &Site, check: impl FnOnce() -> Result<()>) -> Result<()> {
    let spec = json!({"podSelector": {"matchLabels": {"name": "web"}}});
    site.cluster.apply(&[json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "closed"}, "spec": spec,
    })])?;
    let outcome = site
        .await_outcome(
            "explain crawler web:80",
            false,
            &["Ingress policy", "Denied by", "default/closed"],
        )
        .and_then(|()| check());
    site.cluster.run("delete networkpolicy closed")?;
    outcome.and(site.await_outcome("explain crawler web:80", true, &["It arrives"]))
}

pub fn explain_names_a_policy_an_empty_service_and_a_security_group(site: &Site) -> Result<()> {
    let (lab, web) = (&site.lab, site.lab.pod("web")?);
    let _server = Echo::start(&web.netns, 80)?;
    add_service(site, "web", "web")?;
    site.await_outcome("explain crawler service/web:80", true, &["podlane leads default/web"])?;
    site.await_documented_output("explain crawler service/web:80")?;
    site.await_outcome("explain web 203.0.113.10:53/udp", true, &["SNAT", "MTU of 1500"])?;
    site.await_outcome("explain web nobody:80", false, &[r#"no pod "default/nobody""#])?;
    site.await_outcome("explain crawler service/web:81", false, &["has no such port"])?;
    add_service(site, "empty", "nobody")?;
    site.await_outcome("explain web service/empty:80", false, &["has no ready endpoint"])?;
    while_web_is_closed(site, || {
        let drops = || {
            anyhow::Ok(
                site.json("top -l kubernetes.io/hostname=node1")?["pods"][0]["drops"].as_u64(),
            )
        };
        // A pod's own node already refuses its connection, so this client is no pod.
        settles("a drop on the node of the pod that is called", || {
            let before = drops()?;
            ensure!(!connects(site, "node2", web.ip)?);
            ensure!(drops()? > before, "the drops are not counted for the pod that was called");
            Ok(())
        })?;
        ensure!(!connects(site, "crawler", web.ip)?);
        Ok(())
    })?;

    let eni = lab.node("node1")?.eni_of(web.ip).context("no ENI has it")?.id.clone();
    let set_group =
        |group: &str| lab.fault(Fault::SetSecurityGroup { eni: eni.clone(), group: group.into() });
    let allow = ["192.0.2.0/24:10250", "10.0.0.0/16:81"]
        .map(str::parse)
        .into_iter()
        .collect::<Result<_>>()?;
    let group = lab.fault(Fault::AddGroup { name: "db".into(), allow })?.context("it has no id")?;
    set_group(&group)?;
    let outcomes = [
        site.await_outcome("explain crawler web:80", false, &[&format!("No rule of {group}")]),
        site.await_outcome(
            "explain crawler web:81",
            true,
            &[&format!("{group} lets it into {eni}")],
        ),
    ];
    let has_connected = connects(site, "crawler", web.ip);
    set_group(&security_group_id("nodes"))?;
    ensure!(!has_connected?, "the group has let it in");
    outcomes.into_iter().collect()
}

pub fn connectivity_finds_a_silent_hop_and_its_setting_cures_it(site: &Site) -> Result<()> {
    let lab = &site.lab;
    let _servers =
        [Echo::start(&lab.netns("internet")?, 80)?, Echo::start(&lab.netns("peer")?, 53)?];
    site.await_outcome(&format!("{CONNECTIVITY} --dns {PEER}"), true, &["To DNS"])?;
    site.await_outcome(
        &format!("{CONNECTIVITY} --service empty:80"),
        false,
        &["no ready endpoint"],
    )?;

    let rule = format!("FORWARD -d {} -j DROP", lab.pod("web")?.ip);
    lab.sh("node2", &format!("iptables -I {rule}"))?;
    let outcome = site.await_outcome(
        "connectivity",
        false,
        &["From node2: node1 does not answer", "FORWARD"],
    );
    lab.sh("node2", &format!("iptables -D {rule}"))?;
    outcome?;

    let hop = "add table ip hop; add chain ip hop in { type filter hook prerouting priority -500; }; \
               add rule ip hop in ip length > 1400 drop";
    lab.command("internet", "nft")?.arg(hop).run()?;
    let cure = r#"mtu: {paths: {"203.0.113.10/32": 1400}}"#;
    site.await_outcome(CONNECTIVITY, false, &["From node1, node2", cure])?;
    site.await_documented_output(CONNECTIVITY)?;
    let mut settings: Value = serde_saphyr::from_str(cure)?;
    settings["connectionLog"] = json!({"records": "all", "perSecond": 5});
    site.cluster.install(&json!({"settings": settings, "minReadySeconds": 0}))?;
    site.await_outcome(CONNECTIVITY, true, &["full-size"])
}

pub fn observe_shows_both_names_and_leaves_nothing_running(site: &Site) -> Result<()> {
    let web = site.lab.pod("web")?;
    let _server = Echo::start(&web.netns, 80)?;
    let service = add_service(site, "front", "web")?;
    // An observer shows only what happens after its start, so the pod keeps connecting.
    let while_connecting = |to, check: &(dyn Fn() -> Result<()> + Sync)| {
        thread::scope(|scope| {
            let check = scope.spawn(check);
            while !check.is_finished() {
                connects(site, "crawler", to)?;
                thread::sleep(Duration::from_millis(300));
            }
            check.join().expect("it does not panic")
        })
    };
    let words = [
        "node2  opened",
        "node2  closed",
        "(default/crawler) -> ",
        "(default/front",
        "(default/web)",
    ];
    while_connecting(service, &|| {
        site.await_outcome("observe --pod web --seconds 3", true, &words)
    })?;
    while_connecting(service, &|| {
        ensure!(site.run("observe --port 81 --seconds 2")? == (true, String::new()));
        Ok(())
    })?;
    while_web_is_closed(site, || {
        while_connecting(web.ip, &|| {
            site.await_documented_output("observe --verdict denied --seconds 2")
        })
    })?;

    let observers =
        || anyhow::Ok(site.lab.sh("node1", "ps -eo args")?.matches("podlane answer").count());
    let await_count = |count| {
        eventually("the observers", || (observers()? == count).then_some(()).context("not yet"))
    };
    let mut observe =
        site.cluster.client("kubectl")?.args(["podlane", "observe", "--port=1"]).spawn()?;
    let has_started = await_count(1);
    observe.kill()?;
    observe.wait()?;
    has_started.and_then(|()| await_count(0))
}

pub fn the_connection_log_keeps_to_its_rate_and_counts_the_rest(site: &Site) -> Result<()> {
    let (client, _server) =
        (site.lab.netns("crawler")?, Echo::start(&site.lab.netns("peer")?, 99)?);
    let lines = || -> Vec<Value> {
        site.cluster
            .agent_log("node2")
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    };
    let open = |_| Connection::open(&client, Protocol::Tcp, (PEER, 99));
    let _open = (0..200).map(open).collect::<Result<Vec<_>>>()?;
    eventually("every connection to be written or counted", || {
        let lines = lines();
        let written: Vec<_> =
            lines.iter().filter(|line| line["destination"]["port"] == 99).collect();
        let lost: u64 = lines.iter().filter_map(|line| line["lost"].as_u64()).sum();
        ensure!(
            (1..100).contains(&written.len()) && written.len() as u64 + lost >= 200,
            "{lines:?}"
        );
        ensure!(
            written[0]["source"]["name"] == "default/crawler" && written[0]["verdict"] == "opened"
        );
        Ok(())
    })
}

pub fn workloads_can_be_named_and_a_missing_pod_is(site: &Site) -> Result<()> {
    site.cluster.run(&format!("create deployment shop --image={BUSYBOX} -- sleep 9999"))?;
    site.await_outcome("explain deploy/shop node/node1:10250", true, &["from default/shop-"])?;
    site.await_outcome("observe --pod deploy/shop --seconds 1", true, &[])?;
    site.await_outcome("observe --pod nobody --seconds 1", false, &["there is no pod \"nobody\""])?;
    site.cluster.run("delete deployment shop").map(drop)
}

pub fn connectivity_tests_pods_that_have_policies_or_fails(site: &Site) -> Result<()> {
    let policy = |egress| {
        let spec =
            json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"], "egress": egress});
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "all"}, "spec": spec})
    };
    site.cluster.apply(&[policy(json!([]))])?;
    site.await_outcome("connectivity", false, &["no pod was tested"])?;
    site.cluster.apply(&[policy(json!([{"ports": [{"port": 443}]}]))])?;
    eventually("the pods to reach the Service and no more", || {
        let results = site.json("connectivity")?;
        let is_as_allowed = |trial: &Value| {
            trial["reply"] == if trial["check"] == "service" { "answered" } else { "denied" }
        };
        ensure!(
            results["trials"].as_array().is_some_and(|all| all.iter().all(is_as_allowed)),
            "{results}"
        );
        Ok(())
    })?;
    site.cluster.run("delete networkpolicy all").map(drop)
}
