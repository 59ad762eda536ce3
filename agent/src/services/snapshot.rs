//! The Services as they are at one moment, for a command that asks where a frontend leads.

use std::net::IpAddr;

use anyhow::{Context, Result};
use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice};
use podlane_abi::wide::FrontendKey;

use super::{
    backends::Locality,
    catalog::Catalog,
    service::{FrontendKind, Service},
    slice::Slice,
};
use crate::{
    cluster::{
        OwnNode,
        watch::{Change, Collection, Name, list_once},
    },
    datapath::Target,
};

/// It is read from the API server, because the maps lack what is left to kube-proxy.
#[derive(Default)]
pub struct Snapshot {
    catalog: Catalog,
    here: Locality,
}

impl Snapshot {
    pub async fn read(node: &OwnNode) -> Result<Self> {
        let own = node.facts().await.context("cannot read the Node")?;
        let zone = own.and_then(|mut own| own.role.labels.remove("topology.kubernetes.io/zone"));
        let services =
            list_once(&node.client, &Collection::of::<core::Service>(), Service::of).await;
        let slices = list_once(&node.client, &Collection::of::<EndpointSlice>(), Slice::of).await;
        let mut catalog = Catalog::default();
        catalog.change_services(Change::All(services.context("cannot list services")?));
        catalog.change_slices(Change::All(slices.context("cannot list endpointslices")?));
        Ok(Self { catalog, here: Locality { node: node.name.clone(), zone } })
    }

    pub fn find(&self, key: FrontendKey) -> Option<(&Name, Target)> {
        Some((self.catalog.claim(key)?.1, self.catalog.target(key, &self.here)?))
    }

    pub fn with_cluster_ip(&self, address: IpAddr) -> Option<&Name> {
        let has_it = |service: &Service| {
            !service.is_foreign && service.addresses.contains(&(FrontendKind::ClusterIp, address))
        };
        self.catalog.services.iter().find(|(_, service)| has_it(service)).map(|(name, _)| name)
    }
}
