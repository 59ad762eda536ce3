//! The agent of a node that has no Kubernetes.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::{Family, Run, Service, http_get, wait_for};

/// A node's agent. As a [`Service`], it can be stopped, killed and asked for its log.
pub struct Agent(pub(crate) Service);

impl Deref for Agent {
    type Target = Service;

    fn deref(&self) -> &Service {
        &self.0
    }
}

impl Agent {
    /// Returns the path of its settings file, which is the same inside the node and outside.
    pub fn settings_file(&self) -> PathBuf {
        self.file("yaml")
    }

    /// Replaces its settings file in one step, as kubelet does with a ConfigMap.
    pub fn set_settings(&self, yaml: &str) -> Result<()> {
        fs::write(self.file("new"), yaml)?;
        Ok(fs::rename(self.file("new"), self.settings_file())?)
    }

    /// Replaces what is added to its environment from its next start on.
    pub fn set_env<'a>(&self, env: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<()> {
        Ok(fs::write(
            self.file("env"),
            serde_json::to_vec(&env.into_iter().collect::<BTreeMap<_, _>>())?,
        )?)
    }

    /// Starts it and waits until it is ready for pods.
    pub fn start(&self) -> Result<()> {
        self.spawn()?;
        self.wait_until_ready()
    }

    /// Starts it without waiting.
    pub fn spawn(&self) -> Result<()> {
        self.spawn_from(Path::new("/run/bin"))
    }

    /// Starts the `podlane` of another folder without waiting.
    pub fn spawn_from(&self, folder: &Path) -> Result<()> {
        let env = fs::read(self.file("env")).context("this machine has no agent of its own")?;
        let env: BTreeMap<String, String> = serde_json::from_slice(&env)?;
        let mut launcher = self.launcher(folder.join("podlane"))?;
        launcher.args(["agent", "--config"]).arg(self.settings_file()).envs(env).run().map(drop)
    }

    /// Waits for its readiness probe and its conflist. Fails at once if it exits.
    pub fn wait_until_ready(&self) -> Result<()> {
        let outcome = wait_for("the agent to be ready", Duration::from_mins(3), || {
            if self.exit_status().is_none() {
                let (status, body) = self.get(9712, "/readyz")?;
                ensure!(status == 200, "/readyz answers {status}: {body}");
                ensure!(
                    self.machine.path("/etc/cni/net.d/05-podlane.conflist").exists(),
                    "there is no conflist"
                );
            }
            Ok(self.exit_status())
        });
        let ready = outcome.and_then(|exit| {
            exit.map_or(Ok(()), |status| anyhow::bail!("it exited with {status}"))
        });
        ready.with_context(|| {
            format!("{} is not ready. Its log ends:\n{}", self.stem.display(), self.log_tail(20))
        })
    }

    /// The status and the body of an HTTP GET to a port on the node's loopback address.
    pub fn get(&self, port: u16, path: &str) -> Result<(u16, String)> {
        http_get(&self.machine.netns(), (Family::V4.loopback(), port), path)
    }
}
