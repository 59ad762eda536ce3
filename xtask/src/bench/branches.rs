//! The row that compares a pod on a branch ENI with an ordinary one.

use std::path::Path as FilePath;

use anyhow::{Result, ensure};
use podlane_lab::{KubeProxy, Lab, Server, Spec, security_group_id};
use serde_json::json;

use super::probe::Path;
use super::report::Target::AboveBaseline;
use super::report::{ORDINARY, PODLANE, Report};
use super::traffic::{CPU, Contenders, ROUNDS, interleaved};

/// The branch has the nodes' group, for which the lab's fabric checks nothing.
pub fn measure(bin_dir: &FilePath, report: &mut Report) -> Result<()> {
    eprintln!("Starting a cluster with security groups for pods");
    let name = format!("bench-branches-{}", std::process::id());
    let spec = Spec::workers(2).pod_security_groups().no_agent().bin_dir(bin_dir);
    let _server = Server::start(&name, spec.kubernetes(KubeProxy::None))?;
    let lab = Lab::open(&name)?;
    lab.provision()?;
    let cluster = lab.cluster()?;
    cluster.prepare_for_plain_agents()?;
    cluster.start_plain_agent("node1", "podSecurityGroups: {enabled: true}")?;
    cluster.start_plain_agent("node2", "{}")?;
    let groups = json!({"groupIds": [security_group_id("nodes")]});
    cluster.apply(&[json!({
        "apiVersion": "vpcresources.k8s.aws/v1beta1", "kind": "SecurityGroupPolicy", "metadata": {"name": "all"},
        "spec": {"podSelector": {"matchLabels": {"name": "branch"}}, "securityGroups": groups},
    })])?;
    let (server, mut contenders) = (lab.add_pod("node2", "server")?, Contenders::new());
    for (contender, name) in [(PODLANE, "branch"), (ORDINARY, "ordinary")] {
        let spec = json!({"nodeName": "node1", "containers": [{"name": "main", "image": "none"}]});
        let metadata = json!({"name": name, "labels": {"name": name}});
        let pod = json!({"metadata": metadata, "spec": spec});
        let client = lab.add_pod("node1", cluster.api()?.create_pod("default", &pod)?)?.netns;
        contenders.push((
            contender,
            Path { client, server: server.netns.clone(), addresses: vec![server.ip] },
        ));
    }
    ensure!(lab.status()?.branches.len() == 1, "the pod has no branch");
    let samples = interleaved(2 * ROUNDS, &contenders, Path::round_trip)?;
    report.add("Round trip, across nodes, from a branch ENI", CPU, samples, &[AboveBaseline(5.0)]);
    Ok(())
}
