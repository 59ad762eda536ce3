//! `cni.chain`, with the CNI project's own plugins.

use std::time::{Duration, Instant};

use podlane_tests::{Connection, Echo, Pod, PodSpec, Protocol, Result, TestLab, transfer};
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
    let lab = TestLab::up(small_nodes(1).settings(SETTINGS))?;
    for plugin in ["tuning", "bandwidth"] {
        lab.install_plugin("node1", plugin)?;
    }
    let plain = lab.add_pod("node1", "plain")?;
    assert_eq!(lab.sh("plain", "cat /proc/sys/net/core/somaxconn")?, "777\n");
    let _echo = Echo::start(&plain.netns, PORT)?;

    for direction in ["ingress", "egress"] {
        let limit =
            json!({format!("{direction}Rate"): RATE, format!("{direction}Burst"): RATE / 10});
        let shaped =
            lab.add_pod("node1", PodSpec::from(direction).capability("bandwidth", limit))?;
        let _echo = Echo::start(&shaped.netns, PORT)?;
        for (client, server) in [(&shaped, &plain), (&plain, &shaped)] {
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
    assert_eq!(*transfer(&client.netns, (server.ip, PORT), BYTES)?.source.ip(), client.ip);
    Ok(start.elapsed())
}
