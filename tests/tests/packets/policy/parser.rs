//! The DNS program's reading of random and of damaged answers, beside hickory-proto's.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fastrand::Rng;
use hickory_proto::op::{Edns, Header, Message, MessageType, OpCode, Query};
use hickory_proto::rr::rdata::{MX, TXT};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use podlane_tests::packet::*;

use super::Guarded;
use super::dns::{CLIENT_PORT, RESOLVER, address, alias, answer, datagram, query};
use crate::node::A;

const LABELS: [&str; 7] = ["a", "B", "www", "seven77", "eight888", "_x-y", "a-label-of-seventeen"];

fn random_name(random: &mut Rng) -> String {
    (0..random.usize(1..4)).map(|_| random.choice(LABELS).unwrap()).collect::<Vec<_>>().join(".")
}

/// Its records are about a few names, so that aliases form chains, forks and loops.
fn random_exchange(random: &mut Rng) -> (Message, Message) {
    let names: Vec<_> = (0..4).map(|_| random_name(random)).collect();
    let record = |random: &mut Rng| {
        let [owner, target] =
            [(); 2].map(|()| names[random.usize(..4).min(random.usize(..4))].as_str());
        let owner = if random.bool() { owner.to_uppercase() } else { owner.to_owned() };
        let mut record = address(&owner, random.u32(..).to_be_bytes().into());
        match random.u8(..10) {
            0 => record = alias(&owner, target),
            1 => {
                record.data = RData::TXT(
                    TXT::try_new([random_name(random).into_bytes()].into_iter()).unwrap(),
                );
            }
            2 => record.data = RData::MX(MX::new(1, record.name.clone())),
            3 => record.dns_class = DNSClass::CH,
            4..7 => record.data = IpAddr::from(random.u128(..).to_be_bytes()).into(),
            _ => {}
        }
        record
    };
    let query = query(&names[0]);
    let mut given =
        answer(&query, (0..random.usize(..12)).map(|_| record(random)).collect::<Vec<_>>());
    for section in [&mut given.authorities, &mut given.additionals] {
        section.extend((0..random.usize(..2)).map(|_| record(random)));
    }
    given.edns = random.bool().then(Edns::new);
    (query, given)
}

fn damage(bytes: &mut Vec<u8>, random: &mut Rng) {
    let place = random.usize(..bytes.len());
    match random.u8(..8) {
        0 => bytes.truncate(place + 1),
        1 => bytes.insert(place, random.u8(..)),
        2 if place > 0 => drop(bytes.remove(place)),
        3 => drop(bytes.splice(place..bytes.len().min(place + 2), [0xc0, random.u8(..)])),
        4 => bytes[place] = random.choice([0, 1, 4, 5, 16, 28, 63, 64, 0xc0, 0xff]).unwrap(),
        5 => bytes[place] = random.u8(..),
        _ => bytes[place] ^= 1 << random.u8(..8),
    }
}

/// Reads a record with hickory-proto, if it is an address or an alias of the Internet's class. Of any other
/// type only the owner and the length count, since a client skips it.
fn read_record(decoder: &mut BinDecoder<'_>) -> Result<Option<Record>, ()> {
    let mut ahead = BinDecoder::clone(decoder, decoder.index().try_into().unwrap());
    Name::read(decoder).map_err(drop)?;
    let kind = RecordType::read(decoder).map_err(drop)?;
    decoder.read_slice(6).map_err(drop)?;
    let length = decoder.read_u16().map_err(drop)?.unverified();
    decoder.read_slice(length.into()).map_err(drop)?;
    if ![RecordType::A, RecordType::AAAA, RecordType::CNAME].contains(&kind) {
        return Ok(None);
    }
    let record = Record::read(&mut ahead).map_err(drop)?;
    // hickory-proto takes a record with no data for part of an update.
    if length == 0 || ahead.index() != decoder.index() {
        return Err(());
    }
    Ok(Some(record).filter(|record| record.dns_class == DNSClass::IN))
}

/// The addresses that a client would take from an answer. `None` if it would discard the answer.
fn addresses_in(bytes: &[u8], query: &Message) -> Option<BTreeSet<IpAddr>> {
    let mut decoder = BinDecoder::new(bytes);
    let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
    let is_its_answer = (metadata.id, metadata.message_type, metadata.op_code, counts.queries)
        == (query.metadata.id, MessageType::Response, OpCode::Query, 1)
        && Query::read(&mut decoder).ok()? == query.queries[0];
    if !is_its_answer || metadata.response_code.low() != 0 {
        return None;
    }
    let mut read =
        |count: u16| (0..count).map(|_| read_record(&mut decoder).ok()).collect::<Option<Vec<_>>>();
    let records: Vec<Record> = read(counts.answers)?.into_iter().flatten().collect();
    read(counts.authorities).and(read(counts.additionals))?;
    let mut name = query.queries[0].name().clone();
    for _ in 0..=records.len() {
        let mut own = records.iter().filter(|record| record.name == name);
        match own
            .clone()
            .find_map(|record| if let RData::CNAME(it) = &record.data { Some(it) } else { None })
        {
            Some(target) => name = target.0.clone(),
            None => {
                return Some(
                    own.by_ref().filter_map(|it| Some(it.data.ip_addr()?.to_canonical())).collect(),
                );
            }
        }
    }
    None
}

/// `PODLANE_FUZZ_ANSWERS` sets another number of answers, for a long run.
#[test]
fn the_program_opens_the_addresses_that_hickory_reads_in_valid_and_damaged_answers() {
    let count = std::env::var("PODLANE_FUZZ_ANSWERS").map_or(1500, |text| text.parse().unwrap());
    let (mut guarded, mut kinds) = (Guarded::observed(), [0; 3]);
    for seed in 0..count {
        let mut random = Rng::with_seed(seed);
        let (query, given) = random_exchange(&mut random);
        let (mut payload, damages) = (given.to_vec().unwrap(), random.u8(..3));
        (0..damages).for_each(|_| damage(&mut payload, &mut random));
        let expected = addresses_in(&payload, &query).unwrap_or_default();
        guarded.forget_lookups();
        guarded.carry(&datagram((A, CLIENT_PORT), RESOLVER, &query));
        guarded.carry(&Packet { payload: payload.clone(), ..udp(RESOLVER, (A, CLIENT_PORT)) });
        let opened: BTreeSet<_> = guarded.lookups(A).into_keys().collect();
        assert_eq!(opened, expected, "seed {seed}: {payload:02x?}");
        kinds[if opened.is_empty() { 0 } else { 1 + usize::from(damages > 0) }] += 1;
    }
    assert!(kinds.iter().all(|&it| it > count / 10), "the cases are one-sided: {kinds:?}");
}
