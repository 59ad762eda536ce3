//! The rows that compare traffic.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use podlane_lab::{Netns, PEER, Run, tools, wait_for};
use serde_json::Value;

use super::arena::{Arena, Corner, EBPF_NODE, PORT};
use super::lifecycle::Process;
use super::probe::{self, Path};
use super::report::Target::{self, AboveBaseline, AboveVeth, Gain};
use super::report::{ITSELF, Report, Samples};

pub const CPU: &str = "µs of CPU";
pub const ROUNDS: usize = 61;
/// The target for what crosses the stack, against the baseline with the same mode of kube-proxy.
pub const ON_THE_STACK: Target = Gain(0.97);

pub type Contenders = Vec<(&'static str, Path)>;

/// Gives each contender a turn in every round, so that whatever drifts affects all alike. The order is shuffled, so
/// that none always finds the caches as the same other one has left them.
pub fn interleaved<T>(
    rounds: usize,
    contenders: &[(&'static str, T)],
    measure: impl Fn(&T) -> Result<f64>,
) -> Result<Samples> {
    let (mut samples, mut order, mut rng) =
        (Samples::new(), Vec::from_iter(contenders), fastrand::Rng::with_seed(0));
    for _ in 0..rounds {
        rng.shuffle(&mut order);
        for (name, path) in &order {
            samples
                .entry(name)
                .or_default()
                .push(measure(path).with_context(|| format!("with {name}"))?);
        }
    }
    Ok(samples)
}

fn paths(
    corners: &[&Corner],
    to: impl Fn(&Corner) -> Option<(Netns, Vec<std::net::IpAddr>)>,
) -> Contenders {
    let path = |corner: &&Corner| {
        let (server, addresses) = to(corner)?;
        Some((corner.name, Path { client: corner.client.netns.clone(), server, addresses }))
    };
    corners.iter().filter_map(path).collect()
}

pub fn same_node(arena: &Arena) -> Contenders {
    let corners = [&arena.podlane, &arena.iptables, &arena.nftables, &arena.veth];
    paths(&corners, |corner| Some((corner.server.netns.clone(), vec![corner.server.ip])))
}

fn through_services(corners: &[&Corner]) -> Contenders {
    paths(corners, |corner| Some((corner.server.netns.clone(), corner.services.clone())))
}

pub fn cpu(arena: &Arena, report: &mut Report) -> Result<()> {
    let (corners, peer) =
        ([&arena.podlane, &arena.iptables, &arena.nftables], arena.lab.netns("peer")?);
    let near = same_node(arena);
    let far =
        paths(&corners, |corner| corner.far.as_ref().map(|far| (far.netns.clone(), vec![far.ip])));
    let snat = paths(&corners, |_| Some((peer.clone(), vec![PEER])));
    let ebpf = through_services(&[&arena.ebpf, &arena.iptables, &arena.nftables]);
    let hybrid = through_services(&corners);
    let proxied = through_services(&[&arena.proxied, &arena.iptables]);
    let ways: [(_, _, &[Target], &[Target]); 6] = [
        ("same node", &near, &[AboveVeth(8.0)], &[AboveVeth(15.0)]),
        ("across nodes", &far, &[Gain(1.6)], &[Gain(1.4)]),
        ("SNAT", &snat, &[Gain(1.4)], &[Gain(1.4)]),
        ("ClusterIP", &hybrid, &[Gain(1.5)], &[Gain(1.45)]),
        ("ClusterIP in eBPF", &ebpf, &[Gain(1.4)], &[Gain(1.4)]),
        ("ClusterIP left to kube-proxy", &proxied, &[ON_THE_STACK], &[ON_THE_STACK]),
    ];
    for (way, contenders, targets, _) in ways {
        report.add(
            &format!("Round trip, {way}"),
            CPU,
            interleaved(ROUNDS, contenders, Path::round_trip)?,
            targets,
        );
    }
    for (way, contenders, _, targets) in ways {
        report.add(
            &format!("Connection, {way}"),
            CPU,
            interleaved(ROUNDS, contenders, Path::connection)?,
            targets,
        );
    }
    let mut twins = paths(&[&arena.podlane, &arena.proxied], |it| {
        Some((it.server.netns.clone(), vec![it.server.ip]))
    });
    twins[1].0 = ITSELF;
    report.add(
        "Round trip, same node, as a control",
        CPU,
        interleaved(ROUNDS, &twins, Path::round_trip)?,
        &[],
    );
    report.add(
        "Connection, same node, as a control",
        CPU,
        interleaved(ROUNDS, &twins, Path::connection)?,
        &[],
    );
    report.add(
        "Small UDP datagrams, same node",
        "1000/s",
        interleaved(ROUNDS, &near, Path::datagrams)?,
        &[Gain(1.4)],
    );
    Ok(())
}

/// Every contender gets the same rule, which matches none of the packets.
pub fn with_a_foreign_rule(arena: &Arena, report: &mut Report) -> Result<()> {
    let corners = [&arena.podlane, &arena.iptables];
    let change = |verb: &str, fast_path: bool| {
        for corner in corners {
            arena.lab.sh(
                &corner.client.node,
                &format!("iptables {verb} FORWARD -d 198.18.0.1 -j DROP"),
            )?;
        }
        wait_for("the agent to notice", Duration::from_secs(30), || {
            let (_, metrics) =
                arena.lab.agent(&arena.podlane.client.node)?.get(9712, "/metrics")?;
            ensure!(metrics.contains(&format!("podlane_fast_path {}", u8::from(fast_path))));
            Ok(())
        })
    };
    change("--append", false)?;
    let near =
        paths(&corners, |corner| Some((corner.server.netns.clone(), vec![corner.server.ip])));
    let trips = interleaved(ROUNDS, &near, Path::round_trip)?;
    report.add("Round trip, same node, with a foreign rule", CPU, trips, &[ON_THE_STACK]);
    let connections = interleaved(ROUNDS, &near, Path::connection)?;
    report.add("Connection, same node, with a foreign rule", CPU, connections, &[ON_THE_STACK]);
    change("--delete", true)
}

pub fn many_services(arena: &Arena, report: &mut Report) -> Result<()> {
    arena.add_services()?;
    arena.add_endpoints()?;
    let samples =
        interleaved(ROUNDS, &through_services(&[&arena.ebpf, &arena.iptables]), Path::connection)?;
    report.add("Connection, ClusterIP in eBPF, 5,000 Services", CPU, samples, &[Gain(4.0)]);
    let mut alike = through_services(&[&arena.ebpf, &arena.single]);
    alike[0].1.addresses.truncate(1);
    let samples = interleaved(2 * ROUNDS, &alike, Path::connection)?;
    report.add(
        "Connection, 5,000 Services and 50,000 endpoints",
        CPU,
        samples,
        &[AboveBaseline(5.0)],
    );
    report.add_own(
        "An endpoint change among them, until in force",
        "ms",
        arena.endpoint_changes()?,
        Some(100.0),
    );
    let memory = Process::agent(&arena.lab, EBPF_NODE)?.mib("VmRSS")?;
    report.add_own(
        "Agent's resident memory, 5,000 Services and 50,000 endpoints",
        "MiB",
        vec![memory],
        Some(64.0),
    );
    report.add_own(
        "An endpoint change while a Service of 10,000 endpoints keeps changing",
        "ms",
        arena.endpoint_changes_beside_a_huge_service()?,
        Some(100.0),
    );
    Ok(())
}

pub fn tools(arena: &Arena, report: &mut Report) -> Result<()> {
    let near = same_node(arena);
    let stream = |path: &Path| {
        let client = format!("iperf3 --json --time 1 --port {PORT} --client {}", path.addresses[0]);
        let result: Value = serde_json::from_str(&session(
            path,
            &format!("iperf3 --server --port {PORT}"),
            &client,
        )?)?;
        Ok(result["end"]["sum_received"]["bits_per_second"]
            .as_f64()
            .context("iperf3 gave no rate")?
            / 1e9)
    };
    report.add(
        "One TCP stream by iperf3, same node",
        "Gbit/s",
        interleaved(6, &near, stream)?,
        &[Gain(1.15)],
    );
    let latency = |path: &Path| {
        let to = format!("--tcp --port {PORT} --ip {}", path.addresses[0]);
        let output = session(
            path,
            &format!("sockperf server --uc-reuseaddr {to}"),
            &format!("sockperf ping-pong --full-rtt --time 1 {to}"),
        )?;
        let median = output.lines().find_map(|line| line.split_once("percentile 50.000 ="));
        Ok(median
            .with_context(|| format!("sockperf gave no median:\n{output}"))?
            .1
            .trim()
            .parse()?)
    };
    report.add("Round trip by sockperf, same node", "µs", interleaved(3, &near, latency)?, &[]);
    Ok(())
}

/// Runs a server and its client on one CPU, and returns what the client printed.
fn session(path: &Path, server: &str, client: &str) -> Result<String> {
    let command = |line: &str| {
        probe::pin(probe::cpu()?)?;
        let mut words = line.split(' ');
        let mut command = Command::new(tools::find(words.next().unwrap_or_default())?);
        let libraries =
            tools::folder().join(format!("debian/usr/lib/{}-linux-gnu", std::env::consts::ARCH));
        command.args(words).env("LD_LIBRARY_PATH", libraries);
        anyhow::Ok(command)
    };
    let mut server = path.server.enter(|| Ok(command(server)?.stdout(Stdio::null()).spawn()?))?;
    let listening = wait_for("the server to listen", Duration::from_secs(30), || {
        let sockets = path.server.enter(|| Command::new(tools::find("ss")?).arg("-Htln").run())?;
        ensure!(sockets.contains(&format!(":{PORT} ")));
        Ok(())
    });
    let output = listening.and_then(|()| path.client.enter(|| command(client)?.run()));
    server.kill()?;
    server.wait()?;
    output
}
