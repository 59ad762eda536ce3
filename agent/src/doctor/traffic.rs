//! Whether traffic is counted as well as it could be, by podlane and by others.

use anyhow::Result;
use podlane_ipam::Topology;
use podlane_messages::workload::CONNTRACK_ADVICE;
use podlane_state::peer_classes;

use super::{Finding, ok, together, warn};
use crate::{datapath, report::NodeReport, store};

pub(super) fn examine(node: &NodeReport) -> Result<Finding> {
    let readers = node.datapath.conntrack_readers.iter().filter(|_| node.datapath.fast_path);
    let mut findings: Vec<_> = readers
        .map(|(pod, tool)| warn(format!("{pod} runs {tool}, which {CONNTRACK_ADVICE}")))
        .collect();
    if datapath::is_counting_off()? {
        return Ok(together(findings, "traffic.enabled is false, so no byte is counted"));
    }
    let topology = store::read_topology()?;
    let grade = if is_denied_anything(&topology) { warn } else { ok };
    findings.extend(peer_classes::limitations(&topology).into_iter().map(grade));
    Ok(together(findings, "bytes are counted by the VPC's subnets and routes"))
}

/// Any other limitation passes by itself, or cannot be mended.
fn is_denied_anything(topology: &Topology) -> bool {
    topology.read_at.is_some() && !topology.failures.is_empty()
}
