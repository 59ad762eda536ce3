//! What each pod uses of its node's flow table, as both `top` commands rank it.

use serde::{Deserialize, Serialize};

/// What one pod has in its node's tables. This is also a row of `podlane top`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub pod: String,
    /// The connections that it has opened or accepted.
    pub flows: u32,
    pub snat_ports: u32,
    /// Connections from it or to it that network policy has denied in the last two minutes.
    pub denied: u32,
    /// Packets from it or to it that the programs have dropped since it started.
    pub drops: u64,
}

#[derive(clap::Args)]
pub struct Ranking {
    /// What to rank the pods by
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    sort_by: Measure,
    /// Show at most this many; 0 shows all
    #[arg(long, default_value_t = 20)]
    limit: usize,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Measure {
    #[default]
    Flows,
    SnatPorts,
    Denied,
    Drops,
}

impl Ranking {
    pub fn apply<T>(&self, rows: &mut Vec<T>, usage: impl Fn(&T) -> &Usage) {
        let measure = |usage: &Usage| match self.sort_by {
            Measure::Flows => usage.flows.into(),
            Measure::SnatPorts => usage.snat_ports.into(),
            Measure::Denied => usage.denied.into(),
            Measure::Drops => usage.drops,
        };
        rows.sort_by_key(|row| std::cmp::Reverse(measure(usage(row))));
        if self.limit > 0 {
            rows.truncate(self.limit);
        }
    }
}

impl Usage {
    pub const HEADER: [&str; 5] = ["POD", "FLOWS", "SNAT PORTS", "DENIED", "DROPS"];

    pub fn cells(&self) -> [String; 5] {
        let [flows, ports, denied] =
            [self.flows, self.snat_ports, self.denied].map(|n| n.to_string());
        [self.pod.clone(), flows, ports, denied, self.drops.to_string()]
    }
}
