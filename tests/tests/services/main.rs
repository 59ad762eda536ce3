//! Services and the chart's DaemonSet on real Kubernetes: beside kube-proxy in both its modes, and
//! without it.
//!
//! Every cluster gets the same table, in each family that it has, which makes kube-proxy the
//! reference for podlane's own translation: it still serves the node and UDP, and without the fast path everybody.
//! A cluster is slow to start, so its checks share it.

mod changes;
mod conntrack;
mod daemonset;
mod explain;
mod install;
mod objects;
mod probe;
mod sctp;
mod stack;
mod table;
mod testbed;

use podlane_tests::{Context, Families, KubeProxy, Result, checks, ensure, run_checks};

use crate::testbed::Testbed;

type Check = podlane_tests::Check<Testbed>;

const IN_EVERY_MODE: &[Check] = checks![
    stack::pods_snat_and_cluster_ips_skip_netfilter,
    stack::an_outside_clients_tcp_skips_netfilter,
    stack::an_annotation_sends_a_pod_through_the_stack,
    stack::the_node_reaches_a_loopback_host_port_from_its_own_address,
    stack::one_source_port_reaches_a_backend_directly_and_through_a_service,
    stack::a_probe_from_an_address_that_is_not_local_is_answered,
    stack::node_local_dns_serves_its_cluster_ip,
    sctp::every_frontend_leads_to_its_backend,
    changes::a_client_with_affinity_keeps_its_backend_until_that_goes,
    changes::tcp_stays_on_a_removed_backend_and_udp_moves,
    changes::udp_stays_on_a_terminating_backend_that_still_serves,
    changes::load_balancers_health_checks_follow_the_local_endpoints,
    changes::a_graceful_rollout_of_the_backends_fails_no_request,
    daemonset::a_rolling_update_breaks_no_connection_and_holds_up_no_pod,
];

fn run(kube_proxy: KubeProxy, first: &[Check], last: &[Check]) -> Result<()> {
    run_in(Families::Ipv4, kube_proxy, &[first, IN_EVERY_MODE].concat(), last)
}

/// Runs the table first, and then every check, even after one has failed.
fn run_in(
    families: Families,
    kube_proxy: KubeProxy,
    first: &[Check],
    last: &[Check],
) -> Result<()> {
    let testbed = Testbed::up(kube_proxy, families)?;
    let (title, mut idle) =
        (format!("{families:?}, {kube_proxy:?}"), probe::IdleConnections::default());
    let table = table::create_services(&testbed)
        .and_then(|()| idle.open(&testbed, &table::scenarios(&testbed)));
    let outcomes = [
        table.context("the table"),
        explain::it_agrees_with_the_table(&testbed).context("explain"),
        explain::the_probes_are_answered(&testbed).context("connectivity"),
        run_checks(&testbed, &title, first),
        idle.resume(&testbed).context("the table's connections, after they were idle"),
        run_checks(&testbed, &title, last),
    ];
    let failures: Vec<_> = outcomes
        .iter()
        .filter_map(|outcome| Some(format!("{:#}", outcome.as_ref().err()?)))
        .collect();
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

#[test]
fn beside_kube_proxy_in_iptables_mode() -> Result<()> {
    let first = checks![
        daemonset::inspect_reaches_the_agents_pod,
        stack::a_rule_inside_kube_proxys_own_chain_binds_pods,
        stack::a_rule_inside_the_chain_of_a_node_port_binds_outside_clients,
        stack::a_rule_inside_the_chain_of_one_service_binds_pods,
        changes::kube_proxy_takes_over_while_the_agent_is_frozen,
        daemonset::a_service_range_in_the_vpc_is_reported
    ];
    run(
        KubeProxy::Iptables,
        first,
        checks![daemonset::a_static_pod_starts_with_the_api_server_down],
    )
}

#[test]
fn beside_kube_proxy_in_nftables_mode() -> Result<()> {
    let first = checks![
        daemonset::an_agent_may_change_only_its_own_node,
        stack::a_rule_inside_kube_proxys_own_chain_binds_pods,
        stack::a_rule_inside_the_chain_of_a_node_port_binds_outside_clients,
        stack::a_rule_inside_the_chain_of_one_service_binds_pods
    ];
    run(KubeProxy::Nftables, first, checks![stack::without_the_fast_path_the_table_still_holds])
}

#[test]
fn without_kube_proxy() -> Result<()> {
    let first = checks![
        stack::services_need_no_rule_and_no_conntrack_entry,
        changes::services_are_listed,
        changes::a_huge_service_that_keeps_changing_does_not_fill_the_maps,
    ];
    run(KubeProxy::None, first, checks![changes::services_move_to_kube_proxy_and_back])
}

#[test]
fn in_ipv6_beside_kube_proxy() -> Result<()> {
    let last = checks![stack::without_the_fast_path_the_table_still_holds];
    let first = checks![explain::both_follow_an_ipv6_pods_ipv4_egress];
    run_in(Families::Ipv6, KubeProxy::Iptables, first, last)
}

#[test]
fn in_ipv6_without_kube_proxy() -> Result<()> {
    let first = checks![
        changes::load_balancers_health_checks_follow_the_local_endpoints,
        sctp::every_frontend_leads_to_its_backend
    ];
    let last = checks![changes::a_node_that_is_being_deleted_asks_for_no_traffic];
    run_in(Families::Ipv6, KubeProxy::None, first, last)
}

#[test]
fn in_both_families_beside_kube_proxy() -> Result<()> {
    run_in(Families::Dual, KubeProxy::Nftables, &[], &[])
}

#[test]
fn in_both_families_without_kube_proxy() -> Result<()> {
    run_in(Families::Dual, KubeProxy::None, &[], &[])
}
