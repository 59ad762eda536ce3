//! The protocol on the agent's socket. During an upgrade or a rollback, the plugin and the agent
//! can be of different releases, so each is tested against the other's released messages.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use podlane_tests::{Context, PATIENCE, Pod, PodSpec, Result, Spec, TestLab, eventually};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

use crate::facts::Facts;

pub const SOCKET: &str = "/var/run/podlane/agent.sock";

/// Sends a request to node1's agent, with the network namespace of `pod` if there is one.
pub fn ask(lab: &TestLab, request: &Value, pod: Option<&Pod>) -> Result<Value> {
    let stream = UnixStream::connect(lab.path("node1", SOCKET)?)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let namespace = pod.map(|pod| File::open(pod.netns.path())).transpose()?;
    let descriptor = namespace.as_ref().map(File::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let line = format!("{request}\n");
    sendmsg(&stream, &[IoSlice::new(line.as_bytes())], &mut control, SendFlags::empty())?;
    read_message(&stream)
}

fn read_message(stream: &UnixStream) -> Result<Value> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

#[test]
fn the_agent_answers_the_released_requests_as_before() -> Result<()> {
    let lab = TestLab::up(
        Spec::workers(1).settings("{pool: {maxIps: 1}, services: {mode: kube-proxy}}"),
    )?;
    let (pod, other) = (lab.add_sandbox("node1", "web")?, lab.add_sandbox("node1", "other")?);
    let attachment = |id: &str| json!({"container_id": id, "ifname": "eth0"});
    let add = |id: &str, host_port: u16| {
        let port =
            json!({"host_ip": null, "host_port": host_port, "pod_port": 80, "protocol": "tcp"});
        json!({
            "command": "add", "attachment": attachment(id), "pod": {"namespace": "n", "name": id},
            "host_ports": [port], "shaped": false, "patience_ms": 60_000,
        })
    };
    let about = |command: &str, id: &str| json!({"command": command, "attachment": attachment(id)});
    let mut facts = Facts::default();
    for (name, mut request, pod) in [
        ("add", add("web", 80), Some(&pod)),
        ("add with a taken port", add("other", 80), Some(&other)),
        ("add with no address left", add("other", 81), Some(&other)),
        ("add with no namespace", add("other", 81), None),
        ("check", about("check", "web"), Some(&pod)),
        ("check of an unknown pod", about("check", "other"), Some(&other)),
        ("gc", json!({"command": "gc", "keep": [attachment("web")]}), None),
        ("status", json!({"command": "status"}), None),
        ("report", json!({"command": "report"}), None),
        ("del", about("del", "web"), None),
        ("unknown command", json!({"command": "unknown"}), None),
    ] {
        request["version"] = json!(1);
        let response = ask(&lab, &request, pod)?;
        facts.add_json(name, &response);
        facts.add(&format!("{name}.version"), &response["version"]);
        if let Some(code) = response.pointer("/error/code") {
            facts.add(&format!("{name}.error.code"), code);
        }
    }
    facts.check("socket-responses.txt")
}

#[test]
fn the_plugin_sends_the_released_requests_and_reads_the_released_responses() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1))?;
    lab.agent("node1")?.stop()?;
    fs::remove_file(lab.path("node1", SOCKET)?)?;
    let listener = UnixListener::bind(lab.path("node1", SOCKET)?)?;
    listener.set_nonblocking(true)?;

    let pod = lab.add_sandbox("node1", PodSpec::from("web"))?;
    let mut config = json!({
        "cniVersion": "1.1.0", "name": "podlane", "type": "podlane-cni",
        "cni.dev/valid-attachments": [{"containerID": "web", "ifname": "eth0"}],
        "runtimeConfig": {"portMappings": [
            {"hostPort": 80, "containerPort": 80, "protocol": "tcp"},
            {"hostPort": 80, "containerPort": 80, "protocol": "udp", "hostIP": "10.0.0.9"},
        ]},
    });
    let wired = json!({
        "address": "10.0.0.7/32", "gateway": "169.254.1.1", "mtu": 9001,
        "mac": "02:00:00:00:00:01", "host_link": "eni1", "host_mac": "02:00:00:00:00:02",
    });
    let (null, mut facts) = (Value::Null, Facts::default());
    // The plugin answers STATUS itself. The test above covers the released plugin's request.
    for (verb, answer) in [("ADD", &wired), ("CHECK", &wired), ("GC", &null), ("DEL", &null)] {
        let input = config.to_string();
        let (request, result) = thread::scope(|scope| {
            let plugin = scope
                .spawn(|| lab.plugin("node1", "podlane-cni", &pod.cni_env(verb), input.as_bytes()));
            let (mut stream, _) = eventually("the plugin's call", || Ok(listener.accept()?))?;
            let request = read_message(&stream)?;
            writeln!(stream, "{}", json!({"version": 1, "ok": answer}))?;
            anyhow::Ok((request, plugin.join().ok().context("the plugin's thread panicked")??))
        })?;
        facts.add_json(verb, &request);
        facts.add(&format!("{verb}.version"), &request["version"]);
        if verb == "ADD" {
            assert_eq!(result["ips"][0]["address"], wired["address"]);
            config["prevResult"] = result;
        }
    }
    facts.check("socket-requests.txt")
}
