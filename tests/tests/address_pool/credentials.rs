//! How the agent reaches AWS and proves who it is, with the real SDK.

use std::collections::BTreeMap;
use std::fs;

use podlane_tests::identity::{IRSA_KEY, POD_IDENTITY_KEY, TOKEN};
use podlane_tests::*;

use crate::support::*;

type Variables = BTreeMap<&'static str, String>;

/// A new node under the scoped policy, and the variables that lead through the proxy.
fn behind_a_proxy() -> Result<(TestLab, Variables)> {
    let spec = Spec::workers(1).instance_type("t3.small").iam(Iam::Scoped).no_agent();
    let lab = TestLab::up(spec.settings(&format!("clusterName: {CLUSTER_NAME}")))?;
    let variables = lab.start_proxy()?;
    Ok((lab, variables))
}

fn token_file(lab: &TestLab, token: &str) -> Result<String> {
    let file = lab.folder().join("token");
    fs::write(&file, token)?;
    Ok(file.display().to_string())
}

fn restart_with(lab: &TestLab, variables: &Variables) -> Result<()> {
    let agent = lab.agent("node1")?;
    agent.stop()?;
    agent.set_env(variables.iter().map(|(&name, value)| (name, value.as_str())))?;
    agent.spawn()
}

fn is_unready_because(lab: &TestLab, words: &[&str]) -> Result<()> {
    eventually(words[0], || {
        let (_, reason) = lab.agent("node1")?.get(9712, "/readyz")?;
        ensure!(words.iter().all(|word| reason.contains(word)), reason);
        Ok(())
    })
}

fn serves_pods_as(lab: &TestLab, access_key: &str) -> Result<()> {
    lab.agent("node1")?.wait_until_ready()?;
    lab.pods_on_two_enis("node1")?;
    all_pods_work(lab)?;
    for call in lab.calls()? {
        assert_eq!(
            (call.access_key.as_str(), call.node),
            (access_key, None),
            "{} came directly",
            call.action
        );
    }
    let proxied = lab.service("aws", "proxy")?.log();
    assert!(proxied.contains("CONNECT"), "{proxied}");
    assert!(!proxied.contains("/latest/") && !proxied.contains("/v1/credentials"), "{proxied}");
    Ok(())
}

#[test]
fn a_new_node_starts_pods_with_irsa_under_the_scoped_policy_behind_a_proxy() -> Result<()> {
    let (lab, mut variables) = behind_a_proxy()?;
    variables.insert("AWS_ROLE_ARN", "arn:aws:iam::111122223333:role/podlane".into());
    variables.insert("AWS_WEB_IDENTITY_TOKEN_FILE", token_file(&lab, "of another cluster")?);
    restart_with(&lab, &variables)?;
    is_unready_because(&lab, &["no valid AWS credentials", "InvalidIdentityToken"])?;

    let token = token_file(&lab, TOKEN)?;
    for (name, value, words) in [
        ("AWS_CA_BUNDLE", "", &["UnknownIssuer"][..]),
        ("AWS_CA_BUNDLE", &token, &["cannot use AWS_CA_BUNDLE", "BEGIN CERTIFICATE"]),
        ("NO_PROXY", "example.com, 198.51.100.0/24", &["no valid AWS credentials"]),
    ] {
        let mut changed = variables.clone();
        changed.insert(name, value.into());
        restart_with(&lab, &changed)?;
        is_unready_because(&lab, words)?;
    }
    restart_with(&lab, &variables)?;
    serves_pods_as(&lab, IRSA_KEY)?;
    for eni in lab.node("node1")?.enis {
        assert_eq!(eni.tags["eks:eni:owner"], "amazon-vpc-cni");
    }
    Ok(())
}

#[test]
fn pod_identity_is_asked_directly_although_there_is_a_proxy() -> Result<()> {
    let (lab, mut variables) = behind_a_proxy()?;
    variables.insert("AWS_CONTAINER_CREDENTIALS_FULL_URI", lab.serve_pod_identity("node1")?);
    variables.insert("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", token_file(&lab, TOKEN)?);
    restart_with(&lab, &variables)?;
    serves_pods_as(&lab, POD_IDENTITY_KEY)
}

#[test]
fn doctor_takes_no_unknown_error_for_permission() -> Result<()> {
    let lab = one_node("t3.small", "")?;
    for (code, words) in [
        ("Blocked", "cannot call ec2:DescribeNetworkInterfaces"),
        ("RequestExpired", "no valid credentials"),
    ] {
        lab.fault(Fault::Error { calls: Calls::all(), code: code.into() })?;
        assert_says(&lab.sh("node1", "podlane doctor || true")?, &[words, code]);
        lab.fault(Fault::Clear)?;
    }
    Ok(())
}
