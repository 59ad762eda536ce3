//! network-config-analyzer as the judge. It never matches a pod by `ipBlock`, applies `Exists` and
//! `DoesNotExist` only within the policy's own namespace, and knows no ClusterNetworkPolicy. Its
//! clusters therefore have none of these. It knows only IPv4.

use std::process::Command;

use fastrand::Rng;
use podlane_tests::{Run, tools};
use serde_json::{Value, json};

use crate::policy::Guarded;
use crate::policy::random::{Maker, PORTS, PROTOCOLS, first_packet};
use crate::policy::specification::Connection;
use crate::policy::world::{Pod, World};

/// What the analyzer says of a cluster: a line for each pair of pods and set of connections.
fn analyze(world: &World) -> String {
    let namespaces = world.namespaces.iter().map(|(name, labels)| {
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    });
    let pods = world.pods.iter().map(|Pod { name, namespace, labels, ports, .. }| {
        let metadata = json!({"name": name, "namespace": namespace, "labels": labels});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [{"name": "main", "ports": ports}]}})
    });
    let policies = world.policies.iter().map(|policy| {
        let metadata = json!({"name": policy.name, "namespace": policy.namespace});
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": policy.spec})
    });
    let items: Vec<Value> = namespaces.chain(pods).chain(policies).collect();
    let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
    serde_json::to_writer(&file, &json!({"apiVersion": "v1", "kind": "List", "items": items}))
        .unwrap();
    let options = ["--connectivity", "--output_endpoints", "pods", "-o", "txt_no_fw_rules", "-r"];
    Command::new(tools::python("nca")).args(options).arg(file.path()).run().unwrap()
}

/// `set` is `All connections`, or such as `{protocols:TCP, UDP,dst_ports:80-90,95}`.
fn includes(set: &str, Connection { protocol, port, .. }: Connection) -> bool {
    let Some(fields) = set.strip_prefix("{protocols:").and_then(|rest| rest.strip_suffix('}'))
    else {
        assert_eq!(set, "All connections");
        return true;
    };
    let (protocols, ports) = fields.split_once(",dst_ports:").unwrap_or((fields, "1-65535"));
    let has_port = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        (first.parse().unwrap()..=last.parse().unwrap()).contains(&port)
    };
    protocols.contains(protocol) != protocols.starts_with("all but")
        && ports.split(',').any(has_port)
}

#[test]
fn the_analyzer_agrees_with_the_programs() {
    let mut verdicts = [0; 2];
    for seed in 0..16 {
        let mut world = Maker { random: Rng::with_seed(seed), is_for_analyzer: true }.world();
        for (name, labels) in &mut world.namespaces {
            labels["kubernetes.io/metadata.name"] = name.as_str().into();
        }
        let (report, pods) = (analyze(&world), &world.pods);
        // Both ends of these are on the node, so the node's verdict is the whole one.
        for (client, server) in [(&pods[0], &pods[1]), (&pods[1], &pods[0])] {
            let mut guarded = Guarded::new(&world);
            let pair = format!(
                "{}/{} => {}/{} : ",
                client.namespace, client.name, server.namespace, server.name
            );
            for (protocol, port) in
                PROTOCOLS.into_iter().flat_map(|protocol| PORTS.map(|port| (protocol, port)))
            {
                let connection =
                    Connection { client: client.address, server: server.address, protocol, port };
                let is_allowed = report
                    .lines()
                    .filter_map(|line| line.strip_prefix(&pair))
                    .any(|set| includes(set, connection));
                let found = guarded.lets_in(&first_packet(connection, 20_000));
                assert_eq!(found, is_allowed, "seed {seed}: {connection:?} in {world:?}\n{report}");
                verdicts[usize::from(is_allowed)] += 1;
            }
        }
    }
    assert!(verdicts.iter().all(|&count| count > 100), "the verdicts are one-sided: {verdicts:?}");
}
