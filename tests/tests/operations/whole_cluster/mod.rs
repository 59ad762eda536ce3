//! `kubectl podlane`, as kubectl starts it: each fault of a cluster is named by one command.

mod access;
mod connections;

use std::process::Command;

use podlane_tests::*;
use serde_json::{Value, json};

use crate::find;

pub struct Site {
    lab: TestLab,
    cluster: Cluster,
}

impl Site {
    /// Returns whether the command succeeded, and all that it printed.
    fn run(&self, line: &str) -> Result<(bool, String)> {
        let mut command = self.cluster.client("kubectl")?;
        command.current_dir(self.lab.folder());
        let output = command.arg("podlane").args(line.split(' ')).output_for(b"")?;
        Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
    }

    fn json(&self, line: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.cluster.run(&format!("podlane {line} --output json"))?)?)
    }

    fn await_outcome(&self, line: &str, succeeds: bool, words: &[&str]) -> Result<()> {
        eventually(line, || {
            let (has_succeeded, said) = self.run(line)?;
            let says_all = words.iter().all(|word| said.contains(word));
            ensure!(has_succeeded == succeeds && says_all, "wanted {words:?} in\n{said}");
            Ok(())
        })
    }

    /// Waits until a command prints what the manual shows.
    fn await_documented_output(&self, line: &str) -> Result<()> {
        eventually(line, || {
            ensure_documented("cluster.md", &format!("kubectl podlane {line}"), &self.run(line)?.1)
        })
    }
}

#[test]
fn one_command_names_each_fault_of_a_cluster() -> Result<()> {
    let nodes = [NodeSpec::new("node1"), NodeSpec::new("node2").subnet("small")];
    let spec = Spec::of(nodes).subnet(SubnetSpec::new("small", "10.0.32.0/26"));
    let lab = TestLab::up(spec.kubernetes(KubeProxy::Iptables))?;
    let all = checks![
        a_pod_that_floods_the_flow_table_is_at_the_top,
        connections::explain_names_a_policy_an_empty_service_and_a_security_group,
        connections::observe_shows_both_names_and_leaves_nothing_running,
        connections::connectivity_finds_a_silent_hop_and_its_setting_cures_it,
        connections::the_connection_log_keeps_to_its_rate_and_counts_the_rest,
        a_firewall_rule_is_found_on_every_node_that_has_it,
        a_full_subnet_shows_and_leaves_its_nodes_no_room,
        the_bundle_has_each_nodes_state_and_log_and_replaces_no_file,
        access::a_wrong_choice_of_nodes_or_lacking_rights_are_named,
        access::the_kubeconfigs_namespace_proxy_and_credential_helper_are_used,
        connections::workloads_can_be_named_and_a_missing_pod_is,
        connections::connectivity_tests_pods_that_have_policies_or_fails,
        a_low_limit_on_the_agents_memory_is_found,
        a_node_that_hangs_is_named_and_the_others_still_answer,
        a_dead_agent_is_described_by_what_kubernetes_knows,
    ];
    run_checks(&Site { cluster: lab.cluster()?, lab }, "whole cluster", all)
}

fn a_pod_that_floods_the_flow_table_is_at_the_top(site: &Site) -> Result<()> {
    let _server = Echo::start(&site.lab.netns("internet")?, 80)?;
    let mut open = Vec::new();
    for (name, node, connections) in [("web", "node1", 2), ("crawler", "node2", 40)] {
        let container = json!({"name": "main", "image": BUSYBOX, "command": ["sleep", "9999"]});
        let spec = json!({"nodeName": node, "containers": [container]});
        site.cluster.api()?.create_pod(
            "default",
            &json!({"metadata": {"name": name, "labels": {"name": name}}, "spec": spec}),
        )?;
        let pod = eventually("the pod to start", || site.lab.pod(name))?;
        for _ in 0..connections {
            open.push(Connection::open(&pod.netns, Protocol::Tcp, (INTERNET, 80))?);
        }
    }
    let first = json!({"node": "node2", "pod": "default/crawler", "flows": 40, "snat_ports": 40, "denied": 0, "drops": 0});
    let top = site.json("top --limit 1")?;
    ensure!(top["pods"] == json!([first]), "{top}");

    let stranger = "ip address add 10.9.9.9/32 dev lo; ping -c 3 -i 0.1 -W 0.1 -I 10.9.9.9 10.0.0.1 || true; \
                    ip address delete 10.9.9.9/32 dev lo";
    site.lab.sh("web", stranger)?;
    let worst = site.json("top --sort-by drops")?["pods"][0].take();
    ensure!(worst["pod"] == "default/web" && worst["drops"] == 3, "{worst}");
    let name =
        site.lab.folder().file_name().and_then(|it| it.to_str()).context("it has no name")?;
    let inspect = ["inspect", "--name", name, "--cluster", "top"];
    ensure!(xtask()?.args(inspect).run()?.contains("default/crawler"));
    site.await_documented_output("top")
}

fn a_firewall_rule_is_found_on_every_node_that_has_it(site: &Site) -> Result<()> {
    let on_both = |verb: &str| {
        let script = format!("iptables {verb} FORWARD -d 192.0.2.1 -j DROP");
        ["node1", "node2"].iter().try_for_each(|node| site.lab.sh(node, &script).map(drop))
    };
    on_both("-I")?;
    eventually("both nodes to report it", || {
        let findings = site.json("doctor")?["findings"].take();
        let finding = find(&findings, "name", "fast-path")?;
        ensure!(finding["nodes"] == json!(["node1", "node2"]), "{finding}");
        Ok(())
    })?;
    site.await_documented_output("doctor")?;
    on_both("-D")
}

fn a_full_subnet_shows_and_leaves_its_nodes_no_room(site: &Site) -> Result<()> {
    site.lab.fault(Fault::FillSubnet { subnet: "small".into(), leave: 0 })?;
    // An idle agent counts its subnet's addresses only now and then, and always when it starts.
    let pod = format!("pod --namespace kube-system {}", site.cluster.agent_pod("node2")?);
    let container =
        || site.cluster.get(&pod).map(|mut it| it["status"]["containerStatuses"][0].take());
    let restarts = container()?["restartCount"].take();
    site.cluster.signal_agent("node2", "TERM")?;
    // The next check needs the previous container's log, which kubelet has only from then on.
    eventually("kubelet to report the restart", || {
        let now = container()?;
        ensure!(now["restartCount"] != restarts && now["ready"] == true, "{now}");
        Ok(())
    })?;
    site.await_outcome("status", true, &["#################### 100%", "subnet-full"])?;
    let status = site.json("status --selector kubernetes.io/hostname=node2")?;
    let node = &status["nodes"]["node2"];
    let zone = node["zone"].as_str().context("it has no zone")?;
    ensure!(status["zones"] == json!({zone: node["free"]}), "{status}");
    site.await_documented_output("status")
}

fn the_bundle_has_each_nodes_state_and_log_and_replaces_no_file(site: &Site) -> Result<()> {
    let folder = site.lab.folder();
    site.await_documented_output("support-bundle")?;
    site.await_outcome("support-bundle", false, &["File exists"])?;
    let sh = |script: &str| Command::new("sh").current_dir(folder).args(["-ec", script]).run();
    sh(
        "tar -xzf podlane-support.tar.gz; cd podlane-support; test -s node1/agent.log -a -s node2/previous-agent.log",
    )?;
    let counters = sh("tar -xzOf podlane-support/node1/node.tar.gz podlane-support/ethtool.json")?;
    let counters = serde_json::from_str::<Value>(&counters)?["ens5"].take();

    // The lab's ENI is a veth, whose counters stand still without XDP.
    let listed = site.lab.sh("node1", "ethtool -S ens5")?;
    let listed = listed.lines().filter_map(|line| line.trim().split_once(": "));
    let listed: Result<Value> =
        listed.map(|(name, count)| Ok((name, count.parse::<u64>()?))).collect();
    ensure!(counters == listed? && counters["peer_ifindex"].as_u64() > Some(0), "{counters}");
    Ok(())
}

fn a_low_limit_on_the_agents_memory_is_found(site: &Site) -> Result<()> {
    let resources = json!({"requests": {"memory": "100Mi"}, "limits": {"memory": "100Mi"}});
    site.cluster.install(&json!({"maxUnavailable": 2, "resources": resources}))?;
    eventually("both new agents to report it", || {
        // The command fails, since the subnet is still full.
        let mut doctor = site.cluster.client("kubectl")?;
        let printed = doctor.args(["podlane", "doctor", "--output", "json"]).output_for(b"")?;
        let report: Value = serde_json::from_slice(&printed.stdout)?;
        let finding = find(&report["findings"], "name", "memory")?;
        ensure!(finding["nodes"] == json!(["node1", "node2"]), "{finding}");
        ensure!(finding.to_string().contains("limited to 100 MiB"), "{finding}");
        Ok(())
    })
}

fn a_node_that_hangs_is_named_and_the_others_still_answer(site: &Site) -> Result<()> {
    site.cluster.signal_agent("node2", "STOP")?;
    let words = ["No answer from node2: it took more than 5 s", "serving"];
    site.await_outcome("status --timeout 5", false, &words)?;
    site.await_outcome("status", false, &["the agent is down on node2"])
}

fn a_dead_agent_is_described_by_what_kubernetes_knows(site: &Site) -> Result<()> {
    site.cluster.signal_agent("node2", "CONT")?;
    site.cluster.install(
        &json!({"maxUnavailable": 2, "image": {"tag": "missing", "pullPolicy": "Never"}}),
    )?;
    let words = [
        "the agent does not run (ErrImageNeverPull)",
        "podlane:missing",
        "restarted 0 times",
        "taint",
    ];
    site.await_outcome("doctor", false, &words)?;
    site.await_outcome("support-bundle dead.tar.gz", true, &words)?;
    let mut tar = Command::new("tar");
    tar.current_dir(site.lab.folder()).args([
        "-xzOf",
        "dead.tar.gz",
        "podlane-support/node1/kubernetes.json",
    ]);
    let stored = tar.run()?;
    ensure!(stored.contains("podlane:missing") && stored.contains("taints"), stored);
    Ok(())
}
