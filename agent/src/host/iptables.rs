//! Legacy iptables, which has no netlink interface: each table is read whole, with `getsockopt`.
#![allow(unsafe_code)]

use std::{
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
/// The sizes of `ipt_getinfo`, and of the head of `ipt_get_entries`. Both begin with the name.
const INFO: usize = 84;
const HEAD: usize = 40;
const NAME: usize = 32;

/// A table as the kernel stores it.
pub struct Blob {
    /// For each hook that the table has: the offsets of its chain's first rule, and of its policy.
    pub hooks: [Option<(usize, usize)>; 5],
    pub entries: Vec<u8>,
}

/// The tables that something has made use of.
pub fn table_names() -> Vec<String> {
    let names = fs::read_to_string("/proc/net/ip_tables_names").unwrap_or_default();
    names.lines().map(str::to_owned).collect()
}

pub fn read(table: &str) -> io::Result<Blob> {
    let socket = socket_with(
        AddressFamily::INET,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(ipproto::RAW),
    )?;
    let request = |length: usize| {
        let mut bytes: Vec<_> = table.bytes().take(NAME - 1).collect();
        bytes.resize(length, 0);
        bytes
    };
    loop {
        let mut info = request(INFO);
        get_option(&socket, GET_INFO, &mut info)?;
        let words: Vec<_> =
            info[NAME..].as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect();
        let (valid, size) = (words[0], words[12]);
        let mut entries = request(HEAD + size as usize);
        entries[NAME..NAME + 4].copy_from_slice(&size.to_ne_bytes());
        match get_option(&socket, GET_ENTRIES, &mut entries) {
            // The table has been replaced by one of another size.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            outcome => outcome?,
        }
        entries.drain(..HEAD);
        let hook = |hook: usize| {
            (valid & (1 << hook) != 0).then(|| (words[1 + hook] as usize, words[6 + hook] as usize))
        };
        return Ok(Blob { hooks: std::array::from_fn(hook), entries });
    }
}

fn get_option(socket: &OwnedFd, option: i32, buffer: &mut [u8]) -> io::Result<()> {
    let mut length = buffer.len().try_into().map_err(io::Error::other)?;
    let bytes = buffer.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `length` bytes, which the buffer has.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_IP, option, bytes, &raw mut length)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
