//! Network policy while something is late, down or odd.

mod gates;
mod identities;
mod matrix;
mod odd_objects;
mod reports;
mod rig;
mod rules;
mod starts;
mod unparsable;
mod workload;

use podlane_tests::{Result, checks, run_checks};

use self::rig::Rig;

#[test]
fn nothing_forbidden_passes_whatever_is_late_down_or_odd() -> Result<()> {
    // The first three install what the others need: the roles, the last agent and the definitions.
    let all = checks![
        starts::agents_whose_bindings_come_before_their_roles_enforce,
        starts::a_pod_without_a_uid_is_not_static,
        starts::a_kind_that_is_defined_unnoticed_binds_new_pods,
        identities::an_admin_denial_holds_for_a_new_pods_first_connection,
        identities::an_address_does_not_pass_its_rights_on_while_an_agent_is_down,
        identities::a_pod_loses_its_rights_with_its_label_while_its_own_agent_is_down,
        identities::pods_that_swap_addresses_keep_their_own_rights,
        rules::a_denial_of_nodes_covers_the_pods_own_node,
        rules::a_denial_of_egress_holds_when_a_node_port_leads_to_a_third_node,
        rules::application_network_policy_is_enforced_beside_its_domain_names,
        rules::a_namespace_over_its_budget_harms_no_other,
        starts::a_pod_under_a_new_policy_is_isolated_right_after_an_outage,
        matrix::no_failure_of_any_watch_lets_a_forbidden_connection_pass,
        odd_objects::deep_and_far_future_objects_stop_nothing,
    ];
    run_checks(&Rig::up()?, "behind the fault proxy", all)
}
