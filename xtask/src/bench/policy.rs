//! The rows about network policy. They have a cluster of their own, since they fill it with pods.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::Path as FilePath;
use std::time::Duration;

use anyhow::{Result, ensure};
use podlane_lab::{
    Api, Connection, Echo, KubeProxy, Lab, NodeSpec, Pod, PodSpec, Protocol, Server, Spec,
    in_parallel, wait_for,
};
use serde_json::{Value, json};

use super::api::time_patch;
use super::arena::PORT;
use super::lifecycle::Process;
use super::probe::Path;
use super::report::{NO_POLICY, PODLANE, Report, Target::AboveBaseline};
use super::traffic::{CPU, ROUNDS, interleaved};

/// Each has a client and a server, in a namespace of the node's name.
const NODES: [&str; 3] = ["off", "one", "many"];
const PODS_FOR_EACH_POLICY: u32 = 10;
/// The server's ports that a label on the client opens, and one on the server.
const LABELLED_PORTS: [u16; 2] = [PORT + 1, PORT + 2];

struct Pair {
    client: Pod,
    server: Pod,
}

pub fn measure(bin_dir: &FilePath, report: &mut Report) -> Result<()> {
    eprintln!("Starting a cluster for network policy");
    let name = format!("bench-policy-{}", std::process::id());
    let spec = Spec::of(NODES.map(NodeSpec::new)).no_agent().bin_dir(bin_dir);
    let _server = Server::start(&name, spec.kubernetes(KubeProxy::None))?;
    let lab = Lab::open(&name)?;
    lab.provision()?;
    lab.cluster()?.prepare_for_plain_agents()?;
    let api = lab.cluster()?.api()?;
    let [off, one, many] = NODES.map(|node| Pair::start(&lab, &api, node));
    let (off, one, many) = (off?, one?, many?);
    super::observe::measure(&lab, ("one", one.path()), off.path(), report)?;
    for (pair, namespace) in [(&one, "one"), (&many, "many")] {
        let (from, to) = (
            json!([{"podSelector": selector("role", "client")}]),
            json!([{"podSelector": selector("role", "server")}]),
        );
        let spec = json!({"podSelector": {}, "ingress": [{"from": from, "ports": [{"port": PORT}]}], "egress": [{"to": to}]});
        add_policy(&api, namespace, "pair", &spec)?;
        pair.await_rules(&lab, "/pair")?;
    }
    for (numbers, title, limit) in [
        (0..100, "1,000 pods and 100 policies", None),
        (100..1000, "10,000 pods and 1,000 policies", Some(80.0)),
    ] {
        eprintln!("Growing it to {title}");
        let last = format!("/app{}", numbers.end - 1);
        add_applications(&api, numbers)?;
        many.await_rules(&lab, &last)?;
        // A restart lists everything at once, which is when the agent holds the most.
        lab.agent("many")?.stop()?;
        lab.agent("many")?.start()?;
        let marker = format!("after-{}", &last[1..]);
        add_policy(
            &api,
            "many",
            &marker,
            &json!({"podSelector": {}, "ingress": [{"ports": [{"port": 1}]}]}),
        )?;
        many.await_rules(&lab, &format!("/{marker}"))?;
        let memory = Process::agent(&lab, "many")?.mib("VmHWM")?;
        report.add_own(
            &format!("Agent's peak resident memory, {title}"),
            "MiB",
            vec![memory],
            limit,
        );
    }
    for (pair, title) in [(&one, "1 policy"), (&many, "1,000 policies")] {
        let contenders = vec![(PODLANE, pair.path()), (NO_POLICY, off.path())];
        let trips = interleaved(4 * ROUNDS, &contenders, Path::round_trip)?;
        report.add(&format!("Round trip, same node, {title}"), CPU, trips, &[AboveBaseline(3.0)]);
        let connections = interleaved(4 * ROUNDS, &contenders, Path::connection)?;
        report.add(
            &format!("Connection, same node, {title}"),
            CPU,
            connections,
            &[AboveBaseline(5.0)],
        );
    }
    many.label_changes(&lab, &api, report)
}

fn selector(key: &str, value: &str) -> Value {
    json!({"matchLabels": {key: value}})
}

fn add_policy(api: &Api, namespace: &str, name: &str, spec: &Value) -> Result<()> {
    let path = format!("/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies");
    api.call("POST", &path, &json!({"metadata": {"name": name}, "spec": spec})).map(drop)
}

/// About four kilobytes, once the API server has filled it in.
fn add_pod(api: &Api, namespace: &str, name: &str, node: &str, labels: &Value) -> Result<PodSpec> {
    let env: Vec<_> = (0..12)
        .map(|number| json!({"name": format!("SETTING_{number}"), "value": "x".repeat(40)}))
        .collect();
    let container = json!({"name": "main", "image": "none", "env": env, "ports": [{"name": "http", "containerPort": 80}]});
    let pod = json!({"metadata": {"name": name, "labels": labels}, "spec": {"nodeName": node, "containers": [container]}});
    api.create_pod(namespace, &pod)
}

/// Each has ten pods on a node that does not exist, and a policy that lets the pair talk to them.
fn add_applications(api: &Api, numbers: Range<u32>) -> Result<()> {
    let add = |number: u32| {
        let app = format!("app{number}");
        for index in number * PODS_FOR_EACH_POLICY..(number + 1) * PODS_FOR_EACH_POLICY {
            let name = format!("pod{index}");
            add_pod(
                api,
                "many",
                &name,
                "elsewhere",
                &json!({"app": app, "pod-template-hash": "6d4b75cb6d", "pod-name": name}),
            )?;
            let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 128, 0).to_bits() + index);
            let status = json!({"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}});
            api.call("PATCH", &format!("/api/v1/namespaces/many/pods/{name}/status"), &status)?;
        }
        let (peers, ports) =
            (json!([{"podSelector": selector("app", &app)}]), json!([{"port": 10_000 + number}]));
        let spec = json!({"podSelector": {}, "ingress": [{"from": peers, "ports": ports}], "egress": [{"to": peers, "ports": ports}]});
        add_policy(api, "many", &app, &spec)
    };
    in_parallel(0..8, |share| numbers.clone().skip(share).step_by(8).try_for_each(add))
        .into_iter()
        .collect()
}

impl Pair {
    fn start(lab: &Lab, api: &Api, node: &str) -> Result<Self> {
        let mode = if node == "off" { "off" } else { "enforce" };
        lab.cluster()?.start_plain_agent(node, &format!("policy: {{mode: '{mode}'}}"))?;
        api.call("POST", "/api/v1/namespaces", &json!({"metadata": {"name": node}}))?;
        api.call(
            "POST",
            &format!("/api/v1/namespaces/{node}/serviceaccounts"),
            &json!({"metadata": {"name": "default"}}),
        )?;
        let [client, server] = ["client", "server"].map(|role| {
            let name = format!("{node}-{role}");
            lab.add_pod(node, add_pod(api, node, &name, node, &json!({"role": role}))?)
        });
        Ok(Self { client: client?, server: server? })
    }

    fn path(&self) -> Path {
        Path {
            client: self.client.netns.clone(),
            server: self.server.netns.clone(),
            addresses: vec![self.server.ip],
        }
    }

    fn await_rules(&self, lab: &Lab, policy: &str) -> Result<()> {
        wait_for("the policy to be in force", Duration::from_mins(2), || {
            let rules = lab.sh(
                &self.server.node,
                &format!("podlane policies --pod {} -o json", self.server.name),
            )?;
            ensure!(rules.contains(&format!("{policy}\"")), "it is not");
            Ok(())
        })
    }

    /// A label on the client changes its class. One on the server gives it other policies.
    fn label_changes(&self, lab: &Lab, api: &Api, report: &mut Report) -> Result<()> {
        let [by_client, by_server] =
            LABELLED_PORTS.map(|port| json!([{"protocol": "UDP", "port": port}]));
        let open = selector("open", "true");
        add_policy(
            api,
            "many",
            "by-server",
            &json!({"podSelector": open, "ingress": [{"ports": by_server}]}),
        )?;
        let from = json!([{"podSelector": selector("friend", "true")}]);
        add_policy(
            api,
            "many",
            "by-client",
            &json!({"podSelector": {}, "ingress": [{"from": from, "ports": by_client}]}),
        )?;
        self.await_rules(lab, "/by-client")?;
        let changes = [
            (&self.client, "friend", "A peer's label change among them"),
            (&self.server, "open", "A label change that gives a pod other policies"),
        ];
        for ((pod, label, title), port) in changes.into_iter().zip(LABELLED_PORTS) {
            let _echo = Echo::start(&self.server.netns, port)?;
            let is_answered = || {
                let probe =
                    Connection::open(&self.client.netns, Protocol::Udp, (self.server.ip, port))?;
                probe.socket.set_read_timeout(Some(Duration::from_millis(5)))?;
                anyhow::Ok(probe.round_trip().is_ok())
            };
            let path = format!("/api/v1/namespaces/many/pods/{}", pod.name);
            let set = |is_open: bool| {
                let body = json!({"metadata": {"labels": {label: is_open.to_string()}}});
                time_patch(api, &path, &body, || Ok(is_answered()? == is_open))
            };
            // A late answer looks like a denial, so only the changes that open the port are timed.
            let sample = |_| {
                let taken = set(true)?;
                set(false)?;
                std::thread::sleep(Duration::from_millis(500));
                Ok(taken)
            };
            report.add_own(
                &format!("{title}, until in force"),
                "ms",
                (0..11).map(sample).collect::<Result<_>>()?,
                Some(200.0),
            );
        }
        Ok(())
    }
}
