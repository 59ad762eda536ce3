//! The kernel's side of legacy iptables: a table is read and written whole, as a socket option.
#![allow(unsafe_code)]

use std::{
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
};

use podlane_abi::IpFamily;
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

use super::Blob;

const SET_REPLACE: i32 = 64;
const SET_ADD_COUNTERS: i32 = 65;
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
/// The sizes of `ipt_getinfo`, and of the head of `ipt_get_entries`. Both begin with the name.
const INFO: usize = 84;
const HEAD: usize = 40;
const NAME: usize = 32;

/// The tables that something has made use of.
pub fn table_names(family: IpFamily) -> Vec<String> {
    let list = family.pick("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names");
    let names = fs::read_to_string(list).unwrap_or_default();
    names.lines().map(str::to_owned).collect()
}

/// A socket, and the level at which its options are those of its family's tables.
struct Socket(OwnedFd, i32);

fn socket(family: IpFamily) -> io::Result<Socket> {
    let (domain, level) =
        family.pick((AddressFamily::INET, libc::SOL_IP), (AddressFamily::INET6, libc::SOL_IPV6));
    Ok(Socket(
        socket_with(domain, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))?,
        level,
    ))
}

/// A request of `length` bytes that begins with a table's name.
fn named(table: &str, length: usize) -> Vec<u8> {
    let mut bytes: Vec<_> = table.bytes().take(NAME - 1).collect();
    bytes.resize(length, 0);
    bytes
}

pub fn is_used(family: IpFamily, table: &str) -> bool {
    table_names(family).iter().any(|name| name == table)
}

/// Reading a table that nothing has used would make it.
pub fn read_if_used(family: IpFamily, table: &str) -> io::Result<Option<Blob>> {
    is_used(family, table).then(|| read(family, table)).transpose()
}

pub fn read(family: IpFamily, table: &str) -> io::Result<Blob> {
    let (socket, request) = (socket(family)?, |length| named(table, length));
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
        return Ok(Blob { family, hooks: std::array::from_fn(hook), entries });
    }
}

/// Replaces a table that has `old_count` entries with one that has `counters.len()`. The kernel
/// refuses if the first number is no longer right.
pub(super) fn replace(
    table: &str,
    blob: &Blob,
    old_count: usize,
    counters: &[[u8; 16]],
) -> io::Result<()> {
    let word = |number: usize| u32::try_from(number).unwrap_or(u32::MAX).to_ne_bytes();
    let valid = (0..)
        .zip(blob.hooks)
        .filter(|(_, hook)| hook.is_some())
        .map(|(bit, _)| 1_usize << bit)
        .sum();
    let hooks = blob.hooks.map(Option::unwrap_or_default);
    let mut old_counters = vec![[0_u8; 16]; old_count];
    // `ipt_replace`, and then the entries.
    let mut request = named(table, NAME);
    request.extend([valid, counters.len(), blob.entries.len()].into_iter().flat_map(word));
    request.extend(hooks.iter().flat_map(|&(start, _)| word(start)));
    request.extend(hooks.iter().flat_map(|&(_, policy)| word(policy)));
    request.extend(word(old_count));
    request.extend(old_counters.as_mut_ptr().expose_provenance().to_ne_bytes());
    request.extend(&blob.entries);
    let socket = socket(blob.family)?;
    // SAFETY: the kernel writes `old_count` counters where the request points.
    unsafe { set_option(&socket, SET_REPLACE, &request) }?;

    let mut request = named(table, HEAD);
    request[NAME..NAME + 4].copy_from_slice(&word(counters.len()));
    request.extend(counters.as_flattened());
    // SAFETY: this request has no pointer.
    unsafe { set_option(&socket, SET_ADD_COUNTERS, &request) }
}

/// # Safety
///
/// The kernel may use each pointer that `request` holds.
unsafe fn set_option(
    Socket(socket, level): &Socket,
    option: i32,
    request: &[u8],
) -> io::Result<()> {
    let length = request.len().try_into().map_err(io::Error::other)?;
    // SAFETY: the kernel reads `length` bytes, which the request has.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), *level, option, request.as_ptr().cast(), length)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn get_option(Socket(socket, level): &Socket, option: i32, buffer: &mut [u8]) -> io::Result<()> {
    let mut length = buffer.len().try_into().map_err(io::Error::other)?;
    let bytes = buffer.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `length` bytes, which the buffer has.
    let result =
        unsafe { libc::getsockopt(socket.as_raw_fd(), *level, option, bytes, &raw mut length) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
