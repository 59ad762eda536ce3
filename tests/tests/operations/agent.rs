//! The agent as a process.

use std::{fs, os::unix::fs::MetadataExt};

use podlane_tests::{Result, Spec, TestLab, eventually};
use serde_json::Value;

use crate::{find, podlane};

#[test]
fn there_is_one_agent_and_a_restart_leaves_the_runtimes_files_alone() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).env("PODLANE_LOG_FORMAT", "json"))?;
    let agent = lab.agent("node1")?;
    let (passed, said) = podlane(&lab, "agent")?;
    assert!(!passed && said.contains("already running"), "{said}");

    agent.set_settings("datapath: {maxFlows: 1000}")?;
    let status = || lab.podlane("node1", &["status"]);
    eventually("the notice", || find(&status()?["warnings"], "reason", "RestartNeeded").map(drop))?;
    assert_eq!(status()?["datapath"]["max_flows"], 250_000);

    let inode = |file| anyhow::Ok(fs::metadata(lab.path("node1", file)?)?.ino());
    let files = || {
        ["/etc/cni/net.d/05-podlane.conflist", "/opt/cni/bin/podlane-cni"].map(|f| inode(f).ok())
    };
    let before = files();
    agent.stop()?;
    agent.start()?;
    assert_eq!(files(), before);
    assert_eq!(status()?["datapath"]["max_flows"], 1000);

    let lines: Result<Vec<Value>, _> = agent.log().lines().map(serde_json::from_str).collect();
    find(&lines?.into(), "message", "pods can start").map(drop)
}
