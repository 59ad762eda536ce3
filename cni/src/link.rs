//! Blocking netlink requests on a link in the calling thread's network namespace.

use std::io;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

const RTM_DELLINK: u16 = 17;
const RTM_GETLINK: u16 = 18;
const RTM_SETLINK: u16 = 19;
const IFF_UP: u32 = 1;

/// Deletes a link, if it is there. That takes a veth's other end along.
pub fn delete(name: &str) -> io::Result<()> {
    match request(RTM_DELLINK, name, None) {
        Err(error) if error.raw_os_error() != Some(rustix::io::Errno::NODEV.raw_os_error()) => {
            Err(error)
        }
        _ => Ok(()),
    }
}

pub fn set_up(name: &str, up: bool) -> io::Result<()> {
    request(RTM_SETLINK, name, Some(up)).map(drop)
}

pub fn is_up(name: &str) -> io::Result<bool> {
    request(RTM_GETLINK, name, None).map(|flags| flags & IFF_UP != 0)
}

/// Sends an `ifinfomsg` that names the link. Returns the link's flags if the answer describes it.
fn request(kind: u16, name: &str, up: Option<bool>) -> io::Result<u32> {
    const REQUEST_AND_ACK: u16 = 5;
    const IFLA_IFNAME: u16 = 3;
    const NLMSG_ERROR: u16 = 2;

    let mut padded = [0; 16];
    let room = padded[..15].get_mut(..name.len()).ok_or(io::ErrorKind::InvalidInput)?;
    room.copy_from_slice(name.as_bytes());
    let message = [
        // nlmsghdr: length, type, flags, then sequence number and port.
        &52_u32.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &REQUEST_AND_ACK.to_ne_bytes(),
        &[0; 8],
        // ifinfomsg: family, type and index, then the flags and which of them change.
        &[0; 8],
        &(u32::from(up == Some(true)) * IFF_UP).to_ne_bytes(),
        &(u32::from(up.is_some()) * IFF_UP).to_ne_bytes(),
        &20_u16.to_ne_bytes(),
        &IFLA_IFNAME.to_ne_bytes(),
        &padded,
    ];
    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    net::send(&socket, &message.concat(), SendFlags::empty())?;

    let mut answer = [0; 28];
    net::recv(&socket, &mut answer, RecvFlags::empty())?;
    let word = |at: usize| [answer[at], answer[at + 1], answer[at + 2], answer[at + 3]];
    if u16::from_ne_bytes([answer[4], answer[5]]) != NLMSG_ERROR {
        return Ok(u32::from_ne_bytes(word(24)));
    }
    match i32::from_ne_bytes(word(16)) {
        0 => Ok(0),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}
