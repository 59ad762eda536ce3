//! Runs scenarios, and describes each outcome in the form in which the table states it.

use std::collections::BTreeSet;
use std::io::ErrorKind::{ConnectionRefused, PermissionDenied, TimedOut, WouldBlock};
use std::io::{self, Read};
use std::net::IpAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use podlane_tests::{Connection, Context, Family, Protocol, Reply, Result, ensure, in_parallel};

use crate::testbed::{NODES, Testbed};

/// This is longer than conntrack or podlane remembers a UDP flow of one round trip.
const IDLE: Duration = Duration::from_secs(35);

#[derive(Clone)]
pub struct Scenario {
    /// What the target is, for a person to read.
    pub label: String,
    pub client: &'static str,
    pub target: (IpAddr, u16),
    /// How many connections it takes to meet every backend.
    pub samples: usize,
    /// `refused`, `dropped`, or a sorted list such as `far saw client, near saw client`.
    pub expected: String,
}

fn describe(testbed: &Testbed, outcome: Result<Reply>) -> String {
    match outcome {
        Ok(Reply { source, server }) => {
            let host = testbed.hosts.iter().find(|(_, host)| host.ips.contains(&source.ip()));
            format!(
                "{server} saw {}",
                host.map_or_else(|| source.to_string(), |(name, _)| (*name).into())
            )
        }
        Err(error) => match error.downcast_ref().map(io::Error::kind) {
            Some(ConnectionRefused) => "refused".into(),
            Some(TimedOut | WouldBlock) => "dropped".into(),
            _ => format!("{error:#}"),
        },
    }
}

fn round_trip(connection: &Connection) -> Result<Reply> {
    connection.round_trip().or_else(|error| {
        // The sender's own firewall has stopped the datagram. If that was a refusal, one follows.
        if error.downcast_ref().map(io::Error::kind) == Some(PermissionDenied) {
            (&connection.socket).read_exact(&mut [0])?;
        }
        Err(error)
    })
}

impl Scenario {
    /// Returns every distinct outcome, and the last connection if that worked.
    pub fn observe(&self, testbed: &Testbed, protocol: Protocol) -> (String, Option<Connection>) {
        let (mut outcomes, mut last) = (BTreeSet::new(), None);
        for _ in 0..self.samples {
            last = None;
            let outcome = Connection::open(testbed.netns(self.client), protocol, self.target)
                .and_then(|connection| {
                    round_trip(&connection).inspect(|_| last = Some(connection))
                });
            outcomes.insert(describe(testbed, outcome));
            if last.is_none() {
                break;
            }
        }
        (Vec::from_iter(outcomes).join(", "), last)
    }

    pub fn mismatch(&self, protocol: Protocol, found: &str) -> String {
        let Self { client, label, expected, target, .. } = self;
        let family = Family::of(target.0);
        format!(
            "{protocol:?} in {family:?} from {client} to {label}: expected \"{expected}\", found \"{found}\""
        )
    }
}

/// The nodes' flow tables and conntrack entries, each on a line that starts with its node.
fn entries_of_nodes(testbed: &Testbed) -> Result<String> {
    let list = |node| {
        let script =
            format!("podlane flows --limit 0 | cat - /proc/net/nf_conntrack | sed 's/^/{node} /'");
        testbed.lab.sh(node, &script)
    };
    NODES.into_iter().map(list).collect()
}

/// The lines that have the connection's source port.
fn lines_about(connection: &Connection, entries: &str) -> String {
    let source = connection.socket.local_addr().ok().and_then(|address| address.as_socket());
    let port = source.map_or(0, |source| source.port());
    let spellings = [format!(":{port} "), format!("port={port} ")];
    let lines = entries.lines().filter(|line| spellings.iter().any(|it| line.contains(it)));
    lines.collect::<Vec<_>>().join("\n")
}

/// Connections that worked, and have been left alone since.
#[derive(Default)]
pub struct IdleConnections {
    connections: Vec<(Scenario, Protocol, Connection)>,
    since: Option<Instant>,
}

impl IdleConnections {
    /// Runs every scenario over both protocols, all at once and with no second try.
    pub fn open(&mut self, testbed: &Testbed, scenarios: &[Scenario]) -> Result<()> {
        let cases = scenarios
            .iter()
            .flat_map(|scenario| Protocol::BOTH.map(|protocol| (scenario, protocol)));
        let results = in_parallel(cases, |(scenario, protocol)| {
            (scenario, protocol, scenario.observe(testbed, protocol))
        });
        let (total, mut mismatches) = (results.len(), Vec::new());
        for (scenario, protocol, (found, connection)) in results {
            if found == scenario.expected {
                self.connections
                    .extend(connection.map(|connection| (scenario.clone(), protocol, connection)));
            } else {
                mismatches.push(scenario.mismatch(protocol, &found));
            }
        }
        self.since = Some(Instant::now());
        ensure!(
            mismatches.is_empty(),
            "{} of {total} cases:\n{}",
            mismatches.len(),
            mismatches.join("\n")
        );
        eprintln!("{total} cases agree");
        Ok(())
    }

    /// Sends more than one packet holds over each, so that UDP is fragmented both ways.
    pub fn resume(&self, testbed: &Testbed) -> Result<()> {
        sleep(IDLE.saturating_sub(self.since.context("the table did not run")?.elapsed()));
        // A reset removes the entries that would explain it, so they are read first.
        let entries = entries_of_nodes(testbed)?;
        let mismatch = |(scenario, protocol, connection): &(Scenario, Protocol, Connection)| {
            // The narrow hop would drop the fragments of that host's reply.
            let is_narrow = scenario.expected.starts_with("internet");
            // In IPv6, the first datagram that is too big is lost, and only a client sends again.
            let is_ipv6 = scenario.target.0.is_ipv6();
            // A node never learns a smaller MTU towards an address of its own.
            let is_to_itself = testbed.hosts[scenario.client].node == Some(scenario.client)
                && testbed.hosts[scenario.client].ips.contains(&scenario.target.0);
            let cannot_adapt = is_ipv6 && (scenario.client == "peer" || is_to_itself);
            let is_narrow = *protocol == Protocol::Udp && (is_narrow || cannot_adapt);
            let payload = vec![7; if is_narrow { 1000 } else { 12_000 }];
            let found = describe(
                testbed,
                connection.exchange(&payload).or_else(|error| {
                    if is_ipv6 { connection.exchange(&payload) } else { Err(error) }
                }),
            );
            let is_expected = scenario.expected.split(", ").any(|expected| expected == found);
            (!is_expected).then(|| {
                let known = lines_about(connection, &entries);
                format!(
                    "{}. Before that, the nodes had:\n{known}",
                    scenario.mismatch(*protocol, &found)
                )
            })
        };
        // Only a few connections send at once, because more would overflow a server's socket
        // buffer.
        let shares = self.connections.chunks(self.connections.len().div_ceil(6).max(1));
        let mismatches = in_parallel(shares, |share| {
            share.iter().filter_map(mismatch).take(4).collect::<Vec<_>>()
        });
        let mismatches = mismatches.concat();
        ensure!(mismatches.is_empty(), "among others:\n{}", mismatches.join("\n"));
        Ok(())
    }
}
