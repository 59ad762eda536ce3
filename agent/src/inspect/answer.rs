//! Answers one question of `kubectl podlane`, with no more than its audience may learn.

use std::io::{self, Write};

use anyhow::{Result, bail};
use podlane_messages::{output, question::Question, record::RecordFilter};
use serde::Serialize;

use super::{drops, flows, policies, streams, support_bundle, top};
use crate::{audience::Audience, doctor, predict, probe, query, traffic};

fn print(answer: &impl Serialize) -> Result<()> {
    output::print(&serde_json::to_string(answer)?)
}

/// `per_second` limits the records of an observer.
pub async fn answer(question: Question, audience: Audience, per_second: usize) -> Result<()> {
    match question {
        Question::Flows { among, port, limit } => {
            let selection = flows::Selection { port, among, ..flows::Selection::default() };
            print(&flows::list(&query::report(), &selection, limit, &audience)?.0)
        }
        Question::Policies { namespace } => {
            let (mut pods, namespace) =
                (policies::list(&query::report(), None)?, audience.narrow(namespace));
            pods.retain(|it| is_inside(&it.pod, namespace.as_deref()));
            print(&pods.into_iter().filter_map(|it| audience.rules(it)).collect::<Vec<_>>())
        }
        Question::Top { namespace } => {
            let (mut pods, namespace) = (top::list(&query::report())?, audience.narrow(namespace));
            pods.retain(|it| is_inside(&it.pod, namespace.as_deref()));
            print(&pods)
        }
        Question::Traffic { namespace } => print(&traffic::report(
            audience.narrow(namespace).as_deref(),
            &query::report().services,
        )?),
        Question::Observe { namespace, port, verdicts, seconds } => {
            let filter = RecordFilter { pod: None, port, verdict: verdicts };
            streams::observe(
                streams::interest(audience, namespace, filter.is_for_denials()),
                &filter,
                seconds,
                per_second,
            )
        }
        Question::Edges { namespace, seconds, with_labels } => {
            streams::edges(streams::interest(audience, namespace, false), with_labels, seconds)
        }
        Question::Predict { trials } => {
            print(&Box::pin(predict::predict(trials, &audience)).await?)
        }
        Question::Resolve { host } => print(&predict::resolve(&host)?),
        _ if matches!(audience, Audience::Tenant(_)) => {
            bail!("this takes the right to create queries.podlane.io in the agents' namespace")
        }
        Question::Drops { among } => print(&drops::count(among.as_ref())?),
        Question::Status => print(&query::status()),
        Question::Doctor => print(&Box::pin(doctor::examine()).await?),
        Question::SupportBundle => Ok(io::stdout().write_all(&support_bundle::pack().await?)?),
        Question::ProbeSources => print(&probe::list_sources()?),
        Question::Probe { probes } => print(&probe::send_all(&probes)?),
    }
}

fn is_inside(pod: &str, namespace: Option<&str>) -> bool {
    namespace.is_none_or(|own| pod.split_once('/').is_some_and(|(its, _)| its == own))
}
