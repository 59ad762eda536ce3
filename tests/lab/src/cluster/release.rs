//! podlane's Helm release, its agents, and the images that every node has.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Cluster, merge};
use crate::image::Image;
use crate::service::last_lines;
use crate::{BUSYBOX, EC2, IMDS, Run, Spec, tools};

impl Cluster {
    pub(super) fn write_images(&self, spec: &Spec) -> Result<()> {
        fs::create_dir(self.file("images"))?;
        let mut pause = Image::new("localhost/pause:lab", json!({"Entrypoint": ["/pause", "-P"]}));
        pause.program("pause", &tools::find("catatonit")?)?;
        pause.write(&self.file("images/pause.tar"))?;

        let program = tools::find("busybox")?;
        let mut busybox = Image::new(BUSYBOX, json!({"Cmd": ["sh"], "Env": ["PATH=/bin"]}));
        busybox.program("bin/busybox", &program)?;
        busybox.folder(Path::new("tmp"), 0o1777)?;
        for applet in
            Command::new(program).arg("--list").run()?.lines().filter(|&applet| applet != "busybox")
        {
            busybox.link(&format!("bin/{applet}"), "busybox")?;
        }
        busybox.write(&self.file("images/busybox.tar"))?;

        let podlane = spec.bin_dir.as_deref().map(Image::podlane).transpose()?;
        podlane.map_or(Ok(()), |image| image.write(&self.file("images/podlane.tar")))
    }

    /// Gives every node the image `localhost/podlane:TAG`, made of the binaries in `bin_dir`.
    pub fn import_podlane(&self, bin_dir: &Path, tag: &str) -> Result<()> {
        let file = self.file(&format!("images/podlane-{tag}.tar"));
        Image::podlane_tagged(bin_dir, tag)?.write(&file)?;
        self.lab.spec()?.nodes.iter().try_for_each(|node| {
            self.ctr(&node.name, &["images", "import", &file.to_string_lossy()]).map(drop)
        })
    }

    /// Installs or upgrades the chart with the lab's values, and `overrides` on top. It does not wait, and
    /// skips the chart's checks, so that a test can roll out what is bad.
    pub fn install(&self, overrides: &Value) -> Result<()> {
        self.install_chart(&tools::repository().join("deploy/chart"), overrides)
    }

    /// Does the same as [`Self::install`] with the chart in another folder.
    pub fn install_chart(&self, chart: &Path, overrides: &Value) -> Result<()> {
        self.upgrade(chart, overrides, "--no-hooks")
    }

    /// Does the same as [`Self::install`], with the chart's checks.
    pub fn install_checked(&self, overrides: &Value) -> Result<()> {
        self.upgrade(&tools::repository().join("deploy/chart"), overrides, "--timeout=2m")
    }

    fn upgrade(&self, chart: &Path, overrides: &Value, flag: &str) -> Result<()> {
        let spec = self.lab.spec()?;
        let settings: Value =
            serde_saphyr::from_str(&spec.settings).context("the settings are not YAML")?;
        let mut values = json!({"settings": if settings.is_null() { json!({}) } else { settings }, "env": spec.env});
        let endpoints = json!({"env": {
            "AWS_ENDPOINT_URL_EC2": format!("http://{EC2}"),
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": format!("http://{IMDS}"),
        }});
        for layer in [&endpoints, &self.spec.values, overrides] {
            merge(&mut values, layer);
        }
        (self.client("helm")?.args(["upgrade", "--install", "podlane", flag]))
            .arg(chart)
            .args(["--namespace", "kube-system", "--reset-values", "--values", "-"])
            .feed(&values.to_string())
            .map(drop)
    }

    /// The name of the agent's pod on a node.
    pub fn agent_pod(&self, node: &str) -> Result<String> {
        let selectors = format!(
            "--selector app.kubernetes.io/name=podlane --field-selector spec.nodeName={node}"
        );
        let pods = self.list(&format!("pods --namespace kube-system {selectors}"))?;
        let name = pods.first().and_then(|pod| pod["metadata"]["name"].as_str());
        Ok(name.with_context(|| format!("{node} has no podlane pod"))?.into())
    }

    /// Signals the agent's container, which kubelet then restarts. It needs no API server.
    pub fn signal_agent(&self, node: &str, signal: &str) -> Result<()> {
        let agents = self.ctr(
            node,
            &["containers", "list", "--quiet", r#"labels."io.kubernetes.container.name"==agent"#],
        )?;
        let tasks = self.ctr(node, &["tasks", "list", "--quiet"])?;
        let running = agents
            .lines()
            .find(|id| tasks.contains(id))
            .with_context(|| format!("no agent runs on {node}"))?;
        self.ctr(node, &["tasks", "kill", "--signal", signal, running]).map(drop)
    }

    /// What kubelet still has of the agent's logs on a node. It needs no API server.
    pub fn agent_log(&self, node: &str) -> String {
        let script =
            "cut -d ' ' -f 4- $(ls -tr /var/log/pods/kube-system_podlane-*/agent/*.log) </dev/null";
        self.lab.sh(node, script).unwrap_or_default()
    }

    pub fn agent_log_tail(&self, node: &str, lines: usize) -> String {
        last_lines(&self.agent_log(node), lines)
    }
}
