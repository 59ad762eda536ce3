//! The plugin, as container runtimes call it.

use std::thread;

use podlane_tests::{CniError, Pod, Result, Run, TestLab, ensure, eventually, merge, ping, tools};
use serde_json::{Value, json};

use crate::small_nodes;

const PLUGIN: &str = "podlane-cni";

fn config(version: &str, more: &Value) -> Value {
    let mut config = json!({"cniVersion": version, "name": "podlane", "type": PLUGIN});
    merge(&mut config, more);
    config
}

fn call(lab: &TestLab, verb: &str, pod: &Pod, config: &Value) -> Result<Value> {
    let plugin = config["type"].as_str().unwrap_or(PLUGIN);
    lab.plugin(&pod.node, plugin, &pod.cni_env(verb), config.to_string().as_bytes())
}

fn refusal(outcome: Result<Value>) -> CniError {
    outcome
        .expect_err("the call succeeded")
        .downcast()
        .expect("the error is not the specification's")
}

fn has_eth0(lab: &TestLab, pod: &Pod) -> Result<bool> {
    Ok(lab.sh(&pod.name, "ip -o link")?.contains("eth0"))
}

fn assert_nothing_is_left(lab: &TestLab) -> Result<()> {
    eventually("every address and veth to be given back", || {
        let (held, links) = (lab.held_addresses("node1")?, lab.sh("node1", "ip -o link")?);
        ensure!(held.is_empty() && !links.contains(": eni"), "{held:?}\n{links}");
        Ok(())
    })
}

#[test]
fn every_version_gets_its_own_form_of_result_with_the_previous_one_kept() -> Result<()> {
    let lab = TestLab::up(small_nodes(1))?;
    let pod = lab.add_sandbox("node1", "pod")?;
    let versions = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
    for version in versions {
        let plain = config(version, &json!({}));
        assert_eq!(call(&lab, "VERSION", &pod, &plain)?["supportedVersions"], json!(versions));

        let previous = json!({"interfaces": [{"name": "earlier"}], "dns": {"domain": "example"}});
        let result = call(&lab, "ADD", &pod, &config(version, &json!({"prevResult": previous})))?;
        assert_eq!(result["cniVersion"], version);
        assert_eq!(
            [&result["interfaces"][0], &result["dns"]],
            [&previous["interfaces"][0], &previous["dns"]]
        );
        let (ip, link) = (&result["ips"][0], &result["interfaces"][2]);
        assert_eq!([&ip["interface"], &link["name"]], [&json!(2), &json!("eth0")]);
        assert_eq!(ip["version"], json!((version < "1.0.0").then_some("4")));
        assert_eq!(link["mtu"], json!((version == "1.1.0").then_some(9001)));
        let shown = lab.sh("pod", "ip address show eth0")?;
        for fact in [&ip["address"], &link["mac"], &json!("mtu 9001")] {
            assert!(
                fact.as_str().is_some_and(|fact| shown.contains(fact)),
                "{fact} is not in {shown}"
            );
        }

        let check = call(&lab, "CHECK", &pod, &config(version, &json!({"prevResult": result})));
        if version < "0.4.0" {
            assert_eq!(refusal(check).code, 1);
        } else {
            check?;
        }
        call(&lab, "DEL", &pod, &plain)?;
        assert!(!has_eth0(&lab, &pod)?);
    }
    assert_nothing_is_left(&lab)
}

#[test]
fn cnitool_adds_checks_and_deletes_a_pod() -> Result<()> {
    let lab = TestLab::up(small_nodes(1))?;
    let pod = lab.add_sandbox("node1", "pod")?;
    let cnitool_with = |folder: &str, verb: &str| {
        let mut command = lab.command("node1", tools::find("cnitool")?)?;
        command.envs([("CNI_PATH", "/opt/cni/bin"), ("NETCONFPATH", folder)]);
        command.args([verb, "podlane", "/run/netns/pod"]).run()
    };
    let cnitool = |verb| cnitool_with("/etc/cni/net.d", verb);
    let mut checking: Value =
        serde_json::from_str(&lab.sh("node1", "cat /etc/cni/net.d/05-podlane.conflist")?)?;
    checking["disableCheck"] = false.into();
    std::fs::write(lab.path("node1", "/run/checking.conflist")?, checking.to_string())?;

    let result: Value = serde_json::from_str(&cnitool("add")?)?;
    assert_eq!(result["ips"][0]["address"], format!("{}/32", lab.held_addresses("node1")?[0]));
    ping(&pod.netns, lab.ip("node1")?)?;
    cnitool_with("/run", "check")?;
    lab.sh("pod", "ip address flush dev eth0")?;
    assert!(cnitool_with("/run", "check").is_err(), "CHECK overlooks that the address is gone");
    // CRI-O restarts a running pod whose CHECK fails, so the installed conflist lets no runtime ask.
    cnitool("check")?;
    cnitool("del")?;
    assert_nothing_is_left(&lab)
}

#[test]
fn del_succeeds_when_repeated_without_the_namespace_and_without_the_agent() -> Result<()> {
    let lab = TestLab::up(small_nodes(1))?;
    let repeated = lab.add_pod("node1", "repeated")?;
    lab.cni("DEL", &repeated)?;
    lab.cni("DEL", &repeated)?;

    let vanished = lab.add_pod("node1", "vanished")?;
    lab.remove_sandbox(&vanished)?;
    lab.cni("DEL", &vanished)?;
    assert_nothing_is_left(&lab)?;

    let (unheard, both) = (lab.add_pod("node1", "unheard")?, lab.add_pod("node1", "both")?);
    lab.agent("node1")?.kill()?;
    lab.cni("DEL", &unheard)?;
    assert!(!has_eth0(&lab, &unheard)?);
    lab.remove_sandbox(&both)?;
    lab.cni("DEL", &both)?;
    lab.agent("node1")?.start()?;
    assert_nothing_is_left(&lab)
}

#[test]
fn gc_frees_the_unlisted_pods_and_a_full_node_still_passes_status() -> Result<()> {
    let lab = TestLab::up(small_nodes(1).settings("pool: {maxEnis: 1}"))?;
    let kept = lab.add_pod("node1", "kept")?;
    for name in ["stale1", "stale2"] {
        lab.add_pod("node1", name)?;
    }
    let (extra, plain) = (lab.add_sandbox("node1", "extra")?, config("1.1.0", &json!({})));
    assert_eq!(refusal(call(&lab, "ADD", &extra, &plain)).code, 100);
    assert!(!has_eth0(&lab, &extra)?);
    call(&lab, "STATUS", &kept, &plain)?;

    let valid = json!({"cni.dev/valid-attachments": [{"containerID": kept.container_id, "ifname": "eth0"}]});
    call(&lab, "GC", &kept, &config("1.1.0", &valid))?;
    assert_eq!(lab.held_addresses("node1")?, [kept.ip]);
    lab.cni("CHECK", &kept).map(drop)
}

#[test]
fn add_waits_for_an_absent_agent_until_its_deadline() -> Result<()> {
    let lab = TestLab::up(small_nodes(1))?;
    let (pod, agent) = (lab.add_sandbox("node1", "pod")?, lab.agent("node1")?);
    agent.stop()?;
    // A failure would make the node NotReady, and so take its pods out of their Services.
    call(&lab, "STATUS", &pod, &config("1.1.0", &json!({})))?;
    thread::scope(|scope| {
        let patient = scope.spawn(|| lab.add_pod("node1", "patient"));
        let error =
            refusal(call(&lab, "ADD", &pod, &config("1.0.0", &json!({"timeoutSeconds": 1}))));
        assert_eq!(error.code, 11);
        assert!(error.msg.contains("agent does not answer"), "{error}");
        assert!(!has_eth0(&lab, &pod)? && !patient.is_finished());

        agent.start()?;
        let patient = patient.join().expect("adding a pod does not panic")?;
        assert_eq!(lab.held_addresses("node1")?, [patient.ip]);
        Ok(())
    })
}

#[test]
fn bad_input_gets_the_specifications_error_and_leaves_nothing_behind() -> Result<()> {
    let lab = TestLab::up(small_nodes(1))?;
    let pod = lab.add_sandbox("node1", "pod")?;
    let with = |more: Value| config("1.0.0", &more).to_string();
    let mapping = |mapping: Value| with(json!({"runtimeConfig": {"portMappings": [mapping]}}));
    let expect = |variable: Option<(&'static str, &str)>, input: &[u8], code: u32, cause: &str| {
        let mut env = pod.cni_env("ADD");
        env.extend(variable.map(|(name, value)| (name, value.to_owned())));
        let error = refusal(lab.plugin("node1", PLUGIN, &env, input));
        assert!(
            error.code == code && error.msg.contains(cause),
            "expected {code}, {cause}: {error}"
        );
    };

    for (input, code, cause) in [
        (String::new(), 6, "not JSON"),
        ("{\"cniVersion\":".into(), 6, "not JSON"),
        ("7".into(), 7, "invalid"),
        (" ".repeat(5_000_000), 7, "bytes long"),
        (with(json!({"cniVersion": "0.2.0"})), 1, "0.2.0"),
        (with(json!({"name": ""})), 7, "name"),
        (mapping(json!({"hostPort": 70_000, "containerPort": 80})), 7, "70000"),
        (mapping(json!({"hostPort": 80, "containerPort": 80, "protocol": "dccp"})), 2, "dccp"),
        (mapping(json!({"hostPort": 80, "containerPort": 80, "hostIP": "here"})), 7, "hostIP"),
    ] {
        expect(None, input.as_bytes(), code, cause);
    }
    expect(None, b"\xff\xfe{\0}\0", 6, "UTF-8");
    for (name, value) in [
        ("CNI_COMMAND", "add"),
        ("CNI_CONTAINERID", ""),
        ("CNI_CONTAINERID", "../escape"),
        ("CNI_IFNAME", "a-name-of-sixteen"),
        ("CNI_NETNS", "/run/netns/absent"),
        ("CNI_NETNS", "/etc/passwd"),
        ("CNI_NETNS", "/proc/self/ns/net"),
        ("CNI_ARGS", "K8S_POD_NAME=two\nlines"),
    ] {
        expect(Some((name, value)), with(json!({})).as_bytes(), 4, name);
    }
    // This one fails in the agent, after it has chosen an address.
    lab.sh("pod", "ip link add eth0 type bridge")?;
    expect(None, with(json!({})).as_bytes(), 102, "eth0");
    assert!(has_eth0(&lab, &pod)?, "a link that was there before is not podlane's to remove");
    assert_nothing_is_left(&lab)
}

#[test]
fn the_plugin_stands_in_for_loopback_only_where_there_is_none() -> Result<()> {
    let lab = TestLab::up(small_nodes(1))?;
    let pod = lab.add_sandbox("node1", "pod")?;
    let loopback = config("0.3.1", &json!({"name": "cni-loopback", "type": "loopback"}));
    lab.sh("pod", "ip link set lo down")?;
    assert_eq!(call(&lab, "ADD", &pod, &loopback)?["ips"][0]["address"], "127.0.0.1/8");
    ping(&pod.netns, [127, 0, 0, 1].into())?;
    call(&lab, "DEL", &pod, &loopback)?;
    assert_eq!(lab.sh("pod", "ip link show up")?, "");

    lab.agent("node1")?.stop()?;
    lab.install_plugin("node1", "loopback")?;
    lab.agent("node1")?.start()?;
    let installed = std::fs::read(lab.path("node1", "/opt/cni/bin/loopback")?)?;
    assert!(installed == std::fs::read(tools::cni_plugin("loopback"))?, "it was overwritten");
    Ok(())
}
