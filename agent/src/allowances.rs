//! The limits that EC2 puts on an instance's traffic. It queues or drops what exceeds them before the
//! node sees it, and only the ENA driver's counters tell.

use std::collections::BTreeMap;

use crate::{
    host::ethtool::{self, Counters},
    report::NodeReport,
};

pub struct Allowance {
    /// Its counter is this name, followed by `_allowance_exceeded`.
    pub name: &'static str,
    /// What to do about it, if exceeding it drops packets at once. Otherwise they are queued first.
    pub remedy: Option<&'static str>,
}

pub const ALLOWANCES: [Allowance; 5] = [
    Allowance { name: "bw_in", remedy: None },
    Allowance { name: "bw_out", remedy: None },
    Allowance { name: "pps", remedy: None },
    Allowance {
        name: "conntrack",
        remedy: Some("the security groups track too many connections; use a larger instance type"),
    },
    Allowance {
        name: "linklocal",
        remedy: Some("too many packets go to the VPC's DNS, IMDS and NTP; cache DNS on the node"),
    },
];

/// The driver's counters of each ENI, by the name of its link.
pub struct EniCounters(pub BTreeMap<String, Counters>);

impl EniCounters {
    pub fn read(node: &NodeReport) -> Self {
        let pools = [&node.pool].into_iter().chain(node.cards.iter().map(|card| &card.pool));
        let enis = pools.flat_map(|pool| &pool.enis).map(|eni| eni.mac);
        let macs: Vec<_> = enis.chain([node.instance.primary.mac]).collect();
        Self(ethtool::counters_of(&macs).unwrap_or_default())
    }

    /// How many packets have exceeded each allowance, for the links whose driver counts them.
    pub fn exceeded(&self) -> impl Iterator<Item = (&str, &'static Allowance, u64)> {
        self.0.iter().flat_map(|(link, counters)| {
            ALLOWANCES.iter().filter_map(move |allowance| {
                let packets = counters.get(&format!("{}_allowance_exceeded", allowance.name))?;
                Some((link.as_str(), allowance, *packets))
            })
        })
    }

    /// How many more connections the security groups can track.
    pub fn connections_available(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().filter_map(|(link, counters)| {
            Some((link.as_str(), *counters.get("conntrack_allowance_available")?))
        })
    }

    #[cfg(test)]
    pub fn of_one_link(counters: &[(&str, u64)]) -> Self {
        let counters = counters.iter().map(|&(name, value)| (name.to_owned(), value));
        Self([("ens5".to_owned(), counters.collect())].into())
    }
}
