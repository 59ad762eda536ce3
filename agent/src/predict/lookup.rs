//! Stands in for a client's look-up of a host name.

use std::{
    net::{IpAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use hickory_proto::{
    op::{Edns, Message, MessageType, OpCode, Query},
    rr::{Name, RData, Record, RecordType},
};
use podlane_abi::{DNS_PORT, Grant, IpFamily, Lookup, LookupKey};
use podlane_messages::predictions::{Resolution, Trial};
use podlane_policy::{Direction, DomainName};

use super::node::NodeFacts;
use crate::datapath::HostLookups;

const PATIENCE: Duration = Duration::from_secs(2);
/// How many resolvers are tried. The VPC's comes after the cluster's, the listed ones and the node's.
const MOST_RESOLVERS: usize = 6;
const LARGEST_ANSWER: u16 = 4096;

/// Asks the trusted resolvers in turn, until one answers.
pub fn resolve(host: &str) -> Result<Resolution> {
    let mut name =
        Name::from_ascii(host).map_err(|error| anyhow!("{host:?} is no host name: {error}"))?;
    name.set_fqdn(true);
    let ask_both = |resolver| {
        let [ipv4, ipv6] =
            [RecordType::A, RecordType::AAAA].map(|kind| move |name| ask(resolver, name, kind));
        Some((resolver, [ipv4(&name).ok()?, ipv6(&name).ok()?].concat()))
    };
    let mut resolvers = HostLookups::resolvers()?.into_iter().take(MOST_RESOLVERS);
    let (resolver, records) =
        resolvers.find_map(ask_both).context("no trusted resolver answers the node")?;
    let mut chain = vec![name.clone()];
    while let Some(target) = alias_of(&name, &records).filter(|target| !chain.contains(target)) {
        name = target;
        chain.push(name.clone());
    }
    let own = records.iter().filter(|record| record.name == name);
    let addresses: Vec<_> = own.filter_map(|record| record.data.ip_addr()).collect();
    ensure!(!addresses.is_empty(), "the resolver {resolver} has no address for {host:?}");
    Ok(Resolution { resolver, names: chain.iter().map(Name::to_ascii).collect(), addresses })
}

fn alias_of(name: &Name, records: &[Record]) -> Option<Name> {
    records.iter().find_map(|record| match &record.data {
        RData::CNAME(target) if record.name == *name => Some(target.0.clone()),
        _ => None,
    })
}

/// Returns the answer section.
fn ask(resolver: IpAddr, name: &Name, kind: RecordType) -> Result<Vec<Record>> {
    let mut query = Message::new(fastrand::u16(..), MessageType::Query, OpCode::Query);
    query.metadata.recursion_desired = true;
    query.queries.push(Query::query(name.clone(), kind));
    query.edns.insert(Edns::new()).set_max_payload(LARGEST_ANSWER);
    let socket = UdpSocket::bind((IpFamily::of(resolver).any(), 0))?;
    socket.connect((resolver, DNS_PORT))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.send(&query.to_vec()?)?;
    let mut bytes = [0; LARGEST_ANSWER as usize];
    let length = socket.recv(&mut bytes)?;
    let answer = Message::from_vec(&bytes[..length])?;
    ensure!(answer.metadata.id == query.metadata.id, "it answers another query");
    Ok(answer.answers)
}

/// The client's look-up of its server: the one that the trial's names would make, or else the one that it has.
pub fn of_trial(
    node: &NodeFacts<'_>,
    client: IpAddr,
    trial: &Trial,
) -> Result<Option<(LookupKey, Lookup)>> {
    let (lookups, server) = (HostLookups::open()?, trial.packet.destination.ip());
    let Some(place) = lookups.key(client, server) else { return Ok(None) };
    let names: Vec<_> =
        trial.names.iter().filter_map(|name| DomainName::parse(name).ok()).collect();
    let Some(asked) = names.first() else {
        return Ok(lookups.get(client, server).map(|lookup| (place, lookup)));
    };
    let audited_set = node.maps.audited_rule_set(client, Direction::Egress);
    let audited = node.listing.audit.iter().flat_map(|audit| audit.rules(audited_set));
    let rules = node.listing.rules(node.maps.rule_set(client, Direction::Egress)).chain(audited);
    let peers: Vec<_> = rules.flat_map(|rule| rule.peers.iter().flatten()).collect();
    let in_rules =
        names.iter().flat_map(DomainName::patterns).filter(|it| peers.contains(&&it.to_string()));
    let (key, mut lookup) = (HostLookups::name_key()?, Lookup::default());
    for (grant, name) in lookup.grants.iter_mut().zip(in_rules.chain([asked.clone()])) {
        *grant = Grant { name: name.digest(&key), expires: u32::MAX, priority: Grant::IN_RULE };
    }
    Ok(Some((place, lookup)))
}
