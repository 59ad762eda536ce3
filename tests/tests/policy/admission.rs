//! Pods at their start and at their end.

use std::time::Instant;

use podlane_tests::{
    Connection, Context, Echo, PATIENCE, PodSpec, Protocol, Result, ensure, eventually,
};
use serde_json::{Value, json};

use crate::probe::{await_calls, check_calls};
use crate::site::{NODES, Site, for_xa, labelled, pod, policy, with};

fn with_role(pod: Value, role: &str) -> Value {
    with(pod, &json!({"metadata": {"labels": {"role": role}}}))
}

/// Pods with this role may call the pods `a` of every namespace, and no others.
fn confining(role: &str) -> Value {
    let to = json!([{"namespaceSelector": {}, "podSelector": labelled("pod", "a")}]);
    json!({"podSelector": labelled("role", role), "policyTypes": ["Egress"], "egress": [{"to": to}]})
}

fn accepting(role: &str) -> Value {
    for_xa(
        "Ingress",
        &json!([{"from": [{"namespaceSelector": {}, "podSelector": labelled("role", role)}]}]),
    )
}

pub fn other_nodes_pods_are_watched_only_while_a_rule_needs_them(site: &Site) -> Result<()> {
    let watches = || {
        let page = site.cluster.run("get --raw /metrics")?;
        let of_pods = page.lines().filter(|line| {
            line.starts_with("apiserver_longrunning_requests") && line.contains("resource=\"pods\"")
        });
        of_pods
            .map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<u32>()?))
            .sum::<Result<u32>>()
    };
    let await_watches = |count| {
        eventually("the watches to change", || {
            ensure!(watches()? == count, "there are {}, and not {count}", watches()?);
            Ok(())
        })
    };
    site.set_policies(&[for_xa("Ingress", &json!([{"ports": [{"port": 80}]}]))])?;
    let before = watches()?;
    site.set_policies(&[accepting("any")])?;
    await_watches(before + 1).context("only xa's node needs one")?;
    site.set_policies(&[])?;
    await_watches(before)
}

/// Each pod calls a server on its own node that it may reach, and one that it may not. Half begin with
/// either. It then calls one on the other node, which learns of it from its PodIdentity.
pub fn two_hundred_pods_get_the_final_verdict_at_once(site: &Site) -> Result<()> {
    site.set_policies(&[accepting("burst"), with(accepting("burst"), &json!({"namespace": "y"}))])?;
    site.cluster.apply(&[policy("burst", &confining("burst"))])?;
    let servers = [site.get("xa").ip, site.get("ya").ip];
    for wave in 0..2 {
        let make = |number: usize| {
            let (near, far, forbidden) =
                (servers[number % 2], servers[1 - number % 2], site.get("zb").ip);
            let mut calls = [
                format!("nc -w 30 {near} 80 -e true"),
                format!("! nc -w 2 {forbidden} 80 -e true"),
            ];
            calls.rotate_left(number / 2 % 2);
            let script = format!("{} && nc -w 120 {far} 81 -e true", calls.join(" && "));
            with_role(pod(&format!("burst{wave}-{number}"), NODES[number % 2], &script), "burst")
        };
        site.cluster.apply(&(0..100).map(make).collect::<Vec<_>>())?;
        let phases = podlane_tests::wait_for("the pods to finish", 3 * PATIENCE, || {
            let phases = site
                .cluster
                .run("get pods --namespace x --selector role=burst --output jsonpath={..phase}")?;
            ensure!(!phases.contains("Pending") && !phases.contains("Running"), phases);
            Ok(phases)
        })?;
        ensure!(phases.matches("Succeeded").count() == 100, phases);
        for (node, server) in NODES.into_iter().zip(servers) {
            let flows = site.lab.podlane(
                node,
                &["flows", "--limit=0", "--port=80", &format!("--address={server}")],
            )?;
            // The denials of the site's own pods are left over from earlier checks.
            let is_late = |flow: &&Value| {
                let source = &flow["source"]["address"];
                flow["state"] == "denied"
                    && site.members.iter().all(|member| *source != json!(member.ip))
            };
            let late: Vec<_> = flows.as_array().into_iter().flatten().filter(is_late).collect();
            ensure!(late.is_empty(), "{} first packets were denied, as {}", late.len(), late[0]);
        }
        site.cluster.run("delete pods --namespace x --selector role=burst --wait=false")?;
        eventually("the pods to go", || {
            ensure!(site.cluster.list("pods --namespace x --selector role=burst")?.is_empty());
            Ok(())
        })?;
    }
    Ok(())
}

pub fn a_pod_does_not_get_the_rules_of_its_namesake(site: &Site) -> Result<()> {
    site.set_policies(&[])?;
    site.cluster.apply(&[policy("by-role", &confining("confined"))])?;
    for role in ["confined", "free", "confined"] {
        let job = eventually("the new pod", || {
            site.start(&with_role(pod("job", "node1", "sleep 999"), role))
        })?;
        check_calls(&[
            (&job.netns, (site.get("xa").ip, 80), true),
            (&job.netns, (site.get("xc").ip, 80), role == "free"),
        ])
        .context(role)?;
        site.cluster.run("delete --namespace x pod job")?;
        eventually("the pod to go", || site.lab.pod("job").err().context("it is there"))?;
    }
    Ok(())
}

pub fn a_terminating_pod_keeps_its_rules_and_stays_a_peer(site: &Site) -> Result<()> {
    let slow = with(
        pod("leaving", "node2", "trap '' TERM; sleep 999"),
        &json!({"spec": {"terminationGracePeriodSeconds": 600}}),
    );
    let leaving = site.start(&with_role(slow, "leaving"))?;
    site.set_policies(&[confining("leaving"), accepting("leaving")])?;
    let calls = [
        (&leaving.netns, (site.get("xa").ip, 80), true),
        (&leaving.netns, (site.get("xb").ip, 80), false),
    ];
    await_calls(&calls)?;
    let open = Connection::open(&leaving.netns, Protocol::Tcp, calls[0].1)?;
    site.cluster.run("delete --namespace x pod leaving --wait=false")?;
    // Once the nodes have these, they have long heard of the deletion.
    site.set_policies(&[confining("leaving"), accepting("leaving")])?;
    open.round_trip()?;
    check_calls(&calls)?;
    site.cluster.run("delete --namespace x pod leaving --grace-period=1 --wait=false").map(drop)
}

/// The agent restarts during the outage, and so has only what it stored.
pub fn without_the_api_server_only_static_pods_start(site: &Site) -> Result<()> {
    site.set_policies(&[for_xa("Ingress", &json!([]))])?;
    site.cluster.stop_api_server()?;
    site.cluster.signal_agent("node1", "SIGKILL")?;
    eventually("the agent to be back", || {
        let status = site.lab.podlane("node1", &["status"])?;
        ensure!(
            status["state"] == "serving"
                && status["warnings"].to_string().contains("ApiServerUnreachable"),
            "{status}"
        );
        Ok(())
    })?;
    // Its namespace had no policy when the API server went, but may have one by now.
    let refusal = site.lab.add_pod("node1", "ordinary").err();
    let refusal = format!("{:#}", refusal.context("a pod started without its rules")?);
    ensure!(refusal.contains("a network policy may select this pod"), refusal);
    ensure!(
        refusal.contains("NetworkPolicy") && refusal.contains("do not reach this node"),
        refusal
    );
    let uid = Some("0123456789abcdef".repeat(2));
    let other = site.lab.add_pod("node1", PodSpec { uid, ..PodSpec::from("static") })?;
    let _server = Echo::start(&other.netns, 80)?;
    let xa = site.get("xa");
    check_calls(&[(&other.netns, (xa.ip, 80), false), (&xa.netns, (other.ip, 80), true)])
}

/// It follows the last check, so the API server is down and `xa` denies everything. The pins are
/// renamed, so that the next agent takes them for those of another layout, and makes empty maps.
pub fn another_layouts_programs_stay_until_the_new_maps_have_the_rules(site: &Site) -> Result<()> {
    let (xa, xc) = (site.get("xa"), site.get("xc"));
    let calls = [(&xc.netns, (xa.ip, 80), false), (&xa.netns, (xc.ip, 80), true)];
    site.cluster.signal_agent("node1", "SIGSTOP")?;
    site.lab.sh("node1", "cd /sys/fs/bpf/podlane; mv v1 v0")?;
    site.cluster.signal_agent("node1", "SIGKILL")?;
    eventually("the agent to take charge", || {
        let status = site.lab.podlane("node1", &["status"])?;
        ensure!(status["pool"].is_object() && status["watches"].to_string().contains("Service"));
        Ok(())
    })?;
    check_calls(&calls).context("before the policies are listed")?;
    site.cluster.start_api_server()?;
    let has_old_pins =
        || site.lab.sh("node1", "ls /sys/fs/bpf/podlane").map(|it| it.contains("v0"));
    let deadline = Instant::now() + PATIENCE;
    while has_old_pins()? {
        ensure!(Instant::now() < deadline, "the old programs are still there");
        check_calls(&calls).context("while the programs change")?;
    }
    check_calls(&calls).context("under the new programs")
}
