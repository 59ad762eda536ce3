//! Finding the largest echo request that a host answers.

use std::{
    collections::BTreeSet,
    io::{self, Read},
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use podlane_messages::probes::ProbeReply;
use socket2::{Domain, Protocol, Socket, Type};

/// The size of a small packet, with its IP header.
const SMALL: u16 = 100;
/// How many sizes are tried at once. Four rounds then find any size exactly.
const AT_ONCE: u16 = 12;
/// Each size is sent up to twice, with this long for its answer.
const WAIT: Duration = Duration::from_millis(600);

pub fn measure(address: IpAddr, mtu: u16) -> io::Result<ProbeReply> {
    let pinger = Pinger::to(address)?;
    search(mtu, |sizes| pinger.answered(sizes))
}

fn search(
    assumed: u16,
    answered: impl Fn(&[u16]) -> io::Result<BTreeSet<u16>>,
) -> io::Result<ProbeReply> {
    match answered(&[SMALL, assumed])?.last() {
        None => return Ok(ProbeReply::Silent),
        Some(&size) if size == assumed => return Ok(ProbeReply::Answered),
        Some(_) => {}
    }
    // The largest size that has passed, and the smallest that has not.
    let (mut largest, mut lost) = (SMALL, assumed);
    while lost - largest > 1 {
        let step = (lost - largest).div_ceil(AT_ONCE);
        let sizes: Vec<_> = (largest + step..lost).step_by(step.into()).collect();
        largest = answered(&sizes)?.last().copied().unwrap_or(largest);
        lost = lost.min(largest + step);
    }
    Ok(ProbeReply::BlackHole { largest, assumed })
}

/// The kernel forbids routers to fragment these packets. Where a router reports a smaller MTU, the
/// kernel fragments the second try itself, so only a path that stays silent loses them.
struct Pinger {
    socket: Socket,
    is_ipv4: bool,
    id: [u8; 2],
}

impl Pinger {
    fn to(address: IpAddr) -> io::Result<Self> {
        let (is_ipv4, to) = (address.is_ipv4(), SocketAddr::new(address, 0));
        let protocol = if is_ipv4 { Protocol::ICMPV4 } else { Protocol::ICMPV6 };
        let socket = Socket::new(Domain::for_address(to), Type::RAW, Some(protocol))?;
        socket.connect(&to.into())?;
        socket.set_read_timeout(Some(WAIT / 10))?;
        Ok(Self { socket, is_ipv4, id: fastrand::u16(..).to_be_bytes() })
    }

    fn answered(&self, sizes: &[u16]) -> io::Result<BTreeSet<u16>> {
        let mut answered = BTreeSet::new();
        for _ in 0..2 {
            for &size in sizes.iter().filter(|size| !answered.contains(*size)) {
                match self.socket.send(&self.request(size)) {
                    Err(error) if error.kind() == io::ErrorKind::NetworkUnreachable => {
                        return Err(error);
                    }
                    // Any other error is about an earlier packet, and this one counts as lost.
                    _ => {}
                }
            }
            let deadline = Instant::now() + WAIT;
            while answered.len() < sizes.len() && Instant::now() < deadline {
                answered.extend(self.receive().filter(|size| sizes.contains(size)));
            }
        }
        Ok(answered)
    }

    /// Its sequence number is its size. The kernel fills in the checksum in IPv6 only.
    fn request(&self, size: u16) -> Vec<u8> {
        let (kind, ip_header) = if self.is_ipv4 { (8, 20) } else { (128, 40) };
        let sum = u32::from(kind) * 256 + u32::from(u16::from_be_bytes(self.id)) + u32::from(size);
        let [.., high, low] = (!(sum % 0xffff)).to_be_bytes();
        let mut message = [[kind, 0], [high, low], self.id, size.to_be_bytes()].concat();
        message.resize(usize::from(size) - ip_header, 0);
        message
    }

    /// The size that the next reply is for. Only IPv4 gives it with its IP header.
    fn receive(&self) -> Option<u16> {
        let mut start = [0; 68];
        (&self.socket).read(&mut start).ok().filter(|&length| length > 0)?;
        let (offset, kind) =
            if self.is_ipv4 { (usize::from(start[0] & 15) * 4, 0) } else { (0, 129) };
        let header = &start[offset..];
        (header[0] == kind && header[4..6] == self.id)
            .then(|| u16::from_be_bytes([header[6], header[7]]))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_black_hole_is_measured_to_the_byte_in_a_few_rounds() {
        for hop in (SMALL..9001).step_by(7).chain([0, 1400, 9000, 9001]) {
            let rounds = Cell::new(0);
            let found = search(9001, |sizes| {
                rounds.set(rounds.get() + 1);
                Ok(sizes.iter().copied().filter(|&size| size <= hop).collect())
            });
            let expected = match hop {
                0 => ProbeReply::Silent,
                9001 => ProbeReply::Answered,
                largest => ProbeReply::BlackHole { largest, assumed: 9001 },
            };
            assert_eq!((found.unwrap(), rounds.get() <= 5), (expected, true));
        }
    }
}
