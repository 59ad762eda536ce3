//! Which names open an address, and for whom.

use podlane_tests::{Context, Result, ZONE_NAME, ensure, eventually};
use serde_json::json;

use super::{
    Client, Host, PORT, allow_open_domain, dns_rule, egress, name_rule, open_domain, publish,
};
use crate::kinds::{CLUSTER_POLICY, EKS_CLUSTER_POLICY, admin_spec, deny_rule};
use crate::probe::{Probe, await_calls, check_calls, check_probes};
use crate::site::{Site, only, pod, with};

struct Case {
    /// The domain in which the pod asks for the host.
    asked: &'static str,
    /// The domain that has its address. If it is another, the first has an alias.
    owner: &'static str,
    is_allowed: bool,
}

/// The rules have `*.open`, each host's name in `exact`, and what is below its name in `apex`.
const CASES: [Case; 8] = [
    Case { asked: "exact", owner: "exact", is_allowed: true },
    Case { asked: "open", owner: "open", is_allowed: true },
    Case { asked: "DeeP.OPEN", owner: "deep.open", is_allowed: true },
    Case { asked: "open", owner: "cdn", is_allowed: true },
    Case { asked: "short", owner: "open", is_allowed: true },
    Case { asked: "apex", owner: "apex", is_allowed: false },
    Case { asked: "reopen", owner: "reopen", is_allowed: false },
    Case { asked: "short", owner: "cdn", is_allowed: false },
];

impl Case {
    fn records(&self, host: &Host) -> String {
        let is_alias = !self.asked.eq_ignore_ascii_case(self.owner);
        let alias = format!("{}. 3600 CNAME {}.\n", host.name(self.asked), host.name(self.owner));
        host.records(self.owner) + if is_alias { &alias } else { "" }
    }
}

/// The pods take turns, so that one is on CoreDNS's node and one is not. `xc` has the same rules, and never asks.
pub fn each_resolver_library_opens_what_the_rules_name(site: &Site) -> Result<()> {
    let mut trials = Vec::new();
    for (turn, client) in Client::ALL.into_iter().enumerate() {
        for (place, case) in CASES.iter().enumerate() {
            trials.push((client, ["xa", "xb"][(turn + place) % 2], case, Host::new(site)?));
        }
    }
    let mut names = vec![open_domain()];
    for (_, _, case, host) in &trials {
        names.extend((case.asked == "exact").then(|| host.name("exact").to_uppercase() + "."));
        names.extend((case.asked == "apex").then(|| format!("*.{}", host.name("apex"))));
    }
    site.cluster.set_zone(&trials.iter().map(|it| it.2.records(&it.3)).collect::<String>())?;
    site.set_policies(&[egress(&[dns_rule(site.cluster.dns_address()), name_rule(&names)])])?;
    let unasked: Vec<_> = trials.iter().map(|it| it.3.called_by(site, it.1, false)).collect();
    check_calls(&unasked).context("before any look-up")?;

    let mut probes = Vec::new();
    for (client, pod, case, host) in &trials {
        let name = host.name(case.asked);
        client.look_up(site, pod, &name, host)?;
        let other_port = (&site.get(pod).netns, (host.address, PORT + 1), false);
        for call in [
            host.called_by(site, pod, case.is_allowed),
            other_port,
            host.called_by(site, "xc", false),
        ] {
            probes.extend(Probe::both(
                &format!("after {client:?} in {pod} has asked for {name}"),
                call,
            ));
        }
    }
    check_probes(&probes)
}

/// `ya` is on the client's node, and `yb` is not. No policy selects either.
pub fn a_name_opens_no_pod_and_no_service(site: &Site) -> Result<()> {
    let host = Host::new(site)?;
    let servers = ["ya", "yb"].map(|name| site.get(name));
    let targets = servers.map(|pod| [(pod.ip, 80), pod.through_service(80)]).concat();
    let name = host.name("open");
    let records: Vec<_> =
        targets.iter().map(|(address, _)| format!("{name}. 3600 A {address}\n")).collect();
    site.cluster.set_zone(&(host.records("open") + &records.concat()))?;
    let on_any_port = json!({"to": [{"domainNames": [name]}]});
    site.set_policies(&[egress(&[dns_rule(site.cluster.dns_address()), on_any_port])])?;
    Client::Glibc.look_up(site, "xa", &name, &host)?;
    let denied = targets.into_iter().map(|to| (&site.get("xa").netns, to, false));
    check_calls(&denied.chain([host.called_by(site, "xa", true)]).collect::<Vec<_>>())
}

/// The host stands for a pod of a node that runs aws-node, of which only kubelet's report is known.
pub fn a_name_opens_no_pod_of_a_node_that_podlane_does_not_serve(site: &Site) -> Result<()> {
    let hosts = Host::several::<2>(site)?;
    let ([foreign_pod, other], api) = (&hosts, site.cluster.api()?);
    api.create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "foreign"}}))?;
    api.create_pod(
        "y",
        &with(pod("foreign", "foreign", "true"), &json!({"metadata": {"namespace": "y"}})),
    )?;
    let status =
        json!({"status": {"podIP": foreign_pod.address, "podIPs": [{"ip": foreign_pod.address}]}});
    api.call("PATCH", "/api/v1/namespaces/y/pods/foreign/status", &status)?;
    publish(site, &hosts)?;
    allow_open_domain(site)?;
    hosts
        .iter()
        .try_for_each(|host| Client::Glibc.look_up(site, "xa", &host.name("open"), host))?;
    let outcome =
        check_calls(&[foreign_pod.called_by(site, "xa", false), other.called_by(site, "xa", true)]);
    site.cluster.run("-n y delete pod/foreign node/foreign --force")?;
    outcome
}

pub fn both_kinds_of_cluster_policy_have_names_and_an_earlier_denial_wins(
    site: &Site,
) -> Result<()> {
    site.set_policies(&[])?;
    for kind in [CLUSTER_POLICY, EKS_CLUSTER_POLICY] {
        let hosts = Host::several::<3>(site)?;
        let [named, denied, unasked] = &hosts;
        publish(site, &hosts)?;
        let rules = json!([
            deny_rule("egress", &json!({"networks": [only(denied.address)]})),
            {"name": "by-name", "action": "Accept", "to": [{"domainNames": [format!("*.{ZONE_NAME}")]}]},
        ]);
        let rest = json!([deny_rule("egress", &json!({"networks": ["10.100.0.0/24"]}))]);
        let policies = [
            kind.with_spec("names", &admin_spec("x", "egress", &rules)),
            kind.with_spec(
                "rest",
                &with(admin_spec("x", "egress", &rest), &json!({"priority": 2})),
            ),
        ];
        site.cluster.apply(&[kind.definition()])?;
        eventually("the kind to be served", || site.cluster.apply(&policies))?;
        await_calls(&["xa", "xb"].map(|pod| named.called_by(site, pod, false)))?;
        let rules = site.cluster.run("podlane policies --pod x/xa")?;
        ensure!(rules.contains(&format!("*.{ZONE_NAME}")), "{rules}");
        for host in [named, denied] {
            Client::Glibc.look_up(site, "xa", &host.name("open"), host)?;
        }
        let calls = [(named, true), (denied, false), (unasked, false)];
        check_calls(&calls.map(|(host, is_allowed)| host.called_by(site, "xa", is_allowed)))
            .context(kind.api_version)?;
        site.cluster.run(&format!("delete crd {}", kind.resource))?;
        await_calls(&["xa", "xb"].map(|pod| denied.called_by(site, pod, true)))?;
    }
    Ok(())
}
