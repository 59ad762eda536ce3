//! Sends the connection log to an OpenTelemetry collector, as OTLP's JSON over HTTP.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, Uri, body::Bytes, header::CONTENT_TYPE};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use podlane_messages::record::{Line, Verdict};
use serde_json::{Value, json};
use tokio::{runtime::Handle, time::timeout};
use tracing::warn;

use crate::{clock, settings::Environment};

/// The programs keep a closed connection for ten seconds, so the log misses none while it waits this long.
const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);
const MOST_ANSWER_BYTES: usize = 1 << 16;
/// OTLP's numbers for two severities.
const INFO: u8 = 9;
const WARN: u8 = 13;

pub struct Exporter {
    client: Client<HttpConnector, Full<Bytes>>,
    node: Option<String>,
    failed_at: Option<Instant>,
}

impl Exporter {
    pub fn new() -> Self {
        let node = Environment::from_process().ok().and_then(|it| it.node_name);
        Self { client: Client::builder(TokioExecutor::new()).build_http(), node, failed_at: None }
    }

    /// Returns whether the collector has taken the lines.
    pub fn export(&mut self, collector: &Uri, lines: &[Line]) -> bool {
        if self.failed_at.is_some_and(|at| at.elapsed() < PAUSE_AFTER_FAILURE) {
            return false;
        }
        let posted = async {
            timeout(PATIENCE, self.post(collector, lines)).await.context("it does not answer")?
        };
        let outcome = Handle::current().block_on(posted);
        if let (Err(error), None) = (&outcome, self.failed_at) {
            warn!(error = format!("{error:#}"), %collector, "the collector takes no records, so they go to standard output");
        }
        self.failed_at = outcome.is_err().then(Instant::now);
        outcome.is_ok()
    }

    async fn post(&self, collector: &Uri, lines: &[Line]) -> Result<()> {
        let resource =
            attributes("", &json!({"service.name": "podlane", "k8s.node.name": self.node}));
        let scope = json!({"scope": {"name": "podlane.connections"}, "logRecords": lines.iter().map(log_record).collect::<Vec<_>>()});
        let body =
            json!({"resourceLogs": [{"resource": {"attributes": resource}, "scopeLogs": [scope]}]});
        let request = Request::post(collector)
            .header(CONTENT_TYPE, "application/json")
            .body(body.to_string().into())?;
        let response = self.client.request(request).await?;
        ensure!(response.status().is_success(), "it answers {}", response.status());
        // The connection is used again only once the answer has been read.
        let _ = Limited::new(response.into_body(), MOST_ANSWER_BYTES).collect().await;
        Ok(())
    }
}

fn log_record(line: &Line) -> Value {
    let (text, severity) = match line {
        Line::Record(record) if matches!(record.verdict, Verdict::Opened | Verdict::Closed) => {
            (record.to_string(), INFO)
        }
        Line::Record(record) => (record.to_string(), WARN),
        Line::Lost { lost, .. } => (format!("{lost} records are left out"), WARN),
    };
    let nanoseconds = format!("{}000000000", clock::unix_seconds());
    json!({
        "timeUnixNano": nanoseconds, "observedTimeUnixNano": nanoseconds, "severityNumber": severity,
        "body": {"stringValue": text}, "attributes": attributes("", &json!(line)),
    })
}

/// A nested field gets a key with dots, such as `source.address`.
fn attributes(key: &str, value: &Value) -> Vec<Value> {
    match value {
        Value::Null => Vec::new(),
        Value::Object(fields) => {
            let inner = |(name, value): (&String, _)| {
                attributes(format!("{key}.{name}").trim_start_matches('.'), value)
            };
            fields.iter().flat_map(inner).collect()
        }
        value => vec![json!({"key": key, "value": any_value(value)})],
    }
}

fn any_value(value: &Value) -> Value {
    match value {
        Value::Bool(flag) => json!({"boolValue": flag}),
        // OTLP's JSON has a 64-bit number as a string.
        Value::Number(number) => json!({"intValue": number.to_string()}),
        Value::Array(items) => {
            json!({"arrayValue": {"values": items.iter().map(any_value).collect::<Vec<_>>()}})
        }
        text => json!({"stringValue": text}),
    }
}
