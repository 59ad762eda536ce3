//! The numbers that the pinned maps hold, which another release reads after an upgrade or rollback.
//!
//! The maps are read and written as raw bytes, at the offsets in `tests/released/maps.txt`.

use std::net::{IpAddr, Shutdown};

use aya::maps::{Array, HashMap, MapData, PerCpuArray, PerCpuValues, RingBuf};
use podlane_tests::packet::octets;
use podlane_tests::{
    Connection, Context, Echo, INTERNET, Pins, Pod, PodSpec, Protocol, Result, Spec, TestLab, ipv4,
};
use serde_json::json;

use crate::facts::Facts;
use crate::{PINS, metrics};

type FlowTable = HashMap<MapData, [u8; 16], [u8; 32]>;

fn port_at(bytes: &[u8], offset: usize) -> u16 {
    u16::from_ne_bytes([bytes[offset], bytes[offset + 1]])
}

#[test]
fn the_codes_and_flags_in_the_maps_keep_their_numbers() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1))?;
    let (pins, mut facts) = (Pins(lab.path("node1", PINS)?), Facts::default());
    let pod = lab.add_pod("node1", PodSpec::from("web").host_port("udp", 8080, 80))?;
    let _servers = [Echo::start(&lab.netns("internet")?, 81)?, Echo::start(&pod.netns, 80)?];
    add_hooks(&mut facts, &lab, &pins, &pod)?;
    add_flow_flags(&mut facts, &pins, &pod)?;
    add_holders(&mut facts, &lab, &pins, &pod)?;
    add_counter_indexes(&mut facts, &lab, &pins)?;
    // A running agent could sweep the entries that the next step makes up.
    lab.agent("node1")?.stop()?;
    add_flow_codes(&mut facts, &lab, &pins)?;
    facts.check("codes.txt")
}

/// Sends a datagram past each hook, and reads the hook's code from the trace event.
fn add_hooks(facts: &mut Facts, lab: &TestLab, pins: &Pins, pod: &Pod) -> Result<()> {
    let mut filter: Array<MapData, [u32; 2]> = pins.map("trace_filter")?;
    let mut ring: RingBuf<MapData> = pins.map("trace")?;
    filter.set(0, [0, u32::MAX], 0)?;
    let (node, peer) = (lab.netns("node1")?, lab.netns("peer")?);
    for (hook, client, target) in [
        ("from-pod", &pod.netns, (INTERNET, 81)),
        ("to-pod", &node, (pod.ip, 80)),
        ("from-eni", &peer, (pod.ip, 80)),
        ("to-eni", &node, (INTERNET, 81)),
        ("loopback", &node, (ipv4(127, 0, 0, 1), 8080)),
    ] {
        Connection::once(client, Protocol::Udp, target)?;
        let events: Vec<_> =
            std::iter::from_fn(|| ring.next().map(|event| event.to_vec())).collect();
        let event = events.iter().find(|event| port_at(event, 10) == target.1);
        facts.add(&format!("hook {hook}"), event.context("the datagram was not traced")?[32]);
    }
    Ok(filter.set(0, [0, 0], 0)?)
}

/// Adds the `flags` and `sent` bytes of both directions of a SNAT connection, open and closed.
fn add_flow_flags(facts: &mut Facts, pins: &Pins, pod: &Pod) -> Result<()> {
    let flows: FlowTable = pins.map("flows")?;
    let connection = Connection::open(&pod.netns, Protocol::Tcp, (INTERNET, 81))?;
    let mut add = |state: &str| {
        for (key, value) in flows.iter().flatten().filter(|(key, _)| key[12] == 6) {
            for (direction, offset) in [("requests", 10), ("replies", 8)] {
                if port_at(&key, offset) == 81 {
                    let subject = format!("flows value of the {direction} of {state} SNAT flow");
                    // The released programs leave the upper four bits 0, which stands for no class of peer.
                    facts.add(&subject, format!("flags {}", value[17] & 0x0f));
                    facts.add(&subject, format!("class {}", value[17] >> 4));
                    facts.add(&subject, format!("sent {}", value[19]));
                }
            }
        }
    };
    connection.round_trip()?;
    add("an open");
    connection.socket.shutdown(Shutdown::Write)?;
    assert_eq!(std::io::Read::read(&mut &connection.socket, &mut [0])?, 0);
    add("a closed");
    Ok(())
}

fn add_holders(facts: &mut Facts, lab: &TestLab, pins: &Pins, pod: &Pod) -> Result<()> {
    let config = json!({
        "cniVersion": "1.0.0", "name": "podlane", "type": "podlane-cni",
        "runtimeConfig": {"bandwidth": {"egressRate": 1_000_000, "egressBurst": 1_000_000}},
    });
    let env = lab.add_sandbox("node1", "shaped")?.cni_env("ADD");
    lab.plugin("node1", "podlane-cni", &env, config.to_string().as_bytes())?;
    let shaped = lab.held_addresses("node1")?.into_iter().find(|&address| address != pod.ip);

    let locals: HashMap<MapData, [u8; 4], [u8; 24]> = pins.map("locals")?;
    let mut add = |holder: &str, address: IpAddr| {
        let local = locals.get(&octets(address)[..].try_into()?, 0)?;
        facts.add(&format!("locals value of {holder}"), format!("holder {}", local[23]));
        facts.add(&format!("locals value of {holder}"), format!("eni {}", local[22]));
        anyhow::Ok(())
    };
    add("the node", lab.ip("node1")?)?;
    add("the pods' gateway", ipv4(169, 254, 1, 1))?;
    add("a pod", pod.ip)?;
    add("a shaped pod", shaped.context("the shaped pod has no address")?)
}

/// Puts each counter's index in its upper half, and sees under which label the metrics show it.
fn add_counter_indexes(facts: &mut Facts, lab: &TestLab, pins: &Pins) -> Result<()> {
    const SERIES: [(&str, &str); 3] = [
        ("drops", "podlane_drops_total"),
        ("counters", "podlane_packets_total"),
        ("counters", "podlane_flow_table_events_total"),
    ];
    for map in ["drops", "counters"] {
        let mut counters: PerCpuArray<MapData, u64> = pins.map(map)?;
        for index in 0..counters.len() {
            let mut values = counters.get(&index, 0)?.to_vec();
            values[0] += u64::from(index) << 32;
            counters.set(index, PerCpuValues::try_from(values)?, 0)?;
        }
    }
    let (_, page) = lab.agent("node1")?.get(9712, "/metrics")?;
    for (map, series) in SERIES {
        for (_, label, value) in metrics::samples(&page).filter(|sample| sample.0 == series) {
            let (_, name) = label.context("a counter has no label")?;
            facts.add(&format!("{map} index of {name}"), value.parse::<u64>()? >> 32);
        }
    }
    Ok(())
}

/// Stores a flow with each code in all its one-byte fields, and sees what `podlane flows` calls it.
fn add_flow_codes(facts: &mut Facts, lab: &TestLab, pins: &Pins) -> Result<()> {
    let mut flows: FlowTable = pins.map("flows")?;
    let marker = ipv4(198, 51, 100, 1);
    for code in 0..32 {
        let (mut key, mut value) = ([0; 16], [0; 32]);
        key[..4].copy_from_slice(&octets(marker));
        key[8..10].copy_from_slice(&u16::from(code).to_ne_bytes());
        (key[12], key[13]) = (17, code);
        (value[14], value[16], value[18]) = (code, code, code);
        value[20..24].fill(u8::MAX);
        flows.insert(key, value, 0)?;
    }
    let listing = lab.podlane("node1", &["flows", "--address", &marker.to_string()])?;
    for flow in listing.as_array().into_iter().flatten() {
        for field in ["from", "to", "path", "state"] {
            if let Some(name) = flow[field].as_str().filter(|name| *name != "unknown") {
                facts.add(&format!("flows {field} {name}"), &flow["source"]["port"]);
            }
        }
    }
    Ok(())
}
