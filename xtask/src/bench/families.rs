//! The rows that compare IPv6 with IPv4, in a dual-stack cluster whose nodes each serve one family.

use std::path::Path as FilePath;

use anyhow::{Context, Result};
use podlane_lab::{Families, Family, KubeProxy, Lab, NodeSpec, Pod, Server, Spec};
use podlane_tests::Baseline;

use super::lifecycle::call_plugin;
use super::probe::Path;
use super::report::Target::{self, Gain};
use super::report::{IPTABLES, PODLANE, Report};
use super::traffic::{CPU, Contenders, ROUNDS, interleaved};

/// IPv6 is to gain at least this share of what IPv4 gains.
const SHARE: f64 = 0.9;
const ADDS: u32 = 40;

fn nodes(contender: &str, family: Family) -> [String; 2] {
    [1, 2].map(|number| format!("{contender}{}-{number}", family.pick(4, 6)))
}

pub fn measure(bin_dir: &FilePath, report: &mut Report) -> Result<()> {
    eprintln!("Starting a dual-stack cluster");
    let name = format!("bench-ipv6-{}", std::process::id());
    let names = [PODLANE, IPTABLES].map(|name| Family::BOTH.map(|family| nodes(name, family)));
    let names = names.as_flattened().as_flattened();
    let machines = names.iter().map(|name| NodeSpec::new(name).instance_type("m5.xlarge"));
    let spec = Spec::of(machines).ip_family(Families::Dual).no_agent().bin_dir(bin_dir);
    let _server = Server::start(&name, spec.kubernetes(KubeProxy::None))?;
    let lab = Lab::open(&name)?;
    lab.provision()?;
    lab.cluster()?.prepare_for_plain_agents()?;
    let cluster = lab.cluster()?;
    names.iter().try_for_each(|node| cluster.start_kube_proxy(node, KubeProxy::Iptables))?;

    let ways = [ways(&lab, Family::V4)?, ways(&lab, Family::V6)?];
    let measures: [(_, fn(&Path) -> _); 2] =
        [("Round trip", Path::round_trip), ("Connection", Path::connection)];
    for (what, measure) in measures {
        for (index, way) in ["same node", "across nodes"].into_iter().enumerate() {
            let mut targets: Vec<Target> = Vec::new();
            for (family, ways) in Family::BOTH.into_iter().zip(&ways) {
                let title = format!("{what}, {way}, {} in a dual-stack cluster", family.name());
                report.add(&title, CPU, interleaved(ROUNDS, &ways[index], measure)?, &targets);
                let gain =
                    report.rows.last().and_then(|row| row.gain).context("no baseline")?.median;
                targets.push(Gain((100.0 * SHARE * gain).round() / 100.0));
            }
        }
    }
    adds(&lab, report)
}

/// Returns the paths within a node, and those across nodes.
fn ways(lab: &Lab, family: Family) -> Result<[Contenders; 2]> {
    let settings = family.pick(
        "{ipFamily: ipv4, pool: {minimumIps: 50}}",
        "{ipFamily: ipv6, otherFamilyEgress: true}",
    );
    let (ours, theirs) = (nodes(PODLANE, family), nodes(IPTABLES, family));
    ours.iter().try_for_each(|node| lab.cluster()?.start_plain_agent(node, settings))?;
    let baselines = [
        Baseline::install_in(family, lab, &theirs[0])?,
        Baseline::install_in(family, lab, &theirs[1])?,
    ];
    let mut ways = [Contenders::new(), Contenders::new()];
    for contender in [PODLANE, IPTABLES] {
        let pod = |node: usize, role: &str| {
            let name = format!("{}-{role}", nodes(contender, family)[node]);
            match contender {
                PODLANE => lab.add_pod(&ours[node], &name),
                _ => baselines[node].add_pod(&name),
            }
        };
        let client = pod(0, "client")?.netns;
        for (way, Pod { netns, ip, .. }) in ways.iter_mut().zip([pod(0, "server")?, pod(1, "far")?])
        {
            way.push((
                contender,
                Path { client: client.clone(), server: netns, addresses: vec![ip] },
            ));
        }
    }
    Ok(ways)
}

/// The families take turns, five pods at a time.
fn adds(lab: &Lab, report: &mut Report) -> Result<()> {
    let nodes = Family::BOTH.map(|family| nodes(PODLANE, family)[0].clone());
    let mut samples = [Vec::new(), Vec::new()];
    for node in &nodes {
        lab.sh(node, &format!("seq -f 'netns add sandbox%g' 0 {ADDS} | ip -batch -"))?;
    }
    for first in (0..ADDS).step_by(5) {
        for (node, samples) in nodes.iter().zip(&mut samples) {
            samples.extend(call_plugin(lab, (PODLANE, node), "apart", "ADD", first..first + 5)?);
        }
    }
    let [ipv4, ipv6] = samples;
    let limit = report.add_own("ADD in IPv4, in a dual-stack cluster", "ms", ipv4, None);
    report.add_own("ADD in IPv6, with IPv4 egress", "ms", ipv6, Some(limit));
    Ok(())
}
