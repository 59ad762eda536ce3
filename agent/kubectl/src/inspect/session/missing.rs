//! The nodes that gave no answer, and how a command's text names them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use podlane_messages::output::plain;
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Missing {
    /// The cause, by node.
    pub unanswered: BTreeMap<String, String>,
    /// Having no agent is no fault: Fargate and Windows nodes never do.
    pub without_agent: Vec<String>,
}

impl Missing {
    /// The lines that end a command's text.
    pub fn describe(&self) -> String {
        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for (node, cause) in &self.unanswered {
            by_cause.entry(cause).or_default().push(node.clone());
        }
        let unanswered = by_cause
            .iter()
            .map(|(cause, nodes)| plain(&format!("No answer from {}: {cause}", some_of(nodes))));
        let without_agent = (!self.without_agent.is_empty())
            .then(|| format!("No agent runs on {}.", some_of(&self.without_agent)));
        unanswered.chain(without_agent).collect::<Vec<_>>().join("\n")
    }

    pub fn ensure_all_answered(&self) -> Result<()> {
        let nodes: Vec<_> = self.unanswered.keys().cloned().collect();
        ensure!(nodes.is_empty(), "{} did not answer", some_of(&nodes));
        Ok(())
    }
}

/// Names the first few nodes, and counts the rest. The JSON always has all of them.
pub fn some_of(nodes: &[String]) -> String {
    match nodes.split_at_checked(3) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(", "), rest.len()),
        _ => nodes.join(", "),
    }
}

/// Joins the parts that are not empty, with a blank line between them.
pub fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_with_one_cause_share_a_line_and_the_cause_stays_text() {
        let slow = (1..=5).map(|number| (format!("node{number}"), "slow".to_owned()));
        let unanswered = slow.chain([("node6".into(), "a\u{1b}[2J\nb".into())]).collect();
        assert_eq!(
            Missing { unanswered, without_agent: vec!["fargate".into()] }.describe(),
            "No answer from node6: a [2J b\n\
             No answer from node1, node2, node3 and 2 more: slow\n\
             No agent runs on fargate."
        );
    }
}
