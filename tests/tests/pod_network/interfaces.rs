//! A pod with two interfaces, as Multus makes, and routes that others have changed.

use podlane_tests::*;
use serde_json::{Value, json};

use crate::{PORT, small_nodes};

fn call(lab: &TestLab, verb: &str, pod: &Pod, ifname: &str, previous: &Value) -> Result<Value> {
    let config = json!({"cniVersion": "1.0.0", "name": "podlane", "type": "podlane-cni", "prevResult": previous});
    let mut env = pod.cni_env(verb);
    env.push(("CNI_IFNAME", ifname.into()));
    lab.plugin("node1", "podlane-cni", &env, config.to_string().as_bytes())
}

#[test]
fn a_second_interface_works_beside_the_first_and_leaves_it_whole() -> Result<()> {
    let lab = TestLab::up(small_nodes(1))?;
    let (pod, peer) = (lab.add_pod("node1", "pod")?, lab.netns("peer")?);
    let _servers = [Echo::start(&pod.netns, PORT)?, Echo::start(&peer, PORT)?];
    let routes = lab.sh("pod", "ip route")?;

    let result = call(&lab, "ADD", &pod, "net1", &Value::Null)?;
    assert_eq!(result["routes"], json!([]));
    let second = lab
        .held_addresses("node1")?
        .into_iter()
        .find(|&address| address != pod.ip)
        .context("no second address")?;
    for address in [pod.ip, second] {
        Connection::once(&peer, Protocol::Tcp, (address, PORT))?;
    }
    assert!(lab.sh("pod", &format!("ip route get {PEER}"))?.contains("eth0"));
    lab.sh("pod", &format!("ping -c1 -W10 -I net1 {PEER}"))?;
    call(&lab, "CHECK", &pod, "net1", &result)?;
    lab.cni("CHECK", &pod)?;

    call(&lab, "DEL", &pod, "net1", &result)?;
    assert_eq!(lab.sh("pod", "ip route")?, routes);
    Connection::once(&pod.netns, Protocol::Tcp, (PEER, PORT)).map(drop)
}

#[test]
fn check_accepts_what_chained_plugins_do_to_routes_but_not_a_lost_route() -> Result<()> {
    let lab = TestLab::up(small_nodes(1))?;
    let pod = lab.add_pod("node1", "pod")?;
    let check = |previous: &Value| call(&lab, "CHECK", &pod, "eth0", previous);
    lab.sh("pod", "ip route replace default via 169.254.1.1 dev eth0 mtu 1400")?;
    check(&pod.result)?;

    lab.install_plugin("node1", "sbr")?;
    let sbr =
        json!({"cniVersion": "1.0.0", "name": "podlane", "type": "sbr", "prevResult": pod.result});
    let moved = lab.plugin("node1", "sbr", &pod.cni_env("ADD"), sbr.to_string().as_bytes());
    assert_eq!(lab.sh("pod", "ip route")?, "", "{moved:?}");
    check(&moved?)?;

    lab.sh("pod", "ip route flush table 100")?;
    assert!(check(&pod.result).unwrap_err().to_string().contains("default route"));
    let mut without_routes = pod.result.clone();
    without_routes["routes"] = json!([]);
    check(&without_routes).map(drop)
}
