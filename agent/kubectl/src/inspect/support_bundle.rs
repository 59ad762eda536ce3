//! `kubectl podlane support-bundle`: one archive for the cluster, to attach to a bug report.
//!
//! It holds each agent's own bundle, its logs, and what Kubernetes knows of its health. No whole object of
//! the cluster is read into it, since an environment variable or an annotation can hold a secret.

use std::{cell::RefCell, fs::File, path::PathBuf};

use anyhow::{Context, Result};
use podlane_messages::{archive::Archive, output::Output, question::Question};
use serde_json::json;

use super::session::{Agent, Agents, Privilege, paragraphs};

/// Write every node's state and its agent's logs to one archive, with no credentials in it
#[derive(clap::Args)]
pub struct SupportBundle {
    /// Where to write it; a file that exists is not replaced
    #[arg(default_value = "podlane-support.tar.gz")]
    file: PathBuf,
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    output: Output,
}

impl SupportBundle {
    pub async fn run(&self) -> Result<()> {
        let session = self.agents.connect(Privilege::Operator).await?;
        let (nodes, name) = (session.find().await?, self.file.display());
        let file = File::create_new(&self.file).with_context(|| format!("cannot create {name}"))?;
        let archive = RefCell::new(Archive::new(file));
        // Each part is stored as it comes, so the logs of an agent that hangs or has died are kept.
        let collect = async |agent: &Agent| {
            let add = |file: &str, content: Vec<u8>| {
                archive.borrow_mut().add(&format!("{}/{file}", agent.node), &content)
            };
            add("kubernetes.json", serde_json::to_vec_pretty(&agent.vitals)?)?;
            // This fails unless the agent has been restarted.
            if let Ok(log) = session.log(agent, true).await {
                add("previous-agent.log", log)?;
            }
            add("agent.log", session.log(agent, false).await?)?;
            add("node.tar.gz", session.call_for_bytes(agent, &Question::SupportBundle).await?)
        };
        let answers = session.ask_each(nodes, collect).await;
        let mut archive = archive.into_inner();
        archive.add("missing.json", &serde_json::to_vec_pretty(&answers.missing)?)?;
        archive.finish().with_context(|| format!("cannot write {name}"))?;

        let mut summary = serde_json::to_value(&answers.missing)?;
        summary["file"] = json!(name.to_string());
        summary["nodes"] = json!(answers.by_node.keys().collect::<Vec<_>>());
        let text = [format!("Wrote {name}."), answers.missing.describe()];
        self.output.print(&summary, |_| paragraphs(text))
    }
}
