//! The rows for what counting bytes costs.

use std::path::Path as FilePath;

use anyhow::Result;
use podlane_lab::{Lab, NodeSpec, PEER, Pod, Server, Spec};
use podlane_tests::Pins;

use super::lifecycle::Process;
use super::probe::Path;
use super::programs::memory;
use super::report::{PODLANE, Report, Target::AboveBaseline, UNCOUNTED};
use super::traffic::{CPU, Contenders, ROUNDS, interleaved};

const PODS: usize = 110;
/// Each contender, with the first letters of its two nodes' names and the setting `traffic.enabled`.
const CONTENDERS: [(&str, &str, bool); 2] = [(PODLANE, "on", true), (UNCOUNTED, "off", false)];

pub fn measure(bin_dir: &FilePath, report: &mut Report) -> Result<()> {
    eprintln!("Starting nodes with and without counting");
    let name = format!("bench-counting-{}", std::process::id());
    let nodes =
        ["on1", "on2", "off1", "off2"].map(|name| NodeSpec::new(name).instance_type("m5.4xlarge"));
    let _server = Server::start(&name, Spec::of(nodes).zones(2)?.no_agent().bin_dir(bin_dir))?;
    let lab = Lab::open(&name)?;
    lab.provision()?;

    let (mut ways, mut footprints) = ([(); 3].map(|()| Contenders::new()), Vec::new());
    for (contender, stem, is_on) in CONTENDERS {
        let [near, far] = [1, 2].map(|number| format!("{stem}{number}"));
        for node in [&near, &far] {
            let agent = lab.agent(node)?;
            agent.set_settings(&format!(
                "{{traffic: {{enabled: {is_on}}}, pool: {{minimumIps: {PODS}}}}}"
            ))?;
            agent.start()?;
        }
        let remote = lab.add_pod(&far, &format!("{far}-server"))?;
        let pods = (0..PODS)
            .map(|number| lab.add_pod(&near, &format!("{near}-{number}")))
            .collect::<Result<Vec<_>>>()?;
        let servers = [
            (pods[1].netns.clone(), pods[1].ip),
            (remote.netns, remote.ip),
            (lab.netns("peer")?, PEER),
        ];
        let paths = |client: &Pod| {
            servers.clone().map(|(server, address)| Path {
                client: client.netns.clone(),
                server,
                addresses: vec![address],
            })
        };
        for path in pods.iter().flat_map(paths) {
            path.client.enter(|| {
                super::probe::exchange(&mut super::probe::connect(
                    &path.listen(0)?,
                    path.addresses[0],
                )?)
            })?;
        }
        footprints
            .push(memory(&Pins::of(&lab, &near)?)? + Process::agent(&lab, &near)?.mib("RssAnon")?);
        ways.iter_mut().zip(paths(&pods[0])).for_each(|(way, path)| way.push((contender, path)));
    }
    for (way, contenders) in ["same node", "across zones", "through SNAT"].into_iter().zip(&ways) {
        let samples = interleaved(8 * ROUNDS, contenders, Path::round_trip)?;
        report.add(&format!("Round trip, {way}, counted"), CPU, samples, &[AboveBaseline(2.0)]);
    }
    let title = "Memory for counting, in the maps and the agent, 110 pods with three peers each";
    report.add_own(title, "MiB", vec![footprints[0] - footprints[1]], Some(4.0));
    Ok(())
}
