//! The settings in force, and the profile that they choose for this node.

use std::{collections::BTreeMap, mem};

use anyhow::Result;
use podlane_ipam::{EniConfig, Instance, Node, Policy, Selection};
use serde::{Deserialize, Serialize};

use crate::{cluster::View, settings::Settings};

/// What was last read from IMDS, EC2 and the API server, kept for restarts while they are down.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeCache {
    version: u32,
    pub instance: Instance,
    pub node: Option<Node>,
    eni_configs: BTreeMap<String, EniConfig>,
    /// For the commands, while the agent is down.
    pub policy: Option<Policy>,
    /// Some of aws-node's rules may still be there.
    pub has_inheritance: bool,
}

impl NodeCache {
    pub fn new(instance: Instance) -> Self {
        let eni_configs = BTreeMap::new();
        Self { version: 1, instance, node: None, eni_configs, policy: None, has_inheritance: false }
    }

    /// Takes in what the cluster has said so far. A deleted ENIConfig is kept, because removing aws-node
    /// can delete them all.
    pub fn learn(&mut self, view: &View) {
        if let Some(node) = &view.node {
            self.node = Some(node.role.clone());
        }
        if let Some(configs) = &view.eni_configs {
            self.eni_configs.extend(configs.clone());
        }
    }

    fn select(&self, settings: &Settings) -> Result<Selection> {
        let (profiles, node) = (&settings.addresses, self.node.as_ref());
        let config =
            node.and_then(|node| self.eni_configs.get(profiles.eni_config_keys.name(node)));
        Ok(profiles.select(&self.instance, node, config)?)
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

    /// Applies new settings, apart from those that decide the size of maps. Returns whether any of
    /// those differ. After an error nothing has changed.
    pub fn reload(&mut self, mut new: Settings) -> Result<bool> {
        self.cache.select(&new)?;
        let fixed = (self.settings.services, self.settings.datapath.max_flows);
        let needs_restart = (new.services, new.datapath.max_flows) != fixed;
        (new.services, new.datapath.max_flows) = fixed;
        self.settings = new;
        self.update(|_| ()).map(|()| needs_restart)
    }
}

#[cfg(test)]
mod tests {
    use crate::state::fixtures::{configuration, settings};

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
