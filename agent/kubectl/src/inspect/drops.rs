//! `kubectl podlane drops`: what the nodes have refused, added up.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::Result;
use podlane_messages::{
    drops::{self, DenialCount, DropRow},
    output::Output,
    question::Question,
};
use serde::Serialize;

use super::{
    scope::Scope,
    session::{Answers, Missing, Privilege, paragraphs},
};

/// Count the cluster's dropped and refused packets by reason, and its denied connections by policy
///
/// With --namespace or --pod, the packets are those that the pods' own nodes have dropped, and the connections
/// are those of the last two minutes.
#[derive(clap::Args)]
pub struct Drops {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Counted {
    drops: Vec<DropRow>,
    #[serde(flatten)]
    missing: Missing,
}

impl Drops {
    pub async fn run(&self) -> Result<()> {
        let (session, directory) = self.scope.connect(Privilege::Operator).await?;
        let question = Question::Drops { among: self.scope.addresses(&session, &directory)? };
        let Answers { by_node, missing } =
            session.ask::<Vec<DropRow>>(session.find_all().await?, &question).await?;
        let counted = Counted { drops: add_up(by_node.into_values().flatten()), missing };
        let describe =
            |it: &Counted| paragraphs([drops::describe(&it.drops), it.missing.describe()]);
        self.output.print(&counted, describe)?;
        counted.missing.ensure_all_answered()
    }
}

fn add_up(rows: impl Iterator<Item = DropRow>) -> Vec<DropRow> {
    let mut sums = BTreeMap::<_, (u64, BTreeMap<_, (u64, u64)>)>::new();
    for DropRow { reason, packets, advice, policies } in rows.filter(DropRow::has_occurred) {
        let (sum, by_policy) = sums.entry((reason, advice)).or_default();
        *sum += packets;
        for DenialCount { policy, direction, denied, audited } in policies {
            let sums = by_policy.entry((policy, direction)).or_default();
            *sums = (sums.0 + denied, sums.1 + audited);
        }
    }
    let count = |((policy, direction), (denied, audited))| DenialCount {
        policy,
        direction,
        denied,
        audited,
    };
    let mut rows = Vec::new();
    for ((reason, advice), (packets, by_policy)) in sums {
        rows.push(DropRow {
            reason,
            packets,
            advice,
            policies: by_policy.into_iter().map(count).collect(),
        });
    }
    rows.sort_by_key(|row| Reverse(row.packets));
    rows
}
