//! Time in the programs, by the kernel's test-run, and the memory of their maps.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use aya::maps::{MapData, MapInfo};
use aya::programs::{ProgramInfo, SchedClassifier, TestRun, TestRunOptions};
use podlane_abi::TableEvent;
use podlane_lab::{Lab, PEER, Pod};
use podlane_tests::Pins;
use podlane_tests::packet::udp;

use super::arena::Arena;
use super::probe;
use super::report::Report;

/// Nearly the default size of the table.
const FLOWS: u32 = 249_000;

fn programs_of(pins: &Pins) -> Result<PathBuf> {
    Ok(fs::read_dir(pins.0.join("programs"))?.next().context("no program is pinned")??.path())
}

/// Sends the datagrams of numbered flows from one pod to another.
struct Sender {
    program: SchedClassifier,
    context: [u8; 192],
    frame: Vec<u8>,
}

impl Sender {
    fn new(lab: &Lab, from: &Pod, to: IpAddr) -> Result<Self> {
        let programs = programs_of(&Pins::of(lab, &from.node)?)?;
        let veth = from.host_link().context("no veth")?;
        let ifindex = lab.sh(&from.node, &format!("cat /sys/class/net/{veth}/ifindex"))?;
        // This is `ifindex` in `struct __sk_buff`.
        let mut context = [0; 192];
        context[40..44].copy_from_slice(&ifindex.trim().parse::<u32>()?.to_ne_bytes());
        let program = SchedClassifier::from_pin(programs.join("podlane_from_pod"))?;
        Ok(Self { program, context, frame: udp((from.ip, 0), (to, 0)).ttl(255).frame() })
    }

    /// Nanoseconds for each of `repeat` packets. The TTL allows 254.
    fn send(&mut self, flow: u32, repeat: u32) -> Result<f64> {
        let (is_redirected, nanoseconds) = self.run(flow + 0x1000_0000, repeat)?;
        ensure!(is_redirected, "flow {flow} left the fast path");
        Ok(nanoseconds)
    }

    /// `ports` has the source port in its upper half.
    fn run(&mut self, ports: u32, repeat: u32) -> Result<(bool, f64)> {
        const PORTS: std::ops::Range<usize> = 34..38;
        const REDIRECTED: u32 = 7;
        self.frame[PORTS].copy_from_slice(&ports.to_be_bytes());
        let options = TestRunOptions {
            data_in: Some(&self.frame),
            ctx_in: Some(&self.context),
            repeat,
            ..TestRunOptions::new()
        };
        let result = self.program.test_run(options)?;
        Ok((result.return_value == REDIRECTED, result.duration.as_secs_f64() * 1e9))
    }

    fn sample(&mut self, flows: impl Iterator<Item = u32>, repeat: u32) -> Result<Vec<f64>> {
        flows.take(1001).map(|flow| self.send(flow, repeat)).collect()
    }
}

pub fn measure(arena: &Arena, report: &mut Report) -> Result<()> {
    // No other row has left flows on this node but closed ones, and the agent sweeps those.
    let (lab, node) = (&arena.lab, "podlane2");
    let (client, server) =
        (lab.add_pod(node, "sender")?, arena.podlane.far.as_ref().context("no far pod")?);
    let pins = Pins::of(lab, node)?;
    let mut sender = Sender::new(lab, &client, server.ip)?;
    let idle = memory(&Pins::of(lab, super::arena::LARGE_NODE)?)?;
    let scattered = || (0..).map(|step| step * 7919 % FLOWS);
    let (few, many, cold, full) = lab.netns(node)?.enter(|| {
        probe::pin(probe::cpu()?)?;
        let few = sender.sample((0..10).cycle(), 250)?;
        let before = pins.counter(TableEvent::OVERFLOWED.counter())?;
        let room = FLOWS - u32::try_from(pins.flows()?.len() / 2)?;
        (0..room).try_for_each(|flow| sender.send(flow, 1).map(drop))?;
        ensure!(pins.counter(TableEvent::OVERFLOWED.counter())? == before, "the table overflowed");
        let cold = sender.sample(scattered().filter(|&flow| flow < room), 1)?;
        Ok((
            few,
            sender.sample(scattered().filter(|&flow| flow < room), 250)?,
            cold,
            memory(&pins)?,
        ))
    })?;
    let few =
        report.add_own("Program time for a packet of an established flow", "ns", few, Some(150.0));
    report.add_own("The same with 250,000 flows", "ns", many, Some(2.0 * few));
    report.add_own("The same for a lone packet of a flow that is in no cache", "ns", cold, None);
    report.add_own("Map memory, idle", "MiB", vec![idle], None);
    report.add_own("Map memory with 250,000 flows", "MiB", vec![full], Some(64.0));
    let refusals = refusals(lab, &arena.podlane.client)?;
    report.add_own(
        "Refusing a flow when its destination's ports are used up",
        "µs",
        refusals,
        Some(20.0),
    );
    Ok(())
}

/// Opens a flow from each of a pod's 65,536 ports, and times those that find no SNAT port.
fn refusals(lab: &Lab, client: &Pod) -> Result<Vec<f64>> {
    let mut sender = Sender::new(lab, client, PEER)?;
    lab.netns(&client.node)?.enter(|| {
        probe::pin(probe::cpu()?)?;
        let outcomes = (0..1 << 16).map(|port| sender.run(port << 16 | 9, 1));
        let refused =
            outcomes.collect::<Result<Vec<_>>>()?.into_iter().filter(|outcome| !outcome.0);
        Ok(refused.map(|(_, nanoseconds)| nanoseconds / 1000.0).collect())
    })
}

/// In MiB, as the kernel accounts for it: the pinned maps, and those that only the programs hold.
pub fn memory(pins: &Pins) -> Result<f64> {
    let mut ids = BTreeSet::new();
    for pin in fs::read_dir(&pins.0)?.flatten().filter(|pin| pin.path().is_file()) {
        ids.insert(MapInfo::from_pin(pin.path())?.id());
    }
    for program in fs::read_dir(programs_of(pins)?)? {
        ids.extend(ProgramInfo::from_pin(program?.path())?.map_ids()?.into_iter().flatten());
    }
    let mut bytes = 0.0;
    for id in ids {
        let map = MapData::from_id(id)?;
        let info =
            fs::read_to_string(format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd()))?;
        bytes += info
            .lines()
            .find_map(|line| line.strip_prefix("memlock:"))
            .context("no memlock")?
            .trim()
            .parse::<f64>()?;
    }
    Ok(bytes / 1_048_576.0)
}
