//! An agent that lands on a node which another CNI serves.

use std::fs;

use podlane_tests::*;
use serde_json::json;

#[test]
fn a_node_of_another_cni_is_left_alone_until_it_is_labelled() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent().kubernetes(KubeProxy::None))?;
    let (cluster, agent) = (lab.cluster()?, lab.agent("node1")?);
    cluster.prepare_for_plain_agents()?;
    let folder = lab.path("node1", "/etc/cni/net.d")?;
    let calico = json!({"cniVersion": "0.3.1", "name": "k8s", "plugins": [{"type": "calico"}]});
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("10-calico.conflist"), calico.to_string())?;

    cluster.spawn_plain_agent("node1", "")?;
    eventually("the agent to say why it waits", || {
        let state = lab.podlane("node1", &["status"])?.to_string();
        ensure!(state.contains("OtherCniActive") && state.contains("10-calico.conflist"), state);
        Ok(())
    })?;
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    assert!(!lab.path("node1", "/var/run/podlane/ledger.json")?.exists());

    cluster.run("label node node1 podlane.io/cni=podlane")?;
    agent.wait_until_ready()
}
