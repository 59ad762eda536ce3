//! A process that only has the name of one of the node's daemons is not taken for that daemon.

use std::fs;

use podlane_tests::{
    Context, Result, Run, Service, TestLab, doctor_checks, ensure, eventually, tools,
};
use serde_json::json;

use crate::doctor::expect;

/// Commands that give a process some of a daemon's privileges, as a pod can have them.
const CONFINEMENTS: [&str; 3] = [
    // Root with hostPID, hostNetwork and a container's usual capabilities.
    "setpriv --bounding-set=-all,+chown,+dac_override,+setuid,+setgid,+net_raw,+sys_chroot",
    // The same pod has every capability in a user namespace that it makes.
    "unshare --user --map-root-user",
    // Every capability, but no hostNetwork.
    "unshare --net",
];

/// Starts a process that is called `name` and has these flags, inside `wrapper`.
pub fn start_named(lab: &TestLab, name: &str, wrapper: &str, flags: &str) -> Result<Service> {
    let program = format!("/run/{name}");
    if !lab.path("node1", &program)?.exists() {
        lab.command("node1", "cp")?.arg(tools::find("bash")?).arg(&program).run()?;
    }
    let first_words: Vec<_> = wrapper.split(' ').take(2).collect();
    let label = first_words.concat().replace(|c: char| !c.is_ascii_alphabetic(), "");
    let service = lab.service("node1", &format!("named-{name}-{label}"))?;
    let script = format!("exec {wrapper} {program} -c 'sleep 999; :' - {flags}");
    service.launcher("sh")?.args(["-c", &script]).run()?;
    eventually(name, || {
        let pid = service.pid().with_context(|| service.log())?;
        let running = fs::read_to_string(lab.path("node1", &format!("/proc/{pid}/comm"))?)?;
        ensure!(running.trim_end() == name, "it is still {running}");
        Ok(())
    })?;
    Ok(service)
}

/// Writes a kubeconfig that names `server`, and returns kubelet's flag for it.
fn kubeconfig(lab: &TestLab, name: &str, server: &str) -> Result<String> {
    let config = json!({"clusters": [{"name": "lab", "cluster": {"server": server}}]});
    fs::write(lab.path("node1", &format!("/run/{name}.conf"))?, config.to_string())?;
    Ok(format!("--kubeconfig=/run/{name}.conf"))
}

/// Restarts the agent as a pod of a cluster, and returns the line in which it names its server or
/// says why it has none. Nothing listens on the node's ports that are used here.
fn choice_of_server(lab: &TestLab, env: &[(&str, &str)]) -> Result<String> {
    let agent = lab.agent("node1")?;
    agent.kill()?;
    let service = [("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("KUBERNETES_SERVICE_PORT", "6443")];
    agent.set_env(service.iter().chain(env).copied())?;
    let earlier = agent.log().len();
    agent.spawn()?;
    eventually("the agent to choose a server", || {
        let log = agent.log().split_off(earlier);
        let mut lines = log.split_inclusive('\n');
        let choice = lines.find(|line| line.contains("127.0.0.1:") && line.ends_with('\n'));
        choice.map(str::to_owned).context("it has not said")
    })
}

pub fn only_the_nodes_own_daemons_are_believed(lab: &TestLab) -> Result<()> {
    let flag = kubeconfig(lab, "tenant", "https://127.0.0.1:7001")?;
    for wrapper in CONFINEMENTS {
        for name in ["kubelet", "aws-k8s-agent", "nm-cloud-setup"] {
            start_named(lab, name, wrapper, &flag)?;
        }
    }
    let unseen =
        [("max-pods", "ok", "no kubelet"), ("other-cni", "ok", ""), ("network-managers", "ok", "")];
    let findings = doctor_checks(lab, "")?;

    let account = "mkdir -p /run/secrets/kubernetes.io/serviceaccount; cd $_
        printf token >token; printf kube-system >namespace
        openssl req -x509 -newkey ed25519 -nodes -keyout key -subj /CN=lab -out ca.crt";
    lab.command("node1", "bash")?.args(["-ec", account]).run()?;
    let choice = choice_of_server(lab, &[])?;
    ensure!(choice.contains("https://127.0.0.1:6443"), "{choice}");
    expect(&findings, &unseen)?;

    // As on Talos and RKE, kubelet has a mount namespace of its own.
    let flag = kubeconfig(lab, "kubelet", "https://127.0.0.1:7002")?;
    start_named(lab, "kubelet", "unshare --mount", &flag)?;
    let choice = choice_of_server(lab, &[])?;
    ensure!(choice.contains("https://127.0.0.1:7002"), "{choice}");
    // aws-node has one capability more than an ordinary pod.
    start_named(lab, "aws-k8s-agent", "env setpriv --bounding-set=-all,+net_admin", "")?;
    let other_cni = crate::find(&doctor_checks(lab, "")?, "name", "other-cni")?.to_string();
    ensure!(other_cni.contains("aws-node runs"), "{other_cni}");
    Ok(())
}

/// Continues from [`only_the_nodes_own_daemons_are_believed`], whose kubelet still runs.
pub fn the_token_is_never_sent_by_plain_http(lab: &TestLab) -> Result<()> {
    kubeconfig(lab, "kubelet", "http://127.0.0.1:7002")?;
    for env in [&[][..], &[("CLUSTER_ENDPOINT", "http://127.0.0.1:7003")]] {
        let choice = choice_of_server(lab, env)?;
        ensure!(choice.contains("only over TLS"), "{choice}");
        ensure!(lab.agent("node1")?.wait_for_exit()? != 0, "the agent ended without an error");
    }
    Ok(())
}
