//! The metrics' names, types and labels.

use podlane_tests::{Context, Result, TestLab};

use crate::facts::Facts;

/// Lists the samples of a page, each as its name, its one label if it has one, and its value.
pub fn samples(page: &str) -> impl Iterator<Item = (&str, Option<(&str, &str)>, &str)> {
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    samples.filter_map(|line| line.rsplit_once(' ')).map(|(series, value)| {
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        (name, labels.trim_end_matches("\"}").split_once("=\""), value)
    })
}

/// Reads podlane's own series and those that replace aws-node's.
pub fn observe(lab: &TestLab) -> Result<Facts> {
    let mut facts = Facts::default();
    for port in [9712, 61678] {
        let (_, page) = lab.agent("node1")?.get(port, "/metrics")?;
        for declaration in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
            let (family, kind) = declaration.split_once(' ').context("a family has no type")?;
            facts.add(family, kind);
        }
        for (name, label, _) in samples(&page) {
            facts.add(name, format!("port {port}"));
            match label {
                None => facts.add(name, "no labels"),
                // The values of these labels depend on the version, or on the calls made so far.
                Some((key @ ("version" | "action" | "fn"), _)) => {
                    facts.add(name, format!("{key}=*"));
                }
                Some((key, value)) => facts.add(name, format!("{key}={value}")),
            }
        }
    }
    Ok(facts)
}
