//! The vertices and the edges of the map.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use podlane_messages::{
    output::plain,
    record::{Edge, Party, Verdict},
    traffic::size,
};
use serde::Serialize;

/// More unnamed clients than this are drawn as one.
const MOST_OUTSIDE_CLIENTS: usize = 5;
const PORTS_IN_A_LABEL: usize = 3;

#[derive(Default, Serialize)]
pub struct Graph {
    pub title: String,
    pub vertices: Vec<Vertex>,
    pub edges: Vec<Link>,
    pub notes: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Vertex {
    /// With its namespace, if it has one.
    pub name: String,
    /// A workload's kind, `Service` or `Host`.
    pub kind: String,
}

/// The connections from one vertex to another.
#[derive(Default, Serialize)]
pub struct Link {
    /// Both are places in the list of vertices.
    pub from: usize,
    pub to: usize,
    pub ports: BTreeSet<String>,
    pub connections: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub denied: u64,
    pub audited: u64,
    /// What has denied them, or would have.
    pub policies: BTreeSet<String>,
}

impl Vertex {
    const HOST: &str = "Host";

    fn new(kind: &str, name: &str) -> Self {
        Self { name: plain(name), kind: plain(kind) }
    }

    fn of(party: &Party) -> Self {
        match (&party.workload, party.namespace()) {
            (Some(workload), Some(namespace)) => {
                Self::new(&workload.kind, &format!("{namespace}/{}", workload.name))
            }
            _ if party.hidden => Self::new("Hidden", "another namespace"),
            _ => Self::new(
                Self::HOST,
                party.name.as_ref().or(party.host.as_ref()).unwrap_or(&party.address.to_string()),
            ),
        }
    }

    pub fn lines(&self) -> [String; 2] {
        [self.name.clone(), self.kind.clone()]
    }

    /// The colour that fills it.
    pub fn colour(&self) -> &'static str {
        match self.kind.as_str() {
            "Service" => "#fdf0c8",
            Self::HOST | "Hidden" => "#ececec",
            _ => "#dbeafe",
        }
    }
}

impl Link {
    fn add(&mut self, Edge { connections, record, .. }: &Edge, server: &Party) {
        let has_ports = ["tcp", "udp", "sctp"].contains(&record.protocol.as_str());
        self.ports.insert(plain(&if has_ports {
            format!("{}/{}", server.port, record.protocol)
        } else {
            record.protocol.clone()
        }));
        *match record.verdict {
            Verdict::Opened | Verdict::Closed => &mut self.connections,
            Verdict::Denied => &mut self.denied,
            Verdict::Audited => &mut self.audited,
        } += connections;
        self.sent_bytes += record.sent_bytes.unwrap_or(0);
        self.received_bytes += record.received_bytes.unwrap_or(0);
        self.policies.extend(record.policy.as_deref().map(plain));
    }

    pub fn port_list(&self) -> String {
        let rest = (self.ports.len() > PORTS_IN_A_LABEL).then_some("…");
        self.ports
            .iter()
            .map(String::as_str)
            .take(PORTS_IN_A_LABEL)
            .chain(rest)
            .collect::<Vec<_>>()
            .join(" ")
    }

    pub fn lines(&self) -> Vec<String> {
        let bytes = (self.connections > 0).then(|| size(self.sent_bytes + self.received_bytes));
        let findings = [(self.denied, "denied"), (self.audited, "audited")]
            .into_iter()
            .filter(|(count, _)| *count > 0);
        [self.port_list()]
            .into_iter()
            .chain(bytes)
            .chain(findings.map(|(count, word)| format!("{count} {word}")))
            .collect()
    }

    pub fn colour(&self) -> &'static str {
        match (self.denied, self.audited) {
            (1.., _) => "#c81e1e",
            (_, 1..) => "#b45309",
            _ => "#475569",
        }
    }
}

impl Graph {
    pub fn of(edges: &[Edge], limit: usize) -> Self {
        let is_unnamed = |party: &Party| party.name.is_none() && !party.hidden;
        let outside: BTreeSet<IpAddr> = edges
            .iter()
            .map(|it| &it.record.source)
            .filter(|it| is_unnamed(it))
            .map(|it| it.address)
            .collect();
        // A connection from before the watch lacks the name that its client had looked up.
        let servers = edges.iter().map(|it| &it.record.destination);
        let hosts: BTreeMap<_, _> =
            servers.filter_map(|it| Some((it.address, it.host.as_ref()?))).collect();
        let mut links = BTreeMap::<_, Link>::new();
        for edge in edges {
            let mut from = Vertex::of(&edge.record.source);
            if outside.len() > MOST_OUTSIDE_CLIENTS && is_unnamed(&edge.record.source) {
                from.name = format!("{} outside clients", outside.len());
            }
            for server in edge.record.parties().skip(1) {
                let host = server.host.as_ref().or(hosts.get(&server.address).copied());
                let to = Vertex::of(&Party { host: host.cloned(), ..server.clone() });
                // A hidden Service and its hidden backend are one vertex.
                if !(server.hidden && from == to) {
                    links.entry((from, to.clone())).or_default().add(edge, server);
                }
                from = to;
            }
        }

        let (mut graph, mut links) = (Self::default(), Vec::from_iter(links));
        links.sort_by_key(|(_, it)| {
            Reverse((it.denied + it.audited > 0, it.sent_bytes + it.received_bytes))
        });
        if let Some(rest @ 1..) = links.len().checked_sub(limit) {
            graph.notes.push(format!(
                "{rest} smaller edges are left out. Pass --namespace, or a larger --limit."
            ));
        }
        for ((from, to), link) in links.into_iter().take(limit) {
            let [from, to] = [from, to].map(|vertex| graph.place_of(vertex));
            graph.edges.push(Link { from, to, ..link });
        }
        graph
    }

    fn place_of(&mut self, vertex: Vertex) -> usize {
        self.vertices.iter().position(|it| *it == vertex).unwrap_or_else(|| {
            self.vertices.push(vertex);
            self.vertices.len() - 1
        })
    }

    pub const HEADER: [&str; 7] =
        ["FROM", "TO", "PORTS", "CONNECTIONS", "SENT", "RECEIVED", "DENIALS"];

    /// A row for each edge.
    pub fn rows(&self) -> impl Iterator<Item = [String; 7]> {
        self.edges.iter().map(|link| {
            let [from, to] = [link.from, link.to]
                .map(|place| &self.vertices[place])
                .map(|it| format!("{} ({})", it.name, it.kind));
            let policies = link.policies.iter().cloned().collect::<Vec<_>>().join(", ");
            let denials = match (link.denied, link.audited) {
                (0, 0) => "-".to_owned(),
                (denied, 0) => format!("{denied} by {policies}"),
                (denied, audited) => format!("{denied}, and {audited} audited, by {policies}"),
            };
            [
                from,
                to,
                link.port_list(),
                link.connections.to_string(),
                size(link.sent_bytes),
                size(link.received_bytes),
                denials,
            ]
        })
    }
}
