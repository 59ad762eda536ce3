//! The Services as they are at one moment, for a command that asks where a frontend leads.

use std::net::IpAddr;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt, api::ListParams};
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
        watch::{Change, Name, Watchable, name},
    },
    datapath::Target,
};

/// It is read from the API server, because the maps lack what is left to kube-proxy.
#[derive(Default)]
pub struct Snapshot {
    catalog: Catalog,
    here: Locality,
}

async fn list<K: Watchable<DynamicType = ()>, T>(
    node: &OwnNode,
    digest: fn(K) -> Option<T>,
) -> Result<Change<T>> {
    let listed = Api::<K>::all(node.client.clone()).list(&ListParams::default().match_any()).await;
    let listed = listed.with_context(|| format!("cannot list {}", K::plural(&())))?;
    let named = |object: K| Some((name(object.meta()), digest(object)?));
    Ok(Change::All(listed.items.into_iter().filter_map(named).collect()))
}

impl Snapshot {
    pub async fn read(node: &OwnNode) -> Result<Self> {
        let own = Api::<Node>::all(node.client.clone()).get(&node.name).await;
        let zone = own
            .context("cannot read the Node")?
            .labels()
            .get("topology.kubernetes.io/zone")
            .cloned();
        let mut catalog = Catalog::default();
        catalog.change_services(list(node, Service::of).await?);
        catalog.change_slices(list(node, Slice::of).await?);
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
