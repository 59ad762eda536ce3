//! `kubectl podlane doctor`: every node's findings, with equal ones grouped.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::{Result, ensure};
use podlane_messages::{
    checks::{Check, CheckReport, Grade},
    output::{Output, table},
    question::Question,
};
use serde::Serialize;

use super::session::{Agents, Answers, Missing, Privilege, paragraphs, some_of};

/// Run every node's checks, and group equal findings; fails if a check does
#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Finding {
    #[serde(flatten)]
    check: Check,
    nodes: Vec<String>,
}

#[derive(Serialize)]
struct Diagnosis {
    /// The checks that did not pass, the gravest and most widespread first.
    findings: Vec<Finding>,
    /// The nodes that passed every check.
    healthy: Vec<String>,
    #[serde(flatten)]
    missing: Missing,
}

impl Doctor {
    pub async fn run(&self) -> Result<()> {
        let session = self.agents.connect(Privilege::Operator).await?;
        let diagnosis = Diagnosis::of(session.ask(session.find().await?, &Question::Doctor).await?);
        self.output.print(&diagnosis, Diagnosis::describe)?;
        let has_failed = |finding: &Finding| finding.check.status == Grade::Fail;
        ensure!(!diagnosis.findings.iter().any(has_failed), "some checks failed");
        diagnosis.missing.ensure_all_answered()
    }
}

impl Diagnosis {
    fn of(Answers { by_node, missing }: Answers<CheckReport>) -> Self {
        let (mut grouped, mut healthy) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (node, CheckReport { mut checks }) in by_node {
            checks.retain(|check| check.status != Grade::Ok);
            healthy.extend(checks.is_empty().then(|| node.clone()));
            for check in checks {
                grouped.entry(check).or_default().push(node.clone());
            }
        }
        let mut findings: Vec<_> =
            grouped.into_iter().map(|(check, nodes)| Finding { check, nodes }).collect();
        findings.sort_by_key(|finding| Reverse((finding.check.status, finding.nodes.len())));
        Self { findings, healthy, missing }
    }

    fn describe(&self) -> String {
        let row = |Finding { check, nodes }: &Finding| {
            let grade = format!("{:?}", check.status).to_lowercase();
            [grade, check.name.clone(), some_of(nodes), check.message.clone()]
        };
        let findings = (!self.findings.is_empty())
            .then(|| table(["GRADE", "CHECK", "NODES", "FINDING"], self.findings.iter().map(row)));
        let healthy = (!self.healthy.is_empty())
            .then(|| format!("Every check passed on {}.", some_of(&self.healthy)));
        paragraphs(findings.into_iter().chain(healthy).chain([self.missing.describe()]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_findings_are_grouped_and_a_failure_comes_first() {
        let node = |name: &str, grades: [Grade; 2]| {
            let check = |(name, status): (&str, _)| Check {
                name: name.into(),
                status,
                message: String::new(),
            };
            let checks = ["agent", "mtu"].into_iter().zip(grades).map(check).collect();
            (name.to_owned(), CheckReport { checks })
        };
        let by_node = [
            node("a", [Grade::Warn, Grade::Ok]),
            node("b", [Grade::Warn, Grade::Fail]),
            node("c", [Grade::Ok, Grade::Ok]),
        ];
        let found = Diagnosis::of(Answers { by_node: by_node.into(), missing: Missing::default() });
        let listed = found.findings.iter().map(|it| (it.check.name.as_str(), it.nodes.join(" ")));
        assert_eq!(listed.collect::<Vec<_>>(), [("mtu", "b".into()), ("agent", "a b".to_owned())]);
        assert_eq!(found.healthy, ["c"]);
    }
}
