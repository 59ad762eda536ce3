//! Logs the connections that an audit has let through.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddrV4},
};

use anyhow::Result;
use podlane_abi::FlowKey;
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
                client = %Ipv4Addr::from(ends.src),
                server = %SocketAddrV4::new(ends.dst.into(), ends.dst_port),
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
