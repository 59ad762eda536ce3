//! The agent against moto, an EC2 that other people wrote.

use std::collections::BTreeSet;

use podlane_tests::*;
use serde_json::Value;

use crate::support::*;

fn pool_of(addresses: usize) -> String {
    let profile = format!(
        "{{name: tagged, match: {{ec2Tags: {{team: R&D}}}}, pool: {{warmIps: {addresses}}}}}"
    );
    with_short_cooldown(&format!("clusterName: prod\nprofiles: [{profile}]"))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Waits until moto has so many ENIs and secondary addresses, and the agent knows exactly those.
fn agree_on(lab: &TestLab, enis: usize, addresses: usize) -> Result<Value> {
    eventually("moto and the agent to agree", || {
        let listed: Value = serde_json::from_str(&lab.agent("node1")?.get(5001, "/enis")?.1)?;
        let theirs: BTreeSet<_> = (items(&listed)
            .flat_map(|eni| items(&eni["PrivateIpAddresses"])))
        .filter(|entry| entry["Primary"] == false)
        .map(|entry| entry["PrivateIpAddress"].to_string())
        .collect();
        let pool = &lab.podlane("node1", &["status"])?["pool"];
        let ours = items(&pool["enis"]).flat_map(|eni| items(&eni["addresses"]));
        ensure!((items(&listed).count(), theirs.len()) == (enis, addresses), "moto has {listed}");
        ensure!(ours.map(Value::to_string).collect::<BTreeSet<_>>() == theirs, "it has {pool}");
        ensure!(items(&listed).all(|eni| eni["Attachment"].is_object()), "moto has {listed}");
        Ok(listed)
    })
}

#[test]
fn the_agent_grows_and_shrinks_its_pool_in_moto() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let script = tools::repository().join("tests/tests/address_pool/moto_account.py");
    let mut launcher = lab.service("node1", "moto")?.launcher(tools::python("python"))?;
    launcher.arg(script).env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false").run()?;
    let agent = lab.agent("node1")?;
    eventually("moto to start", || agent.get(5001, "/enis"))?;

    agent.set_env([
        ("AWS_ENDPOINT_URL_EC2", "http://127.0.0.1:5000"),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:5001"),
        ("AWS_ACCESS_KEY_ID", "a"),
        ("AWS_SECRET_ACCESS_KEY", "b"),
    ])?;
    agent.set_settings(&pool_of(5))?;
    agent.spawn()?;
    let listed = agree_on(&lab, 2, 5)?;
    assert_says(&listed.to_string(), &["aws-K8S-i-", "cluster.k8s.amazonaws.com/name"]);

    // With no ledger, all that the agent knows comes from moto's descriptions.
    agent.stop()?;
    lab.sh("node1", "rm /var/run/podlane/ledger.json")?;
    agent.spawn()?;
    agree_on(&lab, 2, 5)?;
    agent.set_settings(&pool_of(1))?;
    agree_on(&lab, 1, 1)?;
    assert!(lab.calls()?.is_empty(), "the agent called the lab's EC2");
    Ok(())
}
