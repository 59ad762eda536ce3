//! Puts what an observer has noticed into words, as far as its audience may read them.

use std::sync::Arc;

use anyhow::Result;
use podlane_abi::{
    ByteCounts, Side,
    wide::{Denial, FlowKey, Tuple},
};
use podlane_messages::record::{Outcome, Party, Record, Verdict};

use super::connections::{Connection, Connections};
use crate::{
    audience::Audience,
    clock,
    hosts::Hosts,
    names::protocol_name,
    parties::Parties,
    policy::Causes,
    remote_pods::{NamedPod, PodLocation},
};

/// Which records an observer wants.
#[derive(Clone, Default)]
pub struct Interest {
    pub audience: Audience,
    /// It wants the allowed connections of this namespace's pods on this node, and their denials on any.
    pub namespace: Option<String>,
    pub only_denials: bool,
    /// It leaves an allowed connection between two nodes to the client's.
    pub only_own_clients: bool,
    pub with_labels: bool,
}

/// A connection's client and server, where those are pods.
type Pods = [Option<Arc<NamedPod>>; 2];

pub struct Recorder<'a> {
    parties: &'a Parties,
    interest: &'a Interest,
    hosts: Hosts,
    time: String,
}

impl Interest {
    fn is_about(&self, pod: &NamedPod) -> bool {
        self.namespace.as_deref().is_none_or(|own| pod.name.split('/').next() == Some(own))
    }
}

impl<'a> Recorder<'a> {
    pub fn new(parties: &'a Parties, interest: &'a Interest) -> Result<Self> {
        Ok(Self { parties, interest, hosts: Hosts::open()?, time: clock::time()? })
    }

    /// The pods that have had the ends of `tuple` for so many seconds.
    pub fn pods(&self, tuple: &Tuple, seconds: u32) -> Pods {
        [tuple.src, tuple.dst].map(|address| self.parties.pod(address, seconds))
    }

    /// `called` is the connection as its client has opened it, and `led` as it reaches its server.
    fn record(
        &self,
        verdict: Verdict,
        protocol: u8,
        [called, led]: [&Tuple; 2],
        [client, server]: &Pods,
    ) -> Record {
        let party = |end, pod: Option<&NamedPod>| self.parties.party(end, protocol, pod);
        let mut hosts = self.hosts.names(called).into_iter();
        let (destination, backend) = ((called.dst, called.dst_port), (led.dst, led.dst_port));
        let is_translated = destination != backend;
        Record {
            time: self.time.clone(),
            node: None,
            verdict,
            outcome: Outcome::Denied,
            sent_bytes: Some(0),
            received_bytes: Some(0),
            protocol: protocol_name(protocol),
            source: party((called.src, called.src_port), client.as_deref()),
            destination: Party {
                host: hosts.next(),
                other_hosts: hosts.collect(),
                ..party(destination, server.as_deref().filter(|_| !is_translated))
            },
            backend: is_translated.then(|| party(backend, server.as_deref())),
            policy: None,
            lookup: None,
            already_open: false,
        }
    }

    pub fn connection(
        &self,
        verdict: Verdict,
        key: &FlowKey,
        connection: &Connection,
        pods: &Pods,
    ) -> Option<Record> {
        let is_on = |pod: &Arc<NamedPod>, location| pod.location == location;
        let is_wanted = self.interest.namespace.is_none()
            || pods
                .iter()
                .flatten()
                .any(|pod| is_on(pod, PodLocation::OnThisNode) && self.interest.is_about(pod));
        let has_other_client =
            pods[0].as_ref().is_some_and(|pod| is_on(pod, PodLocation::WithAnAgent));
        if !is_wanted
            || (self.interest.only_own_clients && has_other_client && key.side != Side::POD)
        {
            return None;
        }
        let record = self.record(verdict, key.protocol, [&key.tuple, &connection.translated], pods);
        self.interest.audience.record(with_results(record, connection), connection.is_allowed, None)
    }

    /// An audited connection has its outcome in `connections`.
    pub fn denial(
        &self,
        key: &FlowKey,
        denial: &Denial,
        causes: &Causes,
        connections: &Connections,
    ) -> Option<Record> {
        let verdict = if denial.cause.is_audit == 0 { Verdict::Denied } else { Verdict::Audited };
        // The key has the node's address if netfilter has masqueraded the client.
        let called = Tuple { src: denial.connection.src, ..key.tuple };
        let pods = self.pods(&denial.connection, clock::second().saturating_sub(denial.at));
        if self.interest.namespace.is_some()
            && !pods.iter().flatten().any(|pod| self.interest.is_about(pod))
        {
            return None;
        }
        let mut record = Record {
            policy: Some(causes.name(denial.cause.ruling)),
            lookup: self.hosts.finding(key, denial),
            ..self.record(verdict, key.protocol, [&called, &denial.connection], &pods)
        };
        let admitted = connections.of_denial(key).filter(|_| verdict == Verdict::Audited);
        if verdict == Verdict::Audited {
            record = Record {
                outcome: Outcome::Unanswered,
                sent_bytes: None,
                received_bytes: None,
                ..record
            };
        }
        let is_allowed = admitted.is_some_and(|it| it.is_allowed);
        let record = admitted.into_iter().fold(record, with_results);
        self.interest.audience.record(record, is_allowed, causes.direction(denial.cause.ruling))
    }
}

fn with_results(record: Record, connection: &Connection) -> Record {
    let count = |of: fn(ByteCounts) -> u64| connection.bytes.map(of);
    Record {
        outcome: connection.outcome,
        sent_bytes: count(|it| it.sent),
        received_bytes: count(|it| it.received),
        ..record
    }
}
