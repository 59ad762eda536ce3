//! Puts what an observer has noticed into words.

use anyhow::Result;
use podlane_abi::wide::{Denial, FlowKey, Tuple};
use podlane_messages::record::{Party, Record, Verdict};

use crate::{
    clock,
    hosts::Hosts,
    names::{Names, protocol_name},
    policy::Causes,
};

pub struct Recorder<'a> {
    /// The present names, and then earlier ones, in which a pod that has just gone still has its own.
    names: [&'a Names; 2],
    hosts: Hosts,
    time: String,
}

impl<'a> Recorder<'a> {
    pub fn new(names: [&'a Names; 2]) -> Result<Self> {
        Ok(Self { names, hosts: Hosts::open()?, time: clock::time()? })
    }

    /// `called` is the connection as its client has opened it, and `led` as it reaches its server.
    pub fn record(&self, verdict: Verdict, protocol: u8, called: &Tuple, led: &Tuple) -> Record {
        let [present, earlier] = self.names;
        let party = |address, port| {
            let name = present.end(address, port, protocol).name;
            Party::new(address, port, name.or_else(|| earlier.pod(address).map(Into::into)))
        };
        let mut hosts = self.hosts.names(called).into_iter();
        let is_translated = (led.dst, led.dst_port) != (called.dst, called.dst_port);
        Record {
            time: self.time.clone(),
            node: None,
            verdict,
            protocol: protocol_name(protocol),
            source: party(called.src, called.src_port),
            destination: Party {
                host: hosts.next(),
                other_hosts: hosts.collect(),
                ..party(called.dst, called.dst_port)
            },
            backend: is_translated.then(|| party(led.dst, led.dst_port)),
            policy: None,
            lookup: None,
            already_open: false,
        }
    }

    pub fn denial(&self, key: &FlowKey, denial: &Denial, causes: &Causes) -> Record {
        let verdict = if denial.cause.is_audit == 0 { Verdict::Denied } else { Verdict::Audited };
        // The key has the node's address if netfilter has masqueraded the client.
        let called = Tuple { src: denial.connection.src, ..key.tuple };
        Record {
            policy: Some(causes.name(denial.cause.ruling)),
            lookup: self.hosts.finding(key, denial),
            ..self.record(verdict, key.protocol, &called, &denial.connection)
        }
    }
}
