//! What agents say of their troubles, in `doctor`, in `status` and in Events.

use podlane_tests::{Result, Run, ensure, eventually};
use serde_json::Value;

use super::rig::Rig;
use crate::kinds::Kind;

pub fn names(message: &str, kind: Kind) -> bool {
    message.split(|letter: char| !letter.is_alphanumeric()).any(|word| word == kind.name)
}

impl Rig {
    /// All that `doctor` finds wrong. It is an error unless `status` then has this problem.
    pub fn diagnosis(&self, node: &str, problem: &str) -> Result<String> {
        // It exits with an error if a check fails.
        let doctor =
            self.lab.command(node, "podlane")?.args(["doctor", "-o", "json"]).output_for(&[])?;
        let doctor: Value = serde_json::from_slice(&doctor.stdout)?;
        let checks = doctor["checks"].as_array().into_iter().flatten();
        let findings: Vec<_> = checks
            .filter(|check| check["status"] != "ok")
            .filter_map(|check| check["message"].as_str())
            .collect();
        ensure!(!self.problem(node, problem)?.is_empty(), "{node} has no {problem}: {findings:?}");
        Ok(findings.join(". "))
    }

    /// What `status` says of one problem. It is empty if the node does not have the problem.
    pub fn problem(&self, node: &str, problem: &str) -> Result<String> {
        let status = self.lab.podlane(node, &["status"])?;
        let warnings = status["warnings"].as_array().into_iter().flatten();
        let matching = warnings.filter(|warning| warning["reason"] == problem);
        Ok(matching.filter_map(|warning| warning["message"].as_str()).collect())
    }

    pub fn await_health(&self, node: &str) -> Result<()> {
        eventually("the problems to clear", || {
            for problem in ["WatchBehind", "ObjectUnreadable"] {
                let message = self.problem(node, problem)?;
                ensure!(message.is_empty(), "{node} still has {problem}: {message}");
            }
            Ok(())
        })
    }

    /// The Events with the reason `PolicyRefused`, each as `KIND NAMESPACE/NAME: MESSAGE`.
    pub fn refusals(&self) -> Result<Vec<String>> {
        let events = self.api.list("/api/v1/events?fieldSelector=reason%3DPolicyRefused")?;
        let line = |event: &Value| {
            let [kind, namespace, name] = ["kind", "namespace", "name"]
                .map(|key| event["involvedObject"][key].as_str().unwrap_or_default());
            format!("{kind} {namespace}/{name}: {}", event["message"].as_str().unwrap_or_default())
        };
        Ok(events.iter().map(line).collect())
    }

    pub fn await_refusal(&self, words: &[&str]) -> Result<()> {
        eventually("an Event", || {
            let events = self.refusals()?;
            let has_all = |event: &String| words.iter().all(|word| event.contains(word));
            ensure!(events.iter().any(has_all), "none has {words:?}: {events:#?}");
            Ok(())
        })
    }
}
