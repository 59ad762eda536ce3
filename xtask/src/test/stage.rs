//! The stages of `cargo xtask test`, and the names that select them.

use std::fs;

use anyhow::{Result, bail};
use podlane_lab::tools;

use crate::vm;

/// Earlier names of suites, with their current names. Scripts may still use the earlier ones.
const ALIASES: [(&str, &str); 3] =
    [("addresses", "address_pool"), ("cluster", "services"), ("spine", "pod_network")];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    Lint,
    Unit,
    Generated,
    /// A folder under `tests/tests`.
    Suite(String),
    Kernel(&'static vm::KernelStage),
}

impl Stage {
    /// Returns the stages that `name` stands for, or every stage if there is no name.
    pub fn select(name: Option<&str>) -> Result<Vec<Self>> {
        let all = Self::all()?;
        let Some(name) = name else { return Ok(all) };
        let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, new)| new);
        let is_selected =
            |stage: &&Self| stage.name() == name || (name == "kernel" && stage.needs_root());
        let selected: Vec<_> = all.iter().filter(is_selected).cloned().collect();
        if selected.is_empty() {
            let names: Vec<_> = all.iter().map(Self::name).collect();
            bail!("there is no stage {name}; there are {}", names.join(", "));
        }
        Ok(selected)
    }

    fn all() -> Result<Vec<Self>> {
        let folders = fs::read_dir(tools::repository().join("tests/tests"))?.flatten();
        let suites = folders.filter(|folder| folder.path().join("main.rs").exists());
        let mut names: Vec<_> =
            suites.map(|folder| folder.file_name().to_string_lossy().into_owned()).collect();
        names.sort();
        let mut all = vec![Self::Lint, Self::Unit, Self::Generated];
        all.extend(names.into_iter().map(Self::Suite));
        all.extend(vm::STAGES.iter().map(Self::Kernel));
        Ok(all)
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Lint => "lint",
            Self::Unit => "unit",
            Self::Generated => "generated",
            Self::Suite(name) => name,
            Self::Kernel(stage) => stage.name,
        }
    }

    pub fn needs_root(&self) -> bool {
        matches!(self, Self::Suite(_) | Self::Kernel(_))
    }

    pub fn has_tests(&self) -> bool {
        !matches!(self, Self::Lint | Self::Generated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(name: &str) -> Vec<String> {
        Stage::select(Some(name)).unwrap().iter().map(|stage| stage.name().to_owned()).collect()
    }

    #[test]
    fn every_released_stage_name_still_selects_its_stage() {
        assert_eq!(selected("spine"), ["pod_network"]);
        assert_eq!(selected("cluster"), ["services"]);
        assert_eq!(selected("addresses"), ["address_pool"]);
        for name in
            "lint unit generated capacity datapath lab operations packets linux-6.1".split(' ')
        {
            assert_eq!(selected(name), [name]);
        }
    }

    #[test]
    fn kernel_selects_the_stages_that_need_root() {
        let all = Stage::select(None).unwrap();
        assert_eq!(all[..3], [Stage::Lint, Stage::Unit, Stage::Generated]);
        assert_eq!(Stage::select(Some("kernel")).unwrap(), all[3..]);
    }

    #[test]
    fn an_unknown_name_is_refused_with_the_known_ones() {
        let error = Stage::select(Some("pakets")).unwrap_err().to_string();
        assert!(error.contains("no stage pakets") && error.contains("packets"), "{error}");
    }
}
