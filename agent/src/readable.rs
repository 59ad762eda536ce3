//! Waiting for a descriptor that tokio has no type for.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use tokio::io::{Interest, unix::AsyncFd};

/// Tells when `source` has something to read.
pub fn watch(source: &impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    let copy = source.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` is one open descriptor for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?)
}
