//! Pods' look-ups, as packets. hickory-proto writes the messages.

use std::collections::BTreeMap;
use std::net::IpAddr;

use aya::maps::HashMap;
use hickory_proto::op::{Message, MessageType, OpCode, Query};
use hickory_proto::rr::{Name, RData, Record, RecordType, rdata::CNAME};
use podlane_abi::{
    Addr6, AnswerOutcome, DnsConfig, Lookup, LookupKey, NameFinding, NameKey,
    maps::scalar,
    wide::{Denial, FlowKey, StoredAs},
};
use podlane_tests::packet::*;
use serde_json::{Value, json};

use super::{Guarded, entrance, world::World};
use crate::node::{Fate::*, *};
use crate::{Addr, FAMILY};

pub const KEY: NameKey = NameKey([0x0123_4567, 0x89ab_cdef]);
pub const GRACE: u32 = 60;
pub const TTL: u32 = 30;
/// The one trusted resolver.
pub const RESOLVER: End = (ip(10, 0, 0, 2), 53);
pub const CLIENT_PORT: u16 = 5353;

fn name(text: &str) -> Name {
    Name::from_labels(text.split('.').map(str::as_bytes)).unwrap()
}

pub fn query(asked: &str) -> Message {
    let mut query = Message::new(0x1234, MessageType::Query, OpCode::Query);
    query.queries.push(Query::query(name(asked), FAMILY.pick(RecordType::A, RecordType::AAAA)));
    query
}

pub fn answer(query: &Message, records: impl IntoIterator<Item = Record>) -> Message {
    let mut answer = query.clone();
    answer.metadata.message_type = MessageType::Response;
    answer.answers.extend(records);
    answer
}

pub fn address(owner: &str, address: IpAddr) -> Record {
    Record::from_rdata(name(owner), TTL, address.into())
}

pub fn alias(owner: &str, target: &str) -> Record {
    Record::from_rdata(name(owner), TTL, RData::CNAME(CNAME(name(target))))
}

pub fn datagram(from: End, to: End, message: &Message) -> Packet {
    Packet { payload: message.to_vec().unwrap(), ..udp(from, to) }
}

/// The pods `a` and `b` may ask anybody in the VPC for names, and reach these on the TCP port 443.
pub fn allowing(names: &[&str]) -> World {
    let dns: Value =
        ["TCP", "UDP"].map(|protocol| json!({"protocol": protocol, "port": 53})).into();
    let rules = json!([
        {"to": [{"ipBlock": {"cidr": range("10.0.0.0/16")}}], "ports": dns},
        {"to": [{"domainNames": names}], "ports": [{"port": 443}]},
    ]);
    let mut world =
        World::with(&[json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": rules})]);
    world.policies[0].kind = podlane_policy::Kind::ApplicationNetworkPolicy;
    world
}

impl Guarded {
    pub(super) fn set_up_dns(&mut self) {
        self.forget_lookups();
        self.node.store("DNS_CONFIG", 0, DnsConfig { key: KEY, grace: GRACE, reserved: 0 });
        self.node.edit_trie("RESOLVERS", (Addr6::mapped(RESOLVER.0), 128), Some(0_u8));
    }

    /// It has no policy yet, and every pod's answers are read.
    pub(super) fn observed() -> Self {
        let mut guarded = Self::new(&World::with(&[]));
        guarded.node.store("SCALARS", scalar::OBSERVER_LEASE, u32::MAX);
        guarded
    }

    pub(super) fn forget_lookups(&mut self) {
        for map in ["LOOKUPS", "DNS_CLIENTS", "DNS_STREAMS", "DNS_CHUNKS"] {
            self.node.clear(map);
        }
    }

    /// Sends a packet from or to a resolver in the VPC. It must go on at once, and unchanged.
    #[track_caller]
    pub(super) fn carry(&mut self, packet: &Packet) {
        let fate = if [A, B].contains(&packet.dst.0) { Into(packet.dst.0) } else { Out };
        self.node.carries(entrance(packet.src.0), packet, fate);
    }

    #[track_caller]
    pub(super) fn exchange(&mut self, client: IpAddr, query: &Message, answer: &Message) {
        self.carry(&datagram((client, CLIENT_PORT), RESOLVER, query));
        self.carry(&datagram(RESOLVER, (client, CLIENT_PORT), answer));
    }

    #[track_caller]
    pub(super) fn look_up(&mut self, client: IpAddr, asked: &str, addresses: &[IpAddr]) {
        let query = query(asked);
        self.exchange(
            client,
            &query,
            &answer(&query, addresses.iter().map(|&it| address(asked, it))),
        );
    }

    /// Whether a new connection to the port 443 passes.
    #[track_caller]
    pub(super) fn connects(&mut self, client: IpAddr, server: IpAddr) -> bool {
        self.lets_pass(&syn((client, 40_000), (server, 443)))
    }

    pub(super) fn lookups(&mut self, client: IpAddr) -> BTreeMap<IpAddr, Lookup> {
        let all: HashMap<_, LookupKey, Lookup> = self.node.map("LOOKUPS");
        let own = all
            .iter()
            .map(Result::unwrap)
            .filter(|(key, _)| key.pod == u32::from(last_byte(client)));
        own.map(|(key, lookup)| (IpAddr::from(key.address).to_canonical(), lookup)).collect()
    }

    /// Makes a pod's grants so many seconds older.
    pub(super) fn age_lookups(&mut self, client: IpAddr, seconds: u32) {
        for (address, mut lookup) in self.lookups(client) {
            for expires in
                lookup.grants.iter_mut().map(|it| &mut it.expires).chain([&mut lookup.expires])
            {
                *expires = expires.saturating_sub(seconds);
            }
            let key = LookupKey { pod: last_byte(client).into(), address: Addr6::mapped(address) };
            self.node.insert("LOOKUPS", key, lookup);
        }
    }

    /// How many answers each outcome gains while `work` runs, in the order of [`AnswerOutcome::ALL`].
    pub(super) fn count_answers(&mut self, work: impl FnOnce(&mut Self)) -> Vec<u64> {
        let read = |this: &mut Self| -> Vec<_> {
            AnswerOutcome::ALL
                .iter()
                .map(|it| this.node.counter("COUNTERS", it.counter()))
                .collect()
        };
        let before = read(self);
        work(self);
        read(self).iter().zip(before).map(|(now, before)| now - before).collect()
    }

    pub(super) fn denials(&mut self) -> Vec<(FlowKey, Denial)> {
        let all: HashMap<_, Stored<FlowKey>, Stored<Denial>> = self.node.map("DENIALS");
        let widen = |(key, denial)| (StoredAs::<Addr>::widen(key), StoredAs::<Addr>::widen(denial));
        all.iter().map(Result::unwrap).map(widen).collect()
    }

    /// Why no name has allowed a connection, which must be denied.
    #[track_caller]
    pub(super) fn finding(&mut self, packet: &Packet) -> NameFinding {
        self.node.clear("DENIALS");
        assert!(!self.lets_pass(packet));
        let [(key, _)] = self.denials()[..] else { panic!("{:?}", self.denials()) };
        NameFinding(key.reserved.try_into().unwrap())
    }
}
