//! `kubectl podlane observe`: the connections of many nodes, as they open, close or are denied.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
};

use anyhow::Result;
use podlane_messages::{
    output::{self, Output},
    record::{Record, RecordFilter, Verdict},
};

use super::{
    agents::{Agent, Agents, Nodes},
    directory::Directory,
    records::{MAX_NODES, follow_nodes},
};

/// So many audited connections are remembered at least, in case their other end's node reports them too.
const REMEMBERED: usize = 10_000;

/// Show the open connections, and then connections as they open, close or are denied, on every node
///
/// --pod also takes a workload, such as deploy/NAME, and then means the pods that it has now.
/// A connection between two nodes is shown by both, but is reported as audited once. The JSON has one record
/// on each line.
#[derive(clap::Args)]
pub struct Observe {
    #[command(flatten)]
    filter: RecordFilter,
    /// End after this long [default: at Ctrl-C]
    #[arg(long)]
    seconds: Option<u32>,
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    output: Output,
}

struct Names {
    directory: Directory,
    /// The pods that --pod means.
    pods: Option<BTreeSet<String>>,
}

/// A connection's protocol, client and server.
type Connection = (String, [(IpAddr, u16); 2]);

/// The node that has reported each audited connection: first the latest connections, and then the ones before.
#[derive(Default)]
struct Reporters([BTreeMap<Connection, Option<String>>; 2]);

impl Reporters {
    fn is_repeat(&mut self, record: &Record) -> bool {
        if record.verdict != Verdict::Audited {
            return false;
        }
        let [latest, earlier] = &mut self.0;
        if latest.len() == REMEMBERED {
            *earlier = mem::take(latest);
        }
        let server = record.backend.as_ref().unwrap_or(&record.destination);
        let connection =
            (record.protocol.clone(), [&record.source, server].map(|it| (it.address, it.port)));
        let first = earlier.get(&connection).unwrap_or(&record.node);
        *latest.entry(connection).or_insert_with(|| first.clone()) != record.node
    }
}

impl Observe {
    pub async fn run(&self) -> Result<()> {
        let (directory, mut nodes) = (self.agents.directory().await?, self.agents.find().await?);
        let resolve = |pod: &String| directory.names_of(pod, self.agents.namespace.as_deref());
        let pods = self.filter.pod.as_ref().map(resolve).transpose()?;
        let (names, mut reporters) = (Names { directory, pods }, Reporters::default());
        let others = self.add_other_nodes(&mut nodes).await?;
        let flags = |agent: &Agent| {
            let is_other = others.contains(&agent.node);
            let verdict =
                if is_other { vec![Verdict::Denied] } else { self.filter.verdict.clone() };
            let mut flags = RecordFilter { pod: None, verdict, ..self.filter }.flags();
            flags.extend(self.seconds.map(|seconds| format!("--seconds={seconds}")));
            flags
        };
        let show =
            |record| if reporters.is_repeat(&record) { Ok(()) } else { self.show(record, &names) };
        follow_nodes(&self.agents, nodes, flags, show).await
    }

    /// A connection to a namespace can be denied on a node that runs none of its pods. This adds the healthy
    /// ones among those if they are few enough, and returns their names.
    async fn add_other_nodes(&self, nodes: &mut Nodes) -> Result<BTreeSet<String>> {
        let wants_denials =
            self.filter.verdict.is_empty() || self.filter.verdict.contains(&Verdict::Denied);
        if self.agents.namespace.is_none() || !wants_denials {
            return Ok(BTreeSet::new());
        }
        let mut others = self.agents.find_all().await?.agents;
        let is_few = others.len() <= MAX_NODES;
        others.retain(|it| {
            is_few && !it.vitals.is_amiss() && nodes.agents.iter().all(|own| own.node != it.node)
        });
        let names = others.iter().map(|agent| agent.node.clone()).collect();
        nodes.agents.extend(others);
        Ok(names)
    }

    /// An agent knows the names of its own node's pods only, so it cannot filter by name.
    fn show(&self, mut record: Record, Names { directory, pods }: &Names) -> Result<()> {
        for party in
            [&mut record.source, &mut record.destination].into_iter().chain(&mut record.backend)
        {
            party.name =
                party.name.take().or_else(|| directory.name_of(party.address).map(Into::into));
        }
        let is_meant = |pods: &BTreeSet<_>| {
            record.parties().any(|it| it.name.as_ref().is_some_and(|it| pods.contains(it)))
        };
        let rest = RecordFilter { pod: None, verdict: self.filter.verdict.clone(), ..self.filter };
        if !pods.as_ref().is_none_or(is_meant)
            || !rest.admits(&record, self.agents.namespace.as_deref())
        {
            return Ok(());
        }
        let is_json = self.output.is_json();
        output::print(&if is_json { serde_json::to_string(&record)? } else { record.to_string() })
    }
}
