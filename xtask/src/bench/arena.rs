//! The lab of the benchmark: a node or two for each contender, in one cluster.

use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use podlane_lab::{
    Cluster, Connection, Echo, KubeProxy, Lab, NodeSpec, Pod, Protocol, Run, Server, Spec,
    in_parallel, ipv4, wait_for,
};
use podlane_tests::Baseline;
use serde_json::{Value, json};

use super::api::time_patch;
use super::report::{IPTABLES, NFTABLES, ONE_SERVICE, PODLANE, VETH};

pub const PORT: u16 = 7000;
/// podlane with `services.mode: ebpf`.
pub const EBPF_NODE: &str = "ebpf";
/// A node whose agent is stopped while there is only one Service to measure.
const SINGLE_NODE: &str = "single";
/// podlane on an instance with room for 700 pods.
pub const LARGE_NODE: &str = "large";
/// A chain of rules is searched in order, so each contender is measured over many Services.
const SERVICES_EACH: u32 = 19;
const PATIENCE: Duration = Duration::from_mins(4);

/// A contender's pods.
pub struct Corner {
    pub name: &'static str,
    pub client: Pod,
    pub server: Pod,
    /// A server on a second node.
    pub far: Option<Pod>,
    /// The `ClusterIP`s that lead to `server`.
    pub services: Vec<IpAddr>,
}

pub struct Arena {
    pub lab: Lab,
    /// With default settings, beside kube-proxy in iptables mode.
    pub podlane: Corner,
    /// With `services.mode: kube-proxy`.
    pub proxied: Corner,
    pub ebpf: Corner,
    pub single: Corner,
    pub iptables: Corner,
    pub nftables: Corner,
    pub veth: Corner,
    _server: Server,
}

impl Arena {
    pub fn up(bin_dir: &Path) -> Result<Self> {
        eprintln!("Starting a cluster with a node or two for each contender");
        let pairs = [
            (PODLANE, KubeProxy::Iptables),
            (IPTABLES, KubeProxy::Iptables),
            (NFTABLES, KubeProxy::Nftables),
        ];
        let proxied: Vec<_> = pairs
            .iter()
            .flat_map(|(name, mode)| [1, 2].map(|n| (format!("{name}{n}"), *mode)))
            .collect();
        let nodes = proxied.iter().map(|(name, _)| NodeSpec::new(name));
        let spec =
            Spec::of(nodes).node(NodeSpec::new(EBPF_NODE)).node(NodeSpec::new(SINGLE_NODE)).node(
                NodeSpec::new(LARGE_NODE)
                    .instance_type("m5.24xlarge")
                    .kubelet_flag("--max-pods=737"),
            );
        let name = format!("bench-{}", std::process::id());
        let server =
            Server::start(&name, spec.no_agent().bin_dir(bin_dir).kubernetes(KubeProxy::None))?;
        let lab = Lab::open(&name)?;
        lab.provision()?;
        let cluster = lab.cluster()?;
        lab.cluster()?.prepare_for_plain_agents()?;
        proxied.iter().try_for_each(|(node, mode)| cluster.start_kube_proxy(node, *mode))?;
        let large = "{pool: {minimumIps: 730}, cooldownSeconds: 1, maxPods: 737}";
        for (node, settings) in [
            ("podlane1", "{}"),
            // One pod may hold eight ninths of the table, and a row needs 250,000 flows of one.
            ("podlane2", "{services: {mode: kube-proxy}, datapath: {maxFlows: 282000}}"),
            (EBPF_NODE, "services: {mode: ebpf}"),
            // With its agent stopped, it would otherwise lose the fast path.
            (SINGLE_NODE, "{services: {mode: ebpf}, datapath: {fastPath: true}}"),
            (LARGE_NODE, large),
        ] {
            lab.cluster()?.start_plain_agent(node, settings)?;
        }

        let ours = |node: &str, pod: &str| lab.add_pod(node, &format!("{node}-{pod}"));
        let theirs = |name| {
            let nodes = [1, 2].map(|number| format!("{name}{number}"));
            let (near, far) =
                (Baseline::install(&lab, &nodes[0])?, Baseline::install(&lab, &nodes[1])?);
            let pod = |node: &Baseline, role| node.add_pod(&format!("{name}-{role}"));
            anyhow::Ok(Corner::new(
                name,
                pod(&near, "client")?,
                pod(&near, "server")?,
                Some(pod(&far, "far")?),
            ))
        };
        let mut arena = Self {
            podlane: Corner::new(
                PODLANE,
                ours("podlane1", "client")?,
                ours("podlane1", "server")?,
                Some(ours("podlane2", "far")?),
            ),
            proxied: Corner::new(
                PODLANE,
                ours("podlane2", "client")?,
                ours("podlane2", "server")?,
                None,
            ),
            ebpf: Corner::new(
                PODLANE,
                ours(EBPF_NODE, "client")?,
                ours(EBPF_NODE, "server")?,
                None,
            ),
            single: Corner::new(
                ONE_SERVICE,
                ours(SINGLE_NODE, "client")?,
                ours(SINGLE_NODE, "server")?,
                None,
            ),
            iptables: theirs(IPTABLES)?,
            nftables: theirs(NFTABLES)?,
            veth: bare_veth(&lab)?,
            lab,
            _server: server,
        };
        arena.add_first_services(&cluster)?;
        Ok(arena)
    }

    /// With the API server's own and four more, these make a hundred.
    fn add_first_services(&mut self, cluster: &Cluster) -> Result<()> {
        let lone = 5 * SERVICES_EACH;
        create(cluster, lone..lone + 1, |number| {
            vec![service(number), slice(number, "a", &[self.single.server.ip])]
        })?;
        self.single.services = vec![cluster_ip(lone)];
        self.single.await_services(&self.single.services)?;
        self.lab.agent(SINGLE_NODE)?.kill()?;

        let mut corners = [
            &mut self.podlane,
            &mut self.proxied,
            &mut self.ebpf,
            &mut self.iptables,
            &mut self.nftables,
        ];
        for (index, corner) in (0..).zip(&mut corners) {
            let numbers = index * SERVICES_EACH..(index + 1) * SERVICES_EACH;
            corner.services = numbers.clone().map(cluster_ip).collect();
            create(cluster, numbers, |number| {
                vec![service(number), slice(number, "a", &[corner.server.ip])]
            })?;
        }
        create(cluster, lone + 1..99, |number| {
            vec![service(number), slice(number, "a", &elsewhere(number)[..1])]
        })?;
        corners.iter().try_for_each(|corner| corner.await_services(&corner.services))
    }

    /// Grows the cluster to 5,000 Services with an endpoint each, which kube-proxy follows only on
    /// the first node of `iptables`.
    pub fn add_services(&self) -> Result<()> {
        eprintln!("Adding Services until there are 5,000");
        let cluster = self.lab.cluster()?;
        for node in self.lab.spec()?.nodes {
            self.lab.service(&node.name, "kube-proxy")?.kill()?;
            if node.name != EBPF_NODE {
                self.lab.agent(&node.name)?.kill()?;
            }
        }
        create(&cluster, 99..4997, |number| {
            vec![service(number), slice(number, "a", &elsewhere(number)[..1])]
        })?;
        let last = [(4997, &self.ebpf), (4998, &self.iptables)];
        for (number, corner) in last {
            create(&cluster, number..number + 1, |number| {
                vec![service(number), slice(number, "a", &[corner.server.ip])]
            })?;
        }
        cluster.start_kube_proxy("iptables1", KubeProxy::Iptables)?;
        last.iter()
            .try_for_each(|(number, corner)| corner.await_services(&[cluster_ip(*number)]))?;
        self.lab.service("iptables1", "kube-proxy")?.kill()
    }

    /// Brings the endpoints to more than 50,000.
    pub fn add_endpoints(&self) -> Result<()> {
        eprintln!("Adding endpoints until there are 50,000");
        let cluster = self.lab.cluster()?;
        create(&cluster, 99..4997, |number| {
            vec![slice(number, "b", &elsewhere(number)[1..if number < 1100 { 11 } else { 10 }])]
        })?;
        create(&cluster, 4999..5000, |number| {
            vec![service(number), slice(number, "a", &[self.ebpf.server.ip])]
        })?;
        self.ebpf.await_services(&[cluster_ip(4999)])
    }

    /// The same as [`Self::endpoint_changes`], while a Service of 10,000 endpoints keeps changing.
    pub fn endpoint_changes_beside_a_huge_service(&self) -> Result<Vec<f64>> {
        let cluster = self.lab.cluster()?;
        let addresses: Vec<_> = (5000..5910).flat_map(elsewhere).take(10_000).collect();
        create(&cluster, 5000..5001, |number| {
            let slices = (0..).zip(addresses.chunks(100));
            let slices = slices.map(|(index, chunk)| slice(number, &format!("{index}"), chunk));
            slices.chain([service(number)]).collect()
        })?;
        std::thread::scope(|scope| {
            let measuring = scope.spawn(|| self.endpoint_changes());
            for last in (1..=254).cycle().take_while(|_| !measuring.is_finished()) {
                let patch = json!([{"op": "replace", "path": "/endpoints/0/addresses/0", "value": format!("10.9.0.{last}")}]);
                cluster.run(&format!("patch endpointslice s5000-0 --type=json --patch={patch}"))?;
            }
            measuring.join().expect("measuring does not panic")
        })
    }

    /// Milliseconds from the request that changes an endpoint until new connections reach it.
    pub fn endpoint_changes(&self) -> Result<Vec<f64>> {
        let ports = [PORT + 1, PORT];
        let _servers = ports.map(|port| {
            Echo::named(&port.to_string(), &self.ebpf.server.netns, (self.ebpf.server.ip, port))
        });
        let api = self.lab.cluster()?.api()?;
        let change = |port: &u16| {
            let path = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/s4999-a";
            time_patch(&api, path, &json!({"ports": [{"name": "", "port": port}]}), || {
                let reply = Connection::once(
                    &self.ebpf.client.netns,
                    Protocol::Tcp,
                    (cluster_ip(4999), PORT),
                )?;
                Ok(reply.server == port.to_string())
            })
        };
        ports.iter().cycle().take(20).map(change).collect()
    }
}

impl Corner {
    fn new(name: &'static str, client: Pod, server: Pod, far: Option<Pod>) -> Self {
        Self { name, client, server, far, services: vec![] }
    }

    fn await_services(&self, addresses: &[IpAddr]) -> Result<()> {
        let _server = Echo::start(&self.server.netns, PORT)?;
        let reach = |&address| {
            let connect =
                || Ok(TcpStream::connect_timeout(&(address, PORT).into(), Duration::from_secs(1))?);
            self.client.netns.enter(connect)?;
            Connection::once(&self.client.netns, Protocol::Tcp, (address, PORT)).map(drop)
        };
        wait_for(&format!("the Services on {}", self.client.node), PATIENCE, || {
            addresses.iter().try_for_each(reach)
        })
    }
}

fn bare_veth(lab: &Lab) -> Result<Corner> {
    let end = |name, last| {
        anyhow::Ok(Pod { ip: ipv4(192, 168, 0, last), ..lab.add_sandbox("iptables2", name)? })
    };
    let (client, server) = (end("veth-client", 1)?, end("veth-server", 2)?);
    lab.sh(
        "iptables2",
        "ip -n veth-client link add eth0 mtu 9001 type veth peer eth0 mtu 9001 netns veth-server",
    )?;
    for pod in [&client, &server] {
        lab.sh(&pod.name, &format!("ip link set eth0 up; ip address add {}/24 dev eth0", pod.ip))?;
    }
    Ok(Corner::new(VETH, client, server, None))
}

fn cluster_ip(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(172, 20, 1, 0).to_bits() + number).into()
}

/// Addresses for a Service's endpoints, to which nothing is sent.
fn elsewhere(number: u32) -> Vec<IpAddr> {
    (0..11)
        .map(|index| {
            Ipv4Addr::from_bits(Ipv4Addr::new(10, 1, 0, 1).to_bits() + number * 11 + index).into()
        })
        .collect()
}

fn service(number: u32) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": format!("s{number}")},
        "spec": {"clusterIP": cluster_ip(number), "ports": [{"port": PORT}]},
    })
}

fn slice(number: u32, suffix: &str, addresses: &[IpAddr]) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": format!("s{number}-{suffix}"), "labels": {"kubernetes.io/service-name": format!("s{number}")}},
        "ports": [{"name": "", "port": PORT}],
        "endpoints": addresses.iter().map(|address| json!({"addresses": [address]})).collect::<Vec<_>>(),
    })
}

fn create(
    cluster: &Cluster,
    numbers: Range<u32>,
    objects: impl Fn(u32) -> Vec<Value>,
) -> Result<()> {
    let objects: Vec<_> = numbers.flat_map(objects).collect();
    let post = |items: &[Value]| {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
        let created = cluster
            .client("kubectl")?
            .args(["create", "--validate=false", "--filename=-"])
            .feed(&list)?;
        ensure!(created.lines().count() == items.len(), "kubectl said: {created}");
        Ok(())
    };
    in_parallel(objects.chunks(objects.len().div_ceil(4).max(50)), post).into_iter().collect()
}
