//! `podlane status`: the node at a glance.

use anyhow::{Result, bail};
use podlane_ipam::{EniSummary, Ipv6Summary, Summary, capacity::PREFIX_SIZE};

use super::output::{Output, duration, joined, plain, table};
use crate::{
    datapath::Mechanism,
    query,
    report::{AgentState, CardReport, NodeReport, Report},
    settings::ServiceMode,
};

/// Show the agent's state, its profile, and a picture of the pool
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let report = query::status();
    args.output.print(&report, describe)?;
    if report.state == AgentState::Down {
        bail!("the agent is down; pods keep their network, but none can start");
    }
    Ok(())
}

fn describe(report: &Report) -> String {
    let reason = report.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    let mut facts = vec![("Agent", format!("{}, {}{reason}", report.version, report.state))];
    facts.extend(report.node.iter().flat_map(node_facts));
    facts.retain(|(name, _)| *name != "Pool" || report.ip_family.has_ipv4());
    facts.extend(report.node.iter().filter_map(ipv6_fact));
    facts.extend(report.node.iter().flat_map(carrier_facts));
    facts.extend(report.policy.map(|policy| {
        (
            "Policy",
            format!(
                "{}{}",
                policy.mode.as_str(),
                if policy.is_default { ", by default" } else { "" }
            ),
        )
    }));
    facts.extend(watches_fact(report));
    let mut parts =
        vec![table(["", ""], facts.into_iter().map(|(name, fact)| [name.to_owned(), fact]))];
    if report.ip_family.has_ipv4() {
        parts.extend(query::pods_and_pool(report).map(|(_, pool)| picture(&pool)));
    }
    parts.extend(
        report.warnings.iter().map(|w| plain(&format!("Warning ({}): {}", w.reason, w.message))),
    );
    parts.join("\n\n")
}

fn watches_fact(report: &Report) -> Option<(&'static str, String)> {
    let behind = report
        .watches
        .iter()
        .filter_map(|watch| Some(format!("{} behind for {} s", watch.kind, watch.behind_seconds?)));
    let behind: Vec<_> = behind.collect();
    let fact = if behind.is_empty() { "all current".to_owned() } else { behind.join(", ") };
    (!report.watches.is_empty()).then_some(("Watches", fact))
}

fn node_facts(node: &NodeReport) -> [(&'static str, String); 6] {
    let NodeReport { instance, profile, pool, datapath, .. } = node;
    let kind = if pool.prefix_delegation { "prefixes" } else { "single addresses" };
    let draining = if pool.draining { ", draining" } else { "" };
    let kept = match node.kept_addresses {
        0 => String::new(),
        kept => format!(", and {kept} for DaemonSets and critical pods"),
    };
    let waiting = if node.waiting_pods > 0 {
        format!(", {} waiting", node.waiting_pods)
    } else {
        String::new()
    };
    let attachment = if datapath.attachment == Mechanism::Tcx { "TCX" } else { "classic tc" };
    let switch = |is_on| if is_on { "on" } else { "off" };
    [
        ("Instance", format!("{}, {}, {}", instance.id, instance.instance_type, instance.zone)),
        ("Profile", format!("{}, because {}", profile.name, profile.reason)),
        (
            "Pool",
            format!(
                "{} used, {} cooling, {} free ({}, {kind}{draining})",
                pool.used, pool.cooling, pool.free, pool.target
            ),
        ),
        (
            "Room",
            format!(
                "{} more pods, of {}{kept}{waiting}{}",
                pool.room.pods,
                pool.room.capacity,
                room_note(pool, node.kept_addresses)
            ),
        ),
        (
            "Datapath",
            format!(
                "{attachment}, fast path {}, SNAT {}, Services by {}, pod MTU {}",
                switch(datapath.fast_path),
                switch(datapath.snat),
                if datapath.services == ServiceMode::Hybrid {
                    "podlane and kube-proxy"
                } else {
                    datapath.services.as_str()
                },
                datapath.pod_mtu
            ),
        ),
        ("Flows", format!("{} of {}", datapath.flows, datapath.max_flows)),
    ]
}

fn carrier_facts(node: &NodeReport) -> Vec<(&'static str, String)> {
    let trunk = node.pod_security_groups.map(|mode| match &node.trunk {
        Some(trunk) => format!("{}; new pods' security groups are {}", trunk.id, mode.as_str()),
        None if node.instance.can_have_trunk() => "none yet".to_owned(),
        None => format!("a {} takes none", node.instance.instance_type),
    });
    let cards = node.cards.iter().map(|CardReport { card, pool }| {
        let Summary { used, cooling, free, room, .. } = pool;
        let counts = format!("{used} used, {cooling} cooling, {free} free");
        ("Card", format!("{card}: {counts}, room for {} more{}", room.pods, room_note(pool, 0)))
    });
    let networks = node.networks.iter().map(|network| {
        let figures = network.pool.as_ref().map_or("no pod and no ENI".to_owned(), |pool| {
            let Summary { used, cooling, free, room, enis, .. } = pool;
            let enis = joined(enis.iter().map(|eni| &eni.id));
            format!(
                "{used} used, {cooling} cooling, {free} free on {enis}, room for {} more{}",
                room.pods,
                room_note(pool, 0)
            )
        });
        ("Network", format!("{}: {figures}", network.name))
    });
    trunk.map(|fact| ("Trunk", fact)).into_iter().chain(cards).chain(networks).collect()
}

fn ipv6_fact(node: &NodeReport) -> Option<(&'static str, String)> {
    let egress = node.datapath.other_family_egress;
    let Some(Ipv6Summary { prefixes, used }) = &node.pool.ipv6 else {
        return egress.then(|| ("IPv6", "egress only".to_owned()));
    };
    let prefixes = if prefixes.is_empty() { "no prefix yet".to_owned() } else { joined(prefixes) };
    Some((
        "IPv6",
        format!("{used} used, {prefixes}{}", if egress { ", with IPv4 egress" } else { "" }),
    ))
}

/// Says why the room is less than the instance allows, or else how old the count behind it is.
fn room_note(pool: &Summary, kept: u32) -> String {
    match (&pool.room.limit, pool.subnets_age_seconds) {
        (limit, _) if pool.room.used + pool.room.pods + kept < pool.room.capacity => {
            format!(": {limit}")
        }
        (_, Some(age @ 60..)) => format!(", if the subnets are as they were {} ago", duration(age)),
        _ => String::new(),
    }
}

fn picture(pool: &Summary) -> String {
    let row = |eni: &EniSummary| {
        let device = eni.device_index.map_or("-".to_owned(), |index| index.to_string());
        [eni.id.to_string(), device, eni.state.to_string(), slots(eni)]
    };
    table(
        ["ENI", "DEVICE", "STATE", "# used  ~ cooling  o free  . not assigned"],
        pool.enis.iter().map(row),
    )
}

/// A mark for each address, or with prefixes for several, so that a line stays short.
fn slots(eni: &EniSummary) -> String {
    const WIDTH: u32 = 64;
    let taken = u32::try_from(eni.addresses.len() + eni.prefixes.len()).unwrap_or(u32::MAX);
    let empty =
        eni.slots.saturating_sub(taken) * if eni.prefixes.is_empty() { 1 } else { PREFIX_SIZE };
    let counts = [('#', eni.used), ('~', eni.cooling), ('o', eni.free), ('.', empty)];
    let scale = counts.iter().map(|(_, count)| count).sum::<u32>().div_ceil(WIDTH).max(1);
    let marks =
        counts.iter().flat_map(|&(mark, count)| (0..count.div_ceil(scale)).map(move |_| mark));
    let marks: String = marks.collect();
    if scale == 1 { marks } else { format!("{marks} (x{scale})") }
}
