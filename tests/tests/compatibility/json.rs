//! The fields and types of the commands' JSON output, on a node without Kubernetes.

use std::io::{BufRead, BufReader};
use std::net::UdpSocket;
use std::process::Stdio;

use podlane_tests::{
    Calls, Connection, Context, Echo, Fault, INTERNET, NodeSpec, Pod, PodSpec, Protocol, Result,
    Run, Spec, TestLab, ensure, eventually,
};
use serde_json::{Value, json};

use crate::facts::Facts;

/// The agent's own calls to EC2 and IMDS use port 80, and must not show up here.
const PORT: u16 = 81;
const SETTINGS: &str =
    "{clusterName: lab, eniTags: {team: net}, pool: {warmEnis: 1}, services: {mode: kube-proxy}}";

/// Runs `podlane LINE --output json` on node1, and adds what it prints whatever its exit status.
pub fn add_output(facts: &mut Facts, lab: &TestLab, line: &str) -> Result<Value> {
    let words: Vec<_> = line.split(' ').collect();
    let mut podlane = lab.command("node1", "podlane")?;
    let output = podlane.args(&words).args(["--output", "json"]).output_for(b"")?;
    let json = serde_json::from_slice(&output.stdout)
        .with_context(|| format!("{line}: {}", String::from_utf8_lossy(&output.stderr)))?;
    facts.add_json(words[0], &json);
    Ok(json)
}

/// Waits until the JSON text of a part of `podlane status` contains `text`. Returns that status.
pub fn await_status(lab: &TestLab, pointer: &str, text: &str) -> Result<Value> {
    eventually(&format!("{text} in the status at {pointer}"), || {
        let status = lab.podlane("node1", &["status"])?;
        let part = status.pointer(pointer).with_context(|| format!("{status}"))?;
        ensure!(part.to_string().contains(text), "{status}");
        Ok(status)
    })
}

#[test]
fn every_command_keeps_the_fields_of_its_json() -> Result<()> {
    let node = NodeSpec::new("node1").tag("team", "net");
    let lab = TestLab::up(Spec::of([node]).settings(SETTINGS))?;
    let ports = json!([
        {"hostPort": 8080, "containerPort": PORT, "protocol": "tcp"},
        {"hostPort": 8080, "containerPort": PORT, "protocol": "udp", "hostIP": lab.ip("node1")?},
    ]);
    let pod = lab.add_pod("node1", PodSpec::from("web").capability("portMappings", ports))?;
    let status = await_status(&lab, "/pool/enis/1/state", "ready")?;
    // Which of the two it is depends on the kernel.
    let attachment = &status["datapath"]["attachment"];
    assert!(attachment == "tcx" || attachment == "classic-tc", "{attachment}");

    let mut facts = Facts::default();
    for line in [
        "status",
        "pods",
        "enis",
        &format!("max-pods --config {}", lab.agent("node1")?.settings_file().display()),
        "max-pods --enis 3 --ips-per-eni 10 --prefix-delegation --expression 5000",
    ] {
        add_output(&mut facts, &lab, line)?;
    }
    for (command, list, field) in
        [("drops", "", "reason"), ("doctor", "/checks", "name"), ("doctor", "/checks", "status")]
    {
        let output = add_output(&mut facts, &lab, command)?;
        for item in output.pointer(list).and_then(Value::as_array).into_iter().flatten() {
            facts.add(&format!("{command}{}[].{field}", list.replace('/', ".")), &item[field]);
        }
    }
    add_traffic(&mut facts, &lab, &pod)?;
    add_pool_states(&mut facts, &lab, &pod)?;
    lab.agent("node1")?.stop()?;
    add_output(&mut facts, &lab, "status")?;
    facts.check("json.txt")
}

/// Adds `flows` and `trace`, for SNAT, a host port and a packet that is dropped.
fn add_traffic(facts: &mut Facts, lab: &TestLab, pod: &Pod) -> Result<()> {
    let _servers = [Echo::start(&lab.netns("internet")?, PORT)?, Echo::start(&pod.netns, PORT)?];
    let mut trace = lab.command("node1", "podlane")?;
    trace.args(["trace", "--port", "81", "--seconds", "120", "--output", "json"]);
    let mut trace = trace.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    // The command prints a line when tracing has begun. It ends with the lab at the latest.
    BufReader::new(trace.stderr.as_mut().context("no stderr")?).read_line(&mut String::new())?;

    let _connections = [
        Connection::open(&pod.netns, Protocol::Tcp, (INTERNET, PORT))?,
        Connection::open(&lab.netns("peer")?, Protocol::Tcp, (lab.ip("node1")?, 8080))?,
    ];
    add_output(facts, lab, "flows --port 81")?;
    lab.sh(&pod.name, "ip address add 10.0.9.9/32 dev eth0")?;
    pod.netns.enter(|| Ok(UdpSocket::bind("10.0.9.9:0")?.send_to(b"?", (INTERNET, PORT))?))?;
    for line in BufReader::new(trace.stdout.take().context("no stdout")?).lines() {
        let event: Value = serde_json::from_str(&line?)?;
        facts.add_json("trace", &event);
        if event["protocol"] == "udp" {
            break;
        }
    }
    trace.kill()?;
    Ok(trace.wait().map(drop)?)
}

/// Adds the forms of `status` that appear only with certain settings or faults.
fn add_pool_states(facts: &mut Facts, lab: &TestLab, pod: &Pod) -> Result<()> {
    let mut observe = |settings: &str, pointer: &str, text: &str| {
        lab.agent("node1")?.set_settings(settings)?;
        let mut status = await_status(lab, pointer, text)?;
        // The ENIs are left out, because they pass through several states after each change.
        status["pool"]["enis"] = json!([]);
        facts.add_json("status", &status);
        anyhow::Ok(())
    };
    observe("pool: {maxIps: 5, warmIps: 1}", "/pool/room/limit", "max_ips")?;
    observe("pool: {maxEnis: 2}", "/pool/room/limit", "max_enis")?;
    observe("maxPods: 4", "/pool/room/limit", "max_pods")?;
    observe("nonsense: 1", "/warnings", "InvalidSettings")?;
    observe("pool: {prefixDelegation: true, warmPrefixes: 2}", "/pool/enis", "/28")?;
    lab.fault(Fault::Deny(Calls::mutating()))?;
    observe("pool: {prefixDelegation: true, warmPrefixes: 6}", "/pool/trouble", "denied")?;
    lab.fault(Fault::RemoveAddress { address: pod.ip })?;
    // A restart makes the agent describe its ENIs again.
    lab.agent("node1")?.stop()?;
    lab.agent("node1")?.start()?;
    let status = await_status(lab, "/pool/lost", &pod.ip.to_string())?;
    facts.add_json("status.pool.lost", &status["pool"]["lost"]);
    for eni in status["pool"]["enis"].as_array().into_iter().flatten() {
        facts.add_json("status.pool.enis[].prefixes", &eni["prefixes"]);
    }
    Ok(())
}
