//! ClusterNetworkPolicy, with stand-ins for its definitions that check no field.

use podlane_tests::{Context, Protocol::Tcp, Result, eventually};
use serde_json::{Value, json};

use crate::kinds::definition;
use crate::probe::await_table;
use crate::site::{Site, for_xa, labelled, with};

fn rule(action: &str, namespace: &str) -> Value {
    json!({"name": format!("from-{namespace}"), "action": action, "from": [{"namespaces": labelled("ns", namespace)}]})
}

pub fn both_apis_are_enforced_once_they_are_installed(site: &Site) -> Result<()> {
    let apis = [
        (
            "policy.networking.k8s.io",
            "v1alpha2",
            json!({"protocols": [{"tcp": {"destinationPort": {"number": 80}}}]}),
        ),
        (
            "networking.k8s.aws",
            "v1alpha1",
            json!({"ports": [{"portNumber": {"protocol": "TCP", "port": 80}}]}),
        ),
    ];
    for (group, version, port_80) in apis {
        let policy = |name: &str, tier: &str, priority: u32, rules: Value| {
            let spec = json!({"tier": tier, "priority": priority, "subject": {"namespaces": labelled("ns", "x")}});
            let spec = with(spec, &rules);
            json!({"apiVersion": format!("{group}/{version}"), "kind": "ClusterNetworkPolicy", "metadata": {"name": name}, "spec": spec})
        };
        let by_domain = json!({"egress": [{"name": "by-name", "action": "Accept", "to": [{"domainNames": ["a*.example.org"]}]}]});
        let policies = [
            policy(
                "first",
                "Admin",
                1,
                json!({"ingress": [with(rule("Accept", "z"), &port_80), rule("Pass", "y")]}),
            ),
            policy(
                "second",
                "Admin",
                2,
                json!({"ingress": [rule("Deny", "y"), rule("Deny", "z")]}),
            ),
            policy("base", "Baseline", 1, json!({"ingress": [rule("Deny", "y")]})),
            policy(&format!("domains-{version}"), "Baseline", 2, by_domain),
        ];
        site.set_policies(&[for_xa(
            "Ingress",
            &json!([{"from": [{"namespaceSelector": labelled("ns", "y")}]}]),
        )])?;
        site.cluster.apply(&[definition("ClusterNetworkPolicy", group, version)])?;
        eventually("the kind to be served", || site.cluster.apply(&policies))?;
        await_table(site, &|c| match (&c.from[..1], c.to) {
            (_, to) if !to.starts_with('x') => true,
            ("z", _) => (c.protocol, c.port) == (Tcp, 80),
            ("y", to) => to == "xa",
            (_, to) => to != "xa",
        })
        .context(group)?;
        site.await_event(&[
            "PolicyRefused",
            &format!("domains-{version}"),
            "is not a domain name",
        ])?;
        site.cluster.run(&format!("delete crd clusternetworkpolicies.{group}"))?;
        await_table(site, &|c| c.to != "xa" || c.from.starts_with('y'))
            .context("without the definition")?;
    }
    a_version_that_podlane_does_not_know_is_enforced_too(site)
}

fn a_version_that_podlane_does_not_know_is_enforced_too(site: &Site) -> Result<()> {
    site.cluster.apply(&[definition("ClusterNetworkPolicy", "networking.k8s.aws", "v2")])?;
    let everybody = json!({"namespaces": {}});
    let rules = json!([{"action": "Deny", "from": [everybody]}]);
    let spec = json!({"tier": "Admin", "priority": 1, "subject": everybody, "ingress": rules});
    let policy = json!({"apiVersion": "networking.k8s.aws/v2", "kind": "ClusterNetworkPolicy", "metadata": {"name": "later"}, "spec": spec});
    eventually("the kind to be served", || site.cluster.apply(std::slice::from_ref(&policy)))?;
    await_table(site, &|_| false).context("in a later version")?;
    site.cluster.run("delete crd clusternetworkpolicies.networking.k8s.aws").map(drop)
}
