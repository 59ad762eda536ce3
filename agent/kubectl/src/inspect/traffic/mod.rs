//! `kubectl podlane traffic`: the workloads by their bytes, with what those cost and what would save some of it.

mod prices;
mod savings;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::Result;
use podlane_messages::{
    output::{Output, duration, plain, table},
    question::Question,
    traffic::{NodeTraffic, TrafficRow, Volume},
};
use serde::Serialize;

use self::{
    prices::{Price, Prices},
    savings::Saving,
};
use super::{
    encryption::Encryption,
    session::{Agents, Answers, Missing, Privilege, paragraphs, some_of},
};

/// Rank the workloads by the bytes that they have sent and received, and by where the other end is
///
/// Each node has counted since podlane first ran on it after its boot.
#[derive(clap::Args)]
pub struct Traffic {
    /// Estimate a month's cost with these prices for a gigabyte, as in other-zone=0.01,nat-gateway=0.045,internet=0.09
    #[arg(long, value_name = "PEER=PRICE", value_delimiter = ',')]
    price: Vec<Price>,
    /// Show at most this many rows in the text; 0 shows all
    #[arg(long, default_value_t = 30)]
    limit: usize,
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct PricedTraffic {
    #[serde(flatten)]
    counted: TrafficRow,
    #[serde(skip_serializing_if = "Option::is_none")]
    monthly_cost: Option<f64>,
}

#[derive(Serialize)]
struct Ranked {
    traffic: Vec<PricedTraffic>,
    /// The shortest and the longest time for which a node has counted.
    seconds: [u32; 2],
    #[serde(skip_serializing_if = "Option::is_none")]
    monthly_cost: Option<f64>,
    savings: Vec<Saving>,
    /// Why some bytes are missing or are in a wider class, with the nodes for which that holds.
    limitations: BTreeMap<String, Vec<String>>,
    encryption: Encryption,
    #[serde(flatten)]
    missing: Missing,
}

impl Traffic {
    pub async fn run(&self) -> Result<()> {
        let session = self.agents.connect(Privilege::Tenant).await?;
        // A node keeps the counts of pods that have gone, and of what it has passed on to other nodes.
        let question = Question::Traffic { namespace: session.namespace() };
        let answers = session.ask(session.find_all().await?, &question).await?;
        let mut ranked = Ranked::of(answers, &self.price.iter().copied().collect::<Prices>());
        let rows: Vec<_> = ranked.traffic.iter().map(|row| &row.counted).collect();
        ranked.savings = session.in_time(savings::find(&session, &rows)).await?;
        self.output.print(&ranked, |it| it.describe(self.limit))?;
        ranked.missing.ensure_all_answered()
    }
}

impl Ranked {
    fn of(Answers { by_node, missing }: Answers<NodeTraffic>, prices: &Prices) -> Self {
        let (mut sums, mut limitations) =
            (BTreeMap::<_, (Volume, f64)>::new(), BTreeMap::<_, Vec<_>>::new());
        let times: BTreeSet<_> = by_node.values().map(|it| it.seconds).collect();
        let encryption =
            Encryption(by_node.iter().map(|(node, it)| (node.clone(), it.encrypts)).collect());
        for (node, counted) in by_node {
            for TrafficRow { namespace, workload, peer, volume } in counted.traffic {
                let (sum, cost) = sums.entry((namespace, workload, peer)).or_default();
                *sum += volume;
                *cost += prices.for_a_month(peer, &volume, counted.seconds);
            }
            counted
                .limitations
                .into_iter()
                .for_each(|text| limitations.entry(text).or_default().push(node.clone()));
        }
        let rounded = |cost: f64| (!prices.is_empty()).then(|| (cost * 100.0).round() / 100.0);
        let monthly_cost = rounded(sums.values().fold(0.0, |all, (_, cost)| all + cost));
        let row = |((namespace, workload, peer), (volume, cost))| PricedTraffic {
            counted: TrafficRow { namespace, workload, peer, volume },
            monthly_cost: rounded(cost),
        };
        let mut traffic: Vec<_> = sums.into_iter().map(row).collect();
        traffic.sort_by_key(|row| Reverse(row.counted.volume.total()));
        traffic.sort_by(|a, b| {
            b.monthly_cost.unwrap_or(0.0).total_cmp(&a.monthly_cost.unwrap_or(0.0))
        });
        let seconds = [times.first(), times.last()].map(|it| it.copied().unwrap_or(0));
        Self {
            traffic,
            seconds,
            monthly_cost,
            savings: Vec::new(),
            limitations,
            encryption,
            missing,
        }
    }

    fn describe(&self, limit: usize) -> String {
        let shown = self.traffic.iter().take(if limit == 0 { usize::MAX } else { limit });
        let with_cost = |[namespace, workload, peer, sent, received]: [String; 5],
                         cost: Option<String>| {
            [namespace, workload, peer, sent, received, cost.unwrap_or_default()]
        };
        let header = with_cost(
            TrafficRow::HEADER.map(Into::into),
            self.monthly_cost.map(|_| "A MONTH".into()),
        );
        let rows = shown.clone().map(|row| {
            with_cost(row.counted.cells(), row.monthly_cost.map(|it| format!("{it:.2}")))
        });

        let [shortest, longest] = self.seconds.map(|seconds| duration(seconds.into()));
        let time = if shortest == longest { longest } else { format!("{shortest} to {longest}") };
        let mut summary = vec![format!("The nodes have counted for {time}.")];
        summary.extend(
            self.monthly_cost.map(|cost| format!("At that rate, a month costs {cost:.2}.")),
        );
        let rest = self.traffic.len() - shown.len();
        summary.extend((rest > 0).then(|| format!("Pass --limit 0 for {rest} more rows.")));

        let savings = self.savings.iter().map(|it| plain(&it.advice));
        let limitations = self
            .limitations
            .iter()
            .map(|(text, nodes)| plain(&format!("On {}: {text}", some_of(nodes))));
        paragraphs([
            table(header.each_ref().map(String::as_str), rows),
            summary.join(" "),
            self.encryption.describe(),
            savings.collect::<Vec<_>>().join("\n"),
            limitations.collect::<Vec<_>>().join("\n"),
            self.missing.describe(),
        ])
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_nodes_counts_add_up_and_each_is_extended_to_a_month_by_its_own_time() {
        let node = |hours: u32, peer: &str, gigabytes: u64| {
            let row = json!({"namespace": "shop", "workload": "web", "workload_kind": "Deployment", "peer": peer, "sent_bytes": gigabytes << 30});
            from_value(json!({"traffic": [row], "seconds": hours * 3600, "limitations": [], "encrypts": true}))
                .unwrap()
        };
        let by_node = [
            ("a", node(1, "other-zone", 1)),
            ("b", node(10, "other-zone", 1)),
            ("c", node(1, "zone", 50)),
        ];
        let answers = Answers {
            by_node: by_node.map(|(name, it)| (name.to_owned(), it)).into(),
            missing: Missing::default(),
        };
        let ranked = Ranked::of(answers, &Prices::from_iter(["other-zone=0.01".parse().unwrap()]));
        assert_eq!(
            ranked.describe(1),
            "NAMESPACE  WORKLOAD        PEER        SENT     RECEIVED  A MONTH\n\
             shop       deployment/web  other-zone  2.0 GiB  0 B       8.03\n\n\
             The nodes have counted for 60m to 10h. At that rate, a month costs 8.03. Pass --limit 0 for 1 more rows.\n\n\
             Nitro encrypts the traffic among a, b, c."
        );
    }
}
