//! What has happened to a connection. `observe` and the connection log write the same records.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use crate::{output::plain, traffic::size, workload::Workload};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Opened,
    Closed,
    Denied,
    /// Network policy would deny it, and only records that
    Audited,
}

/// What has become of a connection so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Answered,
    /// The server's host has said that nothing listens at the port.
    Refused,
    /// It was answered, and then one end has aborted it.
    Reset,
    #[default]
    Unanswered,
    Denied,
}

/// All connections between a client and a server's port that have one verdict. Its record has their bytes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Edge {
    /// A later edge of the same node with this number replaces it.
    pub id: usize,
    pub connections: u64,
    pub record: Record,
}

/// A line of an observer's JSON.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Line {
    Record(Box<Record>),
    /// So many records have come too fast, and are left out.
    Lost {
        time: String,
        lost: u64,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// When it was noticed, as in RFC 3339.
    pub time: String,
    /// Only `kubectl podlane observe` fills this in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub verdict: Verdict,
    #[serde(default)]
    pub outcome: Outcome,
    /// The client's bytes so far, and then the server's. They count from when an observer has come, and are absent if
    /// the node had no room for them.
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    pub protocol: String,
    pub source: Party,
    pub destination: Party,
    /// Where a Service or a host port has led it.
    pub backend: Option<Party>,
    pub policy: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lookup: Option<LookupFinding>,
    /// It is from before the observer has started, and the connection is still open.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub already_open: bool,
}

/// Why none of the client's rules with domain names has allowed a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "finding", rename_all = "kebab-case")]
pub enum LookupFinding {
    NeverAsked,
    AskedTooLongAgo {
        /// As in RFC 3339. It is absent if the pod has asked again since.
        expired_at: Option<String>,
    },
    NameNotAllowed,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Party {
    pub address: IpAddr,
    pub port: u16,
    pub name: Option<String>,
    #[serde(flatten)]
    pub workload: Option<Workload>,
    /// The node of a pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// A pod's labels. Only `suggest` asks for them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<BTreeMap<String, String>>,
    /// It belongs to another namespace, and the reader may not know its name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hidden: bool,
    /// The name by which the client has last looked the address up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Other names that have led the client to it lately.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_hosts: Vec<String>,
}

impl Party {
    pub fn new(address: IpAddr, port: u16, name: Option<String>) -> Self {
        let (workload, node, zone, labels, host) = (None, None, None, None, None);
        Self {
            address,
            port,
            name,
            workload,
            node,
            zone,
            labels,
            hidden: false,
            host,
            other_hosts: Vec::new(),
        }
    }

    pub fn namespace(&self) -> Option<&str> {
        Some(self.name.as_ref()?.split_once('/')?.0)
    }
}

/// Which records to show. The options narrow each other.
#[derive(Default, clap::Args)]
pub struct RecordFilter {
    /// Only the connections of this pod, as NAME or NAMESPACE/NAME
    #[arg(long)]
    pub pod: Option<String>,
    /// Only the connections from or to this port
    #[arg(long)]
    pub port: Option<u16>,
    /// Only these verdicts
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    pub verdict: Vec<Verdict>,
}

impl Record {
    pub fn parties(&self) -> impl Iterator<Item = &Party> {
        [&self.source, &self.destination].into_iter().chain(&self.backend)
    }

    pub fn server(&self) -> &Party {
        self.backend.as_ref().unwrap_or(&self.destination)
    }
}

impl RecordFilter {
    pub fn admits(&self, record: &Record, namespace: Option<&str>) -> bool {
        let is = |wanted: &str, name: &str| wanted.trim().eq_ignore_ascii_case(name);
        let is_meant = |party: &Party| {
            let full = party.name.as_deref().unwrap_or_default();
            let (its_namespace, name) = full.split_once('/').unwrap_or_default();
            namespace.is_none_or(|wanted| is(wanted, its_namespace))
                && self.pod.as_deref().is_none_or(|wanted| is(wanted, full) || is(wanted, name))
        };
        (self.verdict.is_empty() || self.verdict.contains(&record.verdict))
            && self.port.is_none_or(|port| record.parties().any(|party| party.port == port))
            && record.parties().any(is_meant)
    }

    /// Whether it admits only what network policy has denied, or would have.
    pub fn is_for_denials(&self) -> bool {
        let is_denial = |verdict| matches!(verdict, &Verdict::Denied | &Verdict::Audited);
        !self.verdict.is_empty() && self.verdict.iter().all(is_denial)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl fmt::Display for Party {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", std::net::SocketAddr::new(self.address, self.port))?;
        self.name
            .as_ref()
            .or(self.host.as_ref())
            .iter()
            .try_for_each(|name| write!(formatter, " ({})", plain(name)))
    }
}

impl fmt::Display for LookupFinding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NeverAsked => {
                write!(formatter, "the client never asked a trusted resolver for this address")
            }
            Self::AskedTooLongAgo { expired_at } => {
                write!(formatter, "the client asked for this address too long ago")?;
                expired_at
                    .iter()
                    .try_for_each(|time| write!(formatter, ", and it expired at {}", plain(time)))
            }
            Self::NameNotAllowed => {
                write!(formatter, "no rule allows this port for the name that the client asked for")
            }
        }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { time, node, verdict, protocol, source, destination, backend, policy, .. } = self;
        write!(formatter, "{time}  ")?;
        node.iter().try_for_each(|node| write!(formatter, "{node}  "))?;
        write!(formatter, "{verdict}  {protocol}  {source} -> {destination}")?;
        backend.iter().try_for_each(|backend| write!(formatter, " -> {backend}"))?;
        if matches!(verdict, Verdict::Opened | Verdict::Closed) {
            write!(formatter, "  {}", self.outcome)?;
        }
        if let (Verdict::Closed, Some(sent), Some(received)) =
            (verdict, self.sent_bytes, self.received_bytes)
        {
            write!(formatter, ", {} sent, {} received", size(sent), size(received))?;
        }
        policy.iter().try_for_each(|policy| write!(formatter, "  by {}", plain(policy)))?;
        self.lookup.iter().try_for_each(|finding| write!(formatter, ": {finding}"))?;
        if self.already_open { write!(formatter, "  (already open)") } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(name: &str) -> Record {
        let party = |port, name: &str| Party::new([10, 0, 0, 1].into(), port, Some(name.into()));
        Record {
            time: "now".into(),
            node: None,
            verdict: Verdict::Denied,
            outcome: Outcome::Denied,
            sent_bytes: Some(0),
            received_bytes: Some(0),
            protocol: "tcp".into(),
            source: party(4000, name),
            destination: party(80, "data/db"),
            backend: None,
            policy: None,
            lookup: None,
            already_open: false,
        }
    }

    #[test]
    fn filters_narrow_each_other() {
        for (pod, namespace, port, verdict, is_shown) in [
            (None, None, None, None, true),
            (Some("WEB"), Some("shop"), Some(80), Some(Verdict::Denied), true),
            (Some("data/db"), None, None, None, true),
            (Some("web"), Some("data"), None, None, false),
            (None, Some("other"), None, None, false),
            (None, None, Some(81), None, false),
            (None, None, None, Some(Verdict::Opened), false),
        ] {
            let filter =
                RecordFilter { pod: pod.map(Into::into), port, verdict: Vec::from_iter(verdict) };
            assert_eq!(
                filter.admits(&record("shop/web"), namespace),
                is_shown,
                "{pod:?}, {namespace:?}"
            );
        }
    }

    #[test]
    fn a_name_stays_text() {
        assert!(!record("a\n\u{1b}[2J").to_string().contains(char::is_control));
    }
}
