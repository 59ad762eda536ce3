//! Follows a packet through the node: the program where it enters, the stack, and the program where it leaves.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::{Context, Result};
use podlane_abi::{
    DenialCause, DropReason, Hook, IpFamily, LOOPBACK, Local, Lookup, LookupKey, NameFinding, Path,
    Side,
    wide::{FrontendKey, Tuple},
};
use podlane_messages::predictions::Packet;

use super::{
    kube_proxy::{self, Choice},
    node::{NodeFacts, Sender},
};
use crate::{
    datapath::{DryRun, Handling, Probe, Stored},
    host::{Framing, Host, RouteAnswer, RouteQuery},
    hosts,
};

/// The first of the dynamic ports, which no rule is likely to name.
const CLIENT_PORT: u16 = 49_152;
/// The programs pick a backend at random. They are asked until all that the Service has have come, or
/// until this many runs for each have brought no other, which misses one about once in a million times.
const RUNS_PER_BACKEND: usize = 20;

/// One of the ways that a packet could take.
#[derive(Clone, Copy)]
pub struct Trip {
    /// The packet as it has reached the node.
    pub packet: Packet,
    /// Its addresses and ports as they are by now.
    pub tuple: Tuple,
    pub translator: Option<Translator>,
    pub denial: Option<(DenialCause, NameFinding)>,
    /// When the client's look-up of its server has expired, if it has.
    pub lookup_expiry: Option<u32>,
    pub crosses_stack: bool,
    pub disposition: Disposition,
    stored: Stored,
}

/// What has given the packet another server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Translator {
    HostPort,
    Podlane,
    KubeProxy,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Disposition {
    /// The stack has it. If the trip ends so, the node itself is the server.
    InStack,
    InPod,
    /// Strict security groups send it through the VPC, to a pod or to the node.
    Hairpin,
    OutOfEni,
    /// It leaves by this link, which is not podlane's.
    OutOfLink(u32),
    /// The client is told so.
    Refused(DropReason),
    Dropped(DropReason),
}

impl Trip {
    pub fn server(&self) -> SocketAddr {
        (self.tuple.dst, self.tuple.dst_port).into()
    }

    fn probe(&self, hook: Hook, link: u32, ingress_link: u32) -> Probe {
        let protocol = self.packet.protocol.number();
        let Self { tuple, stored, .. } = *self;
        Probe { hook, link, ingress_link, is_redirected: false, stored, tuple, protocol }
    }

    /// The trip after a program has handled the packet.
    fn after(mut self, handling: Handling) -> Self {
        (self.stored, self.denial) = (handling.stored, self.denial.or(handling.denial));
        let Some(event) = handling.event else { return self };
        self.tuple = event.left;
        self.translator = self.translator.or(match event.path {
            Path::HOST_PORT => Some(Translator::HostPort),
            Path::SERVICE => Some(Translator::Podlane),
            _ => None,
        });
        self.disposition = match (event.reason, event.exit) {
            (DropReason::NONE, Side::POD) => Disposition::InPod,
            (DropReason::NONE, Side::WIRE) => Disposition::OutOfEni,
            (DropReason::NONE, _) if event.hook == Hook::FROM_POD && handling.is_redirected => {
                Disposition::Hairpin
            }
            (DropReason::NONE, _) => Disposition::InStack,
            (reason, _) if handling.is_dropped => Disposition::Dropped(reason),
            (reason, _) => Disposition::Refused(reason),
        };
        self
    }

    fn ending(self, disposition: Disposition) -> Self {
        Self { disposition, ..self }
    }
}

pub struct Tracer<'a> {
    node: &'a NodeFacts<'a>,
    programs: DryRun,
    host: Host,
}

impl<'a> Tracer<'a> {
    pub fn new(node: &'a NodeFacts<'a>) -> Result<Self> {
        Ok(Self { node, programs: DryRun::new()?, host: Host::connect()? })
    }

    pub async fn trips(
        &mut self,
        packet: Packet,
        lookup: Option<(LookupKey, Lookup)>,
    ) -> Result<Vec<Trip>> {
        self.programs.lookup = lookup;
        let (src, dst, dst_port) =
            (packet.source, packet.destination.ip(), packet.destination.port());
        let start = Trip {
            packet,
            tuple: Tuple { src, dst, src_port: CLIENT_PORT, dst_port },
            translator: None,
            denial: None,
            lookup_expiry: lookup.and_then(|(_, lookup)| hosts::expiry(&lookup)),
            crosses_stack: false,
            disposition: Disposition::InStack,
            stored: None,
        };
        let (hook, link) = match self.node.sender(src) {
            Sender::Node => return self.cross_stack(start, None).await,
            Sender::LocalPod => (Hook::FROM_POD, self.node.maps.local(src).map(|pod| pod.ifindex)),
            Sender::OtherHost => (Hook::FROM_ENI, self.node.maps.eni_link(dst)),
        };
        let link = link.context("the maps lack the link that the packet would come by")?;
        let (entry, mut trips) = (start.probe(hook, link, link), Vec::new());
        for trip in self.run_program(start, None, entry)? {
            if trip.disposition == Disposition::InStack {
                trips.extend(self.cross_stack(trip, Some(entry)).await?);
            } else if trip.disposition == Disposition::Hairpin {
                trips.extend(self.return_to_node(trip).await?);
            } else {
                trips.push(trip);
            }
        }
        Ok(trips)
    }

    /// Follows a strict pod's packet for its node, which comes back from the VPC and may meet kube-proxy.
    async fn return_to_node(&mut self, trip: Trip) -> Result<Vec<Trip>> {
        let link =
            self.node.maps.eni_link(trip.tuple.dst).context("the maps lack the primary ENI")?;
        let trip = Trip { disposition: Disposition::InStack, stored: None, ..trip };
        let trips = self.cross_stack(trip, Some(trip.probe(Hook::FROM_ENI, link, link))).await?;
        let is_local =
            |trip: &Trip| matches!(trip.disposition, Disposition::InStack | Disposition::InPod);
        Ok(trips
            .into_iter()
            .map(|it| if is_local(&it) { it.ending(Disposition::Hairpin) } else { it })
            .collect())
    }

    /// Returns a trip for each server that the program may choose.
    fn run_program(&mut self, trip: Trip, entry: Option<Probe>, probe: Probe) -> Result<Vec<Trip>> {
        let service = self.node.service(trip.server(), probe.protocol);
        let backends = service.map(|(_, target)| target.inside.len().max(target.outside.len()));
        let (mut trips, mut fruitless) = (BTreeMap::new(), 0);
        loop {
            let next = trip.after(self.programs.run(entry, probe)?);
            fruitless = if trips.insert(next.server(), next).is_some() { fruitless + 1 } else { 0 };
            // A Service that has just been deleted may still be in the maps.
            let most =
                backends.unwrap_or(if next.translator == trip.translator { 1 } else { usize::MAX });
            if trips.len() >= most || fruitless >= RUNS_PER_BACKEND * trips.len() {
                return Ok(trips.into_values().collect());
            }
        }
    }

    /// `entry` is the packet at the hook where it has entered, unless it is the node's own.
    async fn cross_stack(&mut self, trip: Trip, entry: Option<Probe>) -> Result<Vec<Trip>> {
        let trip = Trip { crosses_stack: true, ..trip };
        let Tuple { src, dst, dst_port, .. } = trip.tuple;
        let port = FrontendKey::new(dst, dst_port, trip.packet.protocol.number());
        let is_for_netfilter = self.node.is_own(dst) && !src.is_loopback();
        if let Some(pod) = self.node.maps.host_port(port).filter(|_| is_for_netfilter) {
            let tuple = Tuple { dst: pod.address, dst_port: pod.port, ..trip.tuple };
            let trip = Trip { tuple, translator: Some(Translator::HostPort), ..trip };
            return self.leave_stack(trip, entry, src == pod.address).await;
        }
        let service = self.node.service(trip.server(), port.protocol);
        let Some((config, (_, target))) = self.node.kube_proxy.as_ref().zip(service) else {
            return self.leave_stack(trip, entry, false).await;
        };
        let trip = Trip { translator: Some(Translator::KubeProxy), ..trip };
        let client = trip.packet.source;
        let choices = match kube_proxy::choices(config, &target, client, self.node.sender(client)) {
            Ok(choices) => choices,
            Err(reason @ DropReason::NO_ENDPOINTS) => {
                return Ok(vec![trip.ending(Disposition::Refused(reason))]);
            }
            Err(reason) => return Ok(vec![trip.ending(Disposition::Dropped(reason))]),
        };
        let mut trips = Vec::new();
        for Choice { backend, masquerades } in choices {
            let tuple = Tuple { dst: backend.ip(), dst_port: backend.port(), ..trip.tuple };
            let keeps_source = client != backend.ip()
                && self.node.pod(client).is_some_and(|pod| pod.network.is_some());
            let masquerades = masquerades && !keeps_source;
            trips.extend(self.leave_stack(Trip { tuple, ..trip }, entry, masquerades).await?);
        }
        Ok(trips)
    }

    /// Routes the packet, lets kube-proxy masquerade it, and gives it to the program of its link.
    async fn leave_stack(
        &mut self,
        mut trip: Trip,
        entry: Option<Probe>,
        masquerades: bool,
    ) -> Result<Vec<Trip>> {
        let ingress_link = entry.map(|entry| entry.link);
        let is_from_outside = entry.is_some_and(|entry| entry.hook == Hook::FROM_ENI);
        let protocol = trip.packet.protocol.number();
        let query = RouteQuery { tuple: trip.tuple, protocol, ingress_link };
        let link = match self.host.look_up_route(&query).await? {
            RouteAnswer::Refused => {
                return Ok(vec![trip.ending(Disposition::Refused(DropReason::NO_ROUTE))]);
            }
            RouteAnswer::Dropped => {
                return Ok(vec![trip.ending(Disposition::Dropped(DropReason::NO_ROUTE))]);
            }
            _ if is_from_outside && self.are_replies_lost(&query).await? => {
                return Ok(vec![trip.ending(Disposition::Dropped(DropReason::NO_ROUTE))]);
            }
            RouteAnswer::Local if let Some(entry) = entry => return self.end_at_node(trip, entry),
            RouteAnswer::Local => LOOPBACK,
            RouteAnswer::OutOf(link) => link,
        };
        let hook = if link == LOOPBACK { Hook::LOOPBACK } else { self.node.maps.egress_hook(link) };
        if is_from_outside && hook == Hook::TO_ENI && trip.translator.is_none() {
            return Ok(vec![trip.ending(Disposition::Dropped(DropReason::NO_POD))]);
        }
        if masquerades && link != LOOPBACK {
            trip.tuple.src = self.node.maps.config(IpFamily::of(trip.tuple.src))?.node;
        }
        // A test-run needs an Ethernet header, which the program does not expect on such a link.
        let is_raw = self.node.link(link).is_some_and(|link| link.framing == Framing::Raw);
        let exit =
            trip.probe(hook, if is_raw { LOOPBACK } else { link }, ingress_link.unwrap_or(0));
        let trips = self.run_program(trip, entry, exit)?.into_iter();
        trips
            .map(|next| {
                Ok(match next.disposition {
                    Disposition::InStack | Disposition::OutOfEni if hook == Hook::TO_LINK => {
                        next.ending(Disposition::OutOfLink(link))
                    }
                    Disposition::InPod if self.is_hairpin(&next, exit)? => {
                        next.ending(Disposition::Hairpin)
                    }
                    _ => next,
                })
            })
            .collect()
    }

    /// A pod that kube-proxy has led to the node gets the verdict that it would get for calling the node itself.
    fn end_at_node(&mut self, trip: Trip, entry: Probe) -> Result<Vec<Trip>> {
        if entry.hook != Hook::FROM_POD || trip.translator != Some(Translator::KubeProxy) {
            return Ok(vec![trip]);
        }
        let judged = trip.after(self.programs.run(None, Probe { tuple: trip.tuple, ..entry })?);
        Ok(vec![if judged.denial.is_some() { judged } else { trip }])
    }

    /// Operators keep a client out by a route that swallows the replies.
    async fn are_replies_lost(&self, request: &RouteQuery) -> Result<bool> {
        let Some(server) = self.node.maps.local(request.tuple.dst) else { return Ok(false) };
        let ingress_link = server.is_pod().then_some(server.ifindex);
        let reply = RouteQuery { tuple: request.tuple.reversed(), ingress_link, ..*request };
        let answer = self.host.look_up_route(&reply).await?;
        Ok(matches!(answer, RouteAnswer::Refused | RouteAnswer::Dropped))
    }

    /// Whether the program on a pod's veth sends a packet to the VPC that has been routed to the pod.
    fn is_hairpin(&mut self, trip: &Trip, exit: Probe) -> Result<bool> {
        let Some(pod) = self.node.maps.local(trip.tuple.dst).filter(Local::is_pod) else {
            return Ok(false);
        };
        let probe = trip.probe(Hook::TO_POD, pod.ifindex, exit.ingress_link);
        let probe = Probe { is_redirected: true, ..probe };
        Ok(self.programs.run(None, probe)?.is_redirected)
    }
}
