//! The rules in force for a pod, as both `policies` commands show them.

use std::{collections::BTreeSet, net::IpAddr};

use podlane_policy::{ListedRefusal, ListedRule};
use serde::{Deserialize, Serialize};

use crate::output::{joined, table};

const HEADER: [&str; 6] = ["POD", "DIRECTION", "ACTION", "PEERS", "PORTS", "POLICY"];

#[derive(Serialize, Deserialize)]
pub struct PodRules {
    pub pod: String,
    pub address: IpAddr,
    /// False if what the rules deny is only recorded.
    pub enforced: bool,
    pub rules: Vec<ListedRule>,
    /// The rules that it would have if the audited policies were enforced, in the directions that those have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub audited_rules: Vec<ListedRule>,
    /// The policies of its namespace or of the cluster that are not enforced as they are written.
    #[serde(default)]
    pub refusals: Vec<ListedRefusal>,
}

impl PodRules {
    fn line(&self, rule: &ListedRule) -> [String; 6] {
        let list = |items: &Option<Vec<String>>| match items.as_deref() {
            None => "any".to_owned(),
            Some([]) => "none".to_owned(),
            Some(items) => joined(items),
        };
        let (direction, action) =
            (rule.direction.to_string(), rule.action.to_string().to_lowercase());
        [
            self.pod.clone(),
            direction,
            action,
            list(&rule.peers),
            list(&rule.ports),
            rule.policy.clone(),
        ]
    }

    fn lines(&self) -> Vec<[String; 6]> {
        if self.rules.is_empty() {
            return vec![[&self.pod, "both", "accept", "any", "any", "-"].map(str::to_owned)];
        }
        self.rules.iter().map(|rule| self.line(rule)).collect()
    }
}

pub fn describe(pods: &[&PodRules]) -> String {
    let mut parts = vec![table(HEADER, pods.iter().flat_map(|pod| pod.lines()))];
    if pods.iter().any(|pod| !pod.audited_rules.is_empty()) {
        let lines = pods.iter().flat_map(|pod| pod.audited_rules.iter().map(|rule| pod.line(rule)));
        parts.push(format!("If the audited policies were enforced too:\n{}", table(HEADER, lines)));
    }
    let refusals = pods.iter().flat_map(|pod| &pod.refusals);
    let refusals: BTreeSet<_> = refusals.map(|it| [it.policy.clone(), it.reason.clone()]).collect();
    if !refusals.is_empty() {
        parts.push(table(["NOT ENFORCED AS WRITTEN", "REASON"], refusals));
    }
    parts.join("\n\n")
}
