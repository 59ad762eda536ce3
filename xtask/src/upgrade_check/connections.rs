//! Busy and idle connections, over TCP and UDP, that have to survive each rollout.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use podlane_lab::{Connection, Netns, Protocol, Reply, Stream};

/// The pause between two round trips on a busy connection.
const PAUSE: Duration = Duration::from_millis(20);

/// A client, and the address at which it reaches an echo server.
pub struct Route {
    pub name: &'static str,
    pub client: Netns,
    pub target: (IpAddr, u16),
    pub protocols: &'static [Protocol],
}

struct Idle {
    connection: Connection,
    first_reply: Reply,
}

impl Idle {
    fn open(route: &Route, protocol: Protocol) -> Result<Self> {
        let connection = Connection::open(&route.client, protocol, route.target)?;
        Ok(Self { first_reply: connection.round_trip()?, connection })
    }

    /// A UDP flow whose entry was lost still gets a reply, but with another port or backend.
    fn check(&self) -> Result<()> {
        let (first, reply) = (&self.first_reply, self.connection.round_trip()?);
        ensure!(reply == *first, "it began as {first:?} and became {reply:?}");
        Ok(())
    }
}

/// The connections on one route over one protocol.
struct Group {
    label: String,
    protocol: Protocol,
    busy: Option<Stream>,
    /// This one is used after every rollout.
    idle: Idle,
    /// This one is not used again until the end, so only its first version has ever seen a packet.
    untouched: Idle,
}

pub struct Connections(Vec<Group>);

impl Connections {
    pub fn open<'a>(routes: impl IntoIterator<Item = &'a Route>) -> Result<Self> {
        let cases = routes
            .into_iter()
            .flat_map(|route| route.protocols.iter().map(move |&protocol| (route, protocol)));
        let groups = cases.map(|(route, protocol)| {
            let label = format!("{protocol:?} {} ({})", route.name, route.target.0);
            let open = || {
                anyhow::Ok(Group {
                    label: label.clone(),
                    protocol,
                    busy: Some(Stream::with_pause(&route.client, protocol, route.target, PAUSE)?),
                    idle: Idle::open(route, protocol)?,
                    untouched: Idle::open(route, protocol)?,
                })
            };
            open().with_context(|| format!("cannot connect by {label}"))
        });
        groups.collect::<Result<_>>().map(Self)
    }

    pub fn count(&self) -> usize {
        3 * self.0.len()
    }

    /// Fails if a busy connection has broken, or if an idle one no longer works.
    pub fn check(&mut self) -> Result<()> {
        self.0.iter_mut().try_for_each(|Group { label, busy, idle, .. }| {
            busy.iter_mut()
                .try_for_each(Stream::check)
                .with_context(|| format!("a busy connection broke, {label}"))?;
            idle.check().with_context(|| format!("an idle connection broke, {label}"))
        })
    }

    /// Ends the busy UDP flows, and fails if one has lost a datagram. The idle ones stay open.
    pub fn end_busy_udp(&mut self) -> Result<()> {
        for Group { label, protocol, busy, .. } in &mut self.0 {
            let stream = busy.take_if(|_| *protocol == Protocol::Udp);
            stream
                .map(Stream::finish)
                .transpose()
                .with_context(|| format!("a busy connection broke, {label}"))?;
        }
        Ok(())
    }

    /// Checks the connections for the last time, and returns the busy ones' number of round trips.
    pub fn finish(self) -> Result<usize> {
        let finish = |Group { label, busy, untouched, .. }| {
            untouched.check().with_context(|| format!("an untouched connection broke, {label}"))?;
            busy.map_or(Ok(0), Stream::finish)
                .with_context(|| format!("a busy connection broke, {label}"))
        };
        self.0.into_iter().map(finish).sum()
    }
}
