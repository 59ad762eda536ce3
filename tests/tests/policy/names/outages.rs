//! Rules with domain names while the rest of podlane is away.

use podlane_tests::{Result, Run, ensure};

use super::{Client, Host, allow_open_domain, publish};
use crate::probe::check_calls;
use crate::site::{NODES, Site};

/// The agents are frozen, since kubelet would start a killed one again.
pub fn names_work_with_the_agent_and_the_api_server_down(site: &Site) -> Result<()> {
    let hosts = Host::several::<5>(site)?;
    publish(site, &hosts)?;
    allow_open_domain(site)?;
    let signal = |name| NODES.iter().try_for_each(|node| site.cluster.signal_agent(node, name));
    site.cluster.stop_api_server()?;
    signal("SIGSTOP")?;
    let outcome = ["xa", "xb"].into_iter().try_for_each(|pod| {
        let mut calls = vec![hosts[Client::ALL.len()].called_by(site, pod, false)];
        for (client, host) in Client::ALL.into_iter().zip(&hosts) {
            client.look_up(site, pod, &host.name("open"), host)?;
            calls.push(host.called_by(site, pod, true));
        }
        check_calls(&calls)
    });
    signal("SIGCONT").and(site.cluster.start_api_server()).and(outcome)
}

pub fn the_definition_and_its_policies_survive_an_uninstall(site: &Site) -> Result<()> {
    allow_open_domain(site)?;
    let before = site.cluster.run("get anp --namespace x --output name")?;
    let mut helm = site.cluster.client("helm")?;
    helm.args(["uninstall", "podlane", "--namespace", "kube-system", "--no-hooks"]).run()?;
    let after = site.cluster.run("get anp --namespace x --output name")?;
    ensure!(!before.is_empty() && after == before, "{before} has become {after}");
    Ok(())
}
