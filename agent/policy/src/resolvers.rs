//! Lets an `ipBlock` of a DNS Service's ClusterIP allow look-ups, as manifests for EKS Auto Mode expect.
//!
//! A connection to a Service is judged by its backend. So a rule that allows the ClusterIP on the DNS port is
//! followed by an implied rule for the backends. A node-local cache takes such a connection before it has a backend,
//! and for that case the ClusterIP counts as a pod with the labels that the Service selects.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use podlane_abi::{DNS_PORT, protocol};

use crate::{
    objects::{NamedPort, Pod},
    policy::{Action, Namespaces, Peer, PodSelector, Policy, Ports, Rule},
    selector::Selector,
};

/// The Service of a trusted resolver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DnsService {
    pub cluster_ips: Vec<IpAddr>,
    pub backends: Backends,
    /// Where the DNS port leads, for each protocol that the Service has it in.
    pub targets: Vec<(u8, TargetPort)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backends {
    /// The pods that its selector picks. Unlike their addresses, that cannot come to mean another pod.
    Selected { namespace: String, labels: BTreeMap<String, String> },
    /// The endpoints of a Service without a selector.
    Listed(Vec<IpAddr>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TargetPort {
    Number(u16),
    Name(String),
}

impl DnsService {
    /// The pod that rules see at its ClusterIPs.
    pub(crate) fn stand_in(&self) -> Option<Pod> {
        let Backends::Selected { namespace, labels } = &self.backends else { return None };
        let named = self.targets.iter().filter_map(|&(protocol, ref target)| match target {
            TargetPort::Name(name) => {
                Some(NamedPort { name: name.as_str().into(), protocol, number: DNS_PORT })
            }
            TargetPort::Number(_) => None,
        });
        Some(Pod {
            namespace: namespace.as_str().into(),
            labels: labels.clone().into(),
            ports: named.collect(),
        })
    }

    fn implied_by(&self, rule: &Rule) -> Option<Rule> {
        let is_listed = |address| rule.peers().any(|peer| peer.is_block_with(address));
        if rule.action != Action::Accept || !self.cluster_ips.iter().any(is_listed) {
            return None;
        }
        let allowed = self.targets.iter().filter(|(protocol, _)| allows_dns(rule, *protocol));
        let target = |&(protocol, ref target): &(u8, TargetPort)| match target {
            &TargetPort::Number(number) => Ports::Range { protocol, numbers: number..=number },
            TargetPort::Name(name) => Ports::Named { protocol: Some(protocol), name: name.clone() },
        };
        let ports: Vec<_> = allowed.map(target).collect();
        let peers = match self.backends.clone() {
            Backends::Selected { namespace, labels } => {
                let pods = Selector::of_labels(labels);
                vec![Peer::Pods(PodSelector { namespaces: Namespaces::Named(namespace), pods })]
            }
            Backends::Listed(all) => {
                all.into_iter().map(|it| Peer::Block { range: it.into(), except: vec![] }).collect()
            }
        };
        (!ports.is_empty()).then(|| Rule {
            name: rule.name.clone(),
            action: Action::Accept,
            peers: Some(peers),
            ports: Some(ports),
            is_implied: true,
        })
    }
}

fn allows_dns(rule: &Rule, own: u8) -> bool {
    let is_dns = |ports: &Ports| matches!(ports, Ports::Range { protocol, numbers } if *protocol == own && numbers.contains(&DNS_PORT));
    [protocol::UDP, protocol::TCP].contains(&own)
        && rule.ports.as_ref().is_none_or(|listed| listed.iter().any(is_dns))
}

impl Policy {
    /// The policy with the rules that these Services imply, in place of those that it had. `None` if that
    /// changes nothing.
    pub(crate) fn with_dns_services(&self, services: &[DnsService]) -> Option<Self> {
        let old = self.spec.egress.as_ref()?;
        let (mut rules, mut implied) = (Vec::new(), Vec::<Arc<Rule>>::new());
        for written in old.iter().filter(|rule| !rule.is_implied) {
            rules.push(Arc::clone(written));
            for new in services.iter().filter_map(|service| service.implied_by(written)) {
                if !implied.iter().any(|it| (&it.peers, &it.ports) == (&new.peers, &new.ports)) {
                    implied.push(Arc::new(new));
                    rules.extend(implied.last().cloned());
                }
            }
        }
        (rules != *old).then(|| {
            let mut policy = self.clone();
            policy.spec.egress = Some(rules);
            policy
        })
    }
}
