//! Two networks and the default on each node of a dual-stack cluster that has no resource controller. `pci` selects its
//! namespace by name and `web` by a label. The agents are plain processes, and the test makes the sandboxes.

use std::net::IpAddr;

use podlane_tests::*;
use serde_json::{Value, json};

use crate::{eni_of, network, with_subnets};

/// The group of `pci` admits the group of `web` to the first, and `peer` to the second.
const FOR_WEB: u16 = 7;
const FOR_PEER: u16 = 8;
const CLUSTER_IP: IpAddr = ipv4(172, 20, 1, 1);
const POD_IDENTITY: IpAddr = ipv4(169, 254, 170, 23);
/// What a host port and a `NodePort` add to the pod's port.
const HOST_PORTS: u16 = 9000;
const NODE_PORTS: u16 = 30_000;

struct Site {
    lab: TestLab,
    cluster: Cluster,
}

fn settings(more: &Value) -> String {
    let (mut pci, mut web) = (network("pci"), network("web"));
    pci["securityGroups"] = json!([security_group_id("pci")]);
    web["securityGroups"] = json!([security_group_id("web")]);
    web["namespaces"] = json!({"labels": {"tier": "web"}});
    web["subnets"] = json!({"tags": {"for": "web"}});
    let mut all = json!({"ipFamily": "dual", "cooldownSeconds": 1, "policy": {"mode": "off"}, "networks": [pci, web]});
    merge(&mut all, more);
    all.to_string()
}

impl Site {
    fn up() -> Result<Self> {
        // Nitro encrypts the traffic of only the first type.
        let nodes = [
            NodeSpec::new("node1").instance_type("m8i.large"),
            NodeSpec::new("node2").instance_type("m5.large"),
        ];
        let spec = with_subnets(Spec::of(nodes), &["pci", "web"]);
        let lab =
            TestLab::up(spec.ip_family(Families::Dual).no_agent().kubernetes(KubeProxy::Iptables))?;
        let cluster = lab.cluster()?;
        cluster.prepare_for_plain_agents()?;
        for (name, rules) in [
            ("web", vec![format!("10.0.0.0/16:{FOR_WEB}"), format!("2001:db8::/56:{FOR_WEB}")]),
            (
                "pci",
                vec![
                    format!("web:{FOR_WEB}"),
                    format!("10.100.0.0/24:{FOR_PEER}"),
                    format!("2001:db8:ffff::10.100.0.0/120:{FOR_PEER}"),
                ],
            ),
        ] {
            let allow = rules.iter().map(|rule| rule.parse()).collect::<Result<_>>()?;
            lab.fault(Fault::AddGroup { name: name.into(), allow })?;
            cluster.api()?.create_namespace(name, &json!({"tier": name}))?;
        }
        for node in ["node1", "node2"] {
            cluster.start_plain_agent(node, &settings(&json!({})))?;
        }
        Ok(Self { lab, cluster })
    }

    fn bind(&self, namespace: &str, name: &str, node: &str) -> Result<PodSpec> {
        let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": BUSYBOX}]});
        self.cluster
            .api()?
            .create_pod(namespace, &json!({"metadata": {"name": name}, "spec": spec}))
    }

    fn start(&self, namespace: &str, name: &str, node: &str) -> Result<Pod> {
        self.lab.add_pod(node, self.bind(namespace, name, node)?)
    }

    fn restart_with(&self, more: &Value) -> Result<()> {
        let agent = self.lab.agent("node1")?;
        agent.stop()?;
        agent.set_settings(&settings(more))?;
        agent.start()
    }

    fn enis_of(&self, node: &str, network: &str) -> Result<usize> {
        Ok(self
            .lab
            .node(node)?
            .enis
            .iter()
            .filter(|eni| eni.subnet_id == subnet_id(network))
            .count())
    }

    fn nat_address(&self, subnet: &str) -> Result<IpAddr> {
        self.lab
            .status()?
            .subnets
            .iter()
            .find(|it| it.name == subnet)
            .and_then(|it| it.nat_address)
            .context("it has no NAT gateway")
    }
}

#[test]
fn two_networks_and_the_default_share_a_node() -> Result<()> {
    let all = checks![
        an_eni_is_made_once_a_pod_is_bound,
        the_outside_sees_one_address_from_each_pods_first_packet,
        the_groups_apply_on_every_path,
        the_commands_show_the_networks,
        a_changed_label_applies_to_the_next_pod_and_doctor_names_the_earlier,
        required_encryption_taints_only_the_node_that_lacks_it,
        without_the_api_server_no_label_chooses_a_network,
    ];
    run_checks(&Site::up()?, "networks", all)
}

fn an_eni_is_made_once_a_pod_is_bound(site: &Site) -> Result<()> {
    ensure!(
        site.enis_of("node1", "pci")? + site.enis_of("node1", "web")? == 0,
        "a node without such pods has their ENIs"
    );
    let spec = site.bind("pci", "db", "node1")?;
    eventually("the ENI to come before the ADD", || {
        ensure!(site.enis_of("node1", "pci")? == 1, "there is none");
        Ok(())
    })?;
    let spec = [FOR_WEB, FOR_PEER]
        .into_iter()
        .fold(spec, |spec, port| spec.host_port("tcp", HOST_PORTS + port, port));
    let eni = eni_of(&site.lab, &site.lab.add_pod("node1", spec)?)?;
    ensure!(
        (&eni.subnet_id, &eni.security_groups)
            == (&subnet_id("pci"), &vec![security_group_id("pci")]),
        "{eni:?}"
    );
    Ok(())
}

fn the_outside_sees_one_address_from_each_pods_first_packet(site: &Site) -> Result<()> {
    let _echo = Echo::start(&site.lab.netns("internet")?, 7)?;
    for (number, node) in [(1, "node1"), (2, "node2")] {
        for namespace in ["pci", "web", "default"] {
            let expected = if namespace == "default" {
                site.lab.ip(node)?
            } else {
                site.nat_address(namespace)?
            };
            let pod = site.start(namespace, &format!("{namespace}{number}"), node)?;
            for protocol in [Protocol::Udp, Protocol::Tcp] {
                let seen = Connection::once(&pod.netns, protocol, (INTERNET, 7))?.source;
                ensure!(seen.ip() == expected, "{} was seen as {seen}", pod.name);
            }
        }
    }
    Ok(())
}

fn publish(site: &Site, db: &Pod) -> Result<()> {
    let ports = [FOR_WEB, FOR_PEER].map(|port| json!({"name": format!("p{port}"), "port": port}));
    let published = [FOR_WEB, FOR_PEER].map(
        |port| json!({"name": format!("p{port}"), "port": port, "nodePort": NODE_PORTS + port}),
    );
    let ips = Family::BOTH.map(|family| family.twin(CLUSTER_IP));
    let spec = json!({"type": "NodePort", "ipFamilyPolicy": "RequireDualStack", "clusterIP": ips[0], "clusterIPs": ips, "ports": published});
    let mut objects = vec![
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "pci", "name": "db"}, "spec": spec}),
    ];
    objects.extend(Family::BOTH.map(|family| json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family.name(),
        "metadata": {"namespace": "pci", "name": family.name().to_lowercase(), "labels": {"kubernetes.io/service-name": "db"}},
        "ports": ports, "endpoints": [{"addresses": [db.ip_in(family)], "nodeName": "node1"}],
    })));
    site.cluster.apply(&objects)
}

/// Whether `db` must accept a client. Its node, whose probes must pass, and the pods on its own ENI are not filtered.
/// What the node passes on for a client elsewhere has the node's address, which the groups do not admit.
fn admits(client: &str, way: &str, port: u16) -> bool {
    match client {
        "node1" | "db" | "pci1" => true,
        "web1" => port == FOR_WEB,
        "web2" => port == FOR_WEB && ["address", "ClusterIP"].contains(&way),
        "peer" => port == FOR_PEER && way == "address",
        _ => false,
    }
}

fn the_groups_apply_on_every_path(site: &Site) -> Result<()> {
    let (lab, db) = (&site.lab, site.lab.pod("db")?);
    publish(site, &db)?;
    let mut cases = Vec::new();
    for (family, port) in Family::BOTH.into_iter().flat_map(|it| [(it, FOR_WEB), (it, FOR_PEER)]) {
        let node = lab.ip_in(family, "node1")?;
        for (way, to) in [
            ("address", (db.ip_in(family), port)),
            ("ClusterIP", (family.twin(CLUSTER_IP), port)),
            ("NodePort", (node, NODE_PORTS + port)),
            ("host port", (node, HOST_PORTS + port)),
        ] {
            for client in [
                "db", "pci1", "pci2", "web1", "web2", "default1", "default2", "node1", "node2",
                "peer",
            ] {
                cases.extend(((client, way) != ("peer", "ClusterIP")).then_some((
                    client,
                    lab.netns(client)?,
                    way,
                    to,
                    admits(client, way, port),
                )));
            }
        }
    }
    lab.sh(
        "node1",
        &format!("ip address add {NODE_LOCAL_DNS} dev lo && ip address add {POD_IDENTITY} dev lo"),
    )?;
    let servers = [("db", FOR_WEB), ("db", FOR_PEER), ("default1", 53), ("internet", 53)];
    let _echoes = servers
        .into_iter()
        .map(|(host, port)| Echo::start(&lab.netns(host)?, port))
        .collect::<Result<Vec<_>>>()?;
    let on_node = [NODE_LOCAL_DNS, POD_IDENTITY, lab.ip("node1")?];
    let _bound = on_node
        .iter()
        .map(|&it| Echo::named("node1", &lab.netns("node1")?, (it, 53)))
        .collect::<Result<Vec<_>>>()?;
    let mut wrong = Vec::new();
    for more in
        [json!({"services": {"mode": "ebpf"}}), json!({"datapath": {"fastPath": false}}), json!({})]
    {
        site.restart_with(&more)?;
        eventually("the Service to work", || {
            transfer(&lab.netns("pci1")?, (Family::V6.twin(CLUSTER_IP), FOR_WEB), 1)
        })?;
        let found = in_parallel(&cases, |(client, netns, way, to, is_admitted)| {
            let works = if *is_admitted {
                transfer(netns, *to, 50_000).is_ok()
            } else {
                connects(netns, *to).unwrap_or(true)
            };
            (works != *is_admitted).then(|| format!("{more}: {client} by {way} to {to:?}: {works}"))
        });
        wrong.extend(found.into_iter().flatten());
        let neighbour = lab.pod("default1")?;
        for server in on_node.into_iter().chain([INTERNET]).chain(neighbour.ips) {
            let expected = if server == INTERNET {
                site.nat_address("pci")?
            } else {
                db.ip_in(if server.is_ipv4() { Family::V4 } else { Family::V6 })
            };
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                let seen = Connection::once(&db.netns, protocol, (server, 53))
                    .map(|it| it.source.ip())
                    .map_err(|it| it.to_string());
                wrong.extend(
                    (seen.as_ref().ok() != Some(&expected))
                        .then(|| format!("{more}: db to {server} by {protocol:?}: {seen:?}")),
                );
            }
        }
    }
    ensure!(wrong.is_empty(), "{wrong:#?}");
    let seen = Connection::once(
        &lab.netns("web2")?,
        Protocol::Tcp,
        (lab.ip("node2")?, NODE_PORTS + FOR_WEB),
    )?
    .source;
    ensure!(seen.ip() == lab.ip("web2")?, "by its own node's NodePort, web2 was seen as {seen}");
    let (before, far) = (forwarded(&lab.netns("node1")?)?, lab.netns("web2")?);
    transfer(&far, (db.ip, FOR_WEB), 2_000_000)?;
    ensure!(forwarded(&lab.netns("node1")?)? == before, "it does not take the fast path");
    Ok(())
}

fn the_commands_show_the_networks(site: &Site) -> Result<()> {
    let (lab, nat) = (&site.lab, site.nat_address("pci")?.to_string());
    lab.await_output("status", &["pci: 2 used", "web: 1 used"])?;
    lab.await_output("pods", &["(network pci)"])?;
    lab.await_output("enis", &["network web"])?;
    lab.await_output(
        "doctor",
        &[
            "every pod is on its network",
            &nat,
            "IPv6 of the network pci leaves",
            "after 350 s",
            "and EC2 agree",
        ],
    )?;
    let predict = |to: IpAddr| {
        let packet =
            json!({"source": lab.ip("db")?, "destination": format!("{to}:7"), "protocol": "tcp"});
        lab.sh(
            "node1",
            &format!(
                "echo '{}' | podlane answer",
                json!({"command": "predict", "trials": [packet]})
            ),
        )
    };
    let outside = predict(INTERNET)?;
    ensure!(
        outside.contains(&format!("the outside sees {nat}"))
            && outside.contains(r#""encrypts":true"#),
        "{outside}"
    );
    lab.fault(Fault::Deny(Calls::to("DescribeRouteTables")))?;
    let unknown = predict(INTERNET);
    lab.fault(Fault::Clear)?;
    ensure!(unknown?.contains(r#""end":"unknown""#), "without the routes, it has a verdict");
    let (_, metrics) = lab.agent("node1")?.get(9712, "/metrics")?;
    ensure!(metrics.contains(r#"podlane_network_pods{network="pci"} 2"#), "{metrics}");
    let beside = predict(lab.ip("web1")?)?;
    ensure!(
        beside.contains(&format!(r#""hairpin_enis":["{}""#, eni_of(lab, &lab.pod("db")?)?.id)),
        "{beside}"
    );
    Ok(())
}

fn a_changed_label_applies_to_the_next_pod_and_doctor_names_the_earlier(site: &Site) -> Result<()> {
    site.cluster.run("label namespace default tier=web")?;
    let eni = eni_of(&site.lab, &site.start("default", "later", "node1")?)?;
    ensure!(eni.subnet_id == subnet_id("web"), "{eni:?}");
    site.lab.await_output("doctor", &["so replace them: default/default1."])
}

fn required_encryption_taints_only_the_node_that_lacks_it(site: &Site) -> Result<()> {
    let is_tainted = |node| {
        anyhow::Ok(
            site.cluster.get(&format!("node {node}"))?["spec"]["taints"]
                .to_string()
                .contains("podlane-has-no-address"),
        )
    };
    ensure!(!is_tainted("node2")?, "it is tainted already");
    for node in ["node1", "node2"] {
        site.lab.agent(node)?.set_settings(&settings(&json!({"encryption": "required"})))?;
    }
    eventually("the taint", || {
        ensure!(is_tainted("node2")? && !is_tainted("node1")?);
        Ok(())
    })
}

fn without_the_api_server_no_label_chooses_a_network(site: &Site) -> Result<()> {
    let (by_name, by_label) =
        (site.bind("pci", "named", "node1")?, site.bind("web", "labelled", "node1")?);
    site.lab.service("aws", "kube-apiserver")?.kill()?;
    ensure!(eni_of(&site.lab, &site.lab.add_pod("node1", by_name)?)?.subnet_id == subnet_id("pci"));
    let refusal = site.lab.add_pod("node1", by_label).err().context("the pod has started")?;
    ensure!(format!("{refusal:#}").contains("labels of the namespace web"), "{refusal:#}");
    site.lab.await_output("doctor", &["not known whether each pod is on its network"])?;
    site.restart_with(&json!({}))?;
    ensure!(site.lab.podlane("node1", &["pods"])?.to_string().contains(r#""placement":"unknown""#));
    Ok(())
}
