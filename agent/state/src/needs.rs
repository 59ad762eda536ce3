//! What a pod asks for besides an interface on the shared ENIs. Only the API server can tell.

use podlane_cni_types::protocol::Add;
use podlane_ipam::{LabelsUnknown, Network, NetworkName};

use super::Configuration;
use crate::cluster::{Grant, POD_ENI, View};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    Branch(Grant),
    /// An interface on each network card.
    EveryCard,
    Network(NetworkName),
    /// This is why it is not known yet which network the pod belongs to.
    UnknownNetwork(String),
    /// This is why they are not known yet.
    Unknown(String),
    /// This is why the node cannot meet them.
    Unmet(String),
}

impl Needs {
    pub fn of(add: &Add, configuration: &Configuration, view: &View, has_cluster: bool) -> Self {
        let namespace = add.pod.as_ref().map(|pod| pod.namespace.as_str());
        match (namespace.map_or(Ok(None), |it| network_of(it, configuration, view)), Self::of_own_enis(add, configuration, view, has_cluster)) {
            (Err(LabelsUnknown), _) => Self::UnknownNetwork("the API server has not said which labels the pod's namespace has, and those choose its network".into()),
            (Ok(Some(network)), Self::Nothing) => Self::Network(network),
            (Ok(Some(network)), Self::Branch(_) | Self::EveryCard) => {
                Self::Unmet(format!("a pod of the network {network} can have neither a branch ENI nor further network cards"))
            }
            (_, needs) => needs,
        }
    }

    fn of_own_enis(
        add: &Add,
        configuration: &Configuration,
        view: &View,
        has_cluster: bool,
    ) -> Self {
        let (settings, cache) = (configuration.settings(), configuration.cache());
        let Some(name) = add.pod.as_ref().filter(|_| has_cluster) else { return Self::Nothing };
        let uid = add.pod_uid.as_deref();
        let Some(pod) = view.pod(name).filter(|pod| uid.is_none_or(|uid| pod.has_uid(uid))) else {
            // kubelet gives a static pod a hash for its uid, and no webhook sees such a pod.
            let is_static = uid.is_some_and(|uid| !uid.contains('-'));
            let could_ask = settings.pod_security_groups.enabled
                || cache.offers_branches
                || (settings.multi_nic && !cache.instance.other_cards.is_empty());
            let cause = "the API server has not said whether the pod has security groups or \
                         network cards of its own";
            return if could_ask && !is_static {
                Self::Unknown(cause.into())
            } else {
                Self::Nothing
            };
        };
        match &pod.branch {
            _ if pod.wants_own_eni && !settings.pod_security_groups.enabled => {
                Self::without_groups()
            }
            Some(grant) if pod.wants_own_eni => grant.as_ref().clone().map_or_else(
                |error| Self::Unmet(format!("cannot read the annotation {POD_ENI}: {error}")),
                Self::Branch,
            ),
            None if pod.wants_own_eni => Self::Unknown(format!(
                "EKS's VPC resource controller has not given the pod a branch ENI in the annotation \
                 {POD_ENI}. A deleted pod's branch keeps its slot for a minute; see the pod's other Events"
            )),
            _ if !pod.wants_every_card => Self::Nothing,
            _ if !settings.multi_nic => {
                Self::Unmet("the pod asks for every network card; set multiNic".into())
            }
            _ if cache.instance.other_cards.is_empty() => Self::Nothing,
            _ if !settings.ip_family.has_ipv4() => Self::Unmet(
                "the pod asks for every network card, and only the first has IPv6".into(),
            ),
            _ => Self::EveryCard,
        }
    }

    fn without_groups() -> Self {
        Self::Unmet(WITHOUT_GROUPS.into())
    }
}

/// The network of a namespace's new pods.
pub fn network_of(
    namespace: &str,
    configuration: &Configuration,
    view: &View,
) -> Result<Option<NetworkName>, LabelsUnknown> {
    Network::of(
        &configuration.settings().addresses.networks,
        namespace,
        view.namespace_labels(namespace),
    )
}

pub const WITHOUT_GROUPS: &str = "the pod requests vpc.amazonaws.com/pod-eni for security groups of its \
                                  own; set podSecurityGroups.enabled";

#[cfg(test)]
mod tests {
    use podlane_cni_types::protocol::{Attachment, Bandwidth, PodName};

    use super::*;
    use crate::{cluster::PodFacts, fixtures::configuration};

    fn needs(settings: &str, uid: &str, known: Option<PodFacts>) -> Needs {
        let name = PodName { namespace: "default".into(), name: "db".into() };
        let add = Add {
            attachment: Attachment { container_id: "c".into(), ifname: "eth0".into() },
            pod: Some(name.clone()),
            pod_uid: Some(uid.into()),
            host_ports: Vec::new(),
            shaped: false,
            bandwidth: Bandwidth::default(),
            patience_ms: 0,
        };
        let view = View { pods: known.map(|pod| [(name, pod)].into()), ..View::default() };
        Needs::of(&add, &configuration(settings), &view, true)
    }

    #[test]
    fn where_pods_can_have_groups_none_starts_before_it_is_known() {
        let on = "podSecurityGroups: {enabled: true}";
        let plain = PodFacts { uid: "a-1".into(), ..PodFacts::default() };
        let secured = PodFacts { wants_own_eni: true, ..plain.clone() };
        assert_eq!(needs(on, "a-1", Some(plain.clone())), Needs::Nothing);
        for (uid, known) in [("a-1", None), ("b-2", Some(plain)), ("a-1", Some(secured.clone()))] {
            assert!(matches!(needs(on, uid, known), Needs::Unknown(_)));
        }
        assert_eq!(needs(on, "0123abcd", None), Needs::Nothing, "a static pod");
        assert_eq!(needs("{}", "a-1", None), Needs::Nothing);
        assert_eq!(needs("{}", "a-1", Some(secured)), Needs::without_groups());
    }
}
