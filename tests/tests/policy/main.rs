//! Network policy on real Kubernetes. A cluster is slow to start, so the checks share a few.

mod admission;
mod changes;
mod commands;
mod default_deny;
mod faults;
mod frontends;
mod hooks;
mod interference;
mod kinds;
mod names;
mod probe;
mod site;
mod tables;
mod tiers;

use podlane_tests::{Dns, Family, Result, checks, run_checks};
use serde_json::json;

use crate::site::Site;

#[test]
fn the_tables_hold_directly_and_through_services_in_every_mode() -> Result<()> {
    tables_in_every_mode(&Site::up(Family::V4, Dns::Cluster)?)
}

#[test]
fn the_tables_hold_in_ipv6() -> Result<()> {
    let site = Site::up(Family::V6, Dns::Cluster)?;
    run_checks(
        &site,
        "hybrid",
        checks![
            frontends::ipv4_egress_is_judged_by_ipv4_blocks,
            frontends::a_denial_of_nodes_covers_their_ipv4_addresses
        ],
    )?;
    tables_in_every_mode(&site)
}

fn tables_in_every_mode(site: &Site) -> Result<()> {
    let title = |mode| format!("{}, {mode}", site.family.name());
    let in_every_mode = checks![
        tables::upstreams_cases,
        tables::changes_of_labels_and_policies,
        tables::reported_failures,
        names::table::each_resolver_library_opens_what_the_rules_name,
        frontends::outside_clients_are_judged_by_their_own_address,
        frontends::a_pod_is_judged_by_the_backend_whatever_frontend_it_calls,
        frontends::an_admin_denial_of_egress_holds_by_way_of_another_nodes_ports,
        frontends::a_denial_of_nodes_holds_for_a_service_that_leads_to_the_pods_own_node,
        frontends::nodes_and_the_outside_are_allowed_by_address,
        changes::a_change_cuts_only_the_connections_that_it_forbids,
    ];
    // Its verdicts come from the policy maps, which are the same in every mode.
    site.asks_explain.set(true);
    run_checks(site, &title("hybrid"), in_every_mode)?;
    site.asks_explain.set(false);
    let beside_others = checks![
        interference::marks_and_filters_neither_admit_a_client_nor_silence_a_server,
        interference::a_fragmented_datagram_does_not_pass_for_the_nodes_own,
    ];
    run_checks(site, &title("hybrid"), beside_others)?;
    site.install(&json!({"services": {"mode": "kube-proxy"}, "datapath": {"fastPath": false}}))?;
    run_checks(site, &title("kube-proxy, on the stack"), in_every_mode)?;
    site.replace_kube_proxy()?;
    run_checks(site, &title("ebpf"), in_every_mode)
}

#[test]
fn pods_are_guarded_from_their_start_and_through_every_outage() -> Result<()> {
    let all = checks![
        commands::the_commands_and_the_metrics_name_the_policy,
        commands::a_policy_that_is_too_large_gets_an_event,
        admission::other_nodes_pods_are_watched_only_while_a_rule_needs_them,
        admission::two_hundred_pods_get_the_final_verdict_at_once,
        admission::a_pod_does_not_get_the_rules_of_its_namesake,
        admission::a_terminating_pod_keeps_its_rules_and_stays_a_peer,
        hooks::a_post_start_hook_reaches_a_server_on_another_node,
        tiers::both_apis_are_enforced_once_they_are_installed,
        changes::killing_the_agent_under_churn_opens_nothing,
        commands::each_mode_does_what_it_says,
        admission::without_the_api_server_only_static_pods_start,
        admission::another_layouts_programs_stay_until_the_new_maps_have_the_rules,
    ];
    run_checks(&Site::up(Family::V4, Dns::None)?, "hybrid", all)
}

#[test]
fn domain_names_hold_where_others_fail_and_lead_to_default_deny() -> Result<()> {
    use names::{outages, reports, resolvers, scenarios};
    let all = checks![
        names::table::each_resolver_library_opens_what_the_rules_name,
        names::table::a_name_opens_no_pod_and_no_service,
        names::table::a_name_opens_no_pod_of_a_node_that_podlane_does_not_serve,
        names::table::both_kinds_of_cluster_policy_have_names_and_an_earlier_denial_wins,
        scenarios::no_first_packet_is_lost_after_a_thousand_lookups,
        scenarios::large_answers_count_over_edns_and_after_truncation,
        scenarios::five_thousand_addresses_of_one_name_harm_no_other_pod,
        resolvers::a_range_that_holds_every_cluster_ip_opens_only_dns,
        resolvers::a_node_local_cache_is_trusted_and_judged_as_the_service_is,
        reports::the_commands_the_log_and_an_event_name_the_host,
        default_deny::the_guide_locks_an_app_down_and_breaks_none_of_its_connections,
        resolvers::another_resolver_counts_once_the_settings_name_it,
        scenarios::each_address_expires_after_its_own_ttl_and_the_grace,
        outages::names_work_with_the_agent_and_the_api_server_down,
        resolvers::a_node_local_cache_is_judged_without_kube_proxy_too,
        outages::the_definition_and_its_policies_survive_an_uninstall,
    ];
    run_checks(&Site::up(Family::V4, Dns::Cluster)?, "hybrid", all)
}
