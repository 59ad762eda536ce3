//! Adds up the connections between each client and each server's port, for `map` and `suggest`.

use std::collections::{BTreeMap, btree_map::Entry};

use anyhow::{Result, ensure};
use podlane_messages::record::{Edge, Party, Record, Verdict};

const MOST_EDGES: usize = 50_000;

type Key = (Verdict, String, Party, Party, Option<Party>);

#[derive(Default)]
pub struct EdgeTotals(BTreeMap<Key, Edge>);

impl EdgeTotals {
    /// Counts each connection at its last record, which is `is_final` for one that is still open. Returns the new edges.
    pub fn add(&mut self, records: Vec<Record>, is_final: bool) -> Result<Vec<Edge>> {
        let mut news = Vec::new();
        for mut record in records {
            let is_counted = match record.verdict {
                Verdict::Opened => is_final,
                Verdict::Closed => true,
                Verdict::Denied | Verdict::Audited => !is_final,
            };
            let bytes = [&mut record.sent_bytes, &mut record.received_bytes]
                .map(|it| it.replace(0).unwrap_or(0));
            record.source.port = 0;
            if record.verdict == Verdict::Closed {
                record.verdict = Verdict::Opened;
            }
            let id = self.0.len();
            ensure!(
                id < MOST_EDGES,
                "it has more than {MOST_EDGES} pairs of a client and a server"
            );
            let Record { verdict, protocol, source, destination, backend, .. } = record.clone();
            let edge = match self.0.entry((verdict, protocol, source, destination, backend)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    news.push(Edge { id, connections: 0, record });
                    place.insert(news[news.len() - 1].clone())
                }
            };
            if is_counted {
                edge.connections += 1;
                // An audited connection has its bytes in the edge of the allowed ones.
                let sums = [&mut edge.record.sent_bytes, &mut edge.record.received_bytes];
                for (sum, bytes) in
                    sums.into_iter().zip(bytes).filter(|_| verdict == Verdict::Opened)
                {
                    *sum.get_or_insert_default() += bytes;
                }
            }
        }
        Ok(news)
    }

    pub fn edges(self) -> Vec<Edge> {
        self.0.into_values().collect()
    }
}
