use std::collections::HashMap;

use axum::{Json, Router, extract::Query, http::StatusCode};
use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::mpsc};

use super::*;

fn failure(code: u16) -> Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code})
}

/// Follows a server that gives every list one answer and every watch another. Returns the first
/// things that happen: a list's length, a reported status, or `ok` for a reported success.
async fn first_events(
    selector: Selector<'_>,
    list: (StatusCode, Value),
    watch: Value,
    count: usize,
) -> Vec<String> {
    let answer = async move |Query(query): Query<HashMap<String, String>>| {
        let (status, body) =
            if query.contains_key("watch") { (StatusCode::OK, watch) } else { list };
        (status, Json(body))
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
    let client = Client::try_from(kube::Config::new(url.parse().unwrap())).unwrap();

    let (sender, mut events) = mpsc::unbounded_channel();
    let reporter = sender.clone();
    let report = move |error: Option<&Error>| {
        let _ = reporter.send(match error {
            Some(Error::Api(status)) => status.code.to_string(),
            other => other.map_or("ok".to_owned(), ToString::to_string),
        });
    };
    tokio::spawn(follow(Api::<Service>::all(client), selector, Some, report).for_each(
        move |change| {
            if let Change::All(all) = change {
                let _ = sender.send(format!("{} listed", all.len()));
            }
            async {}
        },
    ));
    stream::poll_fn(|context| events.poll_recv(context)).take(count).collect().await
}

#[tokio::test(flavor = "multi_thread")]
async fn not_found_means_no_objects_only_for_a_kind_that_may_be_absent() {
    let first =
        |selector| first_events(selector, (StatusCode::NOT_FOUND, failure(404)), json!({}), 1);
    assert_eq!(first(Selector::AllIfServed).await, ["0 listed"]);
    assert_eq!(first(Selector::All).await, ["404"]);
    assert_eq!(first(Selector::Labels("a")).await, ["404"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_that_has_expired_counts_as_failing_until_the_next_list() {
    let list = (StatusCode::OK, json!({"metadata": {"resourceVersion": "1"}, "items": []}));
    let expiry = json!({"type": "ERROR", "object": failure(410)});
    let events = first_events(Selector::All, list, expiry, 5).await;
    assert_eq!(events, ["0 listed", "ok", "410", "0 listed", "ok"]);
}
