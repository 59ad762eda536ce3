//! Tells of new denials: an audit's go to the log, and a pod whose connection is denied gets an Event.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::Result;
use podlane_abi::wide::{Denial, FlowKey};
use podlane_cni::protocol::PodName;
use podlane_policy::Facts;
use tracing::info;

use super::{Causes, Interfaces};
use crate::{
    audience::Audience,
    datapath::Denials,
    hosts::Hosts,
    names::protocol_name,
    notices::{Notices, Reason, Subject},
};

/// The most lines of the log in one round. The counters have every connection.
const MOST_LINES: usize = 20;
/// A pod gets at most one Event in this time, and the node's pods at most [`MOST_EVENTS`] together.
const EVENT_PAUSE: Duration = Duration::from_mins(1);
const MOST_EVENTS: usize = 20;

#[derive(Default)]
pub struct DenialReports {
    total: u64,
    seen: BTreeSet<(FlowKey, u32)>,
    limit: EventLimit,
}

/// Who has which address, and where Events go.
pub struct Recipients<'a> {
    pub interfaces: &'a Interfaces,
    pub facts: &'a Facts,
    pub notices: &'a Notices,
}

/// When each pod has had its last Event.
#[derive(Default)]
struct EventLimit(BTreeMap<PodName, Instant>);

impl EventLimit {
    fn admits(&mut self, pod: &PodName, now: Instant) -> bool {
        self.0.retain(|_, at| now.duration_since(*at) < EVENT_PAUSE);
        let has_room = self.0.len() < MOST_EVENTS && !self.0.contains_key(pod);
        self.0.extend(has_room.then(|| (pod.clone(), now)));
        has_room
    }
}

impl DenialReports {
    pub fn tell_news(
        &mut self,
        denials: &Denials,
        causes: &Causes,
        recipients: &Recipients<'_>,
    ) -> Result<()> {
        let total = denials.counts()?.values().sum();
        if mem::replace(&mut self.total, total) == total {
            return Ok(());
        }
        let (recent, hosts) = (denials.recent()?, Hosts::open()?);
        let all = recent.iter().map(|(&key, denial)| (key, denial.cause.is_audit));
        let seen = mem::replace(&mut self.seen, all.collect());
        let news = recent.iter().filter(|&(&key, it)| !seen.contains(&(key, it.cause.is_audit)));
        // A new agent also finds the denials of rules that have gone since.
        let news = news.filter(|(_, it)| causes.has(it.cause.ruling));
        let (denied, audited): (Vec<_>, Vec<_>) = news.partition(|(_, it)| it.cause.is_audit == 0);
        log_audited(&audited, causes, &hosts);
        let now = Instant::now();
        for (key, denial) in denied {
            for end in [denial.connection.src, denial.connection.dst] {
                if let Some((pod, _)) = recipients.interfaces.get(&end)
                    && self.limit.admits(pod, now)
                {
                    let message = recipients.describe((pod, end), (key, denial), causes, &hosts);
                    recipients.notices.record(
                        Subject::Pod(pod.clone()),
                        Reason::ConnectionDenied,
                        message,
                    );
                }
            }
        }
        Ok(())
    }
}

fn log_audited(news: &[(&FlowKey, &Denial)], causes: &Causes, hosts: &Hosts) {
    for (key, denial) in news.iter().take(MOST_LINES) {
        let ends = denial.connection;
        info!(
            client = %ends.src,
            server = %SocketAddr::new(ends.dst, ends.dst_port),
            host = hosts.names(&ends).first(),
            protocol = key.protocol,
            policy = causes.name(denial.cause.ruling),
            lookup = hosts.finding(key, denial).map(|it| it.to_string()),
            "network policy would deny a connection"
        );
    }
    if news.len() > MOST_LINES {
        info!(
            connections = news.len() - MOST_LINES,
            "network policy would deny more; see `podlane flows`"
        );
    }
}

impl Recipients<'_> {
    fn pod_at(&self, address: IpAddr) -> Option<String> {
        let local = self.interfaces.get(&address).map(|(name, _)| name.to_string());
        // A remote pod goes by its namespace, its name and its uid.
        local.or_else(|| Some(self.facts.remote_pod_at(address)?.rsplit_once('/')?.0.to_owned()))
    }

    /// The Event for the pod at `own`. It has nothing that differs between two attempts, so repeats are dropped.
    /// Whoever has rights in the pod's namespace can read it, so it has no name from another.
    fn describe(
        &self,
        (pod, own): (&PodName, IpAddr),
        (key, denial): (&FlowKey, &Denial),
        causes: &Causes,
        hosts: &Hosts,
    ) -> String {
        let (ends, readers) = (denial.connection, Audience::Tenant(pod.namespace.clone()));
        let (way, peer) = if own == ends.src { ("to", ends.dst) } else { ("from", ends.src) };
        let host = || hosts.names(&ends).into_iter().next().filter(|_| own == ends.src);
        let peer = self
            .pod_at(peer)
            .filter(|name| readers.owns(name))
            .or_else(host)
            .map_or(peer.to_string(), |name| format!("{name} ({peer})"));
        let (port, protocol) = (ends.dst_port, protocol_name(key.protocol));
        let pods = [ends.src, ends.dst].map(|address| self.pod_at(address));
        let disclosure = readers.disclosure(pods.each_ref().map(Option::as_deref), false);
        let ruling = denial.cause.ruling;
        let policy = disclosure
            .map(|it| it.policy(&causes.name(ruling), causes.direction(ruling)))
            .unwrap_or_default();
        let finding = hosts
            .finding(key, denial)
            .filter(|_| own == ends.src)
            .map(|it| format!(": {it}"))
            .unwrap_or_default();
        format!("A connection {way} {peer} on {port}/{protocol} was denied by {policy}{finding}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_gets_one_event_in_a_minute_and_a_node_twenty() {
        let (mut limit, start) = (EventLimit::default(), Instant::now());
        let mut admitted = |pods: u32, seconds| {
            let pod = |number: u32| PodName { namespace: "a".into(), name: number.to_string() };
            let now = start + Duration::from_secs(seconds);
            (0..pods).filter(|&number| limit.admits(&pod(number), now)).count()
        };
        assert_eq!(
            [admitted(1, 0), admitted(1, 59), admitted(50, 59), admitted(50, 60)],
            [1, 0, 19, 1]
        );
    }
}
