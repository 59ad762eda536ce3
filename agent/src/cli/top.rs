//! `podlane top`: what each pod has in the node's tables.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::Result;
use kubectl_podlane::survey::{Ranking, Usage};
use podlane_abi::{Route, Side};

use super::{names::Names, output::Output, source};
use crate::{
    clock,
    datapath::{Denials, FlowTable},
};

/// Rank the node's pods by connections, SNAT ports or denied connections
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    ranking: Ranking,
    #[command(flatten)]
    output: Output,
}

struct Tally<'a> {
    names: &'a Names,
    by_pod: BTreeMap<&'a str, Usage>,
}

impl Tally<'_> {
    fn count(&mut self, address: IpAddr, column: fn(&mut Usage) -> &mut u32) {
        if let Some(pod) = self.names.pod(address) {
            let unused = || Usage { pod: pod.to_owned(), ..Usage::default() };
            *column(self.by_pod.entry(pod).or_insert_with(unused)) += 1;
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let (names, now) = (Names::of(&source::report_or_warn()), clock::second());
    let mut tally = Tally { names: &names, by_pod: BTreeMap::new() };
    // While the table is being resized, a connection can be in both.
    let mut seen = BTreeSet::new();
    for table in [FlowTable::current()?, FlowTable::previous()?] {
        table.for_each(|key, flow| {
            if flow.is_reply() || flow.expires < now || !seen.insert(key) {
                return;
            }
            if key.side == Side::POD {
                tally.count(key.tuple.src, |usage| &mut usage.flows);
            }
            if flow.exit == Side::POD {
                tally.count(flow.tuple.dst, |usage| &mut usage.flows);
            }
            if flow.route().has(Route::MASQUERADED) {
                tally.count(key.tuple.src, |usage| &mut usage.snat_ports);
            }
        })?;
    }
    for denial in Denials::open()?.recent()?.values().filter(|it| it.cause.is_audit == 0) {
        for end in [denial.connection.src, denial.connection.dst] {
            tally.count(end, |usage| &mut usage.denied);
        }
    }
    let mut rows = tally.by_pod.into_values().collect();
    args.ranking.apply(&mut rows, |usage| usage);
    args.output.list(&rows, Usage::HEADER, Usage::cells)
}
