//! The checks of what every cluster has.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use podlane_lab::{Run, wait_for};

use super::site::{HOST_PORT, PATIENCE, PORT, Site};

pub type Check = fn(&Site) -> Result<()>;

pub const ALWAYS: [(&str, Check); 9] = [
    ("Pods start", Site::await_pods),
    ("`podlane doctor` passes on both nodes", |site| {
        site.nodes.iter().try_for_each(|node| site.podlane(node, "doctor").map(drop))
    }),
    ("A megabyte from a pod on the same node", |site| fetch_from_pod(site, "client", "near")),
    ("A megabyte from a pod on another node", |site| fetch_from_pod(site, "client", "far")),
    ("A ClusterIP", |site| {
        fetch(site, "client", &site.field("service far", "/spec/clusterIP")?, &PORT.to_string())
    }),
    ("A NodePort", |site| {
        fetch(
            site,
            "far",
            &site.field("pod client", "/status/hostIP")?,
            &site.field("service far", "/spec/ports/0/nodePort")?,
        )
    }),
    ("A hostPort", |site| {
        fetch(site, "client", &site.field("pod far", "/status/hostIP")?, &HOST_PORT.to_string())
    }),
    ("SNAT to the outside", |site| reach_outside(site, "client")),
    ("A connection outlasts a restart of the agent", a_connection_outlasts_a_restart),
];

/// Long enough for kube-proxy to learn of a new Service.
const SETTLING: Duration = Duration::from_secs(30);
/// With prefixes, the primary ENI takes more pods than this.
const MOST_PODS: u64 = 60;

pub(super) fn fetch(site: &Site, client: &str, host: &str, port: &str) -> Result<()> {
    let host = &if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    wait_for(&format!("{client} to fetch from {host}:{port}"), SETTLING, || {
        let bytes = site.sh(
            client,
            r#"timeout 10 wget -q -O - "http://$1:$2/large" | wc -c"#,
            &[host, port],
        )?;
        ensure!(bytes.trim() == "1000000", "it got {} bytes", bytes.trim());
        Ok(())
    })
}

pub(super) fn fetch_from_pod(site: &Site, client: &str, server: &str) -> Result<()> {
    fetch(site, client, &site.field(&format!("pod {server}"), "/status/podIP")?, &PORT.to_string())
}

fn reach_outside(site: &Site, client: &str) -> Result<()> {
    let (host, port) = site.outside.rsplit_once(':').context("--outside takes HOST:PORT")?;
    site.sh(client, r#"nc -w 10 "$1" "$2" -e true"#, &[host, port]).map(drop)
}

/// Fills the primary ENI, so that EC2 must create and attach another.
pub(super) fn a_pod_on_a_secondary_eni(site: &Site) -> Result<()> {
    let node = &site.nodes[0];
    let status = site.podlane_json(node, "status")?;
    let primary = &status["pool"]["enis"][0];
    let count = primary["slots"]
        .as_u64()
        .zip(primary["used"].as_u64())
        .map_or(0, |(slots, used)| slots.saturating_sub(used))
        + 1;
    let fillers: Vec<_> = (0..count.min(MOST_PODS))
        .map(|number| site.pod(&format!("filler-{number}"), node))
        .collect();
    site.apply(&fillers)?;
    site.await_pods()?;
    let pods = site.podlane_json(node, "pods")?;
    let mut elsewhere =
        pods.as_array().into_iter().flatten().filter(|pod| pod["eni"] != primary["id"]);
    let name = elsewhere
        .find_map(|pod| pod["pod"].as_str()?.strip_prefix("podlane-check-")?.split_once('/'));
    let (_, name) = name
        .context("every pod fits on the primary ENI; turn prefix delegation off for this check")?;
    fetch_from_pod(site, name, "far")?;
    fetch_from_pod(site, "far", name)?;
    reach_outside(site, name)
}

fn a_connection_outlasts_a_restart(site: &Site) -> Result<()> {
    let (node, far) = (&site.nodes[0], site.field("pod far", "/status/podIP")?);
    let talk = r#"(until [ -e /tmp/stop ]; do echo tick; sleep 1; done; echo end; sleep 2) | timeout 300 nc "$1" 8081 >/tmp/heard"#;
    thread::scope(|scope| {
        scope.spawn(|| site.sh("client", talk, &[&far]));
        let restart = || {
            wait_for("the connection", SETTLING, || {
                site.sh("client", "grep -q tick /tmp/heard", &[])
            })?;
            site.kubectl(&format!("delete {}", site.agent(node)?))?.run()?;
            wait_for("the next agent", PATIENCE, || site.agent(node))
        };
        restart().and(site.sh("client", "touch /tmp/stop", &[]))
    })?;
    site.sh("client", "grep -q end /tmp/heard", &[]).map(drop).context("the connection broke")
}
