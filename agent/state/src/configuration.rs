//! The settings in force, and the profile that they choose for this node.

use std::{collections::BTreeMap, mem};

use anyhow::{Result, ensure};
use podlane_ipam::{EniConfig, Instance, NodeRole, Placement, Policy, Selection};
use serde::{Deserialize, Serialize};

use super::Addressing;
use crate::{
    cluster::View,
    settings::{IPV6_MTU, Settings},
};

/// What was last read from IMDS, EC2 and the API server, kept for restarts while they are down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeCache {
    version: u32,
    pub instance: Instance,
    pub node: Option<NodeRole>,
    eni_configs: BTreeMap<String, EniConfig>,
    /// Cached for the commands, which read it while the agent is down.
    pub policy: Option<Policy>,
    /// Some of aws-node's rules may still be there.
    pub has_inheritance: bool,
    /// Cached for the commands, which read it while the agent is down.
    #[serde(default, skip_serializing_if = "Addressing::is_ipv4_alone")]
    pub addressing: Addressing,
    /// Pods with security groups of their own can be scheduled to the node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub offers_branches: bool,
}

impl NodeCache {
    pub fn new(instance: Instance) -> Self {
        let eni_configs = BTreeMap::new();
        Self {
            version: 1,
            instance,
            node: None,
            eni_configs,
            policy: None,
            has_inheritance: false,
            addressing: Addressing::default(),
            offers_branches: false,
        }
    }

    /// Takes in what the cluster has said so far. A deleted ENIConfig is kept, because removing aws-node
    /// can delete them all.
    pub fn learn(&mut self, view: &View) {
        if let Some(node) = &view.node {
            self.node = Some(node.role.clone());
            self.offers_branches = node.offers_branches;
        }
        if let Some(configs) = &view.eni_configs {
            self.eni_configs.extend(configs.clone());
        }
    }

    fn select(&self, settings: &Settings) -> Result<Selection> {
        let (profiles, node) = (&settings.addresses, self.node.as_ref());
        let config =
            node.and_then(|node| self.eni_configs.get(profiles.eni_config_keys.name(node)));
        let selection = profiles.select(&self.instance, node, config)?;
        ensure!(
            settings.ip_family.has_ipv4()
                || matches!(selection.policy.placement, Placement::Node { .. }),
            "the profile {} has custom networking, and with ipFamily ipv6 all pods are on the primary ENI",
            selection.profile
        );
        Ok(selection)
    }

    /// IPv4 pods get no IPv6 egress where it could not work.
    fn addressing(&self, settings: &Settings) -> Addressing {
        let can_have_ipv6 = !self.instance.ipv6.addresses.is_empty()
            && settings.mtu.pod >= IPV6_MTU
            && !settings.cni.disable_ipv6;
        Addressing {
            ip_family: settings.ip_family,
            other_family_egress: settings.other_family_egress
                && (settings.ip_family.has_ipv6() || can_have_ipv6),
        }
    }
}

pub struct Configuration {
    settings: Settings,
    cache: NodeCache,
    selection: Selection,
    is_cache_changed: bool,
}

impl Configuration {
    pub fn new(settings: Settings, mut cache: NodeCache) -> Result<Self> {
        let selection = cache.select(&settings)?;
        cache.policy = Some(selection.policy.clone());
        cache.addressing = cache.addressing(&settings);
        Ok(Self { settings, cache, selection, is_cache_changed: true })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn cache(&self) -> &NodeCache {
        &self.cache
    }

    pub fn selection(&self) -> &Selection {
        &self.selection
    }

    /// The name of the ENIConfig that is in force, if one is.
    pub fn eni_config_name(&self) -> Option<&str> {
        let name = self.settings.addresses.eni_config_keys.name(self.cache.node.as_ref()?);
        (self.selection.uses_eni_config && self.cache.eni_configs.contains_key(name))
            .then_some(name)
    }

    pub fn wants_trunk(&self) -> bool {
        self.settings.pod_security_groups.enabled && self.cache.instance.can_have_trunk()
    }

    /// Whether the cache has changed since the last call, and so must be saved.
    pub fn take_cache_changed(&mut self) -> bool {
        mem::take(&mut self.is_cache_changed)
    }

    /// Changes what is known of the node, and chooses the profile again. After an error the last
    /// profile stays.
    pub fn update(&mut self, change: impl FnOnce(&mut NodeCache)) -> Result<()> {
        let before = self.cache.clone();
        change(&mut self.cache);
        let outcome = self.cache.select(&self.settings).map(|selection| {
            self.cache.policy = Some(selection.policy.clone());
            self.selection = selection;
        });
        self.is_cache_changed |= self.cache != before;
        outcome
    }

    /// Applies new settings, apart from those that decide which programs and maps there are. Returns
    /// whether any of those differ. After an error nothing has changed.
    pub fn reload(&mut self, mut new: Settings) -> Result<bool> {
        self.cache.select(&new)?;
        let fixed = |it: &Settings| {
            let carriers = (it.pod_security_groups.enabled, it.multi_nic);
            (it.services, it.datapath.max_flows, it.ip_family, it.other_family_egress, carriers)
        };
        let needs_restart = fixed(&new) != fixed(&self.settings);
        (
            new.services,
            new.datapath.max_flows,
            new.ip_family,
            new.other_family_egress,
            (new.pod_security_groups.enabled, new.multi_nic),
        ) = fixed(&self.settings);
        ensure!(
            new.mtu.pod >= IPV6_MTU || !self.cache.addressing.needs_ipv6(),
            "mtu.pod is {}, and the pods have IPv6, which needs {IPV6_MTU}",
            new.mtu.pod
        );
        self.settings = new;
        self.update(|_| ()).map(|()| needs_restart)
    }
}

#[cfg(test)]
mod tests {
    use crate::fixtures::{configuration, settings};

    #[test]
    fn a_reload_applies_all_but_the_size_of_the_maps() {
        let mut configuration = configuration("{}");
        let new = settings("{maxPods: 7, datapath: {maxFlows: 99}}");
        assert!(configuration.reload(new).unwrap());
        assert_eq!(configuration.selection().policy.max_pods, Some(7));
        assert_eq!(configuration.settings().datapath.max_flows, 250_000);
    }

    #[test]
    fn settings_that_fail_on_this_instance_type_change_nothing() {
        let mut configuration = configuration("maxPods: 7");
        configuration.take_cache_changed();
        assert!(configuration.reload(settings("maxPods: default_enis - 5")).is_err());
        assert_eq!(configuration.selection().policy.max_pods, Some(7));
        assert!(!configuration.take_cache_changed());
    }
}
