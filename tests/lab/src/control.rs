//! The control socket between a lab's handles and its server: one JSON request, one reply.

use std::io::{BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Fault, NodeSpec};

pub const ROOT: &str = "/run/podlane-lab";

#[derive(Serialize, Deserialize)]
pub enum Request {
    Spec,
    Machines,
    Status,
    Calls,
    Fault(Fault),
    Launch(NodeSpec),
    Down,
}

/// Names of labs, nodes and pods end up in paths and commands.
pub fn check_name(kind: &str, name: &str) -> Result<()> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    ensure!(
        plain && name.len() <= 63 && name.starts_with(|first: char| first.is_ascii_alphanumeric()),
        "{name:?} cannot name a {kind}: use up to 63 letters, digits, '-', '_' and '.', starting with a letter or digit"
    );
    Ok(())
}

/// The folder of a lab's socket, logs and records. Its nodes see it at the same path.
pub fn folder(lab: &str) -> Result<PathBuf> {
    check_name("lab", lab)?;
    ensure!(rustix::process::geteuid().is_root(), "the lab makes namespaces, so it needs root");
    Ok(Path::new(ROOT).join(lab))
}

pub fn socket(folder: &Path) -> PathBuf {
    folder.join("control.sock")
}

pub fn ask<T: DeserializeOwned>(folder: &Path, request: &Request) -> Result<T> {
    let mut stream = UnixStream::connect(socket(folder)).with_context(|| {
        let name = folder.file_name().unwrap_or_default().display();
        format!("no lab named {name} is up; `cargo xtask lab up` starts one")
    })?;
    stream.write_all(&serde_json::to_vec(request)?)?;
    stream.shutdown(Shutdown::Write)?;
    serde_json::from_reader::<_, Result<T, String>>(BufReader::new(stream))?
        .map_err(anyhow::Error::msg)
}
