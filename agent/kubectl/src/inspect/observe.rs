//! `kubectl podlane observe`: the connections of many nodes, as they open, close or are denied.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
};

use anyhow::Result;
use podlane_messages::{
    output::{self, Output},
    question::Question,
    record::{Line, Record, RecordFilter, Verdict},
};
use serde_json::json;

use super::session::{Agents, Observers, Privilege};

/// So many audited connections are remembered at least, in case their other end's node reports them too.
const REMEMBERED: usize = 10_000;

/// Show the open connections, and then connections as they open, close or are denied, on every node
///
/// --pod also takes a workload, such as deploy/NAME, and then means the pods that it has now.
/// A connection between two nodes is shown once. The JSON has one record on each line.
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
        let connection = (
            record.protocol.clone(),
            [&record.source, record.server()].map(|it| (it.address, it.port)),
        );
        let first = earlier.get(&connection).unwrap_or(&record.node);
        *latest.entry(connection).or_insert_with(|| first.clone()) != record.node
    }
}

impl Observe {
    pub async fn run(&self) -> Result<()> {
        let session = self.agents.connect(Privilege::Tenant).await?;
        let (RecordFilter { pod, port, verdict }, namespace) = (&self.filter, session.namespace());
        let pods = match pod.as_deref() {
            Some(pod) => {
                Some(session.directory_with([pod]).await?.names_of(pod, namespace.as_deref())?)
            }
            None => None,
        };
        let question = Question::Observe {
            namespace,
            port: *port,
            verdicts: verdict.clone(),
            seconds: self.seconds,
        };
        let mut reporters = Reporters::default();
        let show = |node: &str, line: Line, observers: &Observers| match line {
            Line::Record(mut record) => {
                record.node = Some(node.to_owned());
                let is_meant = |pods: &BTreeSet<_>| {
                    record.parties().filter_map(|it| it.name.as_ref()).any(|it| pods.contains(it))
                };
                if !pods.as_ref().is_none_or(is_meant)
                    || observers.is_second_report(node, &record)
                    || reporters.is_repeat(&record)
                {
                    return Ok(());
                }
                output::print(&if self.output.is_json() {
                    serde_json::to_string(&record)?
                } else {
                    record.to_string()
                })
            }
            Line::Lost { time, lost } => {
                let text =
                    format!("{time}  {node}  {lost} records came too fast, and are left out");
                eprintln!(
                    "{}",
                    if self.output.is_json() {
                        json!({"time": time, "node": node, "lost": lost}).to_string()
                    } else {
                        text
                    }
                );
                Ok(())
            }
        };
        session.follow(&question, show).await?.missing.ensure_all_answered()
    }
}
