//! A proxy in front of the real API server, which makes it fail for one kind of object at a time.
//!
//! socat puts TLS in front of it, with the API server's own certificate. It passes requests on through
//! `kubectl proxy`, which keeps the client's token, so a client has only its own rights.

mod exchange;
mod target;

use std::collections::BTreeMap;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use anyhow::Result;
use socket2::SockRef;

use super::{Cluster, PATIENCE};
use crate::{Family, Run, tools, wait_for};

/// The annotation of the objects that [`ApiFault::Unparsable`] garbles. Its value is a JSON pointer to
/// the one field to garble, or is empty for the labels and all of the content.
pub const UNPARSABLE: &str = "lab.podlane.io/unparsable";

/// What happens to the requests for one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApiFault {
    /// Open watches end, and requests get this status. 429 comes with `Retry-After`.
    Status(u16),
    /// Open watches and new requests go silent, and continue when the fault is cleared.
    Stall,
    /// The connections of open watches and of new requests are reset.
    Cut,
    /// Open watches expire, and the server has seen nothing after this resource version. A list that
    /// accepts so old a state gets it, and a watch from there is silent. A list that asks for a later
    /// version gets 504. Only a consistent list, which names no version, is answered truly.
    StaleList(u64),
    /// Objects with the annotation [`UNPARSABLE`] have fields of the wrong types.
    Unparsable,
}

#[derive(Clone, Copy, Default)]
struct KindState {
    fault: Option<ApiFault>,
    /// How often its watches have been told to expire.
    expiries: usize,
    /// How many lists of it have been answered.
    lists: usize,
    /// How many watches of it the API server has been asked for.
    watches: usize,
}

/// The state of each kind, by its resource's name.
#[derive(Default)]
struct Kinds(Mutex<BTreeMap<String, KindState>>);

impl Kinds {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, KindState>> {
        self.0.lock().expect("no holder of the lock panics")
    }

    fn get(&self, resource: &str) -> KindState {
        self.lock().get(resource).copied().unwrap_or_default()
    }

    fn change(&self, resource: &str, change: impl FnOnce(&mut KindState)) {
        change(self.lock().entry(resource.into()).or_default());
    }
}

/// A running proxy. A *resource* is named as for kubectl: `pods`, `networkpolicies.networking.k8s.io`.
pub struct FaultProxy {
    address: SocketAddr,
    listener: TcpListener,
    kinds: Arc<Kinds>,
}

impl Cluster {
    /// Starts a proxy on another port of the API server's address. Give each node its own to make
    /// the nodes fail in different ways.
    pub fn start_fault_proxy(&self, port: u16) -> Result<FaultProxy> {
        let (aws, kinds) = (self.api()?.0, Arc::<Kinds>::default());
        let listener = aws.enter(|| {
            let listener = TcpListener::bind((Family::V4.loopback(), 0))?;
            let (clients, kinds) = (listener.try_clone()?, kinds.clone());
            // These threads inherit the namespace, and so reach `kubectl proxy`.
            thread::spawn(move || {
                while let Ok((client, _)) = clients.accept() {
                    let kinds = kinds.clone();
                    thread::spawn(move || exchange::serve(&client, &kinds));
                }
            });
            Ok(listener)
        })?;
        let address = SocketAddr::new(self.api_server(), port);
        let [certificate, key] = ["apiserver.crt", "apiserver.key"].map(|name| self.file(name));
        let front = format!(
            "OPENSSL-LISTEN:{port},pf={},fork,backlog=128,nodelay,linger=0,verify=0,cert={},key={}",
            Family::of(address.ip()).pick("ip4", "ip6"),
            certificate.display(),
            key.display(),
        );
        (self
            .lab
            .service("aws", &format!("fault-proxy-{port}"))?
            .launcher(tools::find("socat")?)?)
        .args([front, format!("TCP:{},nodelay", listener.local_addr()?)])
        .run()?;
        wait_for("the proxy to listen", PATIENCE, || {
            aws.enter(|| Ok(TcpStream::connect(address)?))
        })?;
        Ok(FaultProxy { address, listener, kinds })
    }
}

impl FaultProxy {
    /// The URL for `CLUSTER_ENDPOINT`, or for the chart's `clusterEndpoint`.
    pub fn endpoint(&self) -> String {
        format!("https://{}", self.address)
    }

    /// Replaces a resource's fault. Whatever changes after this returns is subject to it.
    pub fn inject(&self, resource: &str, fault: ApiFault) {
        self.kinds.change(resource, |state| {
            state.expiries += usize::from(matches!(fault, ApiFault::StaleList(_)));
            state.fault = Some(fault);
        });
    }

    /// Ends a resource's open watches with 410, so that their clients have to list it again.
    pub fn expire_watches(&self, resource: &str) {
        self.kinds.change(resource, |state| state.expiries += 1);
    }

    /// How many lists of a resource have been answered so far.
    pub fn lists(&self, resource: &str) -> usize {
        self.kinds.get(resource).lists
    }

    /// How many watches of a resource have been opened so far.
    pub fn watches(&self, resource: &str) -> usize {
        self.kinds.get(resource).watches
    }

    pub fn clear(&self) {
        self.kinds.lock().values_mut().for_each(|state| state.fault = None);
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.clear();
        // This ends the thread that accepts.
        SockRef::from(&self.listener).shutdown(Shutdown::Both).ok();
    }
}
