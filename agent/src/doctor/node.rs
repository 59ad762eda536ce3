//! The checks of the node itself.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;
use aya::util::KernelVersion;
use podlane_abi::IpFamily;
use podlane_ipam::EniState;
use podlane_messages::output::joined;

use super::{Finding, fail, ok, together, warn};
use crate::{
    datapath::{self, PINS},
    firewall::{self, Ruleset},
    host::{
        Host, Link, Rule, Snapshot,
        install::{CONFLIST, PLUGIN, preferred_conflists},
        processes::{Daemon, Process, Scanner},
        sysctl,
    },
    report::{AgentState, NodeReport, Report},
};

pub(super) fn kernel(report: &Report) -> Result<Finding> {
    datapath::verify(if report.ip_family.has_ipv6() {
        &IpFamily::BOTH
    } else {
        datapath::families()
    })?;
    Ok(ok(format!("Linux {} accepts the programs", KernelVersion::current()?)))
}

pub(super) fn bpffs(report: &Report) -> Result<Finding> {
    let is_mounted = rustix::fs::statfs("/sys/fs/bpf")?.f_type == libc::BPF_FS_MAGIC;
    Ok(match (is_mounted && Path::new(PINS).exists(), &report.node) {
        (true, _) => ok(format!("the maps and programs are pinned in {PINS}")),
        (false, None) => ok("nothing is pinned yet"),
        (false, Some(_)) => {
            fail(format!("{PINS} has gone, or something is mounted over it; restart the agent"))
        }
    })
}

fn eni_links<'a>(snapshot: &'a Snapshot, node: &'a NodeReport) -> impl Iterator<Item = &'a Link> {
    let in_use = node.pool.enis.iter().filter(|eni| eni.used > 0 || eni.state == EniState::Ready);
    in_use.filter_map(|eni| snapshot.link_with(eni.mac))
}

pub(super) async fn mtu(host: &Host, snapshot: &Snapshot, node: &NodeReport) -> Finding {
    let (eni_mtu, pod_mtu) = (u32::from(node.datapath.eni_mtu), u32::from(node.datapath.pod_mtu));
    let odd = eni_links(snapshot, node).filter(|link| link.mtu != eni_mtu);
    let odd = odd.map(|link| {
        fail(format!(
            "{} has an MTU of {}, and mtu.eni is {eni_mtu}; find what sets it",
            link.name, link.mtu
        ))
    });
    let mut findings: Vec<_> = odd.collect();
    for pod in &node.pods {
        let Some(link) = snapshot.links.get(&pod.link) else { continue };
        // The pod may have gone since the snapshot.
        let Ok(Some(inside)) = host.peer(link).await else { continue };
        let has = format!("{} has an MTU of {}", pod.pod, inside.mtu);
        if inside.mtu > eni_mtu.min(link.mtu) {
            findings.push(fail(format!(
                "{has}, but its way out carries {}; recreate the pod",
                eni_mtu.min(link.mtu)
            )));
        } else if link.mtu != pod_mtu {
            findings.push(warn(format!("{has}, and new pods get {pod_mtu}; recreate the pod")));
        }
    }
    together(
        findings.into_iter().take(10),
        format!("ENIs have an MTU of {eni_mtu}, and pods {pod_mtu}"),
    )
}

pub(super) fn rp_filter(snapshot: &Snapshot, node: &NodeReport) -> Finding {
    let veths = node.pods.iter().filter_map(|pod| snapshot.links.get(&pod.link));
    let wrong_values =
        eni_links(snapshot, node).chain(veths).flat_map(|link| sysctl::wrong_values(&link.name));
    let findings = wrong_values.take(10).map(|(name, value)| {
        fail(format!(
            "net/{name} must be {value}; find what keeps changing it, such as a file in sysctl.d"
        ))
    });
    together(findings, "rp_filter is loose and forwarding is on")
}

pub(super) fn other_cni(report: &Report) -> Finding {
    let mut findings = Vec::new();
    if Scanner::default().scan().aws_node {
        let grade = if report.node.is_some() { fail } else { warn };
        findings.push(grade(
            "aws-node runs on this node; `kubectl podlane migrate` keeps it off".to_owned(),
        ));
    }
    findings.extend(preferred_conflists().iter().map(|file| {
        fail(format!(
            "the runtime uses {}, which sorts before podlane's conflist; remove it",
            file.display()
        ))
    }));
    if report.state == AgentState::Serving {
        let missing = [CONFLIST, PLUGIN].into_iter().filter(|path| !Path::new(path).exists());
        findings.extend(missing.map(|path| fail(format!("{path} is missing; restart the agent"))));
    }
    together(findings, "no other CNI runs, and no conflist comes before podlane's")
}

pub(super) fn forward_policy() -> Finding {
    let chains = match firewall::Reader::new(datapath::families()).read() {
        Ruleset::Chains(chains) | Ruleset::WithIpsec(chains) => chains,
        Ruleset::Unreadable(error) => return fail(error),
    };
    let findings = chains.iter().filter(|chain| chain.drops_by_default).map(|chain| {
        fail(format!(
            "{chain} drops forwarded packets by default, which breaks every connection that no rule \
             accepts; set its policy to accept (`iptables -P FORWARD ACCEPT`)"
        ))
    });
    together(findings, "no chain drops forwarded packets by default")
}

pub(super) fn fast_path(node: &NodeReport) -> Finding {
    match (&node.datapath.foreign_rule, node.datapath.fast_path) {
        (None, true) => ok("no firewall rule applies to pods, so connections skip the stack"),
        (None, false) => ok("datapath.fastPath is false, so every connection crosses the stack"),
        (Some(rule), true) => {
            warn(format!("{rule}, and pods bypass it; set datapath.fastPath to auto"))
        }
        (Some(rule), false) => warn(format!(
            "connections take the stack, which is slower, because {rule}. If that is for certain \
             addresses only, list them in datapath.stackRanges"
        )),
    }
}

pub(super) fn network_managers(snapshot: &Snapshot, report: &Report) -> Finding {
    const EC2_NET_UTILS: &str =
        "ec2-net-utils manages the ENIs; remove it, or limit it to the primary ENI's own address";
    const CLOUD_SETUP: &str = "nm-cloud-setup manages the ENIs and wipes rules; disable \
                               nm-cloud-setup.service and its timer";
    let tables = snapshot.rules.iter().map(Rule::table).collect::<BTreeSet<_>>();
    let mut findings = Vec::new();
    // Table 10000 is the primary ENI's, which EKS's own images have.
    if tables.range(10_001..10_100).next().is_some() {
        findings.push(warn(EC2_NET_UTILS));
    }
    if tables.range(30_200..30_500).next().is_some()
        || Process::find(Daemon::NmCloudSetup).is_some()
    {
        findings.push(warn(CLOUD_SETUP));
    }
    let pooled = report
        .node
        .iter()
        .flat_map(|node| &node.pool.enis)
        .filter(|eni| eni.state == EniState::Ready);
    let is_reserved = |address: &std::net::Ipv4Addr| {
        report.node.iter().any(|node| node.pool.reserved.contains(address))
    };
    let on_host = |&address: &&std::net::Ipv4Addr| {
        snapshot.addresses().any(|own| own == *address) && !is_reserved(address)
    };
    let taken: Vec<_> = pooled.flat_map(|eni| &eni.addresses).filter(on_host).collect();
    if !taken.is_empty() {
        findings.push(fail(format!(
            "pods' addresses are on the host's links ({}), probably because {EC2_NET_UTILS}",
            joined(taken)
        )));
    }
    together(findings, "no host network manager interferes")
}
