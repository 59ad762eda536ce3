//! The stages that run the same test binaries on other kernels, in QEMU.

pub mod arm64;
mod fetch;
mod guest;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use podlane_lab::{Run, tools};
use serde_json::Value;

use self::guest::{Guest, quoted};
use crate::architecture::Architecture;
use crate::libtest;

#[derive(Debug, PartialEq, Eq)]
pub struct KernelStage {
    /// `linux-` and the kernel's series.
    pub name: &'static str,
    /// The suites that run, each with the filters that select its tests. The empty filter selects all.
    tests: &'static [(&'static str, &'static [&'static str])],
}

/// The oldest supported kernel, which has no TCX, and the next that EKS offers.
pub static STAGES: [KernelStage; 2] = [
    KernelStage {
        name: "linux-6.1",
        tests: &[
            ("packets", &[""]),
            ("packets_ipv6", &[""]),
            (
                "datapath",
                &[
                    "every_path",
                    "an_upgrade",
                    "an_ingress_qdisc",
                    "others_filters",
                    "inherited_branch",
                ],
            ),
        ],
    },
    KernelStage {
        name: "linux-6.12",
        tests: &[("packets", &[""]), ("packets_ipv6", &["budget"]), ("datapath", &["every_path"])],
    },
];
/// The analyzer is a Python program, which the guests lack. It runs in the stage `packets`, as do the
/// tests of sums, which need a test-run flag from Linux 6.11, and those that ask no kernel.
const HARNESS_FLAGS: &str = "--color=never --nocapture --test-threads=1 --include-ignored --skip analyzer:: --skip sums:: --skip unwritten::";

/// Two stages that start together would otherwise both install these.
pub fn install_tools() -> Result<()> {
    fetch::kmod()?;
    fetch::qemu(Architecture::AMD64).map(drop)
}

impl KernelStage {
    /// Runs its tests, or those of the same suites that match `filter`. Returns how many matches
    /// there were.
    pub fn run(&self, bin_dir: &Path, filter: Option<&str>) -> Result<usize> {
        crate::setup::tests()?;
        let mut commands = vec![
            format!("export PATH={}", quoted(std::env::join_paths(tools::search_path())?)),
            format!(
                "export XDG_CACHE_HOME={}",
                quoted(tools::folder().join("../..").canonicalize()?)
            ),
            format!("export PODLANE_BIN_DIR={} TMPDIR=/run", quoted(bin_dir)),
        ];
        let mut total = 0;
        for &(suite, filters) in self.tests {
            let binary = test_binary(tools::cargo(), suite)?;
            total += match filter {
                Some(_) => libtest::count_with_ignored(|| Command::new(&binary), filter)?,
                None => count_requiring_each(&binary, filters).context(suite)?,
            };
            let filters = filter.as_ref().map_or(filters, std::slice::from_ref);
            let filters = filters.iter().map(quoted).collect::<Vec<_>>().join(" ");
            commands.push(format!("{} {HARNESS_FLAGS} {filters}", quoted(binary)));
        }
        if total > 0 {
            let series = self.name.trim_start_matches("linux-");
            let kernel = fetch::kernel(series)?;
            ensure!(
                kernel.release.starts_with(&format!("{series}.")),
                "the kernel is {}",
                kernel.release
            );
            Guest {
                architecture: Architecture::AMD64,
                kernel,
                root: "/".into(),
                busybox: tools::find("busybox")?,
            }
            .run(&commands)?;
        }
        Ok(total)
    }
}

/// Fails if any one filter matches no test, as happens when a test is renamed.
fn count_requiring_each(binary: &Path, filters: &[&str]) -> Result<usize> {
    let count = |filter: &&str| {
        let count = libtest::count_with_ignored(|| Command::new(binary), Some(filter))?;
        ensure!(count > 0, "no test's name contains {filter:?}; update STAGES in {}", file!());
        Ok(count)
    };
    filters.iter().map(count).sum()
}

fn test_binary(mut cargo: Command, suite: &str) -> Result<PathBuf> {
    let build = "test --locked --package podlane-tests --no-run --message-format=json-render-diagnostics --test";
    let messages = cargo.args(build.split(' ')).arg(suite).run()?;
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let binary = messages.find_map(|message| Some(message["executable"].as_str()?.into()));
    binary.with_context(|| format!("cargo built no binary for the suite {suite}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_filter_without_a_match_fails_although_another_matches() {
        let (this_binary, matching) = (std::env::current_exe().unwrap(), "one_filter_without");
        assert_eq!(count_requiring_each(&this_binary, &[matching]).unwrap(), 1);
        let error = count_requiring_each(&this_binary, &[matching, "renamed_away"]).unwrap_err();
        assert!(error.to_string().contains("renamed_away"), "{error}");
    }
}
