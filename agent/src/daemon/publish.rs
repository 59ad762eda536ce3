//! Tells the probes, the runtime, the cluster and the operator how the node is doing.

use std::net::IpAddr;

use podlane_cni::protocol::PodName;
use tokio::sync::watch;
use tracing::info;

use super::{imds::PoolOutline, model::Model, reconcile::write_conflist, trunk::TrunkInputs};
use crate::{
    api::LocalApi,
    clock,
    cloud::Cloud,
    cluster::{CapacityReport, PodAddresses, View},
    host::memory,
    logging,
    network::Network,
    notices::{Notices, Subject},
    observe::ConnectionLogger,
    report::{CardReport, DatapathReport, NodeReport, ProfileReport, list_networks, list_pods},
    services::PodNetwork,
    settings::Settings,
    state::{
        Readiness, Refusal,
        status::{self, StatusInputs},
    },
};

/// The channels on which the agent reports its state.
pub struct Publisher {
    pub api: LocalApi,
    pub notices: Notices,
    pub capacity: watch::Sender<Option<CapacityReport>>,
    pub pod_addresses: watch::Sender<PodAddresses>,
    pub pod_network: watch::Sender<PodNetwork>,
    pub pool_outline: watch::Sender<PoolOutline>,
    pub trunk: watch::Sender<TrunkInputs>,
    pub connection_log: ConnectionLogger,
    pub counts_bytes: watch::Sender<bool>,
}

impl Publisher {
    pub fn configure(&mut self, settings: &Settings) {
        logging::set_level(settings.log_level);
        self.connection_log.configure(settings.connection_log.clone());
        self.api.cluster.set_networks(&settings.addresses.networks);
        self.counts_bytes.send_replace(settings.traffic.enabled);
    }

    pub fn publish(&self, model: &mut Model, node_addresses: &[IpAddr], view: &View) {
        let now = clock::millis();
        if !model.health.has_served && model.inventory.can_serve(now) {
            info!("pods can start");
            model.health.has_served = true;
            write_conflist(model, &self.notices);
        }
        let status_inputs = StatusInputs {
            configuration: &model.configuration,
            pods: model.inventory.pods(),
            pool: &model.inventory.summary(now),
            networks: &model.inventory.network_summaries(now),
            has_full_network: model.inventory.has_full_network(),
            load: model.load,
            reserve: &model.reserve,
            view,
            aws_node_runs: model.daemons.aws_node,
            fast_path: &model.fast_path,
            heavy_users: &model.heavy_users,
        };
        let readiness = Readiness::of(&model.health, status_inputs.pool);
        let is_ready = readiness == Readiness::Serving;
        self.api.set_readiness(readiness);
        for (problem, message) in status_inputs.problems() {
            self.notices.set(problem, message);
        }
        self.pod_network.send_replace(PodNetwork {
            subnets: status_inputs
                .pools()
                .flat_map(|pool| &pool.enis)
                .filter(|eni| eni.used + eni.free > 0 && model.inventory.uses_pool())
                .map(|eni| eni.subnet.into())
                .chain(model.inventory.trunking.trunk.iter().map(|trunk| trunk.subnet.into()))
                .chain(model.inventory.ipv6_prefixes())
                .chain(model.inventory.network_prefixes())
                .collect(),
            veth_prefix: model.configuration.settings().cni.veth_prefix.clone(),
            node_addresses: node_addresses.to_vec(),
        });
        let served = status_inputs.pods.names();
        let outline = PoolOutline {
            enis: status_inputs.pools().flat_map(|pool| &pool.enis).count().try_into().unwrap_or(0),
            may_have_prefixes: status_inputs.pools().any(|pool| {
                pool.prefix_delegation || pool.enis.iter().any(|eni| !eni.prefixes.is_empty())
            }) || model.configuration.settings().multi_nic,
            expects_pods: view
                .pods
                .iter()
                .flatten()
                .any(|(name, pod)| pod.awaits_address && !served.contains(name)),
        };
        self.pool_outline.send_if_modified(|old| std::mem::replace(old, outline) != outline);
        let inputs = trunk_inputs(model);
        self.trunk.send_if_modified(|old| std::mem::replace(old, inputs) != *old);
        let addresses = status_inputs.annotated_addresses();
        self.pod_addresses.send_if_modified(|old| std::mem::replace(old, addresses) != *old);
        let capacity = status_inputs.capacity(model.health.has_served, is_ready);
        model.load.reserve = capacity.reserve;
        self.capacity.send_if_modified(|old| old.replace(capacity.clone()) != Some(capacity));
    }

    pub fn announce_refusal(&self, pod: Option<PodName>, Refusal { reason, error }: &Refusal) {
        self.notices.tell(pod.map_or(Subject::Node, Subject::Pod), *reason, error.to_string());
        self.api.adds.count_refusal(*reason);
    }
}

fn trunk_inputs(Model { configuration, inventory, .. }: &Model) -> TrunkInputs {
    let eni_config = configuration.eni_config_name().map(str::to_owned);
    TrunkInputs {
        is_known: true,
        awaits_eni_config: configuration.selection().uses_eni_config && eni_config.is_none(),
        eni_config,
        offers_branches: configuration.cache().offers_branches,
        eni_count: inventory.sources().main_enis().count() + inventory.network_enis().count(),
        branches: inventory
            .pods()
            .branches()
            .filter_map(|(_, branch)| branch.eni.clone())
            .collect(),
    }
}

pub fn report(model: &Model, network: &Network, cloud: &Cloud, view: &View) -> NodeReport {
    let Model { configuration, inventory, load, .. } = model;
    let (now, settings, selection) =
        (clock::millis(), configuration.settings(), configuration.selection());
    let mut pool = inventory.summary(now);
    let kept_addresses = model.reserved(now).min(pool.room.pods);
    pool.room.pods -= kept_addresses;
    NodeReport {
        kept_addresses,
        memory_limit_bytes: memory::limit(),
        instance: configuration.cache().instance.clone(),
        profile: ProfileReport {
            name: selection.profile.clone(),
            reason: selection.reason.clone(),
            max_pods: selection.policy.max_pods,
        },
        pool,
        cards: inventory
            .card_summaries(now)
            .into_iter()
            .map(|(card, pool)| CardReport { card, pool })
            .collect(),
        networks: list_networks(inventory, &settings.addresses.networks, now),
        trunk: inventory.trunking.trunk.clone(),
        pod_security_groups: settings
            .pod_security_groups
            .enabled
            .then_some(settings.pod_security_groups.mode),
        waiting_pods: load.waiting,
        host_network_pods: load.host_network,
        kubelet_max_pods: load.kubelet_max_pods,
        datapath: DatapathReport {
            attachment: network.mechanism(),
            services: settings.services.mode,
            fast_path: model.fast_path.is_on,
            foreign_rule: model.fast_path.foreign_rule.clone(),
            other_family_egress: configuration.cache().addressing.other_family_egress,
            snat: settings.snat.enabled,
            eni_mtu: settings.mtu.eni,
            pod_mtu: settings.mtu.pod,
            flows: network.flows(),
            max_flows: settings.datapath.max_flows,
            heavy_pods: status::heavy_pods(inventory.pods(), &model.heavy_users)
                .map(|(pod, flows)| (pod.to_string(), flows))
                .collect(),
            conntrack_readers: (view.pods.iter().flatten())
                .filter_map(|(name, pod)| {
                    Some((name.to_string(), pod.conntrack_reader?.to_owned()))
                })
                .collect(),
            open_cost_metrics: settings.traffic.open_cost_metrics,
        },
        service_ranges: view.service_ranges.clone(),
        housekeeping: selection.policy.housekeeping.clone(),
        ec2_calls: cloud.counts(),
        pods: list_pods(inventory, view, now),
    }
}
