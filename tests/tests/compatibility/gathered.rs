//! The release's maps of scalars and of counters, whose values this build takes over.

use aya::maps::{Array, MapData, PerCpuArray, PerCpuValues};
use podlane_abi::maps::scalar;
use podlane_tests::{Context, Pins, Result, Spec, TestLab};

use crate::facts::Facts;
use crate::{PINS, metrics};

const SERIES: [(&str, &str); 2] =
    [("packets", "podlane_packets_total"), ("table_events", "podlane_flow_table_events_total")];
/// Far more than the node counts by itself meanwhile.
const UNIT: u64 = 1 << 32;

/// Pins the maps as the release makes them after a rollback. Each counter has its place plus one, in units.
fn pin_released_maps(lab: &TestLab, pins: &Pins, released: &Facts) -> Result<()> {
    for (name, entries) in
        [("packets", 64), ("table_events", 64), ("unrecorded", 1), ("service_lease", 2)]
    {
        let facts = &released.0[name];
        let kind = facts.iter().find(|fact| fact.ends_with("array")).context("it has no type")?;
        let size = facts
            .iter()
            .find_map(|fact| fact.strip_prefix("value size "))
            .context("it has no size")?;
        let shape = format!("type {kind} key 4 value {size} entries {entries} name {name}");
        lab.sh("node1", &format!("bpftool map create {PINS}/{name} {shape}"))?;
    }
    for (name, _) in SERIES {
        let mut counters: PerCpuArray<MapData, u64> = pins.map(name)?;
        for place in 0..counters.len() {
            let mut values = counters.get(&place, 0)?.to_vec();
            values[0] = u64::from(place + 1) * UNIT;
            counters.set(place, PerCpuValues::try_from(values)?, 0)?;
        }
    }
    pins.map::<Array<MapData, u32>>("unrecorded")?.set(0, 7, 0)?;
    let mut lease: Array<MapData, u32> = pins.map("service_lease")?;
    Ok([(0, 8), (1, 9)].into_iter().try_for_each(|(place, second)| lease.set(place, second, 0))?)
}

#[test]
fn the_counters_and_scalars_of_the_release_are_taken_over_at_each_upgrade() -> Result<()> {
    let (lab, released) = (TestLab::up(Spec::workers(1))?, Facts::released("gathered.txt")?);
    let (agent, pins) = (lab.agent("node1")?, Pins(lab.path("node1", PINS)?));
    for upgrades in 1..=2 {
        agent.stop()?;
        pin_released_maps(&lab, &pins, &released)?;
        // The second time, the release has not come as far as to write the trunk's index.
        let (theirs, ours) = if upgrades == 1 { (10, 0) } else { (0, 10) };
        pins.map::<Array<MapData, u64>>("branch_macs")?.set(0, theirs, 0)?;
        pins.map::<Array<MapData, u32>>("scalars")?.set(scalar::TRUNK, ours, 0)?;
        // The agent then stops right after it has loaded its programs, and sets no scalar of its own.
        lab.sh("node1", "mv /opt/cni/bin /opt/cni/away; touch /opt/cni/bin")?;
        agent.spawn()?;
        podlane_tests::eventually("the agent to stop", || agent.exit_status().context("it runs"))?;
        let scalars: Array<MapData, u32> = pins.map("scalars")?;
        let places = [
            scalar::UNRECORDED_UNTIL,
            scalar::FRONTENDS_LEASE,
            scalar::PROXIED_LEASE,
            scalar::TRUNK,
        ];
        assert_eq!(places.map(|place| scalars.get(&place, 0).ok()), [7, 8, 9, 10].map(Some));

        lab.sh("node1", "rm /opt/cni/bin; mv /opt/cni/away /opt/cni/bin")?;
        agent.start()?;
        let (_, page) = agent.get(9712, "/metrics")?;
        let mut counted = Facts::default();
        for (map, series) in SERIES {
            for (_, label, value) in metrics::samples(&page).filter(|sample| sample.0 == series) {
                let (_, name) = label.context("a counter has no label")?;
                let units = value.parse::<u64>()? / UNIT;
                assert_eq!(units % upgrades, 0, "{series} of {name}");
                counted.add(&format!("{map} index of {name}"), (units / upgrades).wrapping_sub(1));
            }
        }
        let mut places = Facts::released("gathered.txt")?;
        places.0.retain(|subject, _| subject.contains(" index of "));
        assert_eq!(counted.missing_from(&places), [""; 0]);
    }
    Ok(())
}
