//! Who may see the names of pods, workloads and policies in the metrics.
//!
//! Any pod can reach the port, so a client needs a token that may get `/metrics`, as for Kubernetes' own components.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Result;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec},
    authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};
use tokio::time::timeout;
use tracing::debug;

/// For how long the API server's consent counts. It is asked again in the second half of that.
const LIFETIME: Duration = Duration::from_mins(5);
/// One client makes the agent ask the API server at most this often.
const PAUSE: Duration = Duration::from_secs(10);
const MOST_CLIENTS: usize = 64;
/// A scrape waits this long for the API server, and then goes without names.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct MetricsAccess(Arc<Mutex<Reviews>>);

#[derive(Default)]
struct Reviews {
    /// When each token was last allowed.
    allowed: BTreeMap<String, Instant>,
    /// When the API server was last asked on each client's behalf.
    asked: BTreeMap<IpAddr, Instant>,
}

impl Reviews {
    /// Whether the API server is to be asked now.
    fn take_turn(&mut self, client: IpAddr, token: &str, now: Instant) -> bool {
        self.allowed.retain(|_, at| now.duration_since(*at) < LIFETIME);
        self.asked.retain(|_, at| now.duration_since(*at) < PAUSE);
        let age = self.allowed.get(token).map(|at| now.duration_since(*at));
        // A crowd of strangers cannot keep a known token from being renewed.
        let has_room = age.is_some() || self.asked.len() < MOST_CLIENTS;
        let is_due = age.is_none_or(|age| age > LIFETIME / 2)
            && has_room
            && !self.asked.contains_key(&client);
        self.asked.extend(is_due.then_some((client, now)));
        is_due
    }
}

impl MetricsAccess {
    pub async fn allows(&self, api_server: &Client, client: IpAddr, token: &str) -> bool {
        if self.reviews().take_turn(client, token, Instant::now()) {
            let (access, api_server, token) = (self.clone(), api_server.clone(), token.to_owned());
            let review = tokio::spawn(async move {
                match timeout(PAUSE, may_get_metrics(api_server, &token))
                    .await
                    .map_err(Into::into)
                    .flatten()
                {
                    Ok(true) => drop(access.reviews().allowed.insert(token, Instant::now())),
                    Ok(false) => drop(access.reviews().allowed.remove(&token)),
                    Err(error) => debug!(error = format!("{error:#}"), "cannot review a token"),
                }
            });
            let _ = timeout(PATIENCE, review).await;
        }
        self.reviews().allowed.contains_key(token)
    }

    fn reviews(&self) -> MutexGuard<'_, Reviews> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn may_get_metrics(client: Client, token: &str) -> Result<bool> {
    let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: None };
    let review = TokenReview { spec, ..TokenReview::default() };
    let status = Api::all(client.clone()).create(&PostParams::default(), &review).await?.status;
    let Some(user) = status.filter(|it| it.authenticated == Some(true)).and_then(|it| it.user)
    else {
        return Ok(false);
    };
    let spec = SubjectAccessReviewSpec {
        non_resource_attributes: Some(NonResourceAttributes {
            path: Some("/metrics".into()),
            verb: Some("get".into()),
        }),
        resource_attributes: None,
        user: user.username,
        uid: user.uid,
        groups: user.groups,
        extra: user.extra,
    };
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    Ok(Api::all(client)
        .create(&PostParams::default(), &review)
        .await?
        .status
        .is_some_and(|it| it.allowed))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_with_made_up_tokens_cause_few_reviews_and_do_not_crowd_a_known_one_out() {
        let (mut reviews, start) = (Reviews::default(), Instant::now());
        reviews.allowed.insert("known".into(), start);
        let later = start + LIFETIME * 3 / 4;
        let attempts = (0..=200).flat_map(|pod| (0..10).map(move |token| (pod, token.to_string())));
        let asked = attempts
            .filter(|(pod, token)| reviews.take_turn([10, 0, 0, *pod].into(), token, later));
        assert_eq!(asked.count(), MOST_CLIENTS);
        assert!(reviews.take_turn([10, 0, 1, 1].into(), "known", later));
        reviews.take_turn([10, 0, 1, 1].into(), "known", start + LIFETIME);
        assert!(reviews.allowed.is_empty());
    }
}
