//! One function for each CNI verb.

use std::{
    io, thread,
    time::{Duration, Instant},
};

use podlane_cni::{
    client,
    error::{Code, Error},
    link,
    protocol::{Add, Attachment, Request, SOCKET, Wired},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    config::Config,
    environment::{self, Namespace},
    result,
};

const RETRY_PAUSE: Duration = Duration::from_millis(25);
/// How long DEL waits for an agent that has taken the call.
const SHORT_TIMEOUT: Duration = Duration::from_secs(10);

pub fn add(config: &Config) -> Result<Value, Error> {
    let (attachment, namespace) = (environment::attachment()?, Namespace::open()?);
    let ((pod, pod_uid), host_ports) = (environment::pod()?, config.host_ports()?);
    let add = Add {
        attachment: attachment.clone(),
        pod,
        pod_uid,
        host_ports,
        shaped: config.is_shaped(),
        bandwidth: config.bandwidth(),
        patience_ms: 0,
    };
    let request = |left: Duration| {
        Request::Add(Add {
            patience_ms: left.as_millis().try_into().unwrap_or(u64::MAX),
            ..add.clone()
        })
    };
    let was_there = has_link(&namespace, &attachment);
    let wired: Wired = match call_with_retries(request, Some(&namespace), config.timeout()) {
        Ok(answer) => answer?,
        Err(error) => {
            // The agent may have died with the work half done.
            if !was_there {
                unplug(&namespace, &attachment)?;
            }
            return Err(unanswered(&error));
        }
    };
    Ok(result::of_pod(config, &attachment.ifname, &namespace.path, &wired))
}

/// Without the agent, this removes the pod's veth. The agent frees the address of every pod whose
/// veth has gone, so there is nothing to leave word of.
pub fn del() -> Result<(), Error> {
    let attachment = environment::attachment()?;
    match client::call(&Request::Del { attachment: attachment.clone() }, None, SHORT_TIMEOUT) {
        Ok(answer) => answer,
        Err(_) => Namespace::open().map_or(Ok(()), |namespace| unplug(&namespace, &attachment)),
    }
}

pub fn check(config: &Config) -> Result<(), Error> {
    let (attachment, namespace) = (environment::attachment()?, Namespace::open()?);
    let previous = config
        .prev_result
        .as_ref()
        .ok_or_else(|| Code::INVALID_CONFIG.because("CHECK needs a prevResult"))?;
    let wired: Wired = call_with_retries(
        |_| Request::Check { attachment: attachment.clone() },
        Some(&namespace),
        config.timeout(),
    )
    .map_err(|error| unanswered(&error))??;
    let unlisted = wired.addresses().find(|&(address, _)| !previous.lists(address));
    let lists_route = wired.addresses().any(|(_, gateway)| previous.has_default_route_by(gateway));
    let fault = if let Some((address, _)) = unlisted {
        format!("the pod has the address {address}, which is not in prevResult")
    } else if wired.lacks_default_route && lists_route {
        format!("{} lacks the default route that prevResult lists", attachment.ifname)
    } else {
        return Ok(());
    };
    Err(Code::WIRING.because(fault))
}

pub fn gc(config: &Config) -> Result<(), Error> {
    let Some(keep) = &config.valid_attachments else {
        return Err(Code::INVALID_CONFIG.because("GC needs the list cni.dev/valid-attachments"));
    };
    call_with_retries(|_| Request::Gc { keep: keep.clone() }, None, config.timeout())
        .map_err(|error| unanswered(&error))?
}

/// Succeeds whether or not the agent runs. After a failure the runtime would report the node as
/// NotReady, and Kubernetes would take its healthy pods out of their Services and later evict them.
/// A taint keeps new pods away instead.
#[expect(clippy::unnecessary_wraps, reason = "every verb has this signature")]
pub fn status() -> Result<(), Error> {
    Ok(())
}

/// Asks until the agent answers or the time is up. Every request is safe to repeat.
fn call_with_retries<T: DeserializeOwned>(
    request: impl Fn(Duration) -> Request,
    namespace: Option<&Namespace>,
    timeout: Duration,
) -> io::Result<Result<T, Error>> {
    let deadline = Instant::now() + timeout;
    loop {
        let left = deadline.saturating_duration_since(Instant::now()).max(RETRY_PAUSE);
        let answer = client::call(&request(left), namespace.map(Namespace::descriptor), left);
        if answer.is_ok() || Instant::now() + RETRY_PAUSE >= deadline {
            return answer;
        }
        thread::sleep(RETRY_PAUSE);
    }
}

fn unanswered(error: &io::Error) -> Error {
    Code::TRY_AGAIN_LATER.because(format!(
        "the podlane agent does not answer at {SOCKET} ({error}): see the podlane pod on this node"
    ))
}

fn has_link(namespace: &Namespace, attachment: &Attachment) -> bool {
    let look = || namespace.enter().is_ok() && link::is_up(&attachment.ifname).is_ok();
    thread::scope(|scope| scope.spawn(look).join().unwrap_or(true))
}

fn unplug(namespace: &Namespace, attachment: &Attachment) -> Result<(), Error> {
    namespace.enter()?;
    link::delete(&attachment.ifname).map_err(|error| {
        Code::WIRING
            .because(format!("cannot delete {} in {}: {error}", attachment.ifname, namespace.path))
    })
}
