//! The counters that a link's driver keeps, as `ethtool -S` shows them. Only an ioctl gives them.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
};

use podlane_ipam::Mac;
use rustix::net::{AddressFamily, SocketType, socket};

const GET_NAMES: u32 = 0x1b;
const GET_VALUES: u32 = 0x1d;
const STATISTICS: u32 = 1;
const NAME_SIZE: usize = 32;
/// Some kernels fill in as many counters as the driver has, whatever room the caller declares. An
/// ENA has about 40 for each of at most 128 queues.
const ROOM: usize = 1 << 16;

pub type Counters = BTreeMap<String, u64>;

/// The counters of the links that have one of these addresses, by the links' names. A link that has
/// gone meanwhile, or whose driver keeps none, is left out.
pub fn counters_of(macs: &[Mac]) -> io::Result<BTreeMap<String, Counters>> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let read = |link: fs::DirEntry| {
        let mac = fs::read_to_string(link.path().join("address")).ok()?.trim().parse().ok()?;
        let name = link.file_name().into_string().ok().filter(|_| macs.contains(&mac))?;
        counters(&socket, &name).ok().map(|counters| (name, counters))
    };
    Ok(fs::read_dir("/sys/class/net")?.flatten().filter_map(read).collect())
}

fn counters(socket: &OwnedFd, link: &str) -> io::Result<Counters> {
    let names = query::<NAME_SIZE>(socket, link, &[GET_NAMES, STATISTICS])?;
    let values = query::<8>(socket, link, &[GET_VALUES])?;
    if names.len() != values.len() {
        return Err(io::Error::other("the link's queues have changed"));
    }
    let name = |bytes: &[u8; NAME_SIZE]| String::from_utf8_lossy(bytes).replace('\0', "");
    Ok(names.iter().map(name).zip(values.into_iter().map(u64::from_ne_bytes)).collect())
}

/// Both requests have one layout: the words of `header`, a count, and that many items.
fn query<const N: usize>(socket: &OwnedFd, link: &str, header: &[u32]) -> io::Result<Vec<[u8; N]>> {
    let count_at = header.len() * 4;
    let mut buffer = vec![0_u8; count_at + 4 + ROOM * N];
    for (bytes, word) in buffer.as_chunks_mut().0.iter_mut().zip(header) {
        *bytes = word.to_ne_bytes();
    }
    let mut ifr_name = [0; libc::IFNAMSIZ];
    for (to, from) in ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(link.bytes()) {
        *to = libc::c_char::from_ne_bytes([from]);
    }
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_data: buffer.as_mut_ptr().cast() };
    let mut request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: the request and its buffer outlive the call, and the buffer has room for the answer.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL, &raw mut request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let (count, items) = buffer[count_at..].split_first_chunk().expect("the buffer has a count");
    Ok(items.as_chunks().0.iter().take(u32::from_ne_bytes(*count) as usize).copied().collect())
}
