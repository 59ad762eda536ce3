//! What a node answers when `kubectl podlane explain` asks it about a connection.

use std::net::SocketAddr;

use podlane_tests::{Context, Pins, Protocol, Result, Run, TestLab, ensure};
use serde_json::{Value, json};

use crate::pair::{Expectation, Pair};
use crate::site::Site;

/// How each connection would end, in the words of [`Site::outcome`].
fn predictions(lab: &TestLab, site: &Site, paths: &[(&str, Protocol)]) -> Result<Vec<String>> {
    let packets = paths.iter().map(|(path, protocol)| {
        let (client, server) = site.ends(path);
        json!({"source": site.ip(client), "destination": server, "protocol": format!("{protocol:?}").to_lowercase()})
    });
    let said = lab
        .command(site.node, "podlane")?
        .arg("answer")
        .feed(&json!({"command": "predict", "trials": packets.collect::<Value>()}).to_string())?;
    let describe = |passages: &Value| {
        let [passage] = passages.as_array().context("there is no list")?.as_slice() else {
            return Ok(format!("several ways: {passages}"));
        };
        let end = &passage["end"];
        let Some(packet) = end.get("delivered").or(end.get("leaves")).map(|end| &end["packet"])
        else {
            return Ok(if end == "refused" { "unreachable" } else { "dropped" }.to_owned());
        };
        let server: SocketAddr = serde_json::from_value(packet["destination"].clone())?;
        let is_over_link = passage["steps"].to_string().contains("routes lead it out of");
        let server = if is_over_link { "guest".to_owned() } else { site.name_of(server.ip()) };
        anyhow::Ok(format!(
            "{server} saw {}",
            site.name_of(serde_json::from_value(packet["source"].clone())?)
        ))
    };
    serde_json::from_str::<Value>(&said)?["passages"]
        .as_array()
        .into_iter()
        .flatten()
        .map(describe)
        .collect()
}

/// Fails unless the node predicts these outcomes, which real traffic has had.
pub fn check(pair: &Pair, expectations: &[&Expectation]) -> Result<()> {
    let cases =
        || expectations.iter().flat_map(|case| Protocol::BOTH.map(|protocol| (case, protocol)));
    let paths: Vec<_> = cases().map(|(case, protocol)| (case.0, protocol)).collect();
    let predicted = predictions(&pair.lab, &pair.ours, &paths)?;
    let expected: Vec<_> = cases().map(|(case, _)| case.1).collect();
    ensure!(
        predicted == expected,
        "for {paths:?}, explain says {predicted:?}, and not {expected:?}"
    );
    Ok(())
}

#[test]
fn a_prediction_leaves_no_flow_and_no_drop_on_the_node() -> Result<()> {
    let pair = Pair::up("{}")?;
    let pins = Pins::of(&pair.lab, pair.ours.node)?;
    let pool = pair.lab.node(pair.ours.node)?.addresses();
    let held = pair.lab.held_addresses(pair.ours.node)?;
    let unused =
        pool.iter().find(|address| !held.contains(address)).context("the pool is empty")?;
    let to_nobody = format!("client > {unused}:9");
    let paths =
        ["client > internet:9", "peer > server:9", &to_nobody].map(|path| (path, Protocol::Udp));
    assert_eq!(
        predictions(&pair.lab, &pair.ours, &paths)?,
        ["internet saw node", "server saw peer", "unreachable"]
    );
    assert!(pins.flows()?.iter().all(|(key, _)| key.tuple.dst_port != 9));
    assert_eq!(pins.drops(podlane_abi::DropReason::NO_POD)?, 0);
    Ok(())
}
