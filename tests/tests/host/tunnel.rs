//! A VPN's link, which unlike a veth has no Ethernet header.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;

use podlane_tests::{Netns, Result, ensure};

/// Joins two namespaces by a TUN device `vpn0` in each. It lasts until they are deleted.
pub fn join(ends: [&Netns; 2]) -> Result<()> {
    let [one, other] = ends.map(|netns| netns.enter(open).map(Arc::new));
    let (one, other) = (one?, other?);
    for (from, to) in [(Arc::clone(&one), Arc::clone(&other)), (other, one)] {
        thread::spawn(move || {
            let mut packet = [0; 2000];
            while let Ok(length) = (&*from).read(&mut packet) {
                // A device that is still down refuses packets.
                (&*to).write_all(&packet[..length]).ok();
            }
        });
    }
    Ok(())
}

#[allow(unsafe_code)]
fn open() -> Result<File> {
    let device = File::options().read(true).write(true).open("/dev/net/tun")?;
    // This is a `struct ifreq`: a name, and then the flags.
    let mut request = [0_u8; 40];
    request[..4].copy_from_slice(b"vpn0");
    request[16..18].copy_from_slice(&i16::try_from(libc::IFF_TUN | libc::IFF_NO_PI)?.to_ne_bytes());
    // SAFETY: the request has the size that the call reads and writes.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    ensure!(result == 0, io::Error::last_os_error());
    Ok(device)
}
