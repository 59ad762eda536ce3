//! The agent's CPU time for a pod's ADD and DEL, on a node with very many firewall chains or network policies.

use std::ops::Range;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use podlane_lab::{Api, KubeProxy, Lab, Run, Server, Spec, in_parallel};
use serde_json::json;

use super::lifecycle::Process;
use super::report::Report;

const NAMESPACES: u32 = 100;
const FEW: u32 = 100;
const MANY: u32 = 10_000;
/// The agent's repair pass follows a change within this time.
const AFTERMATH: Duration = Duration::from_millis(400);

pub fn measure(bin_dir: &Path, report: &mut Report) -> Result<()> {
    eprintln!("Starting a cluster for many chains and policies");
    let name = format!("bench-crowds-{}", std::process::id());
    let _server = Server::start(
        &name,
        Spec::workers(1).no_agent().bin_dir(bin_dir).kubernetes(KubeProxy::None),
    )?;
    let lab = Lab::open(&name)?;
    lab.provision()?;
    let cluster = lab.cluster()?;
    cluster.prepare_for_plain_agents()?;
    cluster.start_plain_agent("node1", "{cooldownSeconds: 1, pool: {minimumIps: 9}}")?;
    let api = cluster.api()?;
    (0..NAMESPACES).try_for_each(|number| {
        api.create_namespace(&format!("team{number}"), &json!({})).map(drop)
    })?;

    let mut compare = |what: &str, add: &dyn Fn(Range<u32>) -> Result<()>| {
        let mut limit = None;
        for (numbers, count) in [(0..FEW, "100"), (FEW..MANY, "10,000")] {
            add(numbers)?;
            sleep(Duration::from_secs(5));
            let samples = (0..11).map(|_| cpu_for_a_pod(&lab, &api)).collect::<Result<_>>()?;
            let title = format!("The agent's CPU for an ADD and a DEL, {count} {what}");
            limit = Some(2.0 * report.add_own(&title, "ms", samples, limit));
        }
        anyhow::Ok(())
    };
    compare("nftables chains", &|numbers| add_chains(&lab, numbers))?;
    lab.sh("node1", "nft delete table ip crowd")?;
    compare("policies", &|numbers| add_policies(&api, numbers))
}

/// In milliseconds, with all that the pod's object and its veth set off.
fn cpu_for_a_pod(lab: &Lab, api: &Api) -> Result<f64> {
    let agent = Process::agent(lab, "node1")?;
    let before = agent.cpu_times()?;
    let spec = json!({"nodeName": "node1", "containers": [{"name": "main", "image": "none"}]});
    let pod = json!({"metadata": {"name": "web", "labels": {"app": "app0"}}, "spec": spec});
    lab.add_pod("node1", api.create_pod("team0", &pod)?)?;
    sleep(AFTERMATH);
    lab.del_pod("web")?;
    api.call("DELETE", "/api/v1/namespaces/team0/pods/web", &json!({"gracePeriodSeconds": 0}))?;
    sleep(AFTERMATH);
    Ok(1000.0 * agent.cpu_seconds_since(&before)?)
}

/// Forwarded packets can reach each chain. They only count, so the agent has to read them all.
fn add_chains(lab: &Lab, numbers: Range<u32>) -> Result<()> {
    let chain = |number| {
        format!(
            "add chain ip crowd c{number}\nadd rule ip crowd c{number} counter\nadd rule ip crowd entry tcp dport {number} jump c{number}\n"
        )
    };
    let table =
        "add table ip crowd\nadd chain ip crowd entry { type filter hook forward priority 0; }\n";
    let script = table.to_owned() + &numbers.map(chain).collect::<String>();
    lab.command("node1", "nft")?.args(["--file", "-"]).feed(&script).map(drop)
}

/// They are spread evenly over the namespaces, and one selects the pod.
fn add_policies(api: &Api, numbers: Range<u32>) -> Result<()> {
    let add = |number: u32| {
        let app = |offset| json!({"matchLabels": {"app": format!("app{}", number / NAMESPACES + offset)}});
        let spec = json!({"podSelector": app(0), "ingress": [{"from": [{"podSelector": app(1)}], "ports": [{"port": 80}]}]});
        let path = format!(
            "/apis/networking.k8s.io/v1/namespaces/team{}/networkpolicies",
            number % NAMESPACES
        );
        api.call(
            "POST",
            &path,
            &json!({"metadata": {"name": format!("policy{number}")}, "spec": spec}),
        )
        .map(drop)
    };
    in_parallel(0..8, |share| numbers.clone().skip(share).step_by(8).try_for_each(add))
        .into_iter()
        .collect()
}
