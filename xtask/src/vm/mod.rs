//! The stages that run the same test binaries on other kernels, in QEMU.

pub mod arm64;
mod fetch;
mod guest;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use podlane_lab::{in_parallel, tools};

use self::guest::{Guest, quoted};
use crate::architecture::Architecture;
use crate::libtest::{self, SuiteBinaries, Tally};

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
                    "an_ipsec_tunnel",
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

impl KernelStage {
    pub fn suites(&self) -> impl Iterator<Item = &str> {
        self.tests.iter().map(|(suite, _)| *suite)
    }

    /// Runs and counts its tests, or those of the same suites that match `filter`.
    pub fn run(
        &self,
        bin_dir: &Path,
        binaries: &SuiteBinaries,
        filter: Option<&str>,
        tally: &mut Tally,
    ) -> Result<()> {
        let environment = format!(
            "export PATH={} XDG_CACHE_HOME={} PODLANE_BIN_DIR={} TMPDIR=/run",
            quoted(std::env::join_paths(tools::search_path())?),
            quoted(tools::folder().join("../..").canonicalize()?),
            quoted(bin_dir)
        );
        let mut jobs = Vec::new();
        for &(suite, filters) in self.tests {
            let binary = &binaries[suite];
            let count = match filter {
                Some(_) => libtest::list_with_ignored(binary, filter)?.len(),
                None => count_requiring_each(binary, filters).context(suite)?,
            };
            let filters = filter.as_ref().map_or(filters, std::slice::from_ref);
            let filters = filters.iter().map(quoted).collect::<Vec<_>>().join(" ");
            let command = format!("{} {HARNESS_FLAGS} {filters}", quoted(binary));
            jobs.extend((count > 0).then(|| [environment.clone(), command]));
        }
        if jobs.is_empty() {
            return Ok(());
        }
        let guest = self.guest()?;
        // Each suite has a machine of its own, since one machine keeps only one core busy.
        let results = in_parallel(&jobs, |commands| {
            let mut own = Tally::default();
            (guest.run(commands, &mut own), own)
        });
        for (_, own) in &results {
            *tally += *own;
        }
        results.into_iter().try_for_each(|(outcome, _)| outcome)
    }

    fn guest(&self) -> Result<Guest> {
        let series = self.name.trim_start_matches("linux-");
        let kernel = fetch::kernel(series)?;
        ensure!(
            kernel.release.starts_with(&format!("{series}.")),
            "the kernel is {}",
            kernel.release
        );
        // The machines would otherwise all begin to download it.
        fetch::qemu(Architecture::AMD64)?;
        let busybox = tools::find("busybox")?;
        Ok(Guest { architecture: Architecture::AMD64, kernel, root: "/".into(), busybox })
    }
}

/// Fails if any one filter matches no test, as happens when a test is renamed.
fn count_requiring_each(binary: &Path, filters: &[&str]) -> Result<usize> {
    let count = |filter: &&str| {
        let count = libtest::list_with_ignored(binary, Some(filter))?.len();
        ensure!(count > 0, "no test's name contains {filter:?}; update STAGES in {}", file!());
        Ok(count)
    };
    filters.iter().map(count).sum()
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
