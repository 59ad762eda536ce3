//! A node of a real cluster moves from aws-node to podlane, sees aws-node return, and is cleaned
//! up.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    process::Command,
};

use podlane_tests::{
    BUSYBOX, Calls, Cluster, Connection, Context, Echo, Fault, INTERNET, KubeProxy, PATIENCE, PEER,
    Pod, Protocol, Result, Run, Spec, Stream, TestLab, bin_dir, ensure, eventually, forwarded,
    has_condition,
};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::{aws_node, find, podlane};

pub fn start_pod(lab: &TestLab, name: &str, ports: &Value) -> Result<Pod> {
    let container =
        json!({"name": "main", "image": BUSYBOX, "command": ["sleep", "9999"], "ports": ports});
    let spec =
        json!({"nodeName": "node1", "terminationGracePeriodSeconds": 0, "containers": [container]});
    let cluster = lab.cluster()?;
    eventually("the pod to be accepted", || {
        cluster.apply(&[
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}),
        ])
    })?;
    cluster.run(&format!("wait --for condition=Ready --timeout 120s pod/{name}"))?;
    lab.pod(name)
}

/// Runs `kubectl podlane migrate` from the operator's machine.
pub fn migrate(cluster: &Cluster, arguments: &[&str]) -> Result<String> {
    let mut command: Command = cluster.client("env")?;
    command.arg(bin_dir()?.join("kubectl-podlane")).arg("migrate").args(arguments).run()
}

pub fn refusal(cluster: &Cluster, arguments: &[&str], cause: &str) -> Result<()> {
    let error = migrate(cluster, arguments).err().context("the command went ahead")?;
    ensure!(error.to_string().contains(cause), "{error}");
    Ok(())
}

fn mutating_calls(lab: &TestLab) -> Result<usize> {
    let calls = lab.calls()?;
    Ok(calls.iter().filter(|call| call.is_mutating() && call.error.is_none()).count())
}

fn has_event(cluster: &Cluster, reason: &str) -> Result<()> {
    eventually(reason, || find(&cluster.list("events -A")?.into(), "reason", reason).map(drop))
}

#[test]
fn a_node_moves_from_aws_node_under_traffic_and_is_left_clean() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent().kubernetes(KubeProxy::Iptables))?;
    let cluster = lab.cluster()?;
    aws_node::install(&lab, "node1")?;
    cluster.apply(&[aws_node::daemon_set(&json!({"WARM_IP_TARGET": "2"}), &[])])?;
    let web = start_pod(
        &lab,
        "web",
        &json!([{"containerPort": 80, "hostPort": 8080}, {"containerPort": 82, "hostPort": 8082}]),
    )?;
    let client = start_pod(&lab, "client", &json!([]))?;
    let (node, peer) = (lab.ip("node1")?, lab.netns("peer")?);
    let _servers = [Echo::start(&web.netns, 80)?, Echo::start(&lab.netns("internet")?, 80)?];
    let streams = [
        Stream::start(&web.netns, Protocol::Tcp, (INTERNET, 80))?,
        Stream::start(&client.netns, Protocol::Tcp, (web.ip, 80))?,
        Stream::start(&peer, Protocol::Tcp, (node, 8080))?,
    ];
    let listener = web.netns.enter(|| Ok(TcpListener::bind((web.ip, 81))?))?;
    let mut visitor = peer.enter(|| Ok(TcpStream::connect((web.ip, 81))?))?;
    let (mut visited, _) = listener.accept()?;

    podlane_waits_and_guards(&lab, &cluster)?;
    let idle = [Protocol::Tcp, Protocol::Udp]
        .map(|protocol| Connection::open(&client.netns, protocol, (INTERNET, 80)));
    let idle = idle
        .into_iter()
        .map(|opened| opened.and_then(|c| Ok((c.round_trip()?.source, c))))
        .collect::<Result<Vec<_>>>()?;
    let visit_from_one_port = visitor_from_one_port(&lab, &web)?;
    visit_from_one_port()?;
    lab.fault(Fault::Stall(Calls::to("DescribeNetworkInterfaces")))?;
    assert!(migrate(&cluster, &["node1", "--no-wait"])?.contains("warmIps: 2"));
    eventually("the adoption", || lab.held_addresses("node1")?.first().copied().context("no pod"))?;
    Connection::once(&peer, Protocol::Udp, (web.ip, 80)).context("while EC2 is silent")?;
    lab.fault(Fault::Clear)?;
    eventually("the takeover", || {
        ensure!(lab.podlane("node1", &["status"])?["state"] == "serving", "not serving");
        ensure!(
            !lab.sh("node1", "iptables -t nat -S POSTROUTING; ip rule")?.contains("AWS"),
            "hooked"
        );
        Ok(())
    })?;
    visit_from_one_port().context("a host port, from a port that conntrack has in TIME_WAIT")?;
    migrate(&cluster, &["--all", "--settle=0"])?;

    for (source, connection) in idle {
        assert_eq!(connection.round_trip()?.source, source, "an open connection keeps its port");
    }
    visited.write_all(b"the pod speaks first")?;
    visitor.set_read_timeout(Some(PATIENCE))?;
    visitor.read_exact(&mut [0; 20])?;
    for stream in streams {
        assert!(stream.finish()? > 0);
    }
    let before = forwarded(&lab.netns("node1")?)?;
    assert_eq!(Connection::once(&peer, Protocol::Tcp, (node, 8080))?.source.ip(), PEER);
    assert_eq!(Connection::once(&web.netns, Protocol::Tcp, (INTERNET, 80))?.source.ip(), node);
    assert!(forwarded(&lab.netns("node1")?)? - before < 8, "new connections skip the stack");

    let fresh = start_pod(&lab, "fresh", &json!([]))?;
    assert_eq!(BTreeSet::from([web.ip, client.ip, fresh.ip]).len(), 3);
    assert_eq!(cluster.run("exec fresh -- cat /proc/sys/net/core/somaxconn")?.trim(), "777");
    Connection::once(&fresh.netns, Protocol::Tcp, (web.ip, 80))?;
    for pod in [&web, &client] {
        assert_eq!(lab.pod(&pod.name)?.container_id, pod.container_id, "{} restarted", pod.name);
    }
    the_rest_goes_with_the_last_inherited_pod(&lab, &cluster)?;
    a_returning_aws_node_freezes_the_pool(&lab, &cluster, &fresh)?;
    the_chart_cleans_up(&lab, &cluster)
}

/// Returns a client that always uses the same port, and whose server closes first.
fn visitor_from_one_port(lab: &TestLab, web: &Pod) -> Result<impl Fn() -> Result<()> + use<>> {
    let listener = web.netns.enter(|| Ok(TcpListener::bind((web.ip, 82))?))?;
    let (peer, host_port) = (lab.netns("peer")?, SocketAddr::from((lab.ip("node1")?, 8082)));
    Ok(move || {
        let mut client = peer.enter(|| Ok(Socket::new(Domain::IPV4, Type::STREAM, None)?))?;
        client.bind(&SocketAddr::from((PEER, 4444)).into())?;
        client.connect_timeout(&host_port.into(), PATIENCE)?;
        drop(listener.accept()?);
        client.read_to_end(&mut Vec::new())?;
        Ok(())
    })
}

fn podlane_waits_and_guards(lab: &TestLab, cluster: &Cluster) -> Result<()> {
    refusal(cluster, &["node1"], "no podlane agent is waiting")?;
    lab.fault(Fault::Deny(Calls::to("CreateNetworkInterface")))?;
    let network = || lab.sh("node1", "ip rule; ls /etc/cni/net.d /opt/cni/bin /sys/fs/bpf");
    let before = network()?;
    cluster.install(&json!({}))?;
    eventually("the IAM check", || {
        refusal(cluster, &["node1"], "IAM denies ec2:CreateNetworkInterface")
    })?;
    lab.fault(Fault::Clear)?;
    lab.fault(Fault::Throttle(Calls::to("AssignPrivateIpAddresses")))?;
    cluster.signal_agent("node1", "SIGTERM")?;
    eventually("a throttled check to count for nothing", || {
        refusal(cluster, &["node1", "--dry-run"], "EC2 has throttled the check")
    })?;
    lab.fault(Fault::Clear)?;
    cluster.signal_agent("node1", "SIGTERM")?;
    eventually("the checks to pass", || {
        ensure!(has_condition(&cluster.get("node node1")?, "PodlaneTakeoverReady"), "not yet");
        cluster.run("rollout status --namespace kube-system --timeout 1s daemonset/podlane")
    })?;
    has_event(cluster, "AwsNodeActive")?;
    assert!(podlane(lab, "doctor")?.1.contains("aws-node is active on this node"));
    assert_eq!((network()?, mutating_calls(lab)?), (before, 0), "a waiting agent changes nothing");
    assert!(!lab.sh("node1", "ss -ltn")?.contains(":61678"));

    lab.sh("node1", "echo {} >/etc/cni/net.d/00-multus.conf")?;
    eventually("the conflist's check", || {
        ensure!(!has_condition(&cluster.get("node node1")?, "PodlaneTakeoverReady"), "not yet");
        refusal(cluster, &["node1"], "00-multus.conf")
    })?;
    lab.sh("node1", "rm /etc/cni/net.d/00-multus.conf")?;

    let enforcing =
        aws_node::daemon_set(&json!({"ENABLE_POD_ENI": "true"}), &["--enable-network-policy=true"]);
    cluster.apply(&[enforcing])?;
    let values =
        |flags: &[&str]| migrate(cluster, &[&["--without-network-policy"], flags].concat());
    assert!(values(&[])?.contains("podSecurityGroups"));
    assert!(!values(&["--without-pod-security-groups"])?.contains("podSecurityGroups"));
    cluster.apply(&[aws_node::daemon_set(&json!({"WARM_IP_TARGET": "2"}), &[])])?;
    cluster.run("rollout status --namespace kube-system --timeout 120s daemonset/vpc")?;
    assert_eq!(
        lab.podlane("node1", &["status"])?["state"],
        "waiting",
        "aws-node's restarts are no cue"
    );
    Ok(())
}

fn the_rest_goes_with_the_last_inherited_pod(lab: &TestLab, cluster: &Cluster) -> Result<()> {
    assert_eq!(find(&lab.podlane("node1", &["pods"])?, "pod", "default/web")?["inherited"], true);
    cluster.run("delete pod web client")?;
    let rules = eventually("aws-node's rules to go", || {
        ensure!(lab.held_addresses("node1")?.len() == 1, "an inherited address is still held");
        let rules =
            lab.sh("node1", "iptables-save; nft list tables; ip rule; ip route show table all")?;
        let left = [
            "AWS",
            "aws-cni",
            "CNI-DN-",
            "512:\tfrom all to",
            "1024:",
            "1536:",
            "32765:",
            "table 2 ",
        ];
        left.iter()
            .find(|sign| rules.contains(**sign))
            .map_or(Ok(()), |sign| Err(anyhow::anyhow!("{sign} is in\n{rules}")))?;
        Ok(rules)
    })?;
    assert!(rules.contains("the operator wrote this"));
    Ok(())
}

fn a_returning_aws_node_freezes_the_pool(
    lab: &TestLab,
    cluster: &Cluster,
    pod: &Pod,
) -> Result<()> {
    cluster.run("label node node1 podlane.io/cni-")?;
    has_event(cluster, "AwsNodeReturned")?;
    // A cordoned node would give its spare addresses back.
    let calls = mutating_calls(lab)?;
    cluster.run("cordon node1")?;
    eventually("the taint and the cordon", || {
        ensure!(
            cluster.get("node node1")?["spec"].to_string().contains("podlane-addresses"),
            "no taint"
        );
        ensure!(lab.podlane("node1", &["status"])?["pool"]["draining"] == true, "not draining");
        Ok(())
    })?;
    let (passed, findings) = podlane(lab, "doctor")?;
    assert!(!passed && findings.contains("aws-node runs on this node"), "{findings}");
    Connection::once(&pod.netns, Protocol::Tcp, (INTERNET, 80))?;
    assert_eq!(mutating_calls(lab)?, calls);
    migrate(cluster, &["node1", "--settle=0"])?;
    eventually("the pool to thaw", || {
        ensure!(!podlane(lab, "status")?.1.contains("AwsNodeReturned"), "the alarm stands");
        ensure!(mutating_calls(lab)? > calls, "no address was given back");
        Ok(())
    })
}

fn the_chart_cleans_up(lab: &TestLab, cluster: &Cluster) -> Result<()> {
    cluster.install(&json!({"cleanup": {"enabled": true}}))?;
    eventually("the refusal", || {
        cluster
            .agent_log("node1")
            .contains("pods depend on podlane: default/fresh")
            .then_some(())
            .context("not logged")
    })?;
    cluster.run("delete pod fresh")?;
    cluster.run("rollout status --namespace kube-system --timeout 120s daemonset/podlane")?;
    let node = cluster.get("node node1")?;
    assert!(
        !json!([node["spec"], node["status"]["conditions"], node["status"]["capacity"]])
            .to_string()
            .to_lowercase()
            .contains("podlane")
    );
    assert!(!lab.sh("node1", "ls /etc/cni/net.d /opt/cni/bin /sys/fs/bpf")?.contains("podlane"));
    assert_eq!(lab.node("node1")?.enis.len(), 1);
    cluster
        .client("helm")?
        .args(["uninstall", "podlane", "--namespace=kube-system"])
        .run()
        .map(drop)
}
