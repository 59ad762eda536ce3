//! The router advertisements from which a node has its IPv6 default route.

use std::net::{Ipv6Addr, SocketAddrV6};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use socket2::{Domain, Protocol, Socket, Type};

use crate::Netns;

/// For how long a node keeps its route without hearing from the router. It is short, so that a node
/// which has stopped listening soon shows it.
pub const ROUTER_LIFETIME: Duration = Duration::from_secs(LIFETIME_SECONDS as u64);
const LIFETIME_SECONDS: u8 = 6;
const INTERVAL: Duration = Duration::from_millis(500);
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// The type, and the flag that sends hosts to DHCP for their addresses. The kernel adds the checksum.
const MESSAGE: [u8; 16] = [134, 0, 0, 0, 0, 0x80, 0, LIFETIME_SECONDS, 0, 0, 0, 0, 0, 0, 0, 0];

/// Advertises on some of the fabric's ports, until it is dropped.
pub struct Advertiser(Arc<Mutex<Vec<String>>>);

impl Advertiser {
    pub fn start(fabric: &Netns) -> Result<Self> {
        let socket =
            fabric.enter(|| Ok(Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?))?;
        socket.set_multicast_hops_v6(255)?;
        let ports = Arc::<Mutex<Vec<String>>>::default();
        let watched = Arc::downgrade(&ports);
        thread::spawn(move || {
            while let Some(ports) = watched.upgrade() {
                for port in ports.lock().unwrap_or_else(PoisonError::into_inner).iter() {
                    // A port that is not ready yet gets the next one.
                    if let Ok(index) = rustix::net::netdevice::name_to_index(&socket, port) {
                        socket
                            .send_to(&MESSAGE, &SocketAddrV6::new(ALL_NODES, 0, 0, index).into())
                            .ok();
                    }
                }
                drop(ports);
                thread::sleep(INTERVAL);
            }
        });
        Ok(Self(ports))
    }

    pub fn add(&self, port: &str) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(port.into());
    }
}
