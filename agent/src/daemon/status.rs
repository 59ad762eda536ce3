//! What the agent tells the pool, the runtime, the cluster and the operator about the node.

use std::collections::BTreeSet;

use podlane_ipam::{Load, Node};
use tracing::info;

use super::Agent;
use crate::{
    api::{DatapathReport, NodeReport, PodReport, ProfileReport, State},
    clock,
    cluster::Standing,
    notices::Problem,
};

fn count<T>(items: impl Iterator<Item = T>) -> u32 {
    items.count().try_into().unwrap_or(u32::MAX)
}

impl Agent {
    pub(super) fn weigh_load(&mut self) {
        let view = self.cluster.borrow();
        let held = self.pool.ledger().allocations().map(|(_, held)| &held.record.name);
        let served: BTreeSet<_> = held.flatten().collect();
        let pods = view.pods.iter().flatten();
        self.load = Load {
            waiting: count(self.waiting.iter()),
            expected: count(
                pods.clone().filter(|(name, pod)| pod.awaits_address && !served.contains(name)),
            ),
            host_network: count(pods.filter(|(_, pod)| pod.host_network)),
            kubelet_max_pods: view.node.as_ref().and_then(|node| node.max_pods),
            draining: self.memory.node.as_ref().is_some_and(Node::is_draining),
        };
        self.pool.set_load(self.load);
    }

    pub(super) fn publish(&mut self) {
        let now = clock::millis();
        if !self.is_open && self.pool.can_serve(now) {
            info!("pods can start");
            self.is_open = true;
            self.keep_conflist();
        }
        let summary = self.pool.summary(now);
        self.front.set_state(match (&self.load_failure, &summary.trouble) {
            (Some(failure), _) => State::NotReady(failure.clone()),
            _ if self.is_open => State::Serving,
            (_, Some(cause)) => State::NotReady(cause.to_string()),
            _ if summary.room.pods == 0 => State::NotReady(summary.room.limit.to_string()),
            _ => State::NotReady("EC2 has not confirmed the node's addresses yet".to_owned()),
        });
        self.notices.set(Problem::PoolCannotGrow, summary.trouble.map(|cause| cause.to_string()));
        self.notices.set(Problem::AwsNodeReturned, self.has_rival().then(|| RIVAL.to_owned()));
        self.warn_of_cluster();

        let standing = Standing {
            is_open: self.is_open,
            has_rival: self.has_rival(),
            room: summary.room,
            expected: self.load.expected.max(self.load.waiting),
            unlisted: self.unlisted_pods(),
            profile: self.selection.profile.clone(),
            max_pods: self.selection.policy.max_pods,
            uses_eni_config: self.selection.uses_eni_config,
            settings: self.settings.capacity.clone(),
        };
        self.standing.send_if_modified(|old| old.replace(standing.clone()) != Some(standing));
    }

    /// The addresses of containers that the API server does not count as pods.
    fn unlisted_pods(&self) -> u32 {
        let view = self.cluster.borrow();
        let is_listed = |name| view.pods.as_ref().is_some_and(|pods| pods.contains_key(name));
        let names = self.pool.ledger().allocations().map(|(_, held)| held.record.name.as_ref());
        count(names.filter(|name| !name.is_some_and(is_listed)))
    }

    fn warn_of_cluster(&self) {
        let view = self.cluster.borrow();
        let unenforced = "this cluster has NetworkPolicy objects, which podlane does not enforce; \
                          if another tool enforces them with iptables, set datapath.fastPath: false";
        let is_at_risk = view.has_network_policies && self.settings.datapath.fast_path;
        self.notices
            .set(Problem::NetworkPolicyNotEnforced, is_at_risk.then(|| unenforced.to_owned()));

        let vpc = &self.memory.instance.vpc_ranges;
        let overlap = view.service_ranges.iter().chain(&view.first_service).find_map(|services| {
            let vpc = vpc.iter().find(|vpc| vpc.contains(services) || services.contains(*vpc))?;
            Some(format!(
                "the Service range {services} overlaps the VPC's {vpc}, so a Service can hide a pod \
                 or a host; move the Services to a range outside the VPC"
            ))
        });
        self.notices.set(Problem::ServiceRangeOverlapsVpc, overlap);
    }

    pub(super) fn report(&self) -> NodeReport {
        let (now, settings) = (clock::millis(), &self.settings);
        let pods = self
            .pool
            .ledger()
            .allocations()
            .map(|(address, held)| PodReport::new(address, held, now));
        NodeReport {
            instance: self.memory.instance.clone(),
            profile: ProfileReport {
                name: self.selection.profile.clone(),
                reason: self.selection.reason.clone(),
                max_pods: self.selection.policy.max_pods,
            },
            pool: self.pool.summary(now),
            waiting_pods: self.load.waiting,
            host_network_pods: self.load.host_network,
            kubelet_max_pods: self.load.kubelet_max_pods,
            datapath: DatapathReport {
                attachment: self.attacher.mechanism,
                services: settings.services.mode.as_str().to_owned(),
                fast_path: settings.datapath.fast_path,
                snat: settings.snat.enabled,
                eni_mtu: settings.mtu.eni,
                pod_mtu: settings.mtu.pod,
                // A connection has an entry for each direction.
                flows: self.janitor.entries() / 2,
                max_flows: settings.datapath.max_flows,
            },
            service_ranges: self.cluster.borrow().service_ranges.clone(),
            housekeeping: self.selection.policy.housekeeping.clone(),
            ec2_calls: self.cloud.counts(),
            pods: pods.collect(),
        }
    }
}

const RIVAL: &str = "aws-node is running on this node again. podlane keeps forwarding, but changes \
                     no address and starts no pod until it has gone; run `podlane migrate`";
