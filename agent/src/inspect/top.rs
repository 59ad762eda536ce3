//! What each pod has in the node's tables.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use podlane_abi::{Route, Side};
use podlane_messages::usage::Usage;

use crate::{
    datapath::{Denials, FlowTable, PodDrops, pod_drops},
    names::Names,
    report::Report,
};

struct Tally<'a> {
    names: &'a Names,
    by_pod: BTreeMap<&'a str, Usage>,
}

impl Tally<'_> {
    fn add(&mut self, address: IpAddr, change: impl FnOnce(&mut Usage)) {
        if let Some(pod) = self.names.pod(address) {
            let unused = || Usage { pod: pod.to_owned(), ..Usage::default() };
            change(self.by_pod.entry(pod).or_insert_with(unused));
        }
    }
}

pub fn list(report: &Report) -> Result<Vec<Usage>> {
    let names = Names::of(report);
    let mut tally = Tally { names: &names, by_pod: BTreeMap::new() };
    for (key, flow) in FlowTable::connections(|_, _| true)? {
        if key.side == Side::POD {
            tally.add(key.tuple.src, |usage| usage.flows += 1);
        }
        if flow.exit == Side::POD {
            tally.add(flow.tuple.dst, |usage| usage.flows += 1);
        }
        if flow.route().has(Route::MASQUERADED) {
            tally.add(key.tuple.src, |usage| usage.snat_ports += 1);
        }
    }
    for denial in Denials::open()?.recent()?.values().filter(|it| it.cause.is_audit == 0) {
        for end in [denial.connection.src, denial.connection.dst] {
            tally.add(end, |usage| usage.denied += 1);
        }
    }
    for PodDrops { address, packets, .. } in pod_drops()? {
        tally.add(address, |usage| usage.drops += packets);
    }
    Ok(tally.by_pod.into_values().collect())
}
