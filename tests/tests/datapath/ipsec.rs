//! Real ESP between the node and a host outside the VPC.

use podlane_tests::{Echo, PEER, Result, Spec, ensure, transfer, wait_for};

use crate::{PORT, is_seen_as, patient_lab};

#[test]
#[ignore = "it needs ESP, and so runs in the stage linux-6.1"]
fn an_ipsec_tunnel_for_the_nodes_address_carries_its_pods() -> Result<()> {
    let lab = patient_lab(Spec::workers(1))?;
    let (pod, node) = (lab.add_pod("node1", "client")?, lab.ip("node1")?);
    let _server = Echo::start(&lab.netns("peer")?, PORT)?;
    let key = format!("0x{}", "5a".repeat(20));
    for (host, own, other) in [("node1", node, PEER), ("peer", PEER, node)] {
        let one_way = |from, to, direction| {
            let tunnel = format!("src {from} dst {to} proto esp mode tunnel");
            format!(
                "ip xfrm state add src {from} dst {to} proto esp spi 7 mode tunnel aead 'rfc4106(gcm(aes))' {key} 128
                ip xfrm policy add src {from} dst {to} dir {direction} tmpl {tunnel}"
            )
        };
        // With its policy for incoming packets, `peer` takes nothing from the node in plain text.
        lab.sh(host, &[one_way(own, other, "out"), one_way(other, own, "in")].join("\n"))?;
    }
    let forwarded =
        format!("src {PEER} dst {node} dir fwd tmpl src {PEER} dst {node} proto esp mode tunnel");
    lab.sh("node1", &format!("ip xfrm policy add {forwarded}"))?;
    wait_for("the agent to notice the policies", std::time::Duration::from_mins(1), || {
        ensure!(lab.agent("node1")?.get(9712, "/metrics")?.1.contains("podlane_fast_path 0"));
        Ok(())
    })?;
    is_seen_as(&pod.netns, (PEER, PORT), node)?;
    transfer(&pod.netns, (PEER, PORT), 100_000).map(drop)
}
