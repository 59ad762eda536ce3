//! A watch against a small API server that fails in every way, while its objects keep changing.

use std::{collections::HashMap, convert::Infallible, sync::Mutex, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{Query, State},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures::{StreamExt, stream};
use kube::Client;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    time::{Instant, sleep, timeout},
};

use super::*;
use crate::notices::{Notices, Problem};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    None,
    /// Every request gets this status, and open streams end with it.
    Status(u16),
    /// Only streams are refused.
    StreamsForbidden,
    /// Streams are answered, and then stay silent and open.
    Stall,
    /// Streams end at once, with no error.
    Cut,
    /// A list that permits it gets the oldest state, and streams say that their version has expired.
    Stale,
    /// The cache gets no changes. Streams are silent and end on time, and only etcd has the latest state.
    LaggingCache,
    /// Streams bring one change in 300 ms, and end on time whatever is left.
    Slow,
}

/// Each change has the resource version of its place, counted from 1.
struct Server {
    changes: Vec<(String, Option<Value>)>,
    fault: Fault,
}

type Shared = Arc<Mutex<Server>>;

fn object(name: &str, version: usize, value: Option<&Value>) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": version.to_string()}, "value": value})
}

fn status(code: u16) -> Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code})
}

impl Server {
    fn objects_at(&self, version: usize) -> BTreeMap<&str, Value> {
        let mut all = BTreeMap::new();
        for ((name, value), version) in self.changes[..version].iter().zip(1..) {
            match value {
                Some(value) => all.insert(&**name, object(name, version, Some(value))),
                None => all.remove(&**name),
            };
        }
        all
    }

    /// The next line of a stream that has sent `sent` changes. The inner `None` ends the stream.
    #[expect(clippy::option_option, reason = "a stream can be silent, or over")]
    fn line(&self, sent: &mut usize, ends_at: Instant) -> Option<Option<Value>> {
        let event = |kind, object| Some(Some(json!({"type": kind, "object": object})));
        match (self.fault, self.changes.get(*sent)) {
            (Fault::Stall, _) => None,
            (Fault::Cut | Fault::StreamsForbidden, _) => Some(None),
            (Fault::Status(code), _) => event("ERROR", status(code)),
            (Fault::Stale, _) => event("ERROR", status(410)),
            (Fault::Slow, _) if Instant::now() >= ends_at => Some(None),
            (Fault::LaggingCache, _) | (_, None) => (Instant::now() >= ends_at).then_some(None),
            (Fault::None | Fault::Slow, Some((name, value))) => {
                *sent += 1;
                let kind = if value.is_some() { "MODIFIED" } else { "DELETED" };
                event(kind, object(name, *sent, value.as_ref()))
            }
        }
    }
}

async fn answer(
    State(shared): State<Shared>,
    Query(query): Query<HashMap<String, String>>,
) -> Response {
    let (server, is_watch) = (shared.lock().unwrap(), query.contains_key("watch"));
    let refuse = |code| (StatusCode::from_u16(code).unwrap(), status(code).to_string());
    match server.fault {
        Fault::Status(code) => return refuse(code).into_response(),
        Fault::LaggingCache if !is_watch && query.contains_key("resourceVersion") => {
            return refuse(504).into_response();
        }
        Fault::StreamsForbidden if is_watch => return refuse(403).into_response(),
        _ => {}
    }
    if !is_watch {
        let is_stale = server.fault == Fault::Stale && query.contains_key("resourceVersion");
        let version = if is_stale { 0 } else { server.changes.len() };
        let items: Vec<_> = server.objects_at(version).into_values().collect();
        let list = json!({"metadata": {"resourceVersion": version.to_string()}, "items": items});
        return list.to_string().into_response();
    }
    let ends_at = Instant::now() + Duration::from_secs(query["timeoutSeconds"].parse().unwrap());
    let start = (Arc::clone(&shared), query["resourceVersion"].parse().unwrap());
    let lines = stream::unfold(start, move |(shared, mut sent)| async move {
        loop {
            if shared.lock().unwrap().fault == Fault::Slow {
                sleep(Duration::from_millis(300)).await;
            }
            let line = shared.lock().unwrap().line(&mut sent, ends_at);
            match line {
                Some(line) => {
                    break Some((Ok::<_, Infallible>(format!("{}\n", line?)), (shared, sent)));
                }
                None => sleep(Duration::from_millis(20)).await,
            }
        }
    });
    Body::from_stream(lines).into_response()
}

#[derive(Deserialize)]
struct Numbered {
    value: u32,
}

/// A server, a watch of it, and a reader of that watch.
struct Rig {
    server: Shared,
    known: Arc<Mutex<Option<BTreeMap<Name, u32>>>>,
    handle: WatchHandle,
    registry: WatchRegistry,
    notices: Notices,
}

impl Rig {
    async fn start(fault: Fault, refine: fn(Collection) -> Collection) -> Self {
        let server = Arc::new(Mutex::new(Server { changes: Vec::new(), fault }));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = Router::new().fallback(answer).with_state(Arc::clone(&server));
        tokio::spawn(axum::serve(listener, routes).into_future());
        let mut config = kube::Config::new(url.parse().unwrap());
        config.default_retry = false;
        let (client, notices) = (Client::try_from(config).unwrap(), Notices::new().0);
        let (registry, things) =
            (WatchRegistry::new(notices.clone()), Collection::at("Thing", "/things".into()));
        let (changes, handle) =
            registry.follow(&client, refine(things), |it: Numbered| Some(it.value));
        let known = Arc::<Mutex<Option<_>>>::default();
        let reader = Arc::clone(&known);
        tokio::spawn(changes.for_each(move |change| {
            change.apply(reader.lock().unwrap().get_or_insert_default());
            async {}
        }));
        Self { server, known, handle, registry, notices }
    }

    fn set(&self, name: &str, value: Option<Value>) {
        self.server.lock().unwrap().changes.push((name.to_owned(), value));
    }

    fn fail(&self, fault: Fault) {
        self.server.lock().unwrap().fault = fault;
    }

    fn assert_reader_is_right(&self, context: &str) {
        let server = self.server.lock().unwrap();
        let all = server.objects_at(server.changes.len()).into_iter();
        let readable =
            all.filter_map(|(name, it)| Some((name.into(), Numbered::deserialize(it).ok()?.value)));
        assert_eq!(*self.known.lock().unwrap(), Some(readable.collect()), "{context}");
    }

    async fn await_problem(&self, problem: Problem, stands: bool) -> Option<String> {
        let reached = async {
            loop {
                match self.notices.message(problem) {
                    message if message.is_some() == stands => return message,
                    _ => sleep(Duration::from_millis(20)).await,
                }
            }
        };
        timeout(Duration::from_mins(1), reached).await.expect("the problem's state is wrong")
    }
}

const FAULTS: [Fault; 10] = [
    Fault::None,
    Fault::Status(403),
    Fault::Status(429),
    Fault::Status(504),
    Fault::StreamsForbidden,
    Fault::Stall,
    Fault::Cut,
    Fault::Stale,
    Fault::LaggingCache,
    Fault::Slow,
];

async fn confirms_only_what_it_has(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let refine = if random.bool() { Collection::often_confirmed } else { |same| same };
    let rig = Rig::start(Fault::None, refine).await;
    for round in 0..4 {
        let fault = random.choice(FAULTS).unwrap();
        rig.fail(fault);
        for _ in 0..random.u8(..8) {
            let values = [None, Some(json!("odd")), Some(json!(round)), Some(json!(round + 9))];
            rig.set(&random.u8(..3).to_string(), random.choice(values).unwrap());
        }
        if timeout(Duration::from_millis(1500), rig.handle.confirm()).await.is_ok() {
            rig.assert_reader_is_right(&format!("seed {seed}, round {round}, {fault:?}"));
        }
    }
    rig.fail(Fault::None);
    timeout(Duration::from_mins(1), rig.handle.confirm()).await.expect("it heals by itself");
    rig.assert_reader_is_right(&format!("seed {seed}, at the end"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_confirms_only_what_its_reader_has_whatever_fails() {
    for history in
        (0..48).map(|seed| tokio::spawn(confirms_only_what_it_has(seed))).collect::<Vec<_>>()
    {
        history.await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_that_is_behind_names_its_kind_and_the_cause_until_it_has_healed() {
    let causes = [
        (Fault::Status(403), "403"),
        (Fault::Status(429), "429"),
        (Fault::Status(504), "504"),
        (Fault::StreamsForbidden, "403"),
        (Fault::Stall, "stalled"),
        (Fault::Cut, "ended"),
    ];
    let check = async |(fault, cause): (Fault, &str)| {
        let rig = Rig::start(Fault::None, Collection::often_confirmed).await;
        rig.handle.confirm().await;
        rig.fail(fault);
        rig.registry.probe_all().await;
        let message = rig.await_problem(Problem::WatchBehind, true).await.unwrap();
        assert!(message.contains("Thing") && message.contains(cause), "{fault:?}: {message}");
        assert!(!rig.handle.is_current() && !rig.registry.reports()[0].current);
        rig.set("missed", Some(json!(1)));
        rig.fail(Fault::None);
        rig.await_problem(Problem::WatchBehind, false).await;
        rig.assert_reader_is_right(cause);
    };
    futures::future::join_all(causes.map(check)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_that_cannot_be_read_is_named_and_stops_no_other() {
    let rig = Rig::start(Fault::None, |same| same).await;
    rig.set("odd", Some(json!("no number")));
    rig.set("plain", Some(json!(1)));
    assert!(
        rig.await_problem(Problem::ObjectUnreadable, true).await.unwrap().contains("Thing odd")
    );
    rig.handle.confirm().await;
    rig.assert_reader_is_right("beside the odd one");
    rig.set("odd", None);
    rig.await_problem(Problem::ObjectUnreadable, false).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn where_every_object_matters_the_last_readable_one_stands_and_nothing_is_confirmed() {
    let rig = Rig::start(Fault::None, Collection::needing_every_object).await;
    rig.set("node", Some(json!(1)));
    rig.handle.confirm().await;
    rig.set("node", Some(json!("no number")));
    let message = rig.await_problem(Problem::WatchBehind, true).await.unwrap();
    assert!(message.contains("the object node cannot be read"), "{message}");
    assert_eq!(*rig.known.lock().unwrap(), Some([("node".into(), 1)].into()));
    rig.set("node", Some(json!(2)));
    rig.handle.confirm().await;
    rig.assert_reader_is_right("once it can be read");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_has_been_restored_from_a_backup_is_listed_again() {
    let rig = Rig::start(Fault::None, |same| same).await;
    rig.set("lost", Some(json!(1)));
    rig.handle.confirm().await;
    rig.server.lock().unwrap().changes.clear();
    rig.handle.confirm().await;
    rig.assert_reader_is_right("after the restore");
}

#[tokio::test(flavor = "multi_thread")]
async fn not_found_means_no_objects_only_for_a_kind_that_may_be_absent() {
    let optional = Rig::start(Fault::Status(404), Collection::optional).await;
    optional.handle.confirm().await;
    optional.assert_reader_is_right("the kind is absent");
    let required = Rig::start(Fault::Status(404), |same| same).await;
    assert!(required.await_problem(Problem::WatchBehind, true).await.unwrap().contains("404"));
    assert_eq!(*required.known.lock().unwrap(), None);
}
