//! The stages of `cargo xtask test`, and the names that select them.

use std::fs;

use anyhow::{Result, bail};
use podlane_lab::tools;

use crate::vm;

/// The stages that `cargo xtask release-check` runs. Otherwise, each runs only if it is named.
pub const RELEASE_STAGES: [&str; 2] = ["release", "linux-6.12"];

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
    /// Returns the stages that a list with commas names, or those of a full run if there is no list.
    pub fn select(list: Option<&str>) -> Result<Vec<Self>> {
        let mut all = Self::all()?;
        let names = || list.into_iter().flat_map(|list| list.split(','));
        if let Some(name) = names().find(|name| !all.iter().any(|stage| stage.is_named(name))) {
            let known: Vec<_> = all.iter().map(Self::name).collect();
            bail!("there is no stage {name}; there are {}", known.join(", "));
        }
        all.retain(|stage| match list {
            None => stage.is_in_full_run(),
            Some(_) => names().any(|name| stage.is_named(name)),
        });
        Ok(all)
    }

    fn is_in_full_run(&self) -> bool {
        !RELEASE_STAGES.contains(&self.name())
    }

    fn is_named(&self, name: &str) -> bool {
        self.name() == name || (name == "kernel" && self.needs_root() && self.is_in_full_run())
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

    /// The suites whose binaries it runs.
    pub fn suites(&self) -> Vec<&str> {
        match self {
            Self::Suite(name) => vec![name],
            Self::Kernel(stage) => stage.suites().collect(),
            Self::Lint | Self::Unit | Self::Generated => Vec::new(),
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
    fn a_release_stage_runs_only_when_it_is_named() {
        let full_run = Stage::select(None).unwrap();
        for name in RELEASE_STAGES {
            assert_eq!(selected(name), [name]);
            assert!(full_run.iter().all(|stage| stage.name() != name));
        }
    }

    #[test]
    fn kernel_selects_the_stages_that_need_root() {
        let all = Stage::select(None).unwrap();
        assert_eq!(all[..3], [Stage::Lint, Stage::Unit, Stage::Generated]);
        assert_eq!(Stage::select(Some("kernel")).unwrap(), all[3..]);
    }

    #[test]
    fn a_list_selects_each_of_its_stages() {
        assert_eq!(selected("host,lint"), ["lint", "host"]);
        assert!(Stage::select(Some("host,pakets")).is_err());
    }

    #[test]
    fn an_unknown_name_is_refused_with_the_known_ones() {
        let error = Stage::select(Some("pakets")).unwrap_err().to_string();
        assert!(error.contains("no stage pakets") && error.contains("packets"), "{error}");
    }
}
