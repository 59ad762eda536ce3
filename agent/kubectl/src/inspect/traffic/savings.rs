//! The usual ways to pay less for the same traffic.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use kube::{Api, ResourceExt, api::ListParams};
use podlane_messages::traffic::{Peer, TrafficRow, Volume, size};
use serde::Serialize;

use crate::{
    cluster::{if_allowed, list_pages},
    inspect::{
        directory::Directory,
        session::{Session, some_of},
    },
};

/// The Services are looked at for so many workloads with the most bytes between zones.
const WORKLOADS: usize = 10;

#[derive(Serialize)]
pub struct Saving {
    kind: &'static str,
    /// The bytes that it concerns.
    bytes: u64,
    /// Each is `NAMESPACE/NAME`.
    workloads: Vec<String>,
    pub advice: String,
}

fn name(row: &TrafficRow) -> String {
    format!("{}/{}", row.namespace, row.workload.name)
}

/// The rows come with the largest first.
pub async fn find(session: &Session, rows: &[&TrafficRow]) -> Result<Vec<Saving>> {
    let mut savings = at_nat_gateways(rows);
    let between_zones =
        rows.iter().filter(|row| row.peer == Peer::OtherZone && !row.workload.is_service());
    let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
    between_zones
        .take(WORKLOADS)
        .for_each(|row| by_namespace.entry(&row.namespace).or_default().push(*row));
    for (namespace, rows) in by_namespace {
        savings.extend(
            if_allowed(at_services(session, namespace, &rows).await)?.into_iter().flatten(),
        );
    }
    Ok(savings)
}

fn at_nat_gateways(rows: &[&TrafficRow]) -> Vec<Saving> {
    let saving = |kind, part: fn(&Volume) -> u64, way: &str, cure: &str| {
        let concerned = rows.iter().filter(|row| part(&row.volume) > 0);
        let (bytes, workloads) = (
            concerned.clone().map(|row| part(&row.volume)).sum(),
            concerned.map(|row| name(row)).collect::<Vec<_>>(),
        );
        let advice = format!("{} of {} went {way}. {cure}.", size(bytes), some_of(&workloads));
        (bytes > 0).then_some(Saving { kind, bytes, workloads, advice })
    };
    let endpoint = "A gateway endpoint in the subnets' route tables is free";
    let all = [
        saving(
            "s3-through-nat-gateway",
            |it| it.s3_bytes,
            "to and from S3 through a NAT gateway",
            endpoint,
        ),
        saving(
            "dynamodb-through-nat-gateway",
            |it| it.dynamodb_bytes,
            "to and from DynamoDB through a NAT gateway",
            endpoint,
        ),
        saving(
            "nat-gateway-in-other-zone",
            |it| it.other_zone_bytes,
            "through a NAT gateway in another zone",
            "Give each zone a gateway of its own",
        ),
    ];
    all.into_iter().flatten().collect()
}

/// A Service could keep its clients in their zones if it has endpoints in several, and does not do so yet.
async fn at_services(
    session: &Session,
    namespace: &str,
    rows: &[&TrafficRow],
) -> Result<Vec<Saving>> {
    let (client, all) = (|| session.client.clone(), ListParams::default);
    let spreading = list_pages(&Api::namespaced(client(), namespace), all(), |it| {
        spreads_over_zones(&it).then(|| it.name_any())
    })
    .await?;
    if spreading.is_empty() {
        return Ok(Vec::new());
    }
    let slices: Vec<EndpointSlice> =
        list_pages(&Api::namespaced(client(), namespace), all(), Some).await?;
    let directory = Directory::read(&session.client, Some(namespace)).await?;
    let saving = |service: String| {
        let own = slices
            .iter()
            .filter(|it| it.labels().get("kubernetes.io/service-name") == Some(&service));
        let endpoints = own.flat_map(|it| &it.endpoints);
        let zones: BTreeSet<_> = endpoints.clone().filter_map(|it| it.zone.as_ref()).collect();
        let workloads: BTreeSet<_> = endpoints
            .filter_map(|it| directory.workload_at(it.addresses.first()?.parse().ok()?))
            .collect();
        let concerned = rows.iter().filter(|row| workloads.contains(&row.workload));
        let bytes = concerned.clone().map(|row| row.volume.total()).sum();
        let advice = format!(
            "The pods of the Service {namespace}/{service} exchanged {} with other zones, and run in {} zones. With \
             trafficDistribution: PreferClose, its clients would stay in their own.",
            size(bytes),
            zones.len()
        );
        let workloads = concerned.map(|row| name(row)).collect();
        (zones.len() > 1 && bytes > 0).then_some(Saving {
            kind: "service-across-zones",
            bytes,
            workloads,
            advice,
        })
    };
    Ok(spreading.into_iter().filter_map(saving).collect())
}

fn spreads_over_zones(service: &Service) -> bool {
    let is_hinted =
        ["service.kubernetes.io/topology-mode", "service.kubernetes.io/topology-aware-hints"]
            .iter()
            .any(|key| {
                service
                    .annotations()
                    .get(*key)
                    .is_some_and(|mode| mode.eq_ignore_ascii_case("auto"))
            });
    let is_balanced = service.spec.as_ref().is_some_and(|spec| {
        spec.traffic_distribution.is_none()
            && spec.internal_traffic_policy.as_deref() != Some("Local")
            && spec.cluster_ip.as_deref() != Some("None")
    });
    is_balanced && !is_hinted
}
