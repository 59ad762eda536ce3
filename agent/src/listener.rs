//! The HTTP server behind every TCP port of the agent's. Any pod can connect to those, so the number
//! of clients, their memory and their time are bounded.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use axum::Router;
use backon::{ConstantBuilder, Retryable};
use hyper::server::conn::http1;
use hyper::{Request, body::Incoming};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::{AbortHandle, yield_now},
    time::{sleep, timeout},
};
use tower::ServiceExt;

/// On all ports together.
const MAX_CLIENTS: usize = 128;
const MAX_HEADER_BYTES: usize = 16 * 1024;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(15);

/// The open connections' sources and tasks, oldest first.
static CLIENTS: Mutex<Vec<(IpAddr, AbortHandle)>> = Mutex::new(Vec::new());

/// Who has sent a request. Every request has this among its extensions.
#[derive(Clone, Copy)]
pub struct Client {
    pub address: IpAddr,
    /// It has the address that it has called, as kubelet has.
    pub is_on_node: bool,
}

/// Listens in both families, unless the kernel has no IPv6.
pub async fn bind(port: u16) -> io::Result<TcpListener> {
    let Ok(socket) = TcpSocket::new_v6() else {
        return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await;
    };
    rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, port).into())?;
    socket.listen(1024)
}

/// Waits for a port that another program may still have, and then serves it.
pub async fn serve_when_free(port: u16, routes: Router) {
    let pauses = ConstantBuilder::new().with_delay(Duration::from_secs(1)).without_max_times();
    if let Ok(listener) = (|| bind(port)).retry(pauses).await {
        serve(listener, routes).await;
    }
}

/// Answers one request on each connection.
pub async fn serve(listener: TcpListener, routes: Router) {
    loop {
        match listener.accept().await {
            Ok((stream, client)) => {
                admit(client.ip(), tokio::spawn(answer(stream, routes.clone())).abort_handle());
                // A client that has sent its request is answered before the next can push it out.
                yield_now().await;
            }
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn answer(stream: TcpStream, routes: Router) {
    let (Ok(theirs), Ok(own)) = (stream.peer_addr(), stream.local_addr()) else { return };
    let client =
        Client { address: theirs.ip().to_canonical(), is_on_node: theirs.ip() == own.ip() };
    let routes = routes.map_request(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(client);
        request
    });
    let exchange = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(MAX_HEADER_BYTES)
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    let _ = timeout(EXCHANGE_TIMEOUT, exchange).await;
}

/// Making newcomers wait would let one pod keep kubelet's probes out. Instead, the source with the
/// most connections loses its oldest.
fn admit(source: IpAddr, task: AbortHandle) {
    let mut clients = CLIENTS.lock().unwrap_or_else(PoisonError::into_inner);
    clients.retain(|(_, task)| !task.is_finished());
    clients.push((source, task));
    if clients.len() > MAX_CLIENTS {
        let mut counts = BTreeMap::<IpAddr, usize>::new();
        for (source, _) in clients.iter() {
            *counts.entry(*source).or_default() += 1;
        }
        let most = counts.values().max();
        if let Some(oldest) = clients.iter().position(|(source, _)| counts.get(source) == most) {
            clients.remove(oldest).1.abort();
        }
    }
}
