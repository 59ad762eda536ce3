//! Logs the connections that an audit has let through.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::Result;
use podlane_abi::wide::FlowKey;
use tracing::info;

use super::Causes;
use crate::datapath::Denials;

/// The most lines in one round. The counters have every connection.
const MOST_LINES: usize = 20;

#[derive(Default)]
pub struct AuditLog {
    total: u64,
    seen: BTreeSet<FlowKey>,
}

impl AuditLog {
    pub fn write_news(&mut self, denials: &Denials, causes: &Causes) -> Result<()> {
        let total = denials.counts()?.values().sum();
        if std::mem::replace(&mut self.total, total) == total {
            return Ok(());
        }
        let recent = denials.recent()?;
        let mut news = recent
            .iter()
            .filter(|(key, denial)| denial.cause.is_audit != 0 && !self.seen.contains(key));
        for (key, denial) in news.by_ref().take(MOST_LINES) {
            let ends = denial.connection;
            info!(
                client = %ends.src,
                server = %SocketAddr::new(ends.dst, ends.dst_port),
                protocol = key.protocol,
                policy = causes.name(denial.cause.ruling),
                "network policy would deny a connection"
            );
        }
        match news.count() {
            0 => {}
            connections => {
                info!(connections, "network policy would deny more; see `podlane flows`");
            }
        }
        self.seen = recent.into_keys().collect();
        Ok(())
    }
}
