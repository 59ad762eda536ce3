//! Which resolvers a pod may ask, and whose answers count.

use std::net::IpAddr;

use podlane_tests::{Context, NODE_LOCAL_DNS, PEER, Resolver, Result, ensure};
use serde_json::json;

use super::{Client, Host, dns_rule, egress, name_rule, open_domain, publish, run_with_resolver};
use crate::kinds::{namespace_named, tcp_and_udp};
use crate::probe::check_calls;
use crate::site::{Site, labelled};

fn can_ask(site: &Site, pod: &str, resolver: IpAddr) -> [bool; 2] {
    ["+notcp", "+tcp"].map(|transport| {
        let command = format!("dig +tries=1 +timeout=3 {transport} peer.lab.test");
        run_with_resolver(site, (pod, resolver), &command).is_ok()
    })
}

pub fn a_range_that_holds_every_cluster_ip_opens_only_dns(site: &Site) -> Result<()> {
    let outside = json!({"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/16"]}}]});
    site.set_policies(&[egress(&[outside])])?;
    let resolver = Resolver::open(&site.get("xa").netns, site.cluster.dns_address())?;
    ensure!(resolver.look_up("peer.lab.test", site.family)? == [PEER]);
    let client = &site.get("xa").netns;
    check_calls(&["ya", "yb"].map(|server| (client, site.get(server).through_service(80), false)))
}

pub fn a_node_local_cache_is_trusted_and_judged_as_the_service_is(site: &Site) -> Result<()> {
    site.cluster.start_dns_cache("node1")?;
    let outcome = beside_a_cache(site);
    site.cluster.stop_dns_cache("node1").and(outcome)
}

pub fn a_node_local_cache_is_judged_without_kube_proxy_too(site: &Site) -> Result<()> {
    site.replace_kube_proxy()?;
    a_node_local_cache_is_trusted_and_judged_as_the_service_is(site)
}

fn beside_a_cache(site: &Site) -> Result<()> {
    let cluster_ip = site.cluster.dns_address();
    let backends = json!({"namespaceSelector": namespace_named("kube-system"), "podSelector": labelled("k8s-app", "kube-dns")});
    let by_labels = json!({"to": [backends], "ports": tcp_and_udp([53])});
    for (resolver, rule) in [
        (NODE_LOCAL_DNS, dns_rule(NODE_LOCAL_DNS)),
        (cluster_ip, dns_rule(cluster_ip)),
        (cluster_ip, by_labels),
    ] {
        let hosts = Host::several::<4>(site)?;
        publish(site, &hosts)?;
        site.set_policies(&[egress(&[rule.clone(), name_rule(&[open_domain()])])])?;
        for (client, host) in Client::ALL.into_iter().zip(&hosts) {
            client
                .look_up_at(site, ("xa", resolver), &host.name("open"), host)
                .context(rule.clone())?;
        }
        check_calls(&hosts.each_ref().map(|host| host.called_by(site, "xa", true)))
            .context(rule)?;
    }
    site.set_policies(&[egress(&[])])?;
    for resolver in [NODE_LOCAL_DNS, cluster_ip] {
        ensure!(can_ask(site, "xa", resolver) == [false; 2], "an isolated pod can ask {resolver}");
    }
    Ok(())
}

pub fn another_resolver_counts_once_the_settings_name_it(site: &Site) -> Result<()> {
    let host = Host::new(site)?;
    site.lab.start_peer_resolver(&host.records("open"))?;
    site.set_policies(&[egress(&[dns_rule(PEER), name_rule(&[open_domain()])])])?;
    let look_up = || Client::Glibc.look_up_at(site, ("xa", PEER), &host.name("open"), &host);
    look_up()?;
    check_calls(&[host.called_by(site, "xa", false)]).context("before it is trusted")?;
    site.install(&json!({"policy": {"dnsServers": [PEER]}}))?;
    look_up()?;
    check_calls(&[host.called_by(site, "xa", true)])
}
