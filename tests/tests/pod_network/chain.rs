//! `cni.chain`, with the CNI project's own plugins, and the settings that stand in for them.

use std::time::{Duration, Instant};

use podlane_tests::{
    Connection, Echo, Pod, PodSpec, Protocol, Result, TestLab, ensure, eventually, transfer,
};
use serde_json::json;

use crate::{PORT, small_nodes};

const SETTINGS: &str = r#"
cni:
  chain:
    - {type: tuning, sysctl: {net.core.somaxconn: "777"}}
    - {type: bandwidth, capabilities: {bandwidth: true}}
"#;
const BYTES: usize = 1_000_000;
/// At this many bits a second, `BYTES` take a second.
const RATE: u64 = 8_000_000;

#[test]
fn chained_plugins_tune_a_pod_and_shape_it_in_each_direction() -> Result<()> {
    let lab = TestLab::up(small_nodes(1).settings(SETTINGS).no_agent())?;
    let agent = lab.agent("node1")?;
    agent.spawn()?;
    for plugin in ["tuning", "bandwidth"] {
        eventually("the missing plugin to be named", || {
            let (status, reason) = agent.get(9712, "/readyz")?;
            ensure!(status == 503 && reason.contains(&format!("no /opt/cni/bin/{plugin}")), reason);
            Ok(())
        })?;
        assert!(!lab.path("node1", "/etc/cni/net.d/05-podlane.conflist")?.exists());
        lab.install_plugin("node1", plugin)?;
    }
    agent.wait_until_ready()?;
    let plain = lab.add_pod("node1", "plain")?;
    assert_eq!(lab.sh("plain", "cat /proc/sys/net/core/somaxconn")?, "777\n");
    each_direction_is_shaped(&lab, &plain)
}

#[test]
fn bandwidth_limits_and_turning_ipv6_off_need_no_plugin() -> Result<()> {
    let lab = TestLab::up(
        small_nodes(1).env("ENABLE_BANDWIDTH_PLUGIN", "true").env("DISABLE_POD_V6", "true"),
    )?;
    let plain = lab.add_pod("node1", "plain")?;
    assert_eq!(
        lab.sh("plain", "ip -6 address; cat /proc/sys/net/ipv6/conf/lo/disable_ipv6")?,
        "1\n"
    );
    assert_eq!(lab.sh("node1", "cat /proc/sys/net/ipv6/conf/all/disable_ipv6")?, "0\n");
    each_direction_is_shaped(&lab, &plain)
}

fn each_direction_is_shaped(lab: &TestLab, plain: &Pod) -> Result<()> {
    let _echo = Echo::start(&plain.netns, PORT)?;

    for direction in ["ingress", "egress"] {
        let limit =
            json!({format!("{direction}Rate"): RATE, format!("{direction}Burst"): RATE / 10});
        let shaped =
            lab.add_pod("node1", PodSpec::from(direction).capability("bandwidth", limit))?;
        let _echo = Echo::start(&shaped.netns, PORT)?;
        for (client, server) in [(&shaped, plain), (plain, &shaped)] {
            // A busy machine can only make it longer.
            let took = echo_time(client, server)?;
            assert!(
                took > Duration::from_millis(800),
                "{} to {} took {took:?}",
                client.name,
                server.name
            );
        }
        Connection::once(&lab.netns("peer")?, Protocol::Udp, (shaped.ip, PORT))?;
        lab.del_pod(direction)?;
    }
    assert_eq!(lab.sh("node1", "ip -o link show type ifb")?, "");
    Ok(())
}

fn echo_time(client: &Pod, server: &Pod) -> Result<Duration> {
    let start = Instant::now();
    assert_eq!(transfer(&client.netns, (server.ip, PORT), BYTES)?.source.ip(), client.ip);
    Ok(start.elapsed())
}
