//! Whether pods can get the node's credentials from IMDS.
//!
//! The hop limit is the TTL of the packet that brings a token, so it can be read there without a call to EC2.

use std::{
    env,
    io::{Read, Write},
    net::{SocketAddr, TcpStream, ToSocketAddrs},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use hyper::Uri;
use socket2::{Domain, Protocol, Socket, Type};

use super::{Finding, ok, warn};

const PATIENCE: Duration = Duration::from_secs(5);
const CURE: &str = "Unless pods rely on that, run `aws ec2 modify-instance-metadata-options --http-tokens required \
                    --http-put-response-hop-limit 1`, and set the same in the launch template";

/// This blocks.
pub(super) fn examine() -> Finding {
    match measure() {
        Ok((1, false)) => ok("IMDS needs a token, and its hop limit of 1 keeps that from pods"),
        Ok((_, true)) => warn(format!(
            "IMDS answers without a token, so pods can get the node's credentials. {CURE}"
        )),
        Ok((hops, _)) => warn(format!(
            "IMDS's hop limit is {hops}, so pods can get the node's credentials. {CURE}"
        )),
        Err(error) => {
            warn(format!("cannot tell whether pods can get the node's credentials: {error:#}"))
        }
    }
}

/// The hop limit, and whether IMDS answers without a token.
fn measure() -> Result<(u8, bool)> {
    let endpoint = env::var("AWS_EC2_METADATA_SERVICE_ENDPOINT");
    let url: Uri = endpoint.as_deref().unwrap_or("http://169.254.169.254").parse()?;
    let host = (url.host().unwrap_or_default(), url.port_u16().unwrap_or(80));
    let server = host.to_socket_addrs().ok().and_then(|mut all| all.find(SocketAddr::is_ipv4));
    let server = server.with_context(|| format!("{url} has no IPv4 address"))?;

    let mut packets = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::TCP))?;
    packets.connect(&server.into())?;
    packets.set_read_timeout(Some(PATIENCE))?;
    let (port, is_granted) = ask(server, "PUT /latest/api/token")?;
    ensure!(is_granted, "IMDS gives no token");
    let mut received = vec![0; 1 << 16];
    let hops = loop {
        let length = packets.read(&mut received).context("the token's packet was not seen")?;
        let packet = SlicedPacket::from_ip(&received[..length])?;
        if let (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Tcp(tcp))) =
            (packet.net, packet.transport)
            && tcp.destination_port() == port
            && !tcp.payload().is_empty()
        {
            break ip.header().ttl();
        }
    };
    Ok((hops, ask(server, "GET /latest/meta-data/instance-id")?.1))
}

/// Returns the request's source port, and whether it has succeeded.
fn ask(server: SocketAddr, request: &str) -> Result<(u16, bool)> {
    let mut stream = TcpStream::connect_timeout(&server, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let headers =
        "x-aws-ec2-metadata-token-ttl-seconds: 1\r\ncontent-length: 0\r\nconnection: close";
    stream.write_all(
        format!("{request} HTTP/1.1\r\nhost: {server}\r\n{headers}\r\n\r\n").as_bytes(),
    )?;
    let mut status = [0; "HTTP/1.1 200".len()];
    stream.read_exact(&mut status)?;
    Ok((stream.local_addr()?.port(), status.ends_with(b"200")))
}
