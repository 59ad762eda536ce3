//! `kubectl podlane support-bundle`: one archive for the cluster, to attach to a bug report.
//!
//! It holds each agent's own bundle and its logs. No object of the cluster is read into it, since an
//! environment variable or an annotation can hold a secret.

use std::{
    cell::RefCell,
    fs::File,
    io::Write,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use super::agents::{Agent, Agents, paragraphs};
use crate::output::Output;

const LOG_LINES: &str = "--tail=20000";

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

/// A compressed tar archive whose files are all in the folder `podlane-support`.
pub struct Archive<W: Write>(tar::Builder<GzEncoder<W>>);

impl<W: Write> Archive<W> {
    pub fn new(writer: W) -> Self {
        Self(tar::Builder::new(GzEncoder::new(writer, Compression::default())))
    }

    pub fn add(&mut self, name: &str, content: &[u8]) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
        Ok(self.0.append_data(&mut header, Path::new("podlane-support").join(name), content)?)
    }

    pub fn finish(self) -> Result<W> {
        Ok(self.0.into_inner()?.finish()?)
    }
}

impl SupportBundle {
    pub async fn run(&self) -> Result<()> {
        let (nodes, name) = (self.agents.find().await?, self.file.display());
        let file = File::create_new(&self.file).with_context(|| format!("cannot create {name}"))?;
        let archive = RefCell::new(Archive::new(file));
        // Each part is stored as it comes, so the logs of an agent that hangs or has died are kept.
        let collect = async |agent: &Agent| {
            let add = |file: &str, content: Vec<u8>| {
                archive.borrow_mut().add(&format!("{}/{file}", agent.node), &content)
            };
            add("agent.log", self.agents.logs(agent, &[LOG_LINES]).await?)?;
            // This fails unless the agent has been restarted.
            if let Ok(log) = self.agents.logs(agent, &[LOG_LINES, "--previous"]).await {
                add("previous-agent.log", log)?;
            }
            add("node.tar.gz", self.agents.exec(agent, &["support-bundle", "-"]).await?)
        };
        let answers = self.agents.ask(nodes, collect).await;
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
