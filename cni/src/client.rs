//! The client's end of the agent's socket.

use std::{
    io::{self, BufRead, BufReader, IoSlice, Write},
    mem::MaybeUninit,
    os::{fd::BorrowedFd, unix::net::UnixStream},
    time::Duration,
};

use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketType,
};
use serde::de::DeserializeOwned;

use crate::{
    error::Error,
    protocol::{Envelope, Request, Response, SOCKET},
};

/// Asks the agent once. The outer error means that it did not answer, the inner that it refused.
pub fn call<T: DeserializeOwned>(
    request: &Request,
    namespace: Option<BorrowedFd<'_>>,
    timeout: Duration,
) -> io::Result<Result<T, Error>> {
    let mut stream = UnixStream::from(net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?);
    // Set before connecting, which blocks while the agent's backlog is full.
    stream.set_write_timeout(Some(timeout))?;
    stream.set_read_timeout(Some(timeout))?;
    net::connect(&stream, &SocketAddrUnix::new(SOCKET)?)?;

    let line = Envelope::line(request)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if namespace.is_some() {
        control.push(SendAncillaryMessage::ScmRights(namespace.as_slice()));
    }
    let sent = net::sendmsg(&stream, &[IoSlice::new(&line)], &mut control, SendFlags::NOSIGNAL)?;
    stream.write_all(&line[sent..])?;

    let mut line = String::new();
    match BufReader::new(stream).read_line(&mut line) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(0) => return Err(io::Error::other("it closed the connection")),
        other => other?,
    };
    Ok(match serde_json::from_str::<Envelope<Response<T>>>(&line)?.body {
        Response::Ok(answer) => Ok(answer),
        Response::Error(error) => Err(error),
    })
}
