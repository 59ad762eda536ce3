//! Makes the planned calls to EC2, off the event loop.

use std::fmt::Display;

use podlane_ipam::{Api, Failure, Instance, PrefixCall};
use tokio::sync::mpsc::UnboundedSender;
use tracing::{debug, info, warn};

use super::event::Event;
use crate::{cloud::Cloud, state::Ec2Call};

/// An event tells the outcome. `unsaved` says why the ledgers are out of date, if they are.
pub fn start(
    cloud: &Cloud,
    instance: &Instance,
    call: Ec2Call,
    unsaved: Option<String>,
    events: &UnboundedSender<Event>,
) {
    let (cloud, instance, events) = (cloud.clone(), instance.clone(), events.clone());
    tokio::spawn(async move {
        let event = match call {
            Ec2Call::Pool(card, action) => {
                let instance = card.and_then(|card| instance.on_card(card)).unwrap_or(instance);
                let outcome =
                    make(action.api(), &action, unsaved, cloud.execute(&instance, &action)).await;
                Event::Ec2Answered(card, action, outcome)
            }
            Ec2Call::Prefix(call) => {
                let action = match call {
                    PrefixCall::Describe => "list the primary ENI's IPv6 prefixes",
                    PrefixCall::Assign => "assign an IPv6 prefix to the primary ENI",
                };
                let request = cloud.execute_for_prefix(&instance, call);
                Event::PrefixAnswered(call, make(call.api(), action, unsaved, request).await)
            }
        };
        let _ = events.send(event);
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
