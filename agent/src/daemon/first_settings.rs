//! The settings that an agent starts with: the files' if they are good, and else the last good ones.

use std::path::PathBuf;

use anyhow::Result;
use tracing::warn;

use crate::{
    settings::{self, Environment, Settings, Texts},
    state::{Configuration, NodeCache},
    store,
};

pub const LAST_GOOD_STAY: &str = "the settings were refused, and the last good ones stay in force";

/// Whether settings fit the instance type shows only later, so there are several candidates.
pub struct FirstSettings {
    pub preferred: Settings,
    fallbacks: Vec<Settings>,
    /// Why the agent must not count as ready, so that a rollout of these settings stops here.
    pub rollout_failure: Option<String>,
}

impl FirstSettings {
    pub fn load(files: &[PathBuf], environment: &Environment) -> Result<Self> {
        let last_good = store::load_last_good_settings();
        let texts = last_good.iter().flat_map(Texts::fallbacks);
        let load = |texts: Texts| Some(texts.load(environment).ok()?.settings);
        let fallbacks: Vec<_> = texts.filter_map(load).collect();
        match settings::load(files, environment) {
            Ok(loaded) => {
                for warning in loaded.warnings {
                    warn!(warning);
                }
                Ok(Self { preferred: loaded.settings, fallbacks, rollout_failure: None })
            }
            Err(error) => {
                let Some(preferred) = fallbacks.first().cloned() else { return Err(error.into()) };
                let alone = |file| settings::load(std::slice::from_ref(file), environment).err();
                let rolled =
                    files.iter().filter_map(alone).find(settings::Error::is_in_rolled_section);
                let rollout_failure = rolled.map(|error| format!("{LAST_GOOD_STAY}: {error}"));
                Ok(Self { preferred, fallbacks, rollout_failure })
            }
        }
    }

    /// Applies the first candidate that fits the node. The first reload reports what is wrong.
    pub fn configure(&self, cache: &NodeCache) -> Result<Configuration> {
        let apply = |settings: &Settings| Configuration::new(settings.clone(), cache.clone());
        apply(&self.preferred)
            .or_else(|error| self.fallbacks.iter().find_map(|old| apply(old).ok()).ok_or(error))
    }
}
