//! The agent's end of its Unix socket.

use std::{
    fs::{self, Permissions},
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use podlane_cni::{
    error::{Code, Error},
    protocol::{Envelope, MAX_REQUEST_BYTES, Request, Response, SOCKET, VERSION},
};
use rustix::{
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tracing::{debug, warn};

use super::{LocalApi, add};

const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);
/// More than any instance type has pods. Further callers wait in the kernel's backlog.
const MAX_CALLERS: usize = 1024;

/// The caller holds the agent's lock, so a socket that is there is a dead agent's.
pub fn serve(api: &LocalApi) -> Result<()> {
    let _ = fs::remove_file(SOCKET);
    let listener =
        UnixListener::bind(SOCKET).with_context(|| format!("cannot listen at {SOCKET}"))?;
    fs::set_permissions(SOCKET, Permissions::from_mode(0o600))?;
    // A waiting ADD holds two descriptors, and containerd 2 starts a container with room for 1024.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let (api, callers) = (api.clone(), Arc::new(Semaphore::new(MAX_CALLERS)));
    tokio::spawn(async move {
        while let Ok(permit) = Arc::clone(&callers).acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let api = api.clone();
                    tokio::spawn(async move {
                        serve_connection(api, stream).await;
                        drop(permit);
                    });
                }
                Err(error) => {
                    warn!(%error, "cannot accept a call");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    });
    Ok(())
}

async fn serve_connection(api: LocalApi, mut stream: UnixStream) {
    let exchange = async {
        let (line, namespace) = timeout(TRANSFER_TIMEOUT, receive(&mut stream)).await??;
        let response = match parse(&line) {
            Ok(request) => tokio::select! {
                response = answer(&api, request, namespace) => response,
                // Dropping the call tells the agent that nobody waits for it.
                _ = stream.read_u8() => None,
            },
            Err(error) => Some(Response::Error(error)),
        };
        // With no response the plugin asks again, as if no agent were there.
        if let Some(response) = response {
            timeout(TRANSFER_TIMEOUT, stream.write_all(&Envelope::line(response)?)).await??;
        }
        io::Result::Ok(())
    };
    if let Err(error) = exchange.await {
        debug!(%error, "a call broke off");
    }
}

/// Reads a line, and the descriptor that comes with its first byte.
async fn receive(stream: &mut UnixStream) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
    let mut line = vec![0];
    let first = stream.async_io(Interest::READABLE, || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(
            &*stream,
            &mut [IoSliceMut::new(&mut line)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        Ok(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        }))
    });
    let descriptor = first.await?;
    BufReader::new(stream.take(MAX_REQUEST_BYTES as u64)).read_until(b'\n', &mut line).await?;
    Ok((line, descriptor))
}

fn parse(line: &[u8]) -> Result<Request, Error> {
    if line.len() > MAX_REQUEST_BYTES {
        return Err(
            Code::UNDECODABLE.because(format!("a request has at most {MAX_REQUEST_BYTES} bytes"))
        );
    }
    let undecodable =
        |error| Code::UNDECODABLE.because(format!("cannot read the request: {error}"));
    match serde_json::from_slice::<Envelope<IgnoredAny>>(line).map_err(undecodable)?.version {
        VERSION => Ok(serde_json::from_slice::<Envelope<Request>>(line).map_err(undecodable)?.body),
        other => Err(Code::INCOMPATIBLE_VERSION
            .because(format!("the caller speaks protocol {other}, and this agent {VERSION}"))),
    }
}

async fn answer(
    api: &LocalApi,
    request: Request,
    namespace: Option<OwnedFd>,
) -> Option<Response<Value>> {
    match &request {
        Request::Report => {
            let mut report = api.report().await.ok()?;
            report.services = api.service_names.list().await;
            Some(Response::Ok(json!(report)))
        }
        Request::ProbeWatches => {
            api.cluster.watches().probe_all().await;
            Some(Response::Ok(Value::Null))
        }
        Request::Add(add) => {
            let start = Instant::now();
            let response = add::answer(api, add.clone(), namespace).await?;
            api.adds.time_add(start.elapsed());
            Some(response)
        }
        _ => api.call(request, namespace).await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_cannot_be_served_is_refused_with_the_cause() {
        assert!(matches!(parse(br#"{"version":1,"command":"status"}"#), Ok(Request::Status)));
        let refusal = |line: &[u8]| parse(line).unwrap_err();
        assert_eq!(refusal(br#"{"version":9,"command":"x"}"#).code, Code::INCOMPATIBLE_VERSION);
        assert!(refusal(br#"{"version":1,"command":"x"}"#).msg.contains("unknown variant `x`"));
        assert!(refusal(&vec![b' '; MAX_REQUEST_BYTES + 1]).msg.contains("at most"));
    }
}
