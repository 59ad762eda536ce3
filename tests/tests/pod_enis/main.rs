//! Pods with security groups of their own, and pods on several network cards. A number in a test's
//! comment is that of a failure which users of aws-node have reported.

mod cards;
mod chart;
mod crashes;
mod groups;
mod lifecycle;
mod site;

use podlane_tests::{Result, checks, run_checks};

use crate::site::Site;

#[test]
fn a_pod_is_reached_only_as_its_groups_allow() -> Result<()> {
    let all = checks![
        groups::in_strict_mode_they_apply_on_every_path,
        groups::in_standard_mode_they_apply_only_in_the_vpc,
        groups::network_policy_applies_as_well,
        groups::the_commands_show_them,
    ];
    run_checks(&Site::up("m5.xlarge")?, "groups", all)
}

#[test]
fn a_branch_is_never_shared_and_never_done_without() -> Result<()> {
    let all = checks![
        lifecycle::an_add_waits_for_its_annotation_and_then_names_the_cause,
        lifecycle::a_late_del_does_not_harm_the_next_holder_of_its_vlan,
        lifecycle::a_branch_in_another_subnet_than_the_trunks_has_its_own_router,
        lifecycle::without_the_api_server_no_unknown_pod_starts,
    ];
    run_checks(&Site::up("m5.xlarge")?, "lifecycle", all)
}
