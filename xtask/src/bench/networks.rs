//! The rows that compare a network's pod with an ordinary one.

use std::path::Path as FilePath;
use std::time::Instant;

use anyhow::Result;
use podlane_lab::{Lab, PodSpec, Server, Spec, SubnetSpec, subnet_id};
use serde_json::json;

use super::probe::Path;
use super::report::{ORDINARY, PODLANE, Report, Target::AboveBaseline};
use super::traffic::{CPU, Contenders, ROUNDS, interleaved};

/// Each contender, with its namespace. The network has the nodes' group, for which the lab's fabric checks nothing.
const CONTENDERS: [(&str, &str); 2] = [(PODLANE, "pci"), (ORDINARY, "default")];

pub fn measure(bin_dir: &FilePath, report: &mut Report) -> Result<()> {
    eprintln!("Starting nodes with a network");
    let name = format!("bench-networks-{}", std::process::id());
    let network =
        json!({"name": "pci", "namespaces": {"names": ["pci"]}, "subnets": [subnet_id("pci")]});
    let pool = json!({"prefixDelegation": true, "reservedNetworks": ["pci"]});
    let settings = json!({"networks": [network], "pool": pool, "cooldownSeconds": 0}).to_string();
    let spec = Spec::workers(2).subnet(SubnetSpec::new("pci", "10.0.64.0/24")).settings(&settings);
    let _server = Server::start(&name, spec.bin_dir(bin_dir))?;
    let lab = Lab::open(&name)?;
    lab.provision()?;
    let pod = |namespace: &str, role: &str| PodSpec {
        namespace: namespace.into(),
        ..(&format!("{namespace}-{role}")).into()
    };

    let mut contenders = Contenders::new();
    for (contender, namespace) in CONTENDERS {
        let (client, server) = (
            lab.add_pod("node1", pod(namespace, "client"))?,
            lab.add_pod("node2", pod(namespace, "server"))?,
        );
        contenders.push((
            contender,
            Path { client: client.netns, server: server.netns, addresses: vec![server.ip] },
        ));
    }
    let samples = interleaved(8 * ROUNDS, &contenders, Path::round_trip)?;
    report.add("Round trip, across nodes, within a network", CPU, samples, &[AboveBaseline(3.0)]);

    let add = |namespace: &&str| {
        let sandbox = lab.add_sandbox("node1", pod(namespace, "new"))?;
        let start = Instant::now();
        lab.cni("ADD", &sandbox)?;
        let took = start.elapsed();
        lab.cni("DEL", &sandbox)?;
        lab.remove_sandbox(&sandbox).map(|()| took.as_secs_f64() * 1000.0)
    };
    let samples = interleaved(2 * ROUNDS, &CONTENDERS, add)?;
    report.add("ADD, on a warm network", "ms", samples, &[AboveBaseline(0.0)]);
    Ok(())
}
