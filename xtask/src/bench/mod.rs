//! `cargo xtask bench`: podlane beside netfilter and a bare veth pair, in one lab.

mod api;
mod arena;
mod branches;
mod chart;
mod counting;
mod crowds;
mod families;
mod ipam;
mod lifecycle;
mod load;
mod names;
mod networks;
mod node_edges;
mod observe;
mod policy;
mod probe;
mod programs;
mod report;
mod scale;
mod statistics;
mod tables;
mod traffic;

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::arena::Arena;
use self::lifecycle::Lifecycle;
use self::report::Report;
use crate::build::Binaries;
use crate::setup;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    other: Option<Other>,
    #[arg(long, value_enum, default_value_t = Output::Table)]
    output: Output,
    /// Measure only these parts
    #[arg(long, value_enum, value_delimiter = ',')]
    only: Vec<Part>,
    /// The sizes of the cluster in the part `scale`
    #[arg(long, value_delimiter = ',', default_value = "3000,30000", value_parser = clap::value_parser!(u32).range(1000..=100_000))]
    pods: Vec<u32>,
    /// Also draw the CPU figures, as SVG, in this file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[command(flatten)]
    binaries: Binaries,
}

#[derive(clap::Subcommand)]
enum Other {
    /// Simulate the address pools of a fleet, beside a model of aws-node's
    Ipam(ipam::Args),
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Output {
    Table,
    Json,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// CPU for round trips, connections and datagrams
    Traffic,
    /// Outside clients, DNS queries and probes
    Edges,
    /// iperf3 and sockperf
    Tools,
    /// Time in the programs, and the maps' memory
    Programs,
    /// ADD, DEL, restarts and the agent's footprint
    Lifecycle,
    /// 5,000 Services
    Services,
    /// Observing, and 1,000 network policies with 10,000 pods
    Policy,
    /// Look-ups and connections under 1,000 rules with domain names
    Names,
    /// What network policy costs an agent and the API server among 30,000 pods
    Scale,
    /// IPv6 beside IPv4
    Ipv6,
    /// A pod with security groups of its own
    Branches,
    /// A pod of a network
    Networks,
    /// Counting bytes
    Counting,
    /// The agent's CPU for a pod, among 10,000 policies or nftables chains
    Crowds,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(Other::Ipam(args)) = &args.other {
        return ipam::run(args);
    }
    ensure!(rustix::process::geteuid().is_root(), "the benchmark needs root");
    setup::kubernetes()?;
    if ["iperf3", "sockperf"].iter().any(|program| podlane_lab::tools::find(program).is_err()) {
        setup::debian::unpack(&["iperf3", "libiperf0", "libsctp1", "sockperf"])?;
    }
    let wants = |part| args.only.is_empty() || args.only.contains(&part);
    let (bin_dir, mut report) = (args.binaries.optimised_folder()?, Report::new()?);
    let with_own_cluster = [
        Part::Policy,
        Part::Names,
        Part::Scale,
        Part::Ipv6,
        Part::Branches,
        Part::Networks,
        Part::Counting,
        Part::Crowds,
    ];
    if args.only.is_empty() || args.only.iter().any(|part| !with_own_cluster.contains(part)) {
        compare(&Arena::up(&bin_dir)?, &mut report, wants)?;
    }
    if wants(Part::Policy) {
        policy::measure(&bin_dir, &mut report)?;
    }
    if wants(Part::Names) {
        setup::coredns()?;
        names::measure(&bin_dir, &mut report)?;
    }
    if wants(Part::Scale) {
        args.pods.iter().try_for_each(|&pods| scale::measure(&bin_dir, pods, &mut report))?;
    }
    if wants(Part::Ipv6) {
        families::measure(&bin_dir, &mut report)?;
    }
    if wants(Part::Branches) {
        branches::measure(&bin_dir, &mut report)?;
    }
    if wants(Part::Networks) {
        networks::measure(&bin_dir, &mut report)?;
    }
    if wants(Part::Counting) {
        counting::measure(&bin_dir, &mut report)?;
    }
    if wants(Part::Crowds) {
        crowds::measure(&bin_dir, &mut report)?;
    }

    if let Some(file) = &args.chart {
        fs::write(file, chart::draw(&report))?;
    }
    match args.output {
        Output::Table => print!("{}", tables::render(&report)),
        Output::Json => println!("{}", serde_json::to_string_pretty(&report)?),
    }
    Ok(())
}

fn compare(arena: &Arena, report: &mut Report, wants: impl Fn(Part) -> bool) -> Result<()> {
    // The agent's idle CPU is taken while other nodes are measured.
    let lifecycle = wants(Part::Lifecycle).then(|| Lifecycle::begin(arena, report)).transpose()?;
    if wants(Part::Traffic) {
        traffic::cpu(arena, report)?;
        load::measure(&traffic::same_node(arena), report)?;
        traffic::with_a_foreign_rule(arena, report)?;
    }
    if wants(Part::Edges) {
        node_edges::measure(arena, report)?;
    }
    if wants(Part::Tools) {
        traffic::tools(arena, report)?;
    }
    if wants(Part::Programs) {
        programs::measure(arena, report)?;
    }
    if let Some(lifecycle) = lifecycle {
        lifecycle.finish(report)?;
    }
    if wants(Part::Services) {
        traffic::many_services(arena, report)?;
    }
    Ok(())
}
