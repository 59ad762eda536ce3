//! Runs the command that answers one Query, and writes its output to an Answer, part by part.

use std::{
    env,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use kube::{
    api::{Patch, PatchParams, PostParams},
    core::Request,
};
use podlane_messages::question::{
    Answer, AnswerPart, GROUP, QUERY_LABEL, Query, Question, VERSION,
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Command,
    task::block_in_place,
    time::timeout,
};
use tracing::{debug, warn};

use crate::{cluster::OwnNode, datapath::Denials, traffic};

/// Even if it does not shrink, this fits into an object.
const PART_BYTES: usize = 700 * 1024;
/// etcd keeps every part for some minutes. A stream may have one more for each second that it lasts.
const MOST_PARTS: u32 = 64;
const RECORDS_PER_SECOND: u32 = 500;
/// A stream that has nothing to say shows so often that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// A stream's output is sent on when it has paused for this long.
const PAUSE: Duration = Duration::from_millis(50);

pub struct Reply {
    node: OwnNode,
    query: Query,
    /// The plugin waits for this node, whether or not it has anything to say.
    is_awaited: bool,
    /// Absent for an operator's question.
    tenant: Option<String>,
    /// The Answer's name, and when it was last written.
    written: Option<(String, Instant)>,
    parts: u32,
    /// The last part has ended in the middle of a line.
    is_in_line: bool,
}

impl Reply {
    /// `None` if the query is not for this node.
    pub fn to(query: Query, node: &OwnNode) -> Option<Self> {
        let (is_awaited, namespace) =
            (query.spec.nodes.contains(&node.name), query.metadata.namespace.clone()?);
        let tenant = (namespace != node.client.default_namespace()).then_some(namespace);
        (is_awaited || query.spec.other_nodes).then(|| Self {
            node: node.clone(),
            query,
            is_awaited,
            tenant,
            written: None,
            parts: 0,
            is_in_line: false,
        })
    }

    pub async fn give(mut self) {
        if let Err(error) = self.run().await {
            debug!(error = format!("{error:#}"), "cannot answer a query");
            self.refuse(format!("{error:#}")).await;
        }
    }

    pub async fn refuse(mut self, cause: String) {
        if (self.is_awaited || self.written.is_some())
            && let Err(error) = self.write(&[], Some(Err(cause))).await
        {
            warn!(error = format!("{error:#}"), "cannot write the answer to a query");
        }
    }

    async fn run(&mut self) -> Result<()> {
        let question = serde_json::from_str(&self.query.spec.question)
            .context("it cannot read the question")?;
        if let Question::Probe { .. } | Question::ProbeSources = question {
            bail!("probes are sent from pods, and so take the right to exec");
        }
        if !self.is_awaited && !question.is_stream() {
            if !block_in_place(|| self.knows_of(&question))? {
                return Ok(());
            }
            // From now on the plugin waits for it.
            self.write(&[], None).await?;
        }
        let mut command = Command::new(env::current_exe()?);
        command.args(["answer", &format!("--per-second={RECORDS_PER_SECOND}")]);
        command.args(self.tenant.iter().map(|namespace| format!("--tenant={namespace}")));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().context("it cannot start a process")?;
        let (mut input, mut output) =
            child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
        input.write_all(&[serde_json::to_vec(&question)?, b"\n".into()].concat()).await?;

        let (start, mut printed) = (Instant::now(), Vec::new());
        loop {
            let room = (PART_BYTES - printed.len()) as u64;
            let pause =
                if question.is_stream() && !printed.is_empty() { PAUSE } else { Duration::MAX };
            match timeout(pause, (&mut output).take(room).read_buf(&mut printed)).await {
                Ok(Ok(0)) => break,
                Ok(read) if printed.len() < PART_BYTES => drop(read?),
                _ => {
                    let most = u64::from(MOST_PARTS)
                        + if question.is_stream() { 2 * start.elapsed().as_secs() } else { 0 };
                    ensure!(u64::from(self.parts) < most, "its answer is too large; ask for less");
                    let is_due = self
                        .written
                        .as_ref()
                        .map_or(self.is_awaited, |(_, at)| at.elapsed() >= HEARTBEAT);
                    if is_due || !is_blank(&printed) || self.is_in_line {
                        self.write(&printed, None).await?;
                    }
                    printed.clear();
                }
            }
        }
        let ended = child.wait_with_output().await?;
        let said = String::from_utf8_lossy(&ended.stderr);
        let cause = said
            .lines()
            .last()
            .map_or(ended.status.to_string(), |it| it.trim_start_matches("error: ").to_owned());
        ensure!(ended.status.success(), cause);
        if self.is_awaited || self.written.is_some() || !is_blank(&printed) {
            self.write(&printed, Some(Ok(()))).await?;
        }
        Ok(())
    }

    /// Whether a node that runs none of the pods in question may know something of them. This is quick.
    fn knows_of(&self, question: &Question) -> Result<bool> {
        Ok(match question {
            Question::Flows { among: Some(among), .. } | Question::Drops { among: Some(among) } => {
                let recent = Denials::open()?.recent()?.into_values().map(|it| it.connection);
                recent.flat_map(|it| [it.src, it.dst]).any(|end| among.contains(&end))
            }
            Question::Traffic { namespace } => {
                let (accounts, counts) = traffic::read()?;
                let namespace = self.tenant.as_ref().or(namespace.as_ref());
                accounts.has_unnamed_frontend(&counts)
                    || accounts.rows(&counts).iter().any(|row| Some(&row.namespace) == namespace)
            }
            _ => false,
        })
    }

    /// `end` is the command's outcome, for the last part.
    async fn write(&mut self, output: &[u8], end: Option<Result<(), String>>) -> Result<()> {
        let (node, number) = (self.node.name.clone(), self.parts);
        let mut part = AnswerPart {
            node,
            number,
            is_last: end.is_some(),
            error: end.and_then(Result::err),
            ..AnswerPart::default()
        };
        block_in_place(|| part.set_output(output))?;
        let query = &self.query.metadata;
        let answers = Request::new(format!(
            "/apis/{GROUP}/{VERSION}/namespaces/{}/answers",
            query.namespace.as_deref().unwrap_or_default()
        ));
        let request = if let Some((name, _)) = &self.written {
            answers.patch(name, &PatchParams::default(), &Patch::Merge(json!({"spec": part})))
        } else {
            let version = format!("{GROUP}/{VERSION}");
            let owner = json!({"apiVersion": version, "kind": "Query", "name": query.name, "uid": query.uid});
            let metadata = json!({"generateName": "answer-", "labels": {QUERY_LABEL: query.name}, "ownerReferences": [owner]});
            let answer = json!({"apiVersion": version, "kind": "Answer", "metadata": metadata, "spec": part});
            answers.create(&PostParams::default(), answer.to_string().into())
        };
        let written: Answer = self.node.client.request(request?).await?;
        (self.written, self.parts) =
            (written.metadata.name.map(|name| (name, Instant::now())), number + 1);
        self.is_in_line = output.last().map_or(self.is_in_line, |&byte| byte != b'\n');
        Ok(())
    }
}

fn is_blank(output: &[u8]) -> bool {
    output.iter().all(|&byte| byte == b'\n')
}
