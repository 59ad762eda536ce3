//! The connections in the flow table, and those that were denied lately.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use anyhow::Result;
use podlane_abi::{
    Side,
    wide::{Denial, Flow, FlowKey, Tuple},
};
use podlane_messages::{
    flows::{End, FlowRow},
    question::Among,
};

use crate::{
    audience::{Audience, Disclosure},
    clock,
    datapath::{Denials, FlowTable},
    hosts::Hosts,
    names::protocol_name,
    observe::{is_allowed, outcome},
    parties::Parties,
    policy::Causes,
    remote_pods::NamedPod,
    report::Report,
};

/// Which packets are meant. The parts narrow each other.
#[derive(Default)]
pub struct Selection {
    /// A packet must have an address from each list.
    pub addresses: Vec<Vec<IpAddr>>,
    pub port: Option<u16>,
    /// It must have one of these too. An allowed connection counts only on the node that has that address.
    pub among: Among,
}

impl Selection {
    pub fn admits(&self, tuples: [&Tuple; 2]) -> bool {
        let mut ends = tuples.iter().flat_map(|it| [it.src, it.dst]);
        let has = |address| tuples.iter().any(|it| [it.src, it.dst].contains(address));
        self.addresses.iter().all(|list| list.iter().any(has))
            && self.port.is_none_or(|port| {
                tuples.iter().any(|it| [it.src_port, it.dst_port].contains(&port))
            })
            && self.among.as_ref().is_none_or(|all| ends.any(|end| all.contains(&end)))
    }
}

/// Puts the entries of the tables into words.
struct Describer<'a> {
    parties: Parties,
    hosts: Hosts,
    causes: Causes,
    audience: &'a Audience,
    now: u32,
}

impl Describer<'_> {
    fn pods(&self, client: IpAddr, server: IpAddr, seconds: u32) -> [Option<Arc<NamedPod>>; 2] {
        [client, server].map(|address| self.parties.pod(address, seconds))
    }

    fn disclosure(
        &self,
        pods: &[Option<Arc<NamedPod>>; 2],
        is_allowed: bool,
    ) -> Option<Disclosure<'_>> {
        self.audience
            .disclosure(pods.each_ref().map(|pod| Some(pod.as_ref()?.name.as_str())), is_allowed)
    }

    fn ends(
        &self,
        tuple: &Tuple,
        protocol: u8,
        disclosure: Disclosure<'_>,
        seconds: u32,
    ) -> [End; 2] {
        let name = |end: End, is_client| {
            let pod = self.parties.pod(end.address, seconds);
            let name = self.parties.party((end.address, end.port), protocol, pod.as_deref()).name;
            let name = name.filter(|name| disclosure.shows(name, is_client));
            End {
                security_groups: if name.is_some() { end.security_groups } else { Vec::new() },
                name,
                ..end
            }
        };
        let [source, destination] = self.parties.names.ends(tuple, protocol);
        [name(source, true), name(destination, false)]
    }

    fn with_host(&self, server: End, tuple: &Tuple, disclosure: Disclosure<'_>) -> End {
        End {
            host: self.hosts.names(tuple).into_iter().next().filter(|_| disclosure.owns_client),
            ..server
        }
    }

    fn admitted(&self, key: &FlowKey, flow: &Flow, replies: Option<&Flow>) -> Option<FlowRow> {
        let pods = self.pods(key.tuple.src, flow.tuple.dst, 0);
        let disclosure = self.disclosure(&pods, is_allowed(flow, outcome(flow, replies)))?;
        let [source, destination] = self.ends(&key.tuple, key.protocol, disclosure, 0);
        let [new_source, new_destination] = self.ends(&flow.tuple, key.protocol, disclosure, 0);
        let differs = |new: &End, old: &End| (new.address, new.port) != (old.address, old.port);
        Some(FlowRow {
            protocol: protocol_name(key.protocol),
            translated_source: Some(new_source).filter(|new| differs(new, &source)),
            translated_destination: Some(new_destination).filter(|new| differs(new, &destination)),
            source,
            destination: self.with_host(destination, &key.tuple, disclosure),
            state: flow.state.name().into(),
            path: flow.path.name().into(),
            from: key.side.name().into(),
            to: flow.exit.name().into(),
            expires_in_seconds: flow.expires.saturating_sub(self.now),
            policy: None,
            lookup: None,
        })
    }

    fn denied(&self, key: &FlowKey, denial: &Denial) -> Option<FlowRow> {
        let (ends, age, ruling) =
            (&denial.connection, self.now.saturating_sub(denial.at), denial.cause.ruling);
        let disclosure = self.disclosure(&self.pods(ends.src, ends.dst, age), false)?;
        let [source, destination] = self.ends(ends, key.protocol, disclosure, age);
        Some(FlowRow {
            protocol: protocol_name(key.protocol),
            source,
            destination: self.with_host(destination, ends, disclosure),
            translated_source: None,
            translated_destination: None,
            state: if denial.cause.is_audit == 0 { "denied" } else { "audited" }.into(),
            path: "none".into(),
            from: "none".into(),
            to: "none".into(),
            expires_in_seconds: podlane_abi::Denial::LIFETIME.saturating_sub(age),
            policy: Some(
                disclosure.policy(&self.causes.name(ruling), self.causes.direction(ruling)),
            ),
            lookup: self.hosts.finding(key, denial).filter(|_| disclosure.owns_client),
        })
    }
}

/// Returns up to `limit` rows, or all if that is 0, and how many more there are. Denials come first.
pub fn list(
    report: &Report,
    selection: &Selection,
    limit: usize,
    audience: &Audience,
) -> Result<(Vec<FlowRow>, usize)> {
    let mut parties = Parties::connect();
    parties.refresh(report);
    let is_meant = |address: &IpAddr| {
        let is_own = parties.names.pod(*address).is_some_and(|pod| audience.owns(pod));
        is_own && selection.among.as_ref().is_none_or(|all| all.contains(address))
    };
    let is_for_all = selection.among.is_none() && matches!(audience, Audience::Operator);
    let entries: BTreeMap<_, _> = FlowTable::entries(|key, flow| {
        selection.admits([&key.tuple, &flow.tuple])
            && (is_for_all || [key.tuple.src, flow.tuple.dst].iter().any(is_meant))
    })?;
    let flows = || entries.iter().filter(|(_, flow)| !flow.is_reply());
    let is_open = |key: &FlowKey| {
        Side::ALL.iter().any(|&side| entries.contains_key(&FlowKey { side, ..*key }))
    };
    let causes = Causes::read()?;
    let mut denials =
        Denials::open()?.recent_or(|key, it| causes.is_standing_audit(it.cause) && is_open(key))?;
    denials.retain(|key, denial| selection.admits([&key.tuple, &denial.connection]));

    let shown = if limit == 0 { usize::MAX } else { limit };
    let ends = flows().take(shown).map(|(key, flow)| [key.tuple.src, flow.tuple.dst]);
    parties.look_up(
        denials.values().map(|it| [it.connection.src, it.connection.dst]).chain(ends).flatten(),
    );
    let words =
        Describer { parties, hosts: Hosts::open()?, causes, audience, now: clock::second() };
    let denied = denials.iter().filter_map(|(key, denial)| words.denied(key, denial));
    let admitted = flows()
        .filter_map(|(key, flow)| words.admitted(key, flow, entries.get(&key.twin(&flow.route()))));
    let rows: Vec<_> = denied.chain(admitted).take(shown).collect();
    Ok((rows, (denials.len() + flows().count()).saturating_sub(shown)))
}
