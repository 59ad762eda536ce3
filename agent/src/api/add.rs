//! The parts of an ADD that wait for the API server or for network policy, and so must not hold up the
//! agent's loop.

use std::os::fd::OwnedFd;

use podlane_cni::{
    error::Code,
    protocol::{Add, Request, Response, Wired},
};
use serde::Deserialize;
use serde_json::Value;

use super::LocalApi;
use crate::{
    notices::{Reason, Subject},
    state::WITHOUT_GROUPS,
};

/// `None` if the agent does not take calls yet.
pub async fn answer(
    api: &LocalApi,
    add: Add,
    namespace: Option<OwnedFd>,
) -> Option<Response<Value>> {
    if !*api.is_managing.borrow() {
        return None;
    }
    let (pod, uid) = (add.pod.clone(), add.pod_uid.clone());
    let refuse = |reason, code: Code, message: String| {
        api.notices.tell(pod.clone().map_or(Subject::Node, Subject::Pod), reason, message.clone());
        api.adds.count_refusal(reason);
        Some(Response::Error(code.because(message)))
    };
    let facts = match &pod {
        Some(pod) => api.cluster.describe(pod, uid.as_deref()).await,
        None => None,
    };
    // The loop would see this too, unless its view of the pods is behind.
    if !api.takes_branches && facts.as_ref().is_some_and(|facts| facts.wants_own_eni) {
        return refuse(
            Reason::PodEniUnsupported,
            Code::UNSUPPORTED_FIELD,
            WITHOUT_GROUPS.to_owned(),
        );
    }
    if let Some(pod) = &pod
        && let Err(cause) = api.cluster.confirm_labels(&pod.namespace).await
    {
        return refuse(Reason::NetworkUnknown, Code::TRY_AGAIN_LATER, cause);
    }
    let admitted = match api.policy.admit(pod.as_ref(), uid.as_deref(), facts).await {
        Ok(admitted) => admitted,
        Err(cause) => return refuse(Reason::PolicyNotKnown, Code::TRY_AGAIN_LATER, cause),
    };
    let response = api.call(Request::Add(add), namespace).await?;
    // No container runs before the runtime has this answer, so nothing listens or connects until then.
    if let (Some(admitted), Response::Ok(wired)) = (admitted, &response)
        && let address = Wired::deserialize(wired).ok()?.address.addr()
        && let Err(cause) = api.policy.protect(admitted, address).await
    {
        return refuse(Reason::PolicyNotKnown, Code::TRY_AGAIN_LATER, cause);
    }
    Some(response)
}
