//! `cargo xtask upgrade-check`: upgrades from the last release, rolls back and upgrades again,
//! on real Kubernetes and under traffic.

mod cluster;
mod connections;
mod forbidden;
mod release;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use podlane_lab::{KubeProxy, in_parallel};

use self::cluster::CheckedCluster;
use self::connections::Connections;
use self::forbidden::ForbiddenTraffic;
use self::release::Version;
use crate::build::Binaries;
use crate::setup;

#[derive(clap::Args)]
pub struct Args {
    /// Take the released podlane and podlane-cni from this folder, instead of building them
    #[arg(long, value_name = "FOLDER")]
    released_bin_dir: Option<PathBuf>,
    #[command(flatten)]
    binaries: Binaries,
}

/// Each cluster has a name for the report, and a mode of kube-proxy.
const CLUSTERS: [(&str, KubeProxy); 2] =
    [("kube-proxy", KubeProxy::Iptables), ("ebpf", KubeProxy::None)];

pub fn run(args: &Args) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "the upgrade check needs root");
    setup::lab()?;
    setup::kubernetes()?;
    let current = Version::of_working_tree(args.binaries.folder()?);
    let released = Version::released(args.released_bin_dir.as_deref())?;
    let start = Instant::now();
    let outcomes = in_parallel(CLUSTERS, |(name, kube_proxy)| {
        eprintln!("{name}: starting a cluster under {}", released.tag);
        let cluster = CheckedCluster::up(name, kube_proxy, [&released, &current]).context(name)?;
        check(name, &cluster, &released, &current)
            .inspect_err(|error| eprintln!("{name}: FAILED: {error:#}\n{}", cluster.agent_logs()))
            .context(name)
    });
    outcomes.into_iter().collect::<Result<()>>()?;
    println!("The upgrade check passed in {} s.", start.elapsed().as_secs());
    Ok(())
}

/// Each version opens connections and adds pods, which every later version has to take over.
fn check(
    name: &str,
    cluster: &CheckedCluster,
    released: &Version,
    current: &Version,
) -> Result<()> {
    cluster.roll_out(released)?;
    let (_servers, routes) = cluster.start_workload()?;
    cluster.replace_short_lived_pods(0)?;
    let forbidden = cluster.start_forbidden_traffic()?;
    let mut open = Vec::new();
    let steps = [("upgrade", current), ("rollback", released), ("second upgrade", current)];
    for (number, (step, version)) in (1..).zip(steps) {
        let is_rollback = version.tag == released.tag;
        let mut take_step = || {
            // The release deletes the table podlane, and translates on the stack in a way of its own.
            let kept = routes
                .iter()
                .filter(|it| !(is_rollback && it.name.starts_with("across the stack")));
            open.push(Connections::open(kept)?);
            if is_rollback {
                // The release rebuilds its ledger, and until EC2 has answered it knows neither the further
                // ENIs nor the trunk. TCP makes up for what their pods lose meanwhile, and UDP does not.
                open.iter_mut().try_for_each(Connections::end_busy_udp)?;
            }
            let before = cluster.ledgers()?;
            cluster.roll_out(version)?;
            let after = cluster.ledgers()?;
            ensure!(after == before, "the ledgers' pods changed from {before:#?} to {after:#?}");
            cluster.replace_short_lived_pods(number)?;
            forbidden.iter().try_for_each(ForbiddenTraffic::check)?;
            open.iter_mut().try_for_each(Connections::check)
        };
        take_step().with_context(|| format!("in the {step} to {}", version.tag))?;
        let count: usize = open.iter().map(Connections::count).sum();
        println!("{name}: {step} to {}: {count} connections and every pod survived", version.tag);
    }
    open.push(Connections::open(&routes).context("a new connection failed after the last step")?);
    let datagrams = forbidden.into_iter().map(ForbiddenTraffic::finish).sum::<Result<usize>>()?;
    println!("{name}: {datagrams} forbidden datagrams, none arrived");
    let round_trips = open.into_iter().map(Connections::finish).sum::<Result<usize>>()?;
    println!("{name}: {round_trips} round trips on the busy connections, none lost");
    Ok(())
}
