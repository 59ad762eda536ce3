//! Two nodes with three pods in each of three namespaces, and a Service for each pod.

use std::cell::Cell;
use std::net::IpAddr;

use podlane_tests::{
    BUSYBOX, Cluster, ClusterSpec, Dns, Echo, Families, Family, KubeProxy, Netns, Result, Spec,
    TestLab, ensure, eventually, ipv4, merge, raise_file_limit,
};
use serde_json::{Value, json};

use crate::kinds::{APPLICATION_POLICY, NETWORK_POLICY};
use crate::probe;

pub const NODES: [&str; 2] = ["node1", "node2"];
/// A pod's namespace is the first letter of its name, and its label `pod` the second. They take turns
/// on the nodes, so `xa` is on the first.
pub const PODS: [&str; 9] = ["xa", "xb", "xc", "ya", "yb", "yc", "za", "zb", "zc"];
pub const PORTS: [u16; 2] = [80, 81];

pub struct Member {
    pub name: &'static str,
    pub ip: IpAddr,
    pub netns: Netns,
    number: u8,
}

impl Member {
    /// The Service's ports are not the pod's.
    pub fn through_service(&self, port: u16) -> (IpAddr, u16) {
        (Family::of(self.ip).twin(cluster_ip(self.number)), port + 7000)
    }

    /// Leads to the port 80, as the host port does.
    pub fn node_port(&self) -> u16 {
        30_000 + u16::from(self.number)
    }

    pub fn host_port(&self) -> u16 {
        9000 + u16::from(self.number)
    }
}

pub struct Site {
    pub family: Family,
    pub members: Vec<Member>,
    pub cluster: Cluster,
    /// Whether each table that holds is also compared with `kubectl podlane explain`.
    pub asks_explain: Cell<bool>,
    /// How many hosts the tests of domain names have made.
    pub hosts_made: Cell<u8>,
    /// The kinds of namespaced policy that the cluster has, as kubectl takes them.
    policy_kinds: &'static str,
    round: Cell<u32>,
    echoes: Vec<Echo>,
    pub lab: TestLab,
}

fn cluster_ip(number: u8) -> IpAddr {
    ipv4(172, 20, 1, number + 1)
}

pub fn with(mut object: Value, more: &Value) -> Value {
    merge(&mut object, more);
    object
}

pub fn pod(name: &str, node: &str, script: &str) -> Value {
    let container = json!({"name": "main", "image": BUSYBOX, "command": ["sh", "-c", script]});
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "x"},
        "spec": {
            "nodeName": node, "restartPolicy": "Never", "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": false, "containers": [container],
        },
    })
}

/// Each pod has `web` on the port 80, except `xb`. In `xc`, it is a sidecar's.
fn member(family: Family, name: &str, number: u8) -> [Value; 2] {
    let (namespace, letter) = name.split_at(1);
    let metadata =
        json!({"name": name, "namespace": namespace, "labels": {"pod": letter, "id": name}});
    let mut pod = with(
        pod(name, NODES[usize::from(number % 2)], "sleep 86400"),
        &json!({"metadata": metadata}),
    );
    let web = json!([{"name": "web", "containerPort": if name == "xb" { 81 } else { 80 }}]);
    let published = ["TCP", "UDP"].map(|protocol| json!({"protocol": protocol, "containerPort": 80, "hostPort": 9000 + u16::from(number)}));
    if name == "xc" {
        let sidecar = json!({"name": "sidecar", "restartPolicy": "Always", "ports": web});
        pod["spec"]["initContainers"] =
            json!([with(pod["spec"]["containers"][0].clone(), &sidecar)]);
    } else {
        pod["spec"]["containers"][0]["ports"] = if name == "xa" {
            json!([with(published[0].clone(), &web[0]), published[1]])
        } else {
            web
        };
    }
    let port = |protocol: &str, port: u16| {
        let node_port = 30_000 + u16::from(number) + 100 * (port - 80);
        json!({"name": format!("{}{port}", protocol.to_lowercase()), "protocol": protocol, "port": port + 7000, "targetPort": port, "nodePort": node_port})
    };
    let ports = PORTS.map(|number| [port("TCP", number), port("UDP", number)]).concat();
    let spec = json!({"type": "NodePort", "clusterIP": family.twin(cluster_ip(number)), "selector": {"id": name}, "ports": ports});
    [pod, json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})]
}

/// A NetworkPolicy in the namespace `x`.
pub fn policy(name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name, "namespace": "x"}, "spec": spec})
}

/// The range that holds only this address.
pub fn only(address: IpAddr) -> String {
    format!("{address}/{}", Family::of(address).pick(32, 128))
}

pub fn labelled(key: &str, value: &str) -> Value {
    json!({"matchLabels": {key: value}})
}

/// The spec of a policy for the pod `xa` alone, with these rules of one type.
pub fn for_xa(direction: &str, rules: &Value) -> Value {
    json!({"podSelector": labelled("pod", "a"), "policyTypes": [direction], direction.to_lowercase(): rules})
}

impl Site {
    /// With DNS, the cluster also has the chart's ApplicationNetworkPolicy.
    pub fn up(family: Family, dns: Dns) -> Result<Self> {
        raise_file_limit()?;
        let settings = "{cooldownSeconds: 1, pool: {prefixDelegation: true, minimumIps: 80}}";
        let values = json!({
            "minReadySeconds": 0, "maxUnavailable": 2,
            "applicationNetworkPolicy": {"enabled": dns != Dns::None},
        });
        let cluster = ClusterSpec { dns, ..KubeProxy::Iptables.with_values(values) };
        let families = family.pick(Families::Ipv4, Families::Ipv6);
        let lab = TestLab::up(
            Spec::workers(2).ip_family(families).settings(settings).kubernetes(cluster),
        )?;
        let cluster = lab.cluster()?;
        cluster.apply(&["x", "y", "z"].map(|name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {"ns": name}}})))?;
        let objects: Vec<_> = PODS
            .into_iter()
            .zip(0..)
            .flat_map(|(name, number)| member(family, name, number))
            .collect();
        eventually("the pods to be accepted", || cluster.apply(&objects))?;
        cluster
            .run("wait pods --all-namespaces --selector id --for=condition=Ready --timeout=240s")?;
        let mut site = Self {
            family,
            members: Vec::new(),
            cluster,
            asks_explain: Cell::new(false),
            hosts_made: Cell::new(0),
            policy_kinds: if dns == Dns::None { "netpol" } else { "netpol,anp" },
            round: Cell::new(0),
            echoes: Vec::new(),
            lab,
        };
        for (name, number) in PODS.into_iter().zip(0..) {
            let pod = site.lab.pod(name)?;
            for port in PORTS {
                site.echoes.push(Echo::start(&pod.netns, port)?);
            }
            site.members.push(Member { name, ip: pod.ip, netns: pod.netns, number });
        }
        probe::await_table(&site, &|_| true)?;
        Ok(site)
    }

    pub fn get(&self, name: &str) -> &Member {
        self.members.iter().find(|member| member.name == name).expect("the name is one of PODS")
    }

    /// The address of a node or a host.
    pub fn ip(&self, name: &str) -> Result<IpAddr> {
        self.lab.ip_in(self.family, name)
    }

    pub fn install(&self, settings: &Value) -> Result<()> {
        self.cluster.install(&json!({"settings": settings}))?;
        self.cluster.wait_until_ready()
    }

    /// Changes to `services.mode: ebpf`, and removes kube-proxy with its rules.
    pub fn replace_kube_proxy(&self) -> Result<()> {
        self.install(&json!({"services": {"mode": "ebpf"}}))?;
        for node in NODES {
            self.lab.service(node, "kube-proxy")?.stop()?;
            let iptables = self.family.pick("iptables", "ip6tables");
            self.lab.sh(node, &format!("{iptables} -w -t nat -F; {iptables} -w -t filter -F"))?;
        }
        Ok(())
    }

    /// Makes these the only policies, and waits until the nodes have them. Their namespace is `x`,
    /// unless a spec has the extra field `namespace`. One with domain names is an
    /// ApplicationNetworkPolicy. Their names begin with what this returns.
    pub fn set_policies(&self, specs: &[Value]) -> Result<String> {
        self.round.set(self.round.get() + 1);
        let round = format!("round{}", self.round.get());
        let object = |(number, spec): (usize, &Value)| {
            let mut spec = spec.clone();
            let namespace = spec.as_object_mut().and_then(|fields| fields.remove("namespace"));
            let metadata =
                json!({"namespace": namespace.unwrap_or("x".into()), "labels": {"round": round}});
            let has_names = spec.to_string().contains("domainNames");
            let kind = if has_names { APPLICATION_POLICY } else { NETWORK_POLICY };
            kind.object(
                &format!("x/{round}-{number}"),
                &json!({"metadata": metadata, "spec": spec}),
            )
        };
        if !specs.is_empty() {
            self.cluster.apply(&specs.iter().enumerate().map(object).collect::<Vec<_>>())?;
        }
        self.cluster.run(&format!(
            "delete {} --all-namespaces --wait=false --selector round!={round}",
            self.policy_kinds
        ))?;
        eventually("the nodes to have the policies", || {
            let mut rules = String::new();
            for node in NODES {
                rules += &self.lab.podlane(node, &["policies"])?.to_string();
            }
            ensure!(
                rules.matches("/round").count() == rules.matches(&format!("/{round}-")).count(),
                "{rules}"
            );
            ensure!(
                (0..specs.len()).all(|number| rules.contains(&format!("{round}-{number}"))),
                "{rules}"
            );
            Ok(())
        })?;
        Ok(round)
    }

    /// Starts a pod, and returns when it runs.
    pub fn start(&self, pod: &Value) -> Result<podlane_tests::Pod> {
        let name = pod["metadata"]["name"].as_str().unwrap_or_default();
        self.cluster.apply(std::slice::from_ref(pod))?;
        self.cluster
            .run(&format!("wait --namespace x pod/{name} --for=condition=Ready --timeout=120s"))?;
        self.lab.pod(name)
    }

    pub fn await_event(&self, words: &[&str]) -> Result<()> {
        eventually("an Event", || {
            let events =
                self.cluster.run("get events --all-namespaces --field-selector type=Warning")?;
            ensure!(
                events.lines().any(|event| words.iter().all(|word| event.contains(word))),
                "{events}"
            );
            Ok(())
        })
    }
}
