//! One request to the API server with a service account's token, and how it should end.

use std::path::Path;

use podlane_tests::{API_SERVER, Result, Run, TestLab, ensure};
use serde_json::Value;

pub struct Tokens {
    /// That of the agent's pod on node1.
    pub agent: String,
    /// One of the agent's account that is bound to no pod.
    pub agent_without_node: String,
    pub watchdog: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Caller {
    Agent,
    AgentWithoutNode,
    Watchdog,
}

#[derive(Clone, Copy, Debug)]
pub enum Verdict {
    Allowed,
    /// A policy refuses it, with a message that has these words.
    RefusedBy(&'static str),
    /// RBAC does not grant it.
    NotGranted,
}

#[derive(Debug)]
pub struct Case {
    pub caller: Caller,
    pub method: &'static str,
    /// What follows `/api/v1/`, or a whole path.
    pub path: String,
    /// For PATCH, a list is a JSON patch and an object is a strategic merge patch.
    pub body: Value,
    pub verdict: Verdict,
}

impl Case {
    /// Sends the request as a dry run, which passes through admission and changes nothing. kubectl
    /// would read the object first, which these accounts may not always do.
    pub fn check(&self, lab: &TestLab, tokens: &Tokens) -> Result<()> {
        let token = match self.caller {
            Caller::Agent => &tokens.agent,
            Caller::AgentWithoutNode => &tokens.agent_without_node,
            Caller::Watchdog => &tokens.watchdog,
        };
        let content = match self.method {
            "PATCH" if self.body.is_array() => "json-patch+json",
            "PATCH" => "strategic-merge-patch+json",
            _ => "json",
        };
        let answer =
            (lab.command("node1", "curl")?.args(["--silent", "--show-error", "--http1.1"]))
                .args(["--request", self.method, "--oauth2-bearer", token.trim()])
                .args(["--header", &format!("Content-Type: application/{content}")])
                .args(["--data", "@-", "--cacert"])
                .arg(lab.folder().join("cluster/apiserver.crt"))
                .arg(format!(
                    "https://{API_SERVER}{}?dryRun=All",
                    Path::new("/api/v1").join(&self.path).display()
                ))
                .feed(&self.body.to_string())?;
        let answer: Value = serde_json::from_str(&answer)?;
        let message = answer["message"].as_str().unwrap_or_default();
        let is_as_expected = match self.verdict {
            Verdict::Allowed => answer["status"] != "Failure",
            Verdict::RefusedBy(words) => {
                message.contains("ValidatingAdmissionPolicy") && message.contains(words)
            }
            Verdict::NotGranted => answer["code"] == 403 && message.contains(" cannot "),
        };
        let Self { caller, method, path, body, verdict } = self;
        ensure!(is_as_expected, "{caller:?} {method} {path} {body} is not {verdict:?}: {message}");
        Ok(())
    }
}
