//! The rows about rules with domain names.

use std::path::Path as FilePath;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use podlane_lab::{
    Api, Family, KubeProxy, Lab, NodeSpec, PEER, Pod, Resolver, Server, Spec, host_records,
    wait_for,
};
use serde_json::{Value, json};

use super::arena::PORT;
use super::probe::Path;
use super::report::{NO_NAMES, PODLANE, Report, Target::AboveBaseline};
use super::traffic::{CPU, ROUNDS, interleaved};

const HOST: &str = "www.app999.lab.test";
const RULES: u16 = 1000;

/// Every client may ask any resolver, and reach the host `peer`: `named` by its name, and the others by its
/// range. `beside` shares its node with `named`, and the baselines have a node on which no rule has a name.
pub fn measure(bin_dir: &FilePath, report: &mut Report) -> Result<()> {
    eprintln!("Starting a cluster for domain names");
    let name = format!("bench-names-{}", std::process::id());
    let spec = Spec::of(["names", "ranges"].map(NodeSpec::new)).no_agent().bin_dir(bin_dir);
    let values = json!({"applicationNetworkPolicy": {"enabled": true}});
    let _server = Server::start(&name, spec.kubernetes(KubeProxy::None.with_values(values)))?;
    let lab = Lab::open(&name)?;
    lab.provision()?;
    let cluster = lab.cluster()?;
    cluster.prepare_for_plain_agents()?;
    let api = cluster.api()?;
    add_policies(&api)?;
    for node in ["names", "ranges"] {
        cluster.start_plain_agent(node, "policy: {dnsServers: [10.0.0.0/8]}")?;
    }
    let start = |name: &str, node: &str, by: &str| {
        let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": "none"}]});
        let pod = json!({"metadata": {"name": name, "labels": {"by": by}}, "spec": spec});
        lab.add_pod(node, api.create_pod("default", &pod)?)
    };
    let (named, beside) = (start("named", "names", "name")?, start("beside", "names", "range")?);
    let resolvers = [start("near", "names", "none")?, start("far", "ranges", "none")?];
    lab.start_peer_resolver(&host_records(&format!("{HOST}."), 3600, PEER))?;

    let peer = lab.netns("peer")?;
    let to_peer = |client: &Pod| Path {
        client: client.netns.clone(),
        server: peer.clone(),
        addresses: vec![PEER],
    };
    let to_pod = |client: &Pod, server: &Pod| Path {
        client: client.netns.clone(),
        server: server.netns.clone(),
        addresses: vec![server.ip],
    };
    for (client, title, [lookup_limit, connection_limit]) in [
        (&named, "1,000 name rules", [10.0, 5.0]),
        (&beside, "no name rule, beside such a pod", [2.0; 2]),
    ] {
        // A baseline that has run before would find some of its flows still in the table.
        let apart = start(&format!("apart-{}", client.name), "ranges", "range")?;
        let outside = vec![(PODLANE, to_peer(client)), (NO_NAMES, to_peer(&apart))];
        let inside = vec![
            (PODLANE, to_pod(client, &resolvers[0])),
            (NO_NAMES, to_pod(&apart, &resolvers[1])),
        ];
        let by_coredns = interleaved(4 * ROUNDS, &outside, lookup_at_coredns)?;
        report.add(
            &format!("Look-up at CoreDNS, {title}"),
            "µs",
            by_coredns,
            &[AboveBaseline(lookup_limit)],
        );
        let bare = interleaved(4 * ROUNDS, &inside, |path| path.lookup(HOST, Family::V4.any()))?;
        report.add(
            &format!("Look-up's two packets, same node, {title}"),
            CPU,
            bare,
            &[AboveBaseline(lookup_limit)],
        );
        let connections = interleaved(4 * ROUNDS, &outside, Path::connection)?;
        report.add(
            &format!("Connection through SNAT, {title}"),
            CPU,
            connections,
            &[AboveBaseline(connection_limit)],
        );
    }
    Ok(())
}

fn add_policies(api: &Api) -> Result<()> {
    let policy = |by: &str, mut rules: Vec<Value>| {
        rules.push(json!({"ports": [{"protocol": "UDP", "port": 53}]}));
        let spec = json!({"podSelector": {"matchLabels": {"by": by}}, "policyTypes": ["Egress"], "egress": rules});
        let policy = json!({
            "apiVersion": "networking.k8s.aws/v1alpha1", "kind": "ApplicationNetworkPolicy",
            "metadata": {"name": by, "namespace": "default"}, "spec": spec,
        });
        wait_for("the kind to be served", Duration::from_mins(1), || api.create(&policy)).map(drop)
    };
    let rule = |peer: Value| json!({"to": [peer], "ports": [{"port": PORT}]});
    let by_name = |number| rule(json!({"domainNames": [format!("*.app{number}.lab.test")]}));
    policy("name", (0..RULES).map(by_name).collect())?;
    policy("range", vec![rule(json!({"ipBlock": {"cidr": "10.100.0.0/24"}}))])
}

/// In microseconds by the clock, since another process answers.
fn lookup_at_coredns(path: &Path) -> Result<f64> {
    const CALLS: u32 = 100;
    let (resolver, start) = (Resolver::open(&path.client, path.addresses[0])?, Instant::now());
    for _ in 0..CALLS {
        ensure!(resolver.look_up(HOST, Family::V4)? == [PEER], "CoreDNS has given another address");
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS))
}
