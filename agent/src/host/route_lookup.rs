//! Asks the kernel's rules and routes where a packet would go, as `ip route get` does.

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteType};
use podlane_abi::{IpFamily, wide::Tuple};

use super::{Host, address_family, is_errno};

#[derive(Clone, Copy)]
pub struct RouteQuery {
    pub tuple: Tuple,
    pub protocol: u8,
    /// Absent for a packet of the node's own.
    pub ingress_link: Option<u32>,
}

#[derive(Clone, Copy)]
pub enum RouteAnswer {
    /// The node itself has the destination.
    Local,
    OutOf(u32),
    /// The sender is told that the destination is unreachable or prohibited.
    Refused,
    /// A blackhole or the reverse path filter discards it.
    Dropped,
}

impl Host {
    pub async fn look_up_route(&self, query: &RouteQuery) -> Result<RouteAnswer> {
        let (mut request, Tuple { src, dst, src_port, dst_port }) =
            (RouteMessage::default(), query.tuple);
        let (header, bits) = (&mut request.header, IpNet::from(dst).prefix_len());
        header.address_family = address_family(IpFamily::of(dst));
        (header.source_prefix_length, header.destination_prefix_length) = (bits, bits);
        request.attributes.extend([
            RouteAttribute::Source(src.into()),
            RouteAttribute::Destination(dst.into()),
            RouteAttribute::IpProto(query.protocol),
            RouteAttribute::Sport(src_port),
            RouteAttribute::Dport(dst_port),
        ]);
        request.attributes.extend(query.ingress_link.map(RouteAttribute::Iif));
        let is_one_of = |error: &rtnetlink::Error, numbers: &[i32]| {
            numbers.iter().any(|&number| is_errno(error, number))
        };
        let route = match self.0.route().get(request).execute().try_next().await {
            Err(ref error)
                if is_one_of(error, &[libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES]) =>
            {
                return Ok(RouteAnswer::Refused);
            }
            Err(ref error) if is_one_of(error, &[libc::EINVAL, libc::EXDEV]) => {
                return Ok(RouteAnswer::Dropped);
            }
            answer => answer.with_context(|| format!("cannot look up the route to {dst}"))?,
        };
        let route = route.context("the kernel has not answered")?;
        if route.header.kind == RouteType::Local {
            return Ok(RouteAnswer::Local);
        }
        let link = route.attributes.iter().find_map(|attribute| {
            if let RouteAttribute::Oif(link) = attribute { Some(*link) } else { None }
        });
        Ok(link.map_or(RouteAnswer::Dropped, RouteAnswer::OutOf))
    }
}
