//! Compares the limit on the agent's memory with what a full flow table needs.

use super::{Finding, ok, warn};

/// The agent's own memory in a large cluster, and the maps of one family while they are empty.
const AGENT_MIB: u64 = 48;
const EMPTY_MAPS_MIB: u64 = 18;
/// What one connection takes in the flow table, in IPv4 and in IPv6.
const FLOW_BYTES: [u64; 2] = [185, 300];

pub(super) fn examine(limit: Option<u64>, max_flows: u32, has_ipv6: bool) -> Finding {
    let flows = (u64::from(max_flows) * FLOW_BYTES[usize::from(has_ipv6)]) >> 20;
    let need = AGENT_MIB + EMPTY_MAPS_MIB * (1 + u64::from(has_ipv6)) + flows;
    match limit {
        Some(bytes) if bytes >> 20 < need => warn(format!(
            "the agent's memory is limited to {} MiB, and with a full flow table it needs {need}, since the maps \
             count too. Raise or remove resources.limits.memory, or lower datapath.maxFlows",
            bytes >> 20
        )),
        None => warn(format!(
            "the agent cannot read the limit on its memory from /etc/podlane/memory-limit, which the chart mounts. \
             Make sure that resources.limits.memory allows the {need} MiB that it needs with a full flow table"
        )),
        Some(_) => {
            ok(format!("the agent may use the {need} MiB that it needs with a full flow table"))
        }
    }
}

#[cfg(test)]
mod tests {
    use podlane_messages::checks::Grade;

    use super::*;

    #[test]
    fn a_limit_must_cover_the_maps_and_the_charts_request_does() {
        let values: serde_json::Value =
            serde_saphyr::from_str(include_str!("../../../deploy/chart/values.yaml")).unwrap();
        let request = values["resources"]["requests"]["memory"].as_str().unwrap();
        let request: u64 = request.trim_end_matches("Mi").parse().unwrap();
        let mib = |mib: u64| Some(mib << 20);
        for (limit, flows, has_ipv6, grade) in [
            (mib(8192), 4_000_000, true, Grade::Ok),
            (None, 1000, false, Grade::Warn),
            (mib(request), 250_000, true, Grade::Ok),
            (mib(request), 1_000_000, false, Grade::Warn),
            (mib(64), 250_000, false, Grade::Warn),
        ] {
            assert_eq!(examine(limit, flows, has_ipv6).0, grade, "{limit:?}, {flows}");
        }
    }
}
