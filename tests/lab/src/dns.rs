//! The zone `lab.test`, which CoreDNS serves, and a client that asks for its names.

use std::fmt::Write;
use std::fs;
use std::net::{IpAddr, UdpSocket};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hickory_proto::op::{Message, MessageType, OpCode, Query};
use hickory_proto::rr::{Name, RData, Record, RecordType};

use crate::{Family, INTERNET, Lab, Netns, PEER, Run, tools, wait_for};

pub const ZONE_NAME: &str = "lab.test";
const ANSWER_WAIT: Duration = Duration::from_secs(10);
const RELOAD_WAIT: Duration = Duration::from_mins(2);

/// A zone file's lines that give a name an IPv4 address and its twin.
pub fn host_records(name: &str, ttl: u32, address: IpAddr) -> String {
    format!("{name} {ttl} A {address}\n{name} {ttl} AAAA {}\n", Family::V6.twin(address))
}

impl Lab {
    /// It has the same path on every node, and in CoreDNS's pod.
    pub(crate) fn dns_file(&self, name: &str) -> Result<PathBuf> {
        let folder = self.folder().join("dns");
        fs::create_dir_all(&folder)?;
        Ok(folder.join(name))
    }

    /// The block of a Corefile that serves the zone.
    pub(crate) fn zone_block(&self) -> Result<String> {
        let file = self.dns_file("zone")?;
        if !file.exists() {
            self.write_zone("")?;
        }
        Ok(format!("{ZONE_NAME} {{\nfile {} {{\nreload 500ms\n}}\n}}\n", file.display()))
    }

    /// Makes the zone hold the hosts `internet` and `peer`, and these lines of a zone file. Returns its serial.
    pub(crate) fn write_zone(&self, records: &str) -> Result<u32> {
        let (file, draft) = (self.dns_file("zone")?, self.dns_file("draft")?);
        let old = fs::read_to_string(&file).unwrap_or_default();
        let serial = 1 + old.split_whitespace().nth(5).map_or(Ok(0), str::parse::<u32>)?;
        let mut zone = format!("{ZONE_NAME}. 30 SOA ns admin {serial} 60 60 60 1\n$TTL 30\n");
        for (name, address) in [("internet", INTERNET), ("peer", PEER)] {
            zone += &host_records(name, 30, address);
        }
        writeln!(zone, "{records}")?;
        fs::write(&draft, zone)?;
        Ok(fs::rename(draft, file).map(|()| serial)?)
    }

    /// Changes the zone, and waits until a resolver tells a node or a host so.
    pub fn set_zone(&self, records: &str, asker: &str, resolver: IpAddr) -> Result<()> {
        let (serial, netns) = (self.write_zone(records)?, self.netns(asker)?);
        wait_for("CoreDNS to load the zone", RELOAD_WAIT, || {
            let answers = Resolver::open(&netns, resolver)?.ask(ZONE_NAME, RecordType::SOA)?;
            let is_new = |it: &Record| matches!(&it.data, RData::SOA(soa) if soa.serial == serial);
            ensure!(answers.iter().any(is_new), "it has an older one; is each line a record?");
            Ok(())
        })
    }

    /// Runs CoreDNS as the service `coredns` of a node or a host.
    pub(crate) fn start_coredns(&self, machine: &str, corefile: &str) -> Result<()> {
        let file = self.dns_file(&format!("{machine}.Corefile"))?;
        fs::write(&file, corefile)?;
        let mut launcher = self.service(machine, "coredns")?.launcher(tools::find("coredns")?)?;
        launcher.arg("-conf").arg(file).run().map(drop)
    }

    /// Serves the zone on the host `peer`, which needs no cluster.
    pub fn start_peer_resolver(&self, records: &str) -> Result<()> {
        self.start_coredns("peer", &self.zone_block()?)?;
        self.set_zone(records, "peer", PEER)
    }
}

fn query(name: &str, kind: RecordType) -> Result<Message> {
    let mut query = Message::new(fastrand::u16(..), MessageType::Query, OpCode::Query);
    query.queries.push(Query::query(Name::from_ascii(name)?, kind));
    Ok(query)
}

/// The bytes of a query for a name, and of the answer that gives it one address.
pub fn dns_exchange(name: &str, address: IpAddr) -> Result<(Vec<u8>, Vec<u8>)> {
    let query = query(name, Family::of(address).pick(RecordType::A, RecordType::AAAA))?;
    let mut answer = query.clone();
    answer.metadata.message_type = MessageType::Response;
    answer.answers.push(Record::from_rdata(Name::from_ascii(name)?, 3600, address.into()));
    Ok((query.to_vec()?, answer.to_vec()?))
}

/// A UDP socket to a resolver.
pub struct Resolver(UdpSocket);

impl Resolver {
    pub fn open(from: &Netns, address: IpAddr) -> Result<Self> {
        let socket = from.enter(|| Ok(UdpSocket::bind((Family::of(address).any(), 0))?))?;
        socket.connect((address, 53))?;
        socket.set_read_timeout(Some(ANSWER_WAIT))?;
        Ok(Self(socket))
    }

    /// Asks once for a name's addresses of one family.
    pub fn look_up(&self, name: &str, family: Family) -> Result<Vec<IpAddr>> {
        let answers = self.ask(name, family.pick(RecordType::A, RecordType::AAAA))?;
        Ok(answers.iter().filter_map(|record| record.data.ip_addr()).collect())
    }

    fn ask(&self, name: &str, kind: RecordType) -> Result<Vec<Record>> {
        self.0.send(&query(name, kind)?.to_vec()?)?;
        let mut bytes = [0; 512];
        let length = self.0.recv(&mut bytes).with_context(|| format!("no answer for {name}"))?;
        Ok(Message::from_vec(&bytes[..length])?.answers)
    }
}
