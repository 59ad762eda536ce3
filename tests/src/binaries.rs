//! The check that every way of installing podlane has to pass.

use std::path::Path;

use anyhow::Result;
use podlane_lab::{Echo, INTERNET, Spec, transfer};

use crate::TestLab;

const PORT: u16 = 8080;

/// Checks that the binaries in a folder connect a pod to another node's pod and to the internet.
pub fn check_pod_networking(bin_dir: &Path) -> Result<()> {
    let lab = TestLab::up(Spec::workers(2).instance_type("t3.small").bin_dir(bin_dir))?;
    let (client, server) = (lab.add_pod("node1", "client")?, lab.add_pod("node2", "server")?);
    let _echoes = [Echo::start(&server.netns, PORT)?, Echo::start(&lab.netns("internet")?, PORT)?];
    for (target, seen_as) in [(server.ip, client.ip), (INTERNET, lab.ip("node1")?)] {
        assert_eq!(transfer(&client.netns, (target, PORT), 100_000)?.source.ip(), seen_as);
    }
    Ok(())
}
