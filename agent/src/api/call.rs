//! A request from the socket, and the way back for its answer.

use std::{os::fd::OwnedFd, time::Duration};

use podlane_cni::{
    error::Error,
    protocol::{Request, Response},
};
use serde::Serialize;
use serde_json::Value;
use tokio::{sync::oneshot, time::timeout};

/// A request, on its way to the task that owns the ledger.
pub struct Call {
    pub request: Request,
    pub namespace: Option<OwnedFd>,
    pub reply: Reply,
}

pub struct Reply(pub(super) oneshot::Sender<Response<Value>>);

impl Reply {
    pub fn accept(self, answer: impl Serialize) {
        let _ = self.0.send(Response::Ok(serde_json::json!(answer)));
    }

    pub fn refuse(self, error: Error) {
        let _ = self.0.send(Response::Error(error));
    }

    pub fn send(self, outcome: Result<impl Serialize, Error>) {
        match outcome {
            Ok(answer) => self.accept(answer),
            Err(error) => self.refuse(error),
        }
    }

    /// Replies for the parts of a job. The caller is answered once all have ended or `patience` is up, and
    /// hears of success unless one has failed by then.
    pub fn split(self, parts: usize, patience: Duration) -> Vec<Self> {
        let (senders, answers): (Vec<_>, Vec<_>) = (0..parts).map(|_| oneshot::channel()).unzip();
        tokio::spawn(async move {
            let mut outcome = Ok(());
            let all = async {
                for answer in answers {
                    if let Ok(Response::Error(error)) = answer.await {
                        outcome = Err(error);
                    }
                }
            };
            let _ = timeout(patience, all).await;
            self.send(outcome);
        });
        senders.into_iter().map(Self).collect()
    }

    /// Whether the caller has hung up.
    pub fn is_abandoned(&self) -> bool {
        self.0.is_closed()
    }
}

#[cfg(test)]
mod tests {
    use podlane_cni::error::Code;

    use super::*;

    #[tokio::test]
    async fn a_job_that_takes_too_long_is_answered_with_what_is_known() {
        for fails in [false, true] {
            let (sender, answer) = oneshot::channel();
            let mut parts = Reply(sender).split(1100, Duration::from_millis(1));
            parts.remove(0).send(if fails { Err(Code::WIRING.because("stuck")) } else { Ok(()) });
            assert_eq!(matches!(answer.await.unwrap(), Response::Error(_)), fails);
        }
    }
}
