//! The `CNI_*` variables.

use std::{
    env,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use podlane_cni::{
    error::{Code, Error},
    protocol::{Attachment, PodName},
};
use rustix::{
    fs::{self, Mode, OFlags},
    thread::{self, LinkNameSpaceType},
};

/// The agent keeps the id in the alias of the pod's veth, which holds 255 bytes.
const MAX_CONTAINER_ID: usize = 128;
const MAX_POD_NAME: usize = 253;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Add,
    Del,
    Check,
    Gc,
    Status,
    Version,
}

impl Verb {
    pub fn from_environment() -> Result<Self, Error> {
        match required("CNI_COMMAND")?.as_str() {
            "ADD" => Ok(Self::Add),
            "DEL" => Ok(Self::Del),
            "CHECK" => Ok(Self::Check),
            "GC" => Ok(Self::Gc),
            "STATUS" => Ok(Self::Status),
            "VERSION" => Ok(Self::Version),
            other => Err(invalid("CNI_COMMAND", other, "ADD, DEL, CHECK, GC, STATUS or VERSION")),
        }
    }

    /// The first version of the specification that has this verb.
    pub fn since(self) -> &'static str {
        match self {
            Self::Check => "0.4.0",
            Self::Gc | Self::Status => "1.1.0",
            _ => "0.3.0",
        }
    }
}

pub fn attachment() -> Result<Attachment, Error> {
    let container_id = required("CNI_CONTAINERID")?;
    if !is_identifier(&container_id) || container_id.len() > MAX_CONTAINER_ID {
        let expected = format!("at most {MAX_CONTAINER_ID} letters, digits, '_', '.' and '-'");
        return Err(invalid("CNI_CONTAINERID", &container_id, &expected));
    }
    let ifname = required("CNI_IFNAME")?;
    let is_allowed = |character: char| character.is_ascii_graphic() && !"/:%".contains(character);
    if ifname.len() > 15 || ifname == "." || ifname == ".." || !ifname.chars().all(is_allowed) {
        return Err(invalid(
            "CNI_IFNAME",
            &ifname,
            "a link name of at most 15 characters, without '/', ':', '%' or spaces",
        ));
    }
    Ok(Attachment { container_id, ifname })
}

/// The pod's name and its uid.
pub fn pod() -> Result<(Option<PodName>, Option<String>), Error> {
    let arguments = optional("CNI_ARGS")?.unwrap_or_default();
    let (mut namespace, mut name, mut uid) = (None, None, None);
    for pair in arguments.split(';').filter(|pair| !pair.is_empty()) {
        let (key, value) =
            pair.split_once('=').ok_or_else(|| invalid("CNI_ARGS", pair, "KEY=VALUE"))?;
        let field = match key {
            "K8S_POD_NAMESPACE" => &mut namespace,
            "K8S_POD_NAME" => &mut name,
            "K8S_POD_UID" => {
                uid = Some(value.to_owned()).filter(|value| !value.is_empty());
                continue;
            }
            _ => continue,
        };
        if !value.is_empty() && (!is_identifier(value) || value.len() > MAX_POD_NAME) {
            return Err(invalid("CNI_ARGS", pair, "a Kubernetes name"));
        }
        *field = Some(value.to_owned()).filter(|value| !value.is_empty());
    }
    Ok((name.map(|name| PodName { namespace: namespace.unwrap_or_default(), name }), uid))
}

/// The container's network namespace.
pub struct Namespace {
    pub path: String,
    descriptor: OwnedFd,
}

impl Namespace {
    pub fn open() -> Result<Self, Error> {
        const NSFS_MAGIC: fs::FsWord = 0x6e73_6673;
        let path = required("CNI_NETNS")?;
        // Opening a FIFO would otherwise block.
        let descriptor =
            fs::open(&path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
                .map_err(|error| {
                    Code::INVALID_ENVIRONMENT
                        .because(format!("cannot open CNI_NETNS {path:?}: {error}"))
                })?;
        if !fs::fstatfs(&descriptor).is_ok_and(|filesystem| filesystem.f_type == NSFS_MAGIC) {
            return Err(invalid("CNI_NETNS", &path, "a network namespace"));
        }
        let inode = |file: fs::Stat| file.st_ino;
        if fs::fstat(&descriptor).map(inode) == fs::stat("/proc/self/ns/net").map(inode) {
            return Err(invalid("CNI_NETNS", &path, "a namespace other than the node's own"));
        }
        Ok(Self { path, descriptor })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    /// Moves this thread into the namespace, for good.
    pub fn enter(&self) -> Result<(), Error> {
        thread::move_into_link_name_space(self.descriptor(), Some(LinkNameSpaceType::Network))
            .map_err(|error| {
                Code::INVALID_ENVIRONMENT
                    .because(format!("cannot enter CNI_NETNS {:?}: {error}", self.path))
            })
    }
}

fn is_identifier(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character))
}

fn optional(name: &str) -> Result<Option<String>, Error> {
    match env::var(name) {
        Err(env::VarError::NotUnicode(_)) => {
            Err(Code::INVALID_ENVIRONMENT.because(format!("{name} is not UTF-8")))
        }
        value => Ok(value.ok().filter(|value| !value.is_empty())),
    }
}

fn required(name: &str) -> Result<String, Error> {
    optional(name)?.ok_or_else(|| {
        Code::INVALID_ENVIRONMENT.because(format!(
            "{name} is not set: this is a CNI plugin, for a container runtime to run"
        ))
    })
}

fn invalid(name: &str, value: &str, expected: &str) -> Error {
    let shown: String = value.chars().take(300).collect();
    Code::INVALID_ENVIRONMENT.because(format!("{name} has {shown:?}, but must be {expected}"))
}
