//! Single requests to the API server, and the ways in which they fail.

use std::{collections::BTreeMap, error::Error, io, iter, time::Duration};

use futures::{AsyncBufRead, TryStreamExt};
use http_body_util::BodyExt;
use hyper::{Method, Request, header};
use kube::{Client, client::Body, core::Status};
use podlane_messages::api_object;
use serde::de::DeserializeOwned;
use serde_json::{Value, value::RawValue};
use tokio::time::timeout;

use super::{Collection, Name, collection::HttpRequest, header::Header, list};

/// How long the server may take to begin its answer. Only a list can rightly take longer.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
/// The API server's own limit for a request.
pub(super) const LONGEST_PATIENCE: Duration = Duration::from_mins(1);

pub const MERGE_PATCH: (Method, &str) = (Method::PATCH, "application/merge-patch+json");

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the API server answers {code}: {message}")]
    Refused { code: u16, message: String, retry_after: Option<Duration> },
    #[error("the API server has stalled, and does not answer")]
    Stalled,
    #[error("the connection to the API server was ended early")]
    Ended,
    #[error("the connection to the API server has failed: {0}")]
    Connection(String),
    #[error("the API server's answer cannot be read: {0}")]
    Unreadable(serde_json::Error),
    #[error("the object {0} cannot be read")]
    UnreadableObject(Name),
}

impl Failure {
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused { code, .. } = self { Some(*code) } else { None }
    }

    /// For how long the server has asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        let Self::Refused { retry_after, .. } = self else { return None };
        retry_after.map(|asked| asked.min(LONGEST_PATIENCE))
    }

    /// The outer errors of the HTTP client say nothing.
    pub(super) fn connection(error: &dyn Error) -> Self {
        let innermost = iter::successors(Some(error), |&error| error.source()).last();
        Self::Connection(innermost.unwrap_or(error).to_string())
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        if error.is_io() { Self::connection(&error) } else { Self::Unreadable(error) }
    }
}

impl From<tokio::time::error::Elapsed> for Failure {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Stalled
    }
}

/// Returns the body of a successful answer. kube's own calls hide `Retry-After`.
async fn send(client: &Client, request: HttpRequest) -> Result<Body, Failure> {
    let request = request.map_err(|error| Failure::connection(&error))?.map(Body::from);
    let response = client.send(request).await.map_err(|error| Failure::connection(&error))?;
    let (head, body) = response.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let seconds = head.headers.get(header::RETRY_AFTER).and_then(|it| it.to_str().ok());
    let text = body.collect_bytes().await.unwrap_or_default();
    let message = serde_json::from_slice::<Status>(&text).map_or_else(
        |_| head.status.canonical_reason().unwrap_or_default().to_owned(),
        |status| status.message,
    );
    let retry_after = seconds.and_then(|it| it.parse().ok()).map(Duration::from_secs);
    Err(Failure::Refused { code: head.status.as_u16(), message, retry_after })
}

pub(super) async fn stream(
    client: &Client,
    request: HttpRequest,
    patience: Duration,
) -> Result<impl AsyncBufRead + Send + use<>, Failure> {
    let body = timeout(patience, send(client, request)).await??;
    Ok(body.into_data_stream().map_err(io::Error::other).into_async_read())
}

async fn exchange(client: &Client, request: HttpRequest) -> Result<Box<RawValue>, Failure> {
    let whole = async {
        let text = send(client, request).await?.collect_bytes().await;
        Ok(serde_json::from_slice(&text.map_err(|error| Failure::connection(&error))?)?)
    };
    timeout(PATIENCE, whole).await?
}

/// The latest state of an object, and its resource version. `None` if there is no such object.
pub async fn get<K: DeserializeOwned>(
    client: &Client,
    path: &str,
) -> Result<Option<(K, u64)>, Failure> {
    let request = Request::get(path).body(Vec::new());
    match exchange(client, request.map_err(kube::core::request::Error::BuildRequest)).await {
        Ok(found) => Ok(Some((api_object::read(&found)?, Header::read(&found)?.version))),
        Err(failure) if failure.code() == Some(404) => Ok(None),
        Err(failure) => Err(failure),
    }
}

/// Sends a change, and reads only the resource version of what comes back.
pub async fn write(
    client: &Client,
    (method, media_type): (Method, &str),
    path: &str,
    body: &Value,
) -> Result<u64, Failure> {
    let request = Request::builder().method(method).uri(path);
    let request = request.header(header::CONTENT_TYPE, media_type).body(body.to_string().into());
    let written =
        exchange(client, request.map_err(kube::core::request::Error::BuildRequest)).await?;
    Ok(Header::read(&written)?.version)
}

/// What `digest` makes of a collection's objects, without those that cannot be read.
pub async fn list_once<K: DeserializeOwned + 'static, T: Send + 'static>(
    client: &Client,
    collection: &Collection,
    digest: fn(K) -> Option<T>,
) -> Result<BTreeMap<Name, T>, Failure> {
    let body = stream(client, collection.list(), LONGEST_PATIENCE).await?;
    let keep = move |all: &mut BTreeMap<_, _>, header: Header, item: &RawValue| {
        all.extend(api_object::read(item).ok().and_then(digest).map(|kept| (header.name, kept)));
    };
    Ok(list::read(body, LONGEST_PATIENCE, BTreeMap::new(), keep).await?.1)
}
