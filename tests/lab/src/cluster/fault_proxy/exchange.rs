//! Passes one client's requests on to the API server, and applies the faults to them.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{RecvFlags, recv};
use serde_json::{Value, json};
use socket2::SockRef;

use super::target::Target;
use super::{ApiFault, KindState, Kinds, UNPARSABLE};
use crate::Family;
use crate::cluster::api::PROXY_PORT;
use crate::http::Request;

/// How often a request that is held, or a watch without events, looks at the faults.
const TICK: Duration = Duration::from_millis(100);
/// The headers that describe one connection, and so are not passed on.
const HOP_HEADERS: [&str; 4] = ["connection", "content-length", "host", "transfer-encoding"];

/// Answers requests until the client leaves or an exchange fails, and then resets the connection.
pub fn serve(client: &TcpStream, kinds: &Kinds) -> Result<()> {
    client.set_nodelay(true)?;
    SockRef::from(client).set_linger(Some(Duration::ZERO))?;
    loop {
        let request = Request::read(client)?;
        let target = Target::parse(&request.target);
        let expiries = kinds.get(&target.resource).expiries;
        Exchange { client, kinds, target, expiries }.answer(&request)?;
    }
}

struct Exchange<'a> {
    client: &'a TcpStream,
    kinds: &'a Kinds,
    target: Target,
    /// The kind's count of expiries when the request came.
    expiries: usize,
}

impl Exchange<'_> {
    fn state(&self) -> KindState {
        self.kinds.get(&self.target.resource)
    }

    fn check_client(&self) -> Result<()> {
        match recv(self.client, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((1, _)) | Err(rustix::io::Errno::AGAIN) => Ok(()),
            _ => bail!("the client has left"),
        }
    }

    /// Waits while `is_held` says so, and returns the state that follows.
    fn hold_while(&self, is_held: impl Fn(KindState) -> bool) -> Result<KindState> {
        let mut state = self.state();
        while is_held(state) {
            self.check_client()?;
            sleep(TICK);
            state = self.state();
        }
        Ok(state)
    }

    fn answer(mut self, request: &Request) -> Result<()> {
        let fault = self.hold_while(|state| state.fault == Some(ApiFault::Stall))?.fault;
        let is_list =
            request.method == "GET" && self.target.is_collection && !self.target.is_watch();
        match (fault, self.target.version()) {
            (Some(ApiFault::Status(code)), _) => return self.refuse(&status(code)),
            (Some(ApiFault::Cut), _) => bail!("the connection is cut"),
            (Some(ApiFault::StaleList(seen)), Some(wanted)) if is_list && wanted > seen => {
                return self.refuse(&too_large(wanted, seen));
            }
            (Some(ApiFault::StaleList(seen)), Some(_)) if is_list => {
                self.target.pin_to(seen);
            }
            _ => {}
        }
        let garbles = fault == Some(ApiFault::Unparsable);
        let mut server = self.forward(request, garbles || self.target.is_watch())?;
        self.relay_head(&mut server)?;
        if self.target.is_watch() {
            self.kinds.change(&self.target.resource, |state| state.watches += 1);
            self.relay_events(&mut server)?;
        } else {
            let mut body = Vec::new();
            server.read_to_end(&mut body)?;
            self.send_chunk(&if garbles { garbled(body) } else { body })?;
            self.kinds.change(&self.target.resource, |state| state.lists += usize::from(is_list));
        }
        self.end_body()
    }

    fn refuse(&mut self, status: &Value) -> Result<()> {
        let retry = status["details"].get("retryAfterSeconds");
        let retry = retry.map(|seconds| format!("Retry-After: {seconds}\r\n")).unwrap_or_default();
        let (code, body) = (&status["code"], status.to_string());
        let head = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        let message = format!("HTTP/1.1 {code} Error\r\n{retry}{head}\r\n\r\n{body}");
        Ok(self.client.write_all(message.as_bytes())?)
    }

    /// Sends the request as HTTP/1.0, so that the body of the answer ends with its connection.
    fn forward(&self, request: &Request, needs_text: bool) -> Result<BufReader<TcpStream>> {
        let mut message = Vec::new();
        write!(message, "{} {} HTTP/1.0\r\n", request.method, self.target.url())?;
        for (name, value) in &request.headers {
            if !(HOP_HEADERS.contains(&name.as_str()) || needs_text && name == "accept-encoding") {
                write!(message, "{name}: {value}\r\n")?;
            }
        }
        write!(message, "Host: localhost\r\nContent-Length: {}\r\n\r\n", request.body.len())?;
        message.extend(&request.body);
        let mut server = TcpStream::connect((Family::V4.loopback(), PROXY_PORT))?;
        server.write_all(&message)?;
        Ok(BufReader::new(server))
    }

    fn relay_head(&mut self, server: &mut impl BufRead) -> Result<()> {
        let lines = server.lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let mut lines = lines.collect::<io::Result<Vec<_>>>()?;
        let first = lines.first_mut().context("the server has not answered")?;
        *first = first.replace("HTTP/1.0", "HTTP/1.1");
        lines.retain(|line| {
            line.split_once(':')
                .is_none_or(|(name, _)| !HOP_HEADERS.contains(&&*name.to_lowercase()))
        });
        let head = lines.join("\r\n") + "\r\nTransfer-Encoding: chunked\r\n\r\n";
        Ok(self.client.write_all(head.as_bytes())?)
    }

    /// Looks at the faults after it has read each event, so that none slips past a new fault.
    fn relay_events(&mut self, server: &mut BufReader<TcpStream>) -> Result<()> {
        server.get_ref().set_read_timeout(Some(TICK))?;
        let mut event = Vec::new();
        loop {
            let has_ended = match server.read_until(b'\n', &mut event) {
                Ok(_) => !event.ends_with(b"\n"),
                Err(error) => {
                    ensure!(error.kind() == ErrorKind::WouldBlock, error);
                    self.check_client().map(|()| false)?
                }
            };
            let state = self.hold_while(|state| self.is_silenced(state))?;
            match state.fault {
                Some(ApiFault::Status(_)) => return Ok(()),
                Some(ApiFault::Cut) => bail!("the connection is cut"),
                _ if state.expiries != self.expiries => {
                    let expiry = json!({"type": "ERROR", "object": status(410)});
                    return self.send_chunk(format!("{expiry}\n").as_bytes());
                }
                _ if has_ended => return self.send_chunk(&event),
                _ if !event.ends_with(b"\n") => {}
                Some(ApiFault::Unparsable) => {
                    self.send_chunk(&garbled(std::mem::take(&mut event)))?;
                }
                _ => self.send_chunk(&std::mem::take(&mut event))?,
            }
        }
    }

    fn is_silenced(&self, state: KindState) -> bool {
        match state.fault {
            Some(ApiFault::Stall) => true,
            Some(ApiFault::StaleList(seen)) => {
                state.expiries == self.expiries
                    && self.target.version().is_some_and(|from| from <= seen)
            }
            _ => false,
        }
    }

    fn send_chunk(&mut self, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            let length = format!("{:x}\r\n", bytes.len());
            self.client.write_all(&[length.as_bytes(), bytes, b"\r\n"].concat())?;
        }
        Ok(())
    }

    fn end_body(&mut self) -> Result<()> {
        Ok(self.client.write_all(b"0\r\n\r\n")?)
    }
}

/// Garbles the annotated objects in an event, a list or a single object.
fn garbled(text: Vec<u8>) -> Vec<u8> {
    let Ok(mut answer) = serde_json::from_slice::<Value>(&text) else { return text };
    let objects = match &mut answer {
        list if list["items"].is_array() => list["items"].as_array_mut().map(Vec::as_mut_slice),
        event if event["object"].is_object() => Some(std::slice::from_mut(&mut event["object"])),
        object => Some(std::slice::from_mut(object)),
    };
    for object in objects.into_iter().flatten() {
        if object["metadata"]["annotations"].get(UNPARSABLE).is_some() {
            garble(object);
        }
    }
    format!("{answer}\n").into_bytes()
}

/// Leaves an object its name and its version, and turns its labels and its content into numbers.
fn garble(object: &mut Value) {
    let pointer =
        object["metadata"]["annotations"][UNPARSABLE].as_str().unwrap_or_default().to_owned();
    if let Some(field) = object.pointer_mut(&pointer).filter(|_| !pointer.is_empty()) {
        *field = 7.into();
        return;
    }
    object["metadata"]["labels"] = 7.into();
    for (key, value) in object.as_object_mut().into_iter().flatten() {
        if !["apiVersion", "kind", "metadata"].contains(&key.as_str()) {
            *value = 7.into();
        }
    }
}

/// The object with which the API server explains an error.
fn status(code: u16) -> Value {
    let (reason, message) = match code {
        403 => ("Forbidden", "the request is forbidden"),
        410 => ("Expired", "too old resource version"),
        429 => ("TooManyRequests", "Too many requests, please try again later."),
        504 => ("Timeout", "Timeout: request did not complete within the allotted timeout"),
        _ => ("InternalError", "an error on the server has prevented the request from succeeding"),
    };
    let details = if code == 429 { json!({"retryAfterSeconds": 1}) } else { json!({}) };
    json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
        "code": code, "reason": reason, "message": message, "details": details,
    })
}

fn too_large(wanted: u64, seen: u64) -> Value {
    let mut status = status(504);
    let cause =
        json!({"reason": "ResourceVersionTooLarge", "message": "Too large resource version"});
    status["message"] =
        format!("Timeout: Too large resource version: {wanted}, current: {seen}").into();
    status["details"] = json!({"causes": [cause], "retryAfterSeconds": 1});
    status
}
