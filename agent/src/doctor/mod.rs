//! The checks of `podlane doctor`. They look for what is wrong, say how to mend it, and change nothing.

mod allowances;
mod aws;
mod branches;
mod consistency;
mod hop_limit;
mod idle;
mod kubelet;
mod memory;
mod networks;
mod node;
mod traffic;

use anyhow::Result;
use podlane_messages::{
    checks::{Check, CheckReport, Grade},
    report::Warning,
};

use crate::{
    allowances::EniCounters,
    host::Host,
    notices::Problem,
    query,
    report::{AgentState, Report},
    vpc_routes::VpcRoutes,
};

struct Finding(Grade, String);

fn ok(message: impl Into<String>) -> Finding {
    Finding(Grade::Ok, message.into())
}

fn warn(message: impl Into<String>) -> Finding {
    Finding(Grade::Warn, message.into())
}

fn fail(message: impl Into<String>) -> Finding {
    Finding(Grade::Fail, message.into())
}

/// Everything that was found, as grave as the worst of it, or else `healthy`.
fn together(findings: impl IntoIterator<Item = Finding>, healthy: impl Into<String>) -> Finding {
    let join =
        |Finding(a, first), Finding(b, second)| Finding(a.max(b), format!("{first}. {second}"));
    findings.into_iter().reduce(join).unwrap_or_else(|| ok(healthy))
}

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    fn add(&mut self, name: &'static str, Finding(status, message): Finding) {
        self.0.push(Check { name: name.to_owned(), status, message });
    }

    fn attempt(&mut self, name: &'static str, outcome: Result<Finding>) {
        self.add(name, outcome.unwrap_or_else(|error| fail(format!("{error:#}"))));
    }
}

/// Runs every check that applies to this node.
pub async fn examine() -> Result<CheckReport> {
    let report = query::report_after_probing_watches();
    let (mut checks, host) = (Checks::default(), Host::connect()?);
    let snapshot = host.snapshot().await?;
    checks.attempt("kernel", node::kernel(&report));
    checks.attempt("bpffs", node::bpffs(&report));
    checks.add("agent", agent(&report));
    if !report.watches.is_empty() {
        checks.add("watches", watches(&report));
    }
    // This reads the links by name, so it comes before other links can have taken those names.
    let rp_filter = report.node.as_ref().map(|node| node::rp_filter(&snapshot, node));
    let cloud = aws::examine(&mut checks, &report).await;
    // The rest of the node is not podlane's until the agent has taken charge.
    if let Some((node, rp_filter)) = report.node.as_ref().zip(rp_filter) {
        checks.attempt("consistency", consistency::examine(&host, cloud.as_ref()).await);
        checks.add("mtu", node::mtu(&host, &snapshot, node).await);
        checks.add("service-range", service_range(&report));
        checks.add("max-pods", kubelet::examine(node));
        checks.add("fast-path", node::fast_path(node));
        checks.attempt("traffic", traffic::examine(node));
        let has_ipv6 = report.ip_family.has_ipv6() || node.datapath.other_family_egress;
        // An agent that runs without a cluster is in no pod, so no kubelet sets its limit.
        if !report.watches.is_empty() {
            let max_flows = node.datapath.max_flows;
            checks.add("memory", memory::examine(node.memory_limit_bytes, max_flows, has_ipv6));
        }
        checks.add("rp-filter", rp_filter);
        checks.add("allowances", allowances::examine(&EniCounters::read(node)));
        let routes = VpcRoutes::new(cloud.as_ref(), &node.instance);
        checks.attempt("idle-connections", idle::examine(node, &routes).await);
        if !node.networks.is_empty() {
            checks.add("networks", networks::examine(&report, node, cloud.as_ref(), &routes).await);
        }
        if node.pod_security_groups.is_some() || node.pods.iter().any(|pod| pod.branch.is_some()) {
            checks.add(
                "pod-security-groups",
                branches::examine(&snapshot, node, cloud.as_ref()).await,
            );
        }
    }
    checks.add("other-cni", node::other_cni(&report));
    checks.add("forward-policy", node::forward_policy());
    checks.add("network-managers", node::network_managers(&snapshot, &report));
    Ok(CheckReport { checks: checks.0 })
}

const OVERLAP: Problem = Problem::ServiceRangeOverlapsVpc;

fn is_about(warning: &Warning, problem: Problem) -> bool {
    warning.reason == problem.to_string()
}

fn agent(report: &Report) -> Finding {
    const JUDGED_ELSEWHERE: [Problem; 7] = [
        OVERLAP,
        Problem::OtherCniActive,
        Problem::WatchBehind,
        Problem::FastPathOff,
        Problem::MaxPodsMismatch,
        Problem::AwsNodeActive,
        Problem::AwsNodeReturned,
    ];
    let state = report.reason.as_ref().map(|reason| match report.state {
        AgentState::Waiting => warn(reason),
        state => fail(format!("the agent is {state}: {reason}; see its log")),
    });
    let warnings = report
        .warnings
        .iter()
        .filter(|warning| !JUDGED_ELSEWHERE.iter().any(|&it| is_about(warning, it)));
    let warnings = warnings.map(|warning| warn(&warning.message));
    together(state.into_iter().chain(warnings), format!("podlane {} is serving", report.version))
}

fn watches(report: &Report) -> Finding {
    let behind = report.warnings.iter().filter(|warning| is_about(warning, Problem::WatchBehind));
    let failures = behind.map(|warning| fail(format!("{}: {}", warning.reason, warning.message)));
    let late = report.watches.iter().filter_map(|watch| {
        Some(warn(format!("the watch of {} is behind: {}", watch.kind, watch.cause.as_ref()?)))
    });
    let findings: Vec<_> = failures.collect();
    together(
        if findings.is_empty() { late.collect() } else { findings },
        "every watch of the API server is current",
    )
}

fn service_range(report: &Report) -> Finding {
    let overlap = report.warnings.iter().filter(|warning| is_about(warning, OVERLAP));
    together(
        overlap.map(|warning| fail(&warning.message)),
        "no known Service range overlaps the VPC",
    )
}
