//! Choosing a node's policy from an ordered list of profiles.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    EniOptions, ExpressionError, Housekeeping, Instance, Match, MaxPods, Network, NodeRole,
    Placement, Policy, PoolSettings, SecurityGroupId, SubnetId, Variables,
};

/// Label and taint keys that mark a control plane, whatever their value.
const ROLE_KEYS: [&str; 3] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
    "node-role.kubernetes.io/api-server",
];
/// The label that old kOps clusters use, with one of `ROLE_NAMES` as its value.
const ROLE_LABEL: &str = "kubernetes.io/role";
const ROLE_NAMES: [&str; 2] = ["control-plane", "master"];
/// kOps's tags, whatever their value.
const ROLE_TAG_KEYS: [&str; 2] = ["k8s.io/role/control-plane", "k8s.io/role/master"];
/// Cluster API's tag, with one of `ROLE_NAMES` as its value.
const ROLE_TAG: &str = "sigs.k8s.io/cluster-api-provider-aws/role";

/// Pool settings for the nodes that match.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Profile {
    /// The name that `podlane status` shows.
    pub name: String,
    #[serde(default, rename = "match")]
    pub matches: Match,
    #[serde(default)]
    pub pool: PoolSettings,
    /// The most pods on the node, hostNetwork ones included: a number or a CEL expression.
    pub max_pods: Option<MaxPods>,
}

/// The `spec` of an ENIConfig.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EniConfig {
    pub subnet: Option<SubnetId>,
    pub security_groups: Vec<SecurityGroupId>,
}

/// The keys on a node that name its ENIConfig.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EniConfigKeys {
    pub label: String,
    pub annotation: String,
}

impl Default for EniConfigKeys {
    fn default() -> Self {
        let key = "k8s.amazonaws.com/eniConfig";
        Self { label: key.to_owned(), annotation: key.to_owned() }
    }
}

impl EniConfigKeys {
    /// The name of the ENIConfig that `node` follows under custom networking.
    pub fn name<'a>(&self, node: &'a NodeRole) -> &'a str {
        (node.labels.get("vpc.amazonaws.com/externalEniConfig"))
            .or_else(|| node.annotations.get(&self.annotation))
            .or_else(|| node.labels.get(&self.label))
            .map_or("default", String::as_str)
    }
}

/// All the settings that bear on addresses.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Profiles {
    /// The defaults that every profile starts from.
    pub pool: PoolSettings,
    pub max_pods: Option<MaxPods>,
    /// Tried in order, before the built-in `control-plane` and `worker`.
    pub list: Vec<Profile>,
    pub housekeeping: Housekeeping,
    pub eni_config_keys: EniConfigKeys,
    pub networks: Vec<Network>,
    pub requires_encryption: bool,
}

/// The profile that applies to a node. The agent keeps the last one for when the API is down.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub profile: String,
    /// Why it matched, such as "the node has label team=batch".
    pub reason: String,
    /// The policy depends on the ENIConfig that [`EniConfigKeys::name`] names.
    pub uses_eni_config: bool,
    pub policy: Policy,
}

impl Profiles {
    /// Resolves the policy of the first profile that matches. `node` is `None` while Kubernetes
    /// has said nothing. Fails if the profile's `maxPods` gives no limit for this instance type.
    pub fn select(
        &self,
        instance: &Instance,
        node: Option<&NodeRole>,
        eni_config: Option<&EniConfig>,
    ) -> Result<Selection, ExpressionError> {
        let (Profile { name, pool, max_pods, .. }, reason) =
            self.first_match(&instance.instance_type, &instance.tags, node);
        let mode = pool.mode();
        let variables =
            Variables { instance_type: &instance.instance_type, limits: &instance.limits };
        let uses_eni_config =
            pool.custom_networking == Some(true) && pool.subnets.as_ref().is_none_or(Vec::is_empty);
        let placement = match eni_config {
            None if uses_eni_config => Placement::AwaitingEniConfig,
            Some(config) if uses_eni_config => Placement::Custom {
                subnets: config.subnet.iter().cloned().collect(),
                security_groups: (pool.security_groups.clone())
                    .unwrap_or_else(|| config.security_groups.clone()),
            },
            _ if mode.custom_networking => Placement::Custom {
                subnets: pool.subnets.clone().unwrap_or_default(),
                security_groups: pool.security_groups.clone().unwrap_or_default(),
            },
            _ => Placement::Node { discovery: pool.subnet_discovery != Some(false) },
        };
        let policy = Policy {
            target: pool.target(&instance.limits),
            minimum_ips: pool.minimum_ips.map_or(0, u32::from),
            max_ips: mode.max_ips,
            max_enis: mode.max_enis,
            max_pods: max_pods.map(|limit| limit.evaluate(variables)).transpose()?,
            prefix_delegation: mode.prefix_delegation,
            placement,
            housekeeping: Housekeeping {
                found_cluster: instance.cluster().map(str::to_owned),
                ..self.housekeeping.clone()
            },
            networks: self.networks.clone(),
            reserved_networks: pool.reserved_networks.clone().unwrap_or_default(),
            eni_options: EniOptions {
                express: pool.ena_express,
                queues: pool.ena_queues,
                tracking: pool.connection_tracking.unwrap_or_default(),
            },
            requires_encryption: self.requires_encryption,
        };
        Ok(Selection { profile: name, reason, uses_eni_config, policy })
    }

    /// The first profile that matches, with the defaults filled in, and why it matches.
    pub fn first_match(
        &self,
        instance_type: &str,
        tags: &BTreeMap<String, String>,
        node: Option<&NodeRole>,
    ) -> (Profile, String) {
        let listed = self.list.iter().find_map(|profile| {
            let reason = match &profile.matches.reasons(instance_type, tags, node)?[..] {
                [] => "it matches every node".to_owned(),
                all => format!("the node has {}", all.join(" and ")),
            };
            Some((profile.clone(), reason))
        });
        let (profile, reason) = listed.unwrap_or_else(|| match control_plane_sign(tags, node) {
            Some(sign) => (control_plane(), format!("the node has {sign}")),
            None => (worker(), "no other profile matches".to_owned()),
        });
        (self.with_defaults(profile), reason)
    }

    /// The first mistake in the networks or in the ENIs' options, with the key that has it.
    pub fn mistake(&self) -> Option<(String, String)> {
        let of_network = |(place, network): (usize, &Network)| {
            let is_repeat = self.networks[..place].iter().any(|other| other.name == network.name);
            let mistake = network.mistake().or(is_repeat.then_some("is defined twice"))?;
            Some((format!("networks[{place}]"), format!("the network {} {mistake}", network.name)))
        };
        let of_pool = |pool: &PoolSettings| {
            let mut reserved = pool.reserved_networks.iter().flatten();
            let unknown = reserved.find(|&&name| self.networks.iter().all(|it| it.name != name));
            let queues = pool.ena_queues.filter(|it| !it.is_power_of_two());
            (unknown.map(|name| {
                format!("reservedNetworks has {name}, which is not among the networks")
            }))
            .or(queues.map(|count| format!("enaQueues must be a power of two, and not {count}")))
            .or_else(|| pool.connection_tracking?.mistake())
        };
        let of_profile = |(place, it): (usize, &Profile)| {
            Some((format!("profiles[{place}].pool"), of_pool(&it.pool)?))
        };
        // An ENI takes 50 tags, of which a network's has six of podlane's.
        let has_many_tags = !self.networks.is_empty() && self.housekeeping.eni_tags.len() > 44;
        (self.networks.iter().enumerate().find_map(of_network))
            .or_else(|| Some(("pool".into(), of_pool(&self.pool)?)))
            .or_else(|| self.list.iter().enumerate().find_map(of_profile))
            .or(has_many_tags
                .then(|| ("eniTags".into(), "with networks, there may be at most 44 tags".into())))
    }

    /// The profile of that name, with the defaults filled in.
    pub fn named(&self, name: &str) -> Option<Profile> {
        let mut all = self.list.iter().cloned().chain([control_plane(), worker()]);
        all.find(|profile| profile.name == name).map(|profile| self.with_defaults(profile))
    }

    fn with_defaults(&self, profile: Profile) -> Profile {
        Profile {
            pool: profile.pool.over(&self.pool),
            max_pods: profile.max_pods.or_else(|| self.max_pods.clone()),
            ..profile
        }
    }
}

fn worker() -> Profile {
    let name = "worker".to_owned();
    Profile { name, matches: Match::default(), pool: PoolSettings::default(), max_pods: None }
}

/// Holds no spare address. A prefix would bring fifteen with the first pod.
fn control_plane() -> Profile {
    let pool = PoolSettings {
        warm_ips: Some(0),
        prefix_delegation: Some(false),
        ..PoolSettings::default()
    };
    Profile { name: "control-plane".to_owned(), pool, ..worker() }
}

fn control_plane_sign(tags: &BTreeMap<String, String>, node: Option<&NodeRole>) -> Option<String> {
    let marks = |keys: &[&str], named: &str, key: &str, value: &str| {
        keys.contains(&key) || (key == named && ROLE_NAMES.contains(&value))
    };
    let labels = (node.iter().flat_map(|node| &node.labels))
        .filter(|(key, value)| marks(&ROLE_KEYS, ROLE_LABEL, key, value))
        .map(|(key, value)| format!("label {key}={value}"));
    let taints = (node.iter().flat_map(|node| &node.taints))
        .filter(|taint| ROLE_KEYS.contains(&taint.key.as_str()))
        .map(|taint| format!("taint {}", taint.key));
    let tags = (tags.iter())
        .filter(|(key, value)| marks(&ROLE_TAG_KEYS, ROLE_TAG, key, value))
        .map(|(key, value)| format!("EC2 tag {key}={value}"));
    labels.chain(taints).chain(tags).next()
}
