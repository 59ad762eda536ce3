//! Opening and closing sockets in a process that also starts programs.

use std::fs;
use std::net::{IpAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use podlane_lab::{Netns, wait_for};

use crate::PATIENCE;

/// Whether a server answers the first SYN.
pub fn connects(from: &Netns, to: (IpAddr, u16)) -> Result<bool> {
    from.enter(|| Ok(TcpStream::connect_timeout(&to.into(), Duration::from_millis(900)).is_ok()))
}

/// Closes a TCP or UDP socket of `netns`, and waits until the kernel has freed it.
///
/// Dropping it is not enough. A child that another thread has just forked holds a copy of every
/// descriptor until it executes its program, and the socket takes packets for that long.
pub fn close_socket(netns: &Netns, socket: impl Into<OwnedFd>) -> Result<()> {
    const INODE_COLUMN: usize = 9;
    let inode = rustix::fs::fstat(socket.into())?.st_ino.to_string();
    let is_freed = || {
        for table in ["tcp", "tcp6", "udp", "udp6"] {
            let sockets = fs::read_to_string(format!("/proc/thread-self/net/{table}"))?;
            let is_it = |line: &str| line.split_whitespace().nth(INODE_COLUMN) == Some(&inode);
            ensure!(!sockets.lines().any(is_it), "it is still in {table}");
        }
        Ok(())
    };
    netns.enter(|| wait_for("a closed socket to be freed", PATIENCE, is_freed))
}
