//! Asks by a Query, and watches for the agents' Answers. This takes no right in the agents' pods.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, stream::BoxStream};
use kube::{
    Api,
    api::{
        ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams,
    },
    runtime::{
        WatchStreamExt,
        watcher::{self, Event, watcher},
    },
};
use podlane_messages::question::{
    AnswerPart, GROUP, QUERY_LABEL, QUERY_LIFETIME, QuerySpec, Question, VERSION,
};
use serde_json::json;
use tokio::time::{Instant, interval, timeout};

use super::{Nodes, Session};

pub enum Heard {
    Output(Vec<u8>),
    End(Result<()>),
}

/// A node that is not waited for has this long to begin an answer.
const GRACE: Duration = Duration::from_millis(1500);
/// A stream's node writes at least every five seconds.
const STREAM_PATIENCE: Duration = Duration::from_secs(15);
const TICK: Duration = Duration::from_millis(100);

pub struct OpenQuery {
    queries: Api<DynamicObject>,
    name: String,
    answers: BoxStream<'static, watcher::Result<Event<DynamicObject>>>,
    progress: Progress,
}

/// Which part each node is to send next, and by when.
struct Progress {
    awaited: BTreeMap<String, (u32, Instant)>,
    ended: BTreeSet<String>,
    /// Until then, it listens for further nodes even if it waits for none.
    open_until: Instant,
    patience: Duration,
    is_stream: bool,
}

impl Progress {
    fn take(&mut self, part: AnswerPart) -> Vec<Heard> {
        let (next, deadline) =
            self.awaited.get(&part.node).copied().unwrap_or((0, Instant::now() + self.patience));
        // A watch that starts again repeats the latest part.
        if self.ended.contains(&part.node) || part.number < next {
            return Vec::new();
        }
        let output = || {
            ensure!(part.number == next, "a part of its answer was lost");
            part.output().context("cannot read its answer")
        };
        let mut heard = match output() {
            Ok(output) => vec![Heard::Output(output)],
            Err(error) => vec![Heard::End(Err(error))],
        };
        if part.is_last && !matches!(heard[..], [Heard::End(_)]) {
            heard.push(Heard::End(part.error.map_or(Ok(()), |cause| Err(anyhow!(cause)))));
        }
        if matches!(heard.last(), Some(Heard::End(_))) {
            self.awaited.remove(&part.node);
            self.ended.insert(part.node);
        } else {
            let deadline = if self.is_stream {
                Instant::now() + self.patience.max(STREAM_PATIENCE)
            } else {
                deadline
            };
            self.awaited.insert(part.node, (next + 1, deadline));
        }
        heard
    }

    fn give_up_on_late(&mut self) -> Vec<String> {
        let now = Instant::now();
        let late: Vec<_> = self
            .awaited
            .extract_if(.., |_, (_, deadline)| *deadline < now)
            .map(|(node, _)| node)
            .collect();
        self.ended.extend(late.iter().cloned());
        late
    }
}

impl OpenQuery {
    pub async fn create(
        session: &Session,
        namespace: &str,
        nodes: &Nodes,
        question: &Question,
    ) -> Result<Self> {
        let resource = |kind, plural| {
            ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(GROUP, VERSION, kind), plural)
        };
        let api = |resource| {
            Api::<DynamicObject>::namespaced_with(session.client.clone(), namespace, resource)
        };
        let (query_kind, answer_kind) =
            (resource("Query", "queries"), resource("Answer", "answers"));
        let (queries, name) = (api(&query_kind), format!("query-{:032x}", fastrand::u128(..)));

        // Each part replaces the one before, so the watch has to start first.
        let selection = watcher::Config::default().labels(&format!("{QUERY_LABEL}={name}"));
        let mut answers = watcher(api(&answer_kind), selection).default_backoff().boxed();
        while !matches!(
            answers.next().await.transpose().context("cannot list answers.podlane.io")?,
            Some(Event::InitDone)
        ) {}

        let awaited = nodes.agents.iter().map(|agent| agent.node.clone());
        let spec = QuerySpec {
            question: serde_json::to_string(question)?,
            nodes: awaited.collect(),
            other_nodes: nodes.is_open,
        };
        let query = DynamicObject::new(&name, &query_kind).data(json!({"spec": spec}));
        queries.create(&PostParams::default(), &query).await.context("cannot create a query")?;

        let (now, patience) = (Instant::now(), session.options.patience());
        let progress = Progress {
            awaited: spec.nodes.into_iter().map(|node| (node, (0, now + patience))).collect(),
            ended: BTreeSet::new(),
            open_until: if nodes.is_open { now + GRACE } else { now },
            patience,
            is_stream: question.is_stream(),
        };
        Ok(Self { queries, name, answers, progress })
    }

    /// Returns when every node's answer has ended, or has been given up.
    pub async fn listen(&mut self, mut hear: impl FnMut(&str, Heard) -> Result<()>) -> Result<()> {
        let (mut ticks, mut renewed_at) = (interval(TICK), Instant::now());
        while !self.progress.awaited.is_empty() || Instant::now() < self.progress.open_until {
            tokio::select! {
                biased;
                Some(event) = self.answers.next() => match event {
                    Ok(Event::Apply(mut answer) | Event::InitApply(mut answer)) => {
                        let part: AnswerPart = serde_json::from_value(answer.data["spec"].take())?;
                        let node = part.node.clone();
                        self.progress.take(part).into_iter().try_for_each(|heard| hear(&node, heard))?;
                    }
                    Err(watcher::Error::WatchStartFailed(kube::Error::Api(status)) | watcher::Error::WatchError(status)) if status.code == 403 => {
                        return Err(anyhow!(status.message));
                    }
                    // After any other error the watch starts again, and the parts' numbers show what was missed.
                    _ => {}
                },
                _ = ticks.tick() => {
                    for node in self.progress.give_up_on_late() {
                        let cause = anyhow!("it took more than {} s", self.progress.patience.as_secs());
                        hear(&node, Heard::End(Err(cause)))?;
                    }
                    if renewed_at.elapsed() > QUERY_LIFETIME / 4 {
                        renewed_at = Instant::now();
                        self.renew();
                    }
                }
            }
        }
        Ok(())
    }

    /// Any change shows the agents that the query is not abandoned. If it fails, the next one may be in time.
    fn renew(&self) {
        let (queries, name) = (self.queries.clone(), self.name.clone());
        let change = json!({"metadata": {"annotations": {"podlane.io/renewal": fastrand::u64(..).to_string()}}});
        tokio::spawn(async move {
            queries.patch(&name, &PatchParams::default(), &Patch::Merge(change)).await
        });
    }

    /// That ends the agents' work, and its answers go with it. If it fails, an agent deletes the query later.
    pub async fn delete(self) {
        let _ = timeout(GRACE, self.queries.delete(&self.name, &DeleteParams::default())).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_part_is_skipped_and_a_missing_one_ends_the_answer() {
        let (awaited, ended, open_until) = (BTreeMap::new(), BTreeSet::new(), Instant::now());
        let mut progress =
            Progress { awaited, ended, open_until, patience: GRACE, is_stream: true };
        let mut words = Vec::new();
        for number in [0, 0, 1, 3, 4] {
            let mut part = AnswerPart { number, ..AnswerPart::default() };
            part.set_output(number.to_string().as_bytes()).unwrap();
            words.extend(progress.take(part).into_iter().map(|heard| match heard {
                Heard::Output(output) => String::from_utf8(output).unwrap(),
                Heard::End(outcome) => outcome.unwrap_err().to_string(),
            }));
        }
        assert_eq!(words, ["0", "1", "a part of its answer was lost"]);
    }
}
