//! Finds out what the node would do with the first packet of a connection, without sending it.
//!
//! [`trip`] asks the real programs and the kernel's routes. Only kube-proxy cannot be asked, so
//! [`kube_proxy`] stands in for it. [`passage`] and [`policy`] put the answers into words.

mod exit;
mod kube_proxy;
mod lookup;
mod node;
mod passage;
mod policy;
mod trip;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use podlane_abi::IpFamily;
use podlane_messages::predictions::{End, Passage, Prediction, Step, Trial};

pub use self::lookup::resolve;
use self::{node::NodeFacts, trip::Tracer};
use crate::{
    audience::Audience, cloud::Cloud, notices::Problem, parties::Parties, query,
    settings::Environment,
};

pub async fn predict(trials: Vec<Trial>, audience: &Audience) -> Result<Prediction> {
    let (report, environment) = (query::report(), Environment::from_process()?);
    let own = report.node.as_ref().with_context(|| report.reason.clone().unwrap_or_default())?;
    ensure!(
        !report
            .warnings
            .iter()
            .any(|warning| warning.reason == Problem::ProgramsNotLoaded.to_string()),
        "the kernel has refused this release's programs, so they cannot be asked"
    );
    let (node, mut parties) =
        (NodeFacts::read(&report, own, &environment, audience).await?, Parties::connect());
    parties.refresh(&report);
    parties.search_all_pods();
    if let Audience::Tenant(namespace) = audience {
        let ends = |trial: &Trial| [trial.packet.source, trial.packet.destination.ip()];
        parties.look_up(trials.iter().flat_map(ends));
        let is_own = |trial: &Trial| {
            let service = node.service(trial.packet.destination, trial.packet.protocol.number());
            let mut pods = ends(trial).into_iter().filter_map(|it| parties.pod(it, 0));
            pods.any(|pod| audience.owns(&pod.name))
                || service.is_some_and(|(name, _)| audience.owns(name))
        };
        ensure!(
            trials.iter().all(is_own),
            "neither end is a pod or a Service of the namespace {namespace}"
        );
    }
    let (mut tracer, mut prediction) = (Tracer::new(&node)?, Prediction::default());
    for trial in &trials {
        prediction.passages.push(passages(&node, &mut tracer, trial).await?);
    }

    let departures = prediction.passages.iter().flatten().filter_map(|passage| match passage.end {
        End::Leaves { packet, .. } => Some(packet.destination.ip()),
        _ => None,
    });
    parties.look_up(departures.clone());
    prediction.nodes =
        departures.filter_map(|it| Some((it, parties.other_node_of(it)?.to_owned()))).collect();

    let enis: BTreeSet<_> = prediction.passages.iter().flatten().flat_map(enis_of).collect();
    prediction.encrypts = own.instance.features.map(|it| it.encrypts);
    if !enis.is_empty() {
        let connect = async {
            let cloud = Cloud::connect(&environment, Some(&own.instance.region)).await?;
            ensure!(!cloud.is_imds_only, "the agent is set never to call EC2");
            Ok(cloud)
        };
        let cloud = Box::pin(connect).await;
        exit::follow(own, cloud.as_ref().ok(), prediction.passages.iter_mut().flatten()).await;
        let describe = async { anyhow::Ok(cloud?.security_groups(Vec::from_iter(enis)).await?) };
        match Box::pin(describe).await {
            Ok(groups) => prediction.groups = groups,
            Err(error) => prediction.groups_error = Some(format!("{error:#}")),
        }
    }
    Ok(prediction)
}

async fn passages(
    node: &NodeFacts<'_>,
    tracer: &mut Tracer<'_>,
    trial: &Trial,
) -> Result<Vec<Passage>> {
    let mut packet = trial.packet;
    let dropped =
        |step| Ok(vec![Passage { steps: vec![step], entered_by: None, end: End::Dropped }]);
    let (server, mut first_steps) = (packet.destination.ip(), Vec::new());
    let family = IpFamily::of(server);
    if !family.has(packet.source) {
        let Some(source) = node.pod(packet.source).and_then(|pod| pod.egress_address) else {
            let text = format!("The pod has no {family} address; see otherFamilyEgress");
            return dropped(Step::new("Path", text));
        };
        let text = format!("It is sent from the pod's egress address, {source}");
        first_steps.push(Step::new("Egress", text));
        packet.source = source;
    }
    let service = node.service(packet.destination, packet.protocol.number()).map(|it| it.0);
    // Nothing on the node drops such a packet, but nothing in the VPC has its address.
    if let Some(name) = node.services.with_cluster_ip(server)
        && !node.is_own(server)
        && service.is_none()
    {
        return dropped(Step::new(
            "Service",
            format!("{} has no such port", node.service_name(name)),
        ));
    }
    let mut trips = tracer.trips(packet, lookup::of_trial(node, packet.source, trial)?).await?;
    // In `hybrid` mode, both the programs and kube-proxy may lead to a backend.
    let mut ends = BTreeSet::new();
    trips.retain(|trip| ends.insert((trip.server(), trip.tuple.src, trip.disposition)));
    let backends: BTreeSet<_> = trips.iter().map(trip::Trip::server).collect();
    let name = service.map_or("a Service that has been deleted", |name| node.service_name(name));
    let service = passage::Service { name, backends: backends.len() };
    let describe = |trip| passage::describe(node, trip, service, first_steps.clone());
    Ok(trips.iter().map(describe).collect())
}

fn enis_of(passage: &Passage) -> Vec<String> {
    let at_end = match &passage.end {
        End::Delivered { hairpin_enis: Some(enis), .. } => enis.to_vec(),
        End::Leaves { eni, .. } => Vec::from_iter(eni.clone()),
        _ => Vec::new(),
    };
    passage.entered_by.iter().cloned().chain(at_end).collect()
}
