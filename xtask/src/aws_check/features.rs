//! The checks of the features that a cluster may have turned off.

use anyhow::{Context, Result, ensure};
use podlane_lab::{Run, wait_for};
use serde_json::{Value, json};

use super::checks::{Check, a_pod_on_a_secondary_eni, fetch, fetch_from_pod};
use super::site::{PATIENCE, PORT, Site};

/// Whether a feature is on, by an agent's status.
type IsOn = fn(&Value) -> bool;

pub const ALL: [(&str, IsOn, Check); 4] = [
    ("IPv6 between nodes", |status| status["pool"]["ipv6"].is_object(), ipv6),
    (
        "A pod with security groups of its own",
        |status| status["pod_security_groups"].is_string(),
        branch,
    ),
    ("Network policy denies and allows", is_enforcing, policy),
    ("A pod on a secondary ENI", |status| status["ip_family"] != "ipv6", a_pod_on_a_secondary_eni),
];

fn is_enforcing(status: &Value) -> bool {
    ["enforce", "strict"].iter().any(|mode| status["policy"]["mode"] == *mode)
}

fn ipv6(site: &Site) -> Result<()> {
    for (client, server) in [("client", "far"), ("far", "client")] {
        let pod = site.get(&format!("pod {server}"))?;
        let listed = pod["status"]["podIPs"].as_array().into_iter().flatten();
        let address = listed.filter_map(|it| it["ip"].as_str()).find(|it| it.contains(':'));
        fetch(site, client, address.context("the pod has no IPv6 address")?, &PORT.to_string())?;
    }
    Ok(())
}

fn branch(site: &Site) -> Result<()> {
    let group = site.security_group.as_ref();
    let group =
        group.context("pass --security-group, with a group that admits the VPC on port 8080")?;
    let spec = json!({"podSelector": {"matchLabels": {"name": "branch"}}, "securityGroups": {"groupIds": [group]}});
    site.apply(&[json!({
        "apiVersion": "vpcresources.k8s.aws/v1beta1", "kind": "SecurityGroupPolicy",
        "metadata": {"name": "branch"}, "spec": spec,
    })])?;
    // The webhook learns of the policy a moment later.
    let pod = site.pod("branch", &site.nodes[0]);
    wait_for("the webhook to know the policy", PATIENCE, || {
        let admitted = site
            .kubectl("create --dry-run=server --output json --filename -")?
            .feed(&pod.to_string())?;
        ensure!(admitted.contains("vpc.amazonaws.com/pod-eni"), "a new pod requests no branch");
        Ok(())
    })?;
    site.apply(&[pod])?;
    let tried = site.await_pods().and_then(|()| {
        [("branch", "far"), ("far", "branch"), ("client", "branch")]
            .into_iter()
            .try_for_each(|(client, server)| fetch_from_pod(site, client, server))
    });
    tried.and(site.kubectl("delete pod branch")?.run().map(drop))
}

fn policy(site: &Site) -> Result<()> {
    let named = |name| json!({"matchLabels": {"name": name}});
    let spec = json!({"podSelector": named("guarded"), "ingress": [{"from": [{"podSelector": named("client")}]}]});
    let policy = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "guarded"}, "spec": spec,
    });
    site.apply(&[policy, site.pod("guarded", &site.nodes[1])])?;
    site.await_pods()?;
    fetch_from_pod(site, "client", "guarded")?;
    let address = site.field("pod guarded", "/status/podIP")?;
    for client in ["near", "far"] {
        let said = site.sh(
            client,
            r#"nc -w 2 "$1" 8080 -e true && echo open || echo closed"#,
            &[&address],
        )?;
        ensure!(said.trim() == "closed", "{client} gets past the policy");
    }
    Ok(())
}
