//! Answers the Queries by which `kubectl podlane` asks without `exec`.
//!
//! The API server has checked who may create a Query in a namespace, so the namespace says who is asking.
//! Each answer comes from a process of its own, which runs `podlane answer`.

mod reply;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures::StreamExt;
use hyper::Method;
use podlane_messages::question::{GROUP, QUERY_LIFETIME, Query, VERSION};
use serde_json::json;
use tokio::{
    task::{AbortHandle, JoinSet},
    time::{MissedTickBehavior, interval},
};
use tracing::debug;

use self::reply::Reply;
use crate::{
    clock,
    cluster::{
        Cluster, OwnNode,
        watch::{self, Change, Collection, Name},
    },
};

/// How many questions a node works on at once: for one tenant, for all tenants, and for the operators.
const MOST_FOR_A_TENANT: usize = 4;
const MOST_FOR_TENANTS: usize = 16;
const MOST_FOR_OPERATORS: usize = 16;
const SWEEP_EVERY: Duration = Duration::from_secs(10);

struct KnownQuery {
    uid: Option<String>,
    namespace: String,
    /// When this agent deletes it, unless it changes or another agent is first.
    abandoned_at: Instant,
    /// The task that has taken it on.
    work: Option<AbortHandle>,
}

impl Drop for KnownQuery {
    fn drop(&mut self) {
        self.work.iter().for_each(AbortHandle::abort);
    }
}

struct Responder {
    node: OwnNode,
    known: BTreeMap<Name, KnownQuery>,
    /// The namespace of each question that is being worked on.
    running: Vec<(String, AbortHandle)>,
    tasks: JoinSet<()>,
}

pub fn start(cluster: &Cluster) {
    let Some(node) = cluster.own_node().cloned() else { return };
    let all = Collection::at("Query", format!("/apis/{GROUP}/{VERSION}/queries")).optional();
    let (mut changes, _) = cluster.watches().follow(&node.client, all, Some::<Query>);
    let mut responder =
        Responder { node, known: BTreeMap::new(), running: Vec::new(), tasks: JoinSet::new() };
    tokio::spawn(async move {
        let mut sweeps = interval(SWEEP_EVERY);
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(change) = changes.next() => responder.apply(change),
                Some(_) = responder.tasks.join_next() => {}
                _ = sweeps.tick(), if !responder.known.is_empty() => responder.delete_abandoned(),
            }
        }
    });
}

impl Responder {
    fn apply(&mut self, change: Change<Query>) {
        match change {
            Change::All(all) => {
                self.known.retain(|name, _| all.contains_key(name));
                for (name, query) in all {
                    self.take(name, query);
                }
            }
            Change::One(name, Some(query)) => self.take(name, query),
            Change::One(name, None) => drop(self.known.remove(&name)),
        }
    }

    fn take(&mut self, name: Name, query: Query) {
        // The agents wait for different times, so that few of them delete it.
        let abandoned_at = Instant::now() + QUERY_LIFETIME.mul_f32(1.0 + fastrand::f32());
        if let Some(known) = self.known.get_mut(&name).filter(|it| it.uid == query.metadata.uid) {
            known.abandoned_at = abandoned_at;
            return;
        }
        let (uid, namespace) =
            (query.metadata.uid.clone(), query.metadata.namespace.clone().unwrap_or_default());
        let created = query.metadata.creation_timestamp.as_ref().map_or(0, |it| it.0.as_second());
        let is_fresh = clock::unix_seconds()
            < created.cast_unsigned().saturating_add(QUERY_LIFETIME.as_secs());
        let reply = Reply::to(query, &self.node).filter(|_| is_fresh);
        let work = reply.map(|reply| {
            if let Some(refusal) = self.obstacle(&namespace) {
                return self.tasks.spawn(reply.refuse(refusal));
            }
            let work = self.tasks.spawn(reply.give());
            self.running.push((namespace.clone(), work.clone()));
            work
        });
        self.known.insert(name, KnownQuery { uid, namespace, abandoned_at, work });
    }

    /// Why the node takes no further question from a namespace now.
    fn obstacle(&mut self, namespace: &str) -> Option<String> {
        self.running.retain(|(_, work)| !work.is_finished());
        let of_operators = self.node.client.default_namespace();
        let count = |is_meant: &dyn Fn(&str) -> bool| {
            self.running.iter().filter(|(it, _)| is_meant(it)).count()
        };
        let is_busy = if namespace == of_operators {
            count(&|it| it == namespace) >= MOST_FOR_OPERATORS
        } else {
            count(&|it| it == namespace) >= MOST_FOR_A_TENANT
                || count(&|it| it != of_operators) >= MOST_FOR_TENANTS
        };
        is_busy.then(|| {
            "it is busy with other questions; try again when one of those has ended".to_owned()
        })
    }

    fn delete_abandoned(&mut self) {
        let now = Instant::now();
        for (name, query) in self.known.extract_if(.., |_, it| it.abandoned_at < now).take(10) {
            let own_name = name.rsplit('/').next().unwrap_or_default();
            let path = format!(
                "/apis/{GROUP}/{VERSION}/namespaces/{}/queries/{own_name}",
                query.namespace
            );
            let (client, options) =
                (self.node.client.clone(), json!({"preconditions": {"uid": query.uid}}));
            self.tasks.spawn(async move {
                let deleted =
                    watch::write(&client, (Method::DELETE, "application/json"), &path, &options)
                        .await;
                debug!(
                    path,
                    error = deleted.err().map(|it| it.to_string()),
                    "deleting an abandoned query"
                );
            });
        }
    }
}
