//! A node moves from aws-node with its network policy agent.

use std::net::IpAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use podlane_tests::bpf::{self, instruction};
use podlane_tests::packet::octets;
use podlane_tests::{
    Connection, EC2, Echo, INTERNET, KubeProxy, Pod, Protocol, Result, Spec, Stream, TestLab,
    ensure, eventually, ipv4,
};
use serde_json::json;

use crate::aws_node;
use crate::takeover::{migrate, refusal, start_pod};

const PINS: &str = "/sys/fs/bpf/globals/aws";
const CLUSTER_IP: IpAddr = ipv4(172, 20, 1, 1);

/// Loads and pins a tc program that drops the packets from one address.
fn pin_filter(pin: &Path, denied: IpAddr) -> Result<()> {
    let denied = u32::from_be_bytes(octets(denied)[..].try_into().expect("it is IPv4"));
    let program = [
        instruction(0xbf, 0x16, 0, 0),   // r6 = r1
        instruction(0x20, 0, 0, 26),     // r0 = the IP source
        instruction(0x16, 0, 2, denied), // if it is the denied one, skip two
        instruction(0xb7, 0, 0, 0),      // return TC_ACT_OK
        instruction(0x95, 0, 0, 0),
        instruction(0xb7, 0, 0, 2), // return TC_ACT_SHOT
        instruction(0x95, 0, 0, 0),
    ];
    bpf::pin(&program, pin)
}

/// Gives a pod the filters that AWS's agent would, with one rule. Returns the pod's link.
fn guard(lab: &TestLab, pod: &Pod, denied: IpAddr) -> Result<String> {
    let link = lab
        .sh("node1", &format!("ip -json route get {} | grep -o 'eni[0-9a-f]*'", pod.ip))?
        .trim()
        .to_owned();
    lab.sh("node1", &format!("mountpoint -q /sys/fs/bpf || mount -t bpf bpf /sys/fs/bpf; mkdir -p {PINS}/programs; tc qdisc add dev {link} clsact"))?;
    for (hook, name) in [("ingress", "handle_egress"), ("egress", "handle_ingress")] {
        let pin = format!("{PINS}/programs/web-default_{name}");
        pin_filter(&lab.path("node1", &pin)?, denied)?;
        lab.sh("node1", &format!("tc filter add dev {link} {hook} prio 1 handle 1 bpf direct-action object-pinned {pin}"))?;
    }
    Ok(link)
}

fn is_answered(client: &Pod, server: &Pod) -> Result<bool> {
    let probe = Connection::open(&client.netns, Protocol::Udp, (server.ip, 80))?;
    probe.socket.set_read_timeout(Some(Duration::from_millis(20)))?;
    Ok(probe.round_trip().is_ok())
}

#[test]
fn no_pod_is_left_unprotected_or_on_frozen_rules() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent().kubernetes(KubeProxy::Iptables))?;
    let cluster = lab.cluster()?;
    aws_node::install(&lab, "node1")?;
    cluster.apply(&[aws_node::daemon_set(&json!({}), &["--enable-network-policy=true"])])?;
    let [web, friend, stranger] =
        ["web", "friend", "stranger"].map(|name| start_pod(&lab, name, &json!([])));
    let (web, friend, stranger) = (web?, friend?, stranger?);
    cluster.run("label pod web role=web")?;
    cluster.run("label pod friend role=friend")?;
    let role = |role: &str| json!({"podSelector": {"matchLabels": {"role": role}}});
    let policy = |name: &str, rules: serde_json::Value| {
        let mut spec = role(name);
        podlane_tests::merge(&mut spec, &rules);
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec})
    };
    let service = json!({"type": "NodePort", "clusterIP": CLUSTER_IP, "selector": {"role": "web"}, "ports": [{"port": 80}]});
    // `migrate` checks through the API server that pods still answer, as they do under the stand-in.
    // Its host has several addresses, and sends from the first.
    let api_server = json!({"ipBlock": {"cidr": format!("{EC2}/32")}});
    let by_cluster_ip = json!({"ipBlock": {"cidr": "172.20.0.1/32"}});
    cluster.apply(&[
        policy("web", json!({"ingress": [{"from": [role("friend"), api_server]}]})),
        policy("friend", json!({"policyTypes": ["Egress"], "egress": [{"to": [role("web"), by_cluster_ip]}]})),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": service}),
    ])?;
    let link = guard(&lab, &web, stranger.ip)?;
    let _servers = [Echo::start(&web.netns, 80)?, Echo::start(&lab.netns("internet")?, 80)?];
    let streams = [
        eventually("the Service", || {
            Stream::start(&friend.netns, Protocol::Tcp, (CLUSTER_IP, 80))
        })?,
        Stream::start(&friend.netns, Protocol::Udp, (web.ip, 80))?,
        Stream::start(&web.netns, Protocol::Tcp, (INTERNET, 80))?,
        Stream::start(&web.netns, Protocol::Udp, (INTERNET, 80))?,
    ];

    assert!(migrate(&cluster, &[])?.contains("mode: audit"), "AWS's controller has done nothing");
    cluster.apply(&[aws_node::definition("networking.k8s.aws", "PolicyEndpoint")])?;
    eventually("the definition to be served", || {
        cluster.apply(&[json!({"apiVersion": "networking.k8s.aws/v1alpha1", "kind": "PolicyEndpoint", "metadata": {"name": "web"}})])
    })?;
    let plan = cluster
        .client("env")?
        .arg(podlane_tests::bin_dir()?.join("kubectl-podlane"))
        .arg("migrate")
        .output()?;
    assert!(String::from_utf8(plan.stdout)?.contains("mode: enforce"));
    let notes = String::from_utf8(plan.stderr)?;
    assert!(
        notes.contains("default/web selects backends of the Service web")
            && !notes.contains("friend selects"),
        "{notes}"
    );
    assert!(notes.contains("default/friend allows Services by their ClusterIPs"));
    cluster.install(&json!({"settings": {"policy": {"mode": "audit"}}}))?;
    eventually("the refusal", || refusal(&cluster, &["node1"], "set policy.mode to enforce"))?;
    migrate(&cluster, &["node1", "--dry-run", "--without-network-policy"])?;
    cluster.install(&json!({"settings": {"datapath": {"fastPath": true}}}))?;

    eventually("the agent to be ready for the move", || {
        migrate(&cluster, &["node1", "--dry-run"])
    })?;

    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let knocking = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                ensure!(!is_answered(&stranger, &web)?, "the stranger got in");
            }
            Ok(())
        });
        let moved = migrate(&cluster, &["node1", "--settle=0", "--timeout=120"]).and_then(|_| {
            eventually("the filters and the pins to go", || {
                let left = lab.sh("node1", &format!("tc filter show dev {link} ingress; tc filter show dev {link} egress; find /sys/fs/bpf"))?;
                ensure!(!left.contains("handle_") && !left.contains(PINS), left);
                Ok(())
            })
        });
        is_over.store(true, Relaxed);
        knocking.join().expect("it does not panic").and(moved)
    })?;
    for stream in streams {
        assert!(stream.finish()? > 0);
    }
    // The old filter would have seen this pod's packets only on the stack.
    cluster.run("annotate pod stranger podlane.io/fast-path=false")?;
    cluster.run("label pod stranger role=friend")?;
    eventually("the new label to count", || {
        ensure!(is_answered(&stranger, &web)?);
        Ok(())
    })
}
