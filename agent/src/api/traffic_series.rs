//! The series of bytes: podlane's own, and those that OpenCost reads.

use std::{
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
};

use anyhow::Result;
use podlane_messages::traffic::{Peer, TrafficRow};
use podlane_state::accounts::{Accounts, CountedEnd, Counts, OTHERS, volumes};
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

use crate::traffic;

type Labels = Vec<(&'static str, String)>;
/// The value of each series, by its name and labels.
type Samples = BTreeMap<(&'static str, Labels), u64>;

const OWN: &str = "podlane_traffic_bytes";
const OPEN_COST: [&str; 2] =
    ["kubecost_pod_network_egress_bytes", "kubecost_pod_network_ingress_bytes"];

/// The values of the last scrape. What a pod has sent to its node is too high while a packet crosses the stack, and
/// Prometheus would take the step back for a restart.
#[derive(Default)]
pub struct TrafficSeries(Mutex<Samples>);

/// The encoder escapes nothing, and the name of a rule or a workload can be any text.
pub fn label_value(text: &str) -> String {
    text.replace(['"', '\\'], "'").replace(char::is_control, " ")
}

impl TrafficSeries {
    pub fn register(&self, registry: &mut Registry, with_open_cost: bool) -> Result<()> {
        let (accounts, counts) = traffic::read()?;
        let mut samples = own(accounts.rows(&counts));
        if with_open_cost {
            samples.extend(open_cost(&accounts, &counts));
        }
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut families = BTreeMap::from([(OWN, Family::<Labels, Counter>::default())]);
        for (series, value) in &mut samples {
            *value = last.get(series).map_or(*value, |&earlier| earlier.max(*value));
            families.entry(series.0).or_default().get_or_create(&series.1).inc_by(*value);
        }
        *last = samples;
        for (name, family) in families {
            registry.register(name, "Bytes of IP packets, by where the other end is", family);
        }
        Ok(())
    }
}

/// A workload that has joined the others has been counted under its own name already.
fn own(rows: Vec<TrafficRow>) -> Samples {
    let mut samples = Samples::new();
    for TrafficRow { namespace, workload, peer, volume } in
        rows.into_iter().filter(|it| it.workload.name != OTHERS)
    {
        for (direction, bytes) in [("sent", volume.sent_bytes), ("received", volume.received_bytes)]
        {
            let labels = [
                ("namespace", namespace.as_str()),
                ("workload", &workload.name),
                ("workload_kind", &workload.kind),
                ("peer", &peer.to_string()),
                ("direction", direction),
            ];
            *samples
                .entry((OWN, labels.map(|(key, value)| (key, label_value(value))).into()))
                .or_default() += bytes;
        }
    }
    samples
}

/// OpenCost prices `internet`, another zone of the same region, another region, and a NAT gateway.
fn open_cost(accounts: &Accounts, counts: &Counts) -> Samples {
    let mut samples = Samples::new();
    for (source, bytes) in counts.iter().filter(|(source, _)| matches!(source, CountedEnd::Veth(_)))
    {
        let Some(pod) = accounts.owners.get(source) else { continue };
        for (peer, volume) in volumes(bytes) {
            let to_services = volume.s3_bytes + volume.dynamodb_bytes > 0;
            let is_internet = matches!(peer, Peer::Internet | Peer::NatGateway) && !to_services;
            let is_same_zone = !is_internet && !matches!(peer, Peer::OtherZone | Peer::Peered);
            let flags = [
                ("internet", is_internet),
                ("same_zone", is_same_zone),
                ("same_region", !is_internet),
                ("nat_gateway", peer == Peer::NatGateway),
            ];
            let names =
                [("namespace", label_value(&pod.namespace)), ("pod_name", label_value(&pod.name))];
            let labels: Labels =
                names.into_iter().chain(flags.map(|(key, flag)| (key, flag.to_string()))).collect();
            for (name, bytes) in
                OPEN_COST.into_iter().zip([volume.sent_bytes, volume.received_bytes])
            {
                *samples.entry((name, labels.clone())).or_default() += bytes;
            }
        }
    }
    samples
}
