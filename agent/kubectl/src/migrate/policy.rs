//! Network policy across the move: nothing that was enforced may lapse, and nothing that was not may
//! start to be without the operator's word.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use k8s_openapi::api::{
    core::v1::Service,
    networking::v1::{IPBlock, NetworkPolicy},
};
use kube::{
    ResourceExt,
    api::{GroupVersionKind, ListParams},
};
use podlane_messages::handover::policy_clause;
use podlane_policy::Kind;
use podlane_settings::PolicyMode;

use super::{aws_node::AwsNode, node_ports};
use crate::cluster::Cluster;

/// What the cluster does about network policy now.
#[derive(Clone, Copy)]
pub struct PolicyUse {
    /// The mode that does as aws-node's policy agent, if that runs.
    enforced: Option<PolicyMode>,
    has_policies: bool,
    /// The operator has passed `--without-network-policy`.
    is_given_up: bool,
}

impl PolicyUse {
    /// Also returns what the operator should know.
    pub async fn inspect(
        cluster: &Cluster,
        aws_nodes: &[AwsNode],
        is_given_up: bool,
    ) -> Result<(Self, Vec<String>)> {
        let policies: Vec<NetworkPolicy> = cluster.list(ListParams::default(), Some).await?;
        let has_any = async |kind: Kind| {
            cluster.has_any(&GroupVersionKind::gvk(kind.group(), kind.version(), kind.name())).await
        };
        let has_own = async |kind| {
            cluster.has_any(&GroupVersionKind::gvk("networking.k8s.aws", "v1alpha1", kind)).await
        };
        let has_upstream_tiers = has_any(Kind::ClusterNetworkPolicy).await?;
        let has_policies = !policies.is_empty()
            || has_upstream_tiers
            || has_any(Kind::EksClusterNetworkPolicy).await?
            || has_any(Kind::ApplicationNetworkPolicy).await?;
        let mut enforced = aws_nodes.iter().find_map(AwsNode::policy_mode);
        // AWS's agent knows only what a controller has made of the policies, and that may be off.
        if enforced == Some(PolicyMode::Enforce)
            && has_policies
            && !has_own("PolicyEndpoint").await?
            && !has_own("ClusterPolicyEndpoint").await?
        {
            enforced = None;
        }
        let this = Self { enforced, has_policies, is_given_up };
        let mut notes = Vec::new();
        if is_given_up {
            notes.push(
                "these values turn network policy off, so none is enforced on podlane's nodes"
                    .to_owned(),
            );
        } else if enforced.is_some() {
            // podlane matches the ClusterIP of the cluster's DNS too.
            let cluster_ips = |service: Service| {
                let is_dns =
                    service.name_any() == "kube-dns" && service.namespace()? == "kube-system";
                service.spec.filter(|_| !is_dns)?.cluster_ip?.parse().ok()
            };
            let cluster_ips = cluster.list(ListParams::default(), cluster_ips).await?;
            notes
                .extend(policies.iter().filter_map(|policy| cluster_ip_note(policy, &cluster_ips)));
            notes.extend(node_ports::notes(cluster, &policies).await?);
            if has_upstream_tiers {
                notes.push(format!("aws-node ignores this cluster's ClusterNetworkPolicies of {}, and podlane will enforce them", Kind::ClusterNetworkPolicy.group()));
            }
            notes.push(
                "leave EKS's network policy controller on until the last node has moved".to_owned(),
            );
        } else if this.has_policies {
            notes.push("aws-node does not enforce this cluster's network policies, so these values only audit them".to_owned());
        }
        Ok((this, notes))
    }

    /// The `policy.mode` that keeps things as they are, if the default might not.
    pub fn matching_mode(self) -> Option<PolicyMode> {
        if self.is_given_up {
            Some(PolicyMode::Off)
        } else {
            self.enforced.or(self.has_policies.then_some(PolicyMode::Audit))
        }
    }

    /// Why a node must not move, given the message of its waiting agent.
    pub fn objection(self, message: &str) -> Option<String> {
        let says = |mode, is_default| message.ends_with(&policy_clause(mode, is_default));
        match self.enforced {
            _ if self.is_given_up => None,
            Some(mode) => (!says(mode, false) && !says(mode, true)).then(|| {
                format!("aws-node enforces network policy, and this agent would not do the same; set policy.mode to {}, or pass --without-network-policy", mode.as_str())
            }),
            None => (self.has_policies && says(PolicyMode::Enforce, true)).then(|| {
                "this agent would enforce network policies that aws-node does not; set policy.mode to audit, off or enforce".to_owned()
            }),
        }
    }
}

/// AWS's agent judges a connection by a Service's address, and podlane by its backend's.
fn cluster_ip_note(policy: &NetworkPolicy, cluster_ips: &[IpAddr]) -> Option<String> {
    let rules = policy.spec.as_ref()?.egress.iter().flatten();
    let allowing_services = |IPBlock { cidr, except }: &IPBlock| {
        let block: IpNet = cidr.parse().ok()?;
        let holes: Vec<IpNet> = except.iter().flatten().filter_map(|it| it.parse().ok()).collect();
        let allows =
            |address| block.contains(address) && !holes.iter().any(|it| it.contains(address));
        let allows_every_backend = block.prefix_len() == 0 && holes.is_empty();
        (!allows_every_backend && cluster_ips.iter().any(allows)).then_some(block)
    };
    let mut peers = rules.flat_map(|rule| rule.to.iter().flatten());
    let block = peers.find_map(|peer| allowing_services(peer.ip_block.as_ref()?))?;
    Some(format!(
        "the NetworkPolicy {}/{} allows Services by their ClusterIPs, in {block}. podlane judges a connection by its backend, so allow the backends too",
        policy.namespace()?,
        policy.name_any()
    ))
}

#[cfg(test)]
mod tests {
    use PolicyMode::{Audit, Enforce, Strict};
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_node_moves_only_if_policy_stays_as_it_is_or_the_operator_has_chosen() {
        let moves = |enforced, is_given_up, agent: Option<(PolicyMode, bool)>| {
            let message =
                agent.map(|(mode, is_default)| policy_clause(mode, is_default)).unwrap_or_default();
            PolicyUse { enforced, has_policies: true, is_given_up }.objection(&message).is_none()
        };
        assert!(moves(Some(Enforce), false, Some((Enforce, true))));
        assert!(!moves(Some(Enforce), false, Some((Audit, true))));
        assert!(!moves(Some(Enforce), false, None), "an agent of a release that enforces nothing");
        assert!(!moves(Some(Strict), false, Some((Enforce, false))));
        assert!(moves(Some(Strict), true, None));
        assert!(!moves(None, false, Some((Enforce, true))));
        assert!(moves(None, false, Some((Enforce, false))));
    }

    #[test]
    fn a_rule_that_allows_a_cluster_ip_is_pointed_out() {
        let note = |cidr: &str, except: &[&str]| {
            let spec = json!({"podSelector": {}, "egress": [{"to": [{"ipBlock": {"cidr": cidr, "except": except}}]}]});
            let policy =
                from_value(json!({"metadata": {"namespace": "a", "name": "dns"}, "spec": spec}))
                    .unwrap();
            cluster_ip_note(&policy, &["172.20.0.10".parse().unwrap()])
        };
        assert!(note("172.20.0.10/32", &[]).unwrap().contains("a/dns"));
        assert!(note("0.0.0.0/0", &["10.0.0.0/8"]).is_some(), "the backends may be left out");
        assert_eq!([note("10.0.0.0/8", &[]), note("0.0.0.0/0", &[])], [None, None]);
        assert_eq!(note("0.0.0.0/0", &["172.16.0.0/12"]), None, "it allows no Service today");
    }
}
