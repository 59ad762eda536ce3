//! `podlane predict`: this node's part of `kubectl podlane explain`.
//!
//! It follows the order of the programs in `ebpf/src/route.rs`, and reads their maps. The tables of
//! Services and of policies hold it to what real traffic does.

mod frontend;
mod policy;
mod route;

use std::{collections::BTreeSet, io};

use anyhow::{Context, Result};
use podlane_abi::{Holder, IpFamily, wide::Config};
use podlane_messages::predictions::{End, Packet, Passage, Prediction, Step};
use podlane_policy::Listing;

use self::frontend::Stop;
use super::output;
use crate::{
    cloud::Cloud,
    cluster,
    datapath::Lookups,
    host::processes::{Daemon, Process},
    names::Names,
    policy::Causes,
    query,
    report::NodeReport,
    services::{KubeProxyConfig, Snapshot},
    settings::{Environment, ServiceMode},
    store,
};

/// What the node knows.
struct Node<'a> {
    report: &'a NodeReport,
    names: Names,
    maps: Lookups,
    listing: Listing,
    causes: Causes,
    services: Snapshot,
    /// Absent if podlane has taken its place.
    kube_proxy: Option<KubeProxyConfig>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Pod,
    Node,
    OtherHost,
}

/// A packet that has reached the node.
#[derive(Clone, Copy)]
struct Arrival {
    packet: Packet,
    origin: Origin,
    config: Config,
}

pub async fn run() -> Result<()> {
    let packets: Vec<Packet> = serde_json::from_reader(io::stdin().lock())?;
    let (report, environment) = (query::report(), Environment::from_process()?);
    let own = report.node.as_ref().with_context(|| report.reason.clone().unwrap_or_default())?;
    let services = match cluster::connect(&environment)? {
        Some(node) => Snapshot::read(&node).await?,
        None => Snapshot::default(),
    };
    let kube_proxy = (own.datapath.services != ServiceMode::Ebpf).then(|| {
        Process::find(Daemon::KubeProxy)
            .and_then(|it| KubeProxyConfig::of(&it).ok())
            .unwrap_or_default()
    });
    let (names, maps, listing) =
        (Names::of(&report), Lookups::open()?, store::read_policy_rules()?);
    let causes = Causes::of(&listing);
    let node = Node { report: own, names, maps, listing, causes, services, kube_proxy };
    let passages = packets.into_iter().map(|packet| node.predict(packet)).collect::<Result<_>>()?;
    let mut prediction = Prediction { passages, ..Prediction::default() };

    let enis: BTreeSet<_> = prediction.passages.iter().flatten().flat_map(enis_of).collect();
    if !enis.is_empty() {
        let describe = async {
            let cloud = Cloud::connect(&environment, Some(&own.instance.region)).await?;
            anyhow::ensure!(!cloud.is_imds_only, "the agent is set never to call EC2");
            Ok(cloud.security_groups(Vec::from_iter(enis)).await?)
        };
        match Box::pin(describe).await {
            Ok(groups) => prediction.groups = groups,
            Err(error) => prediction.groups_error = Some(format!("{error:#}")),
        }
    }
    output::print(&serde_json::to_string(&prediction)?)
}

fn enis_of(passage: &Passage) -> Vec<String> {
    let at_end = match &passage.end {
        End::Delivered { detour: Some(enis), .. } => enis.to_vec(),
        End::Leaves { eni, .. } => Vec::from_iter(eni.clone()),
        _ => Vec::new(),
    };
    passage.entered_by.iter().cloned().chain(at_end).collect()
}

impl Node<'_> {
    fn predict(&self, packet: Packet) -> Result<Vec<Passage>> {
        let family = IpFamily::of(packet.destination.ip());
        if family.has(packet.source) {
            return self.follow(packet);
        }
        let Some(source) = self.pod(packet.source).and_then(|pod| pod.egress_address) else {
            let step = Step::new(
                "Path",
                format!("The pod has no {family} address; see otherFamilyEgress"),
            );
            return Ok(vec![Passage { steps: vec![step], entered_by: None, end: End::Dropped }]);
        };
        let mut passages = self.follow(Packet { source, ..packet })?;
        for passage in &mut passages {
            passage.steps.insert(
                0,
                Step::new("Egress", format!("It is sent from the pod's egress address, {source}")),
            );
        }
        Ok(passages)
    }

    fn follow(&self, packet: Packet) -> Result<Vec<Passage>> {
        let origin = match self.maps.local(packet.source) {
            Some(local) if local.is_pod() => Origin::Pod,
            Some(local) if local.holder == Holder::NODE => Origin::Node,
            _ => Origin::OtherHost,
        };
        let config = self.maps.config(IpFamily::of(packet.source))?;
        let arrival = Arrival { packet, origin, config };
        let entered_by =
            (origin == Origin::OtherHost).then(|| self.eni_of(packet.destination.ip()));
        let passage = |steps, end| Passage { steps, entered_by: entered_by.clone(), end };
        Ok(match self.translate(&arrival) {
            Err((step, Stop::Refused)) => vec![passage(vec![step], End::Refused)],
            Err((step, Stop::Dropped)) => vec![passage(vec![step], End::Dropped)],
            Ok(translations) => translations
                .into_iter()
                .map(|translation| {
                    let mut steps = Vec::from_iter(translation.step.clone());
                    let end = self.route(&arrival, &translation, &mut steps);
                    passage(steps, end)
                })
                .collect(),
        })
    }
}
