//! Notices that something about the node's network has changed.

use std::{io, os::fd::OwnedFd};

use podlane_abi::IpFamily;
use rustix::net::{
    self, AddressFamily, RecvFlags, SocketFlags, SocketType, netlink::SocketAddrNetlink,
};
use tokio::io::unix::AsyncFd;

pub struct KernelChanges(AsyncFd<OwnedFd>);

impl KernelChanges {
    pub fn subscribe(families: &[IpFamily]) -> io::Result<Self> {
        let mut groups = vec![
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_TC,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV4_NETCONF,
        ];
        if families.contains(&IpFamily::V6) {
            groups.extend([
                libc::RTNLGRP_IPV6_IFADDR,
                libc::RTNLGRP_IPV6_ROUTE,
                libc::RTNLGRP_IPV6_RULE,
                libc::RTNLGRP_IPV6_NETCONF,
            ]);
        }
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        net::bind(
            &socket,
            &SocketAddrNetlink::new(0, groups.iter().map(|group| 1 << (group - 1)).sum()),
        )?;
        crate::readable::watch(&socket).map(Self)
    }

    /// Waits for news. What it says does not matter, and nor does it if some is lost to an
    /// overflow: the answer is always to look at everything.
    pub async fn next(&self) -> io::Result<()> {
        let mut ready = self.0.readable().await?;
        while net::recv(self.0.get_ref(), &mut [0; 1], RecvFlags::empty())
            != Err(rustix::io::Errno::AGAIN)
        {}
        ready.clear_ready();
        Ok(())
    }
}
