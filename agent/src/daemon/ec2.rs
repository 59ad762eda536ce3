//! Makes the planned calls to EC2, off the event loop.

use std::fmt::Display;

use podlane_ipam::{Api, Failure, Instance, PrefixCall};
use tokio::sync::mpsc::UnboundedSender;
use tracing::{debug, info, warn};

use super::event::Event;
use crate::{
    cloud::Cloud,
    state::{Ec2Answer, Ec2Call},
};

/// Starts a call, whose outcome comes back as an event. `unsaved` says why the ledger is out of date, if it is.
pub fn start(
    cloud: &Cloud,
    instance: &Instance,
    call: Ec2Call,
    unsaved: Option<String>,
    events: &UnboundedSender<Event>,
) {
    let (cloud, instance, events) = (cloud.clone(), instance.clone(), events.clone());
    tokio::spawn(async move {
        let answer = match call {
            Ec2Call::Pool(pool, action) => {
                let instance =
                    pool.card().and_then(|card| instance.on_card(card)).unwrap_or(instance);
                let outcome =
                    make(action.api(), &action, unsaved, cloud.execute(&instance, &action)).await;
                Ec2Answer::Pool(pool, action, outcome)
            }
            Ec2Call::Prefix(call) => {
                let action = match call {
                    PrefixCall::Describe => "list the instance's IPv6 prefixes",
                    PrefixCall::Assign => "assign an IPv6 prefix to the primary ENI",
                };
                let request = cloud.execute_for_prefix(&instance, call);
                Ec2Answer::Prefix(call, make(call.api(), action, unsaved, request).await)
            }
        };
        let _ = events.send(Event::Ec2Answered(answer));
    });
}

async fn make<T>(
    api: Api,
    action: impl Display,
    unsaved: Option<String>,
    request: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    // After a crash, the old file would promise addresses that this call gives away.
    if let Some(error) = unsaved.filter(|_| api.mutates()) {
        return Err(Failure::LedgerNotSaved(error));
    }
    let outcome = request.await;
    match &outcome {
        Err(failure) => warn!(%action, failure = failure.to_string(), "an EC2 call failed"),
        Ok(_) if api.mutates() => info!(%action, "called EC2"),
        Ok(_) => debug!(%action, "called EC2"),
    }
    outcome
}
