//! Whether traffic is counted as well as it could be, by podlane and by others.

use anyhow::Result;
use podlane_messages::workload::CONNTRACK_ADVICE;
use podlane_state::peer_classes;

use super::{Finding, ok, together, warn};
use crate::{datapath, report::NodeReport, settings::Environment, store};

pub(super) fn examine(node: &NodeReport) -> Result<Finding> {
    let readers = node.datapath.conntrack_readers.iter().filter(|_| node.datapath.fast_path);
    let mut findings: Vec<_> = readers
        .map(|(pod, tool)| warn(format!("{pod} runs {tool}, which {CONNTRACK_ADVICE}")))
        .collect();
    if datapath::is_counting_off()? {
        return Ok(together(findings, "traffic.enabled is false, so no byte is counted"));
    }
    let topology = store::read_topology()?;
    let is_incomplete = topology.read_at.is_none() || !topology.failures.is_empty();
    // Any other limitation cannot be mended.
    let grade = if is_incomplete && !Environment::from_process()?.is_imds_only { warn } else { ok };
    findings.extend(peer_classes::limitations(&topology).into_iter().map(grade));
    Ok(together(findings, "bytes are counted by the VPC's subnets and routes"))
}
