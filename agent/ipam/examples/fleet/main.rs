//! Runs the real planner in virtual time on a fleet that shares EC2's rate limits, beside a model
//! of aws-node's published rules.

mod account;
mod aws_node;
#[path = "../../tests/pool/ec2.rs"]
mod ec2;
mod full_subnet;
mod podlane;
mod topology;
mod workload;

use std::{cmp::Reverse, collections::BinaryHeap};

use clap::{Parser, ValueEnum};
use podlane_ipam::Millis;
use serde::Serialize;

use self::{
    account::Account,
    aws_node::{AwsNode, Rule},
    podlane::Podlane,
    workload::{Event, Workload},
};

const SECOND: Millis = 1000;
const MINUTE: Millis = 60 * SECOND;
/// How often the idle addresses are counted.
const SAMPLE: Millis = 10 * SECOND;
const CAVEAT: &str =
    "The aws-node rows are a model of its published rules, not its binary. EC2 is simulated.";

#[derive(Parser)]
#[command(about = "Compare address pools on a simulated fleet")]
struct Args {
    #[arg(long, default_value_t = 1000)]
    nodes: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How much of the measured hour to run
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..=60))]
    minutes: u64,
    /// Run this workload alone
    #[arg(long, value_enum)]
    workload: Option<Workload>,
    #[arg(long, value_enum, default_value_t = Output::Table)]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Table,
    Json,
}

/// One node's address manager.
trait Agent {
    fn handle(&mut self, event: Event, now: Millis, account: &mut Account);
    /// Does what is due, and says when to call again.
    fn step(&mut self, now: Millis, account: &mut Account) -> Millis;
    /// Secondary addresses that no pod holds, and the own address of each extra ENI without pods.
    fn idle(&self) -> usize;
}

#[derive(Serialize)]
struct Row {
    pool: &'static str,
    pods: usize,
    idle_address_hours: u64,
    mutating_calls: u64,
    throttled_calls: u64,
    failed_adds: u64,
    failed_adds_unthrottled: u64,
    wait_p50_ms: Millis,
    wait_p99_ms: Millis,
}

#[derive(Serialize)]
struct Report {
    workload: &'static str,
    pools: [Row; 3],
    targets: Vec<Verdict>,
}

#[derive(Serialize)]
struct Verdict {
    target: String,
    met: bool,
}

fn simulate(args: &Args, workload: Workload, pool: &'static str, rule: Option<Rule>) -> Row {
    let (from, _) = workload.measured();
    let until = from + args.minutes * MINUTE;
    let mut account = Account::new(args.seed, from);
    let (mut nodes, mut queue) = (Vec::new(), BinaryHeap::new());
    for (index, node) in workload.nodes(args.nodes, args.seed).into_iter().enumerate() {
        let agent: Box<dyn Agent> = match rule {
            Some(rule) => Box::new(AwsNode::new(node.instance_type, rule, node.boot)),
            None => Box::new(Podlane::new(node.instance_type, node.boot, account.rng.u64(..))),
        };
        queue.push(Reverse((node.boot, index)));
        nodes.push((
            agent,
            node.events.into_iter().peekable(),
            rule.is_none().then(topology::Reader::default),
        ));
    }
    let (mut idle, mut sample_at) = (0, from);
    while let Some(Reverse((now, index))) = queue.pop().filter(|next| next.0.0 < until) {
        while sample_at <= now {
            idle += nodes.iter().map(|(agent, ..)| agent.idle() as u64).sum::<u64>() * SAMPLE;
            sample_at += SAMPLE;
        }
        let (agent, events, reader) = &mut nodes[index];
        while let Some((_, event)) = events.next_if(|&(at, _)| at <= now) {
            agent.handle(event, now, &mut account);
        }
        let wake = agent.step(now, &mut account);
        let wake = reader.as_mut().map_or(wake, |it| it.step(now, &mut account).min(wake));
        queue.push(Reverse((events.peek().map_or(wake, |&(at, _)| at.min(wake)), index)));
    }
    account.waits.sort_unstable();
    let percentile = |percent| account.waits.get(account.waits.len() * percent / 100).copied();
    Row {
        pool,
        pods: account.waits.len(),
        idle_address_hours: idle / (60 * MINUTE),
        mutating_calls: account.granted,
        throttled_calls: account.throttled,
        failed_adds: account.failed_adds,
        failed_adds_unthrottled: account.failed_unthrottled,
        wait_p50_ms: percentile(50).unwrap_or(0),
        wait_p99_ms: percentile(99).unwrap_or(0),
    }
}

fn compare(args: &Args, workload: Workload) -> Report {
    let pools = [
        simulate(args, workload, "podlane, adaptive", None),
        simulate(args, workload, "model: WARM_ENI_TARGET=1", Some(Rule::WarmEnis(1))),
        simulate(args, workload, "model: WARM_IP_TARGET=2", Some(Rule::WarmIps(2))),
    ];
    let [ours, enis, ips] = &pools;
    let percent = |part: u64, whole: u64| (100 * part).div_ceil(whole.max(1));
    let idle = percent(ours.idle_address_hours, enis.idle_address_hours);
    let calls = percent(ours.mutating_calls, ips.mutating_calls);
    let (wait, best) = (ours.wait_p99_ms, enis.wait_p99_ms.min(ips.wait_p99_ms));
    let failed = ours.failed_adds_unthrottled;
    let targets = [
        (
            format!("idle addresses are {idle}% of WARM_ENI_TARGET=1's (a third or less)"),
            3 * ours.idle_address_hours <= enis.idle_address_hours,
        ),
        (format!("mutating calls are {calls}% of WARM_IP_TARGET=2's (half or less)"), calls <= 50),
        (format!("p99 wait is {wait} ms (no more than {best} ms)"), wait <= best),
        (format!("{failed} ADDs failed on a node that EC2 was not throttling (none)"), failed == 0),
    ];
    let (timed_out, median) = (ours.failed_adds, ours.wait_p50_ms);
    let of_cold_start = [
        (format!("{timed_out} ADDs timed out (under 5 for each node)"), timed_out < 5 * args.nodes),
        (format!("the median wait is {median} ms (none)"), median == 0),
    ];
    let targets =
        targets.into_iter().chain(of_cold_start.into_iter().filter(|_| workload == Workload::Cold));
    let targets = targets.map(|(target, met)| Verdict { target, met }).collect();
    Report { workload: workload.name(), pools, targets }
}

fn print(report: &Report) {
    println!(
        "\n{:<26}{:>8}{:>14}{:>10}{:>11}{:>13}{:>9}{:>9}",
        report.workload,
        "pods",
        "idle addr-h",
        "mutating",
        "throttled",
        "failed ADDs",
        "p50 ms",
        "p99 ms"
    );
    for row in &report.pools {
        println!(
            "{:<26}{:>8}{:>14}{:>10}{:>11}{:>13}{:>9}{:>9}",
            row.pool,
            row.pods,
            row.idle_address_hours,
            row.mutating_calls,
            row.throttled_calls,
            row.failed_adds,
            row.wait_p50_ms,
            row.wait_p99_ms
        );
    }
    for Verdict { target, met } in &report.targets {
        println!("  {:<7}{target}", if *met { "met" } else { "missed" });
    }
}

fn main() {
    let args = Args::parse();
    let chosen = |workload: &&Workload| args.workload.is_none_or(|only| only == **workload);
    let workloads = Workload::value_variants().iter().filter(chosen);
    let reports = workloads.map(|&workload| compare(&args, workload));
    let waiting = [50, args.nodes.try_into().unwrap_or(u32::MAX)].into_iter();
    let waits =
        waiting.filter(|_| args.workload.is_none()).map(|it| full_subnet::simulate(it, args.seed));
    match args.output {
        Output::Table => {
            println!("{} nodes, seed {}. {CAVEAT}", args.nodes, args.seed);
            reports.for_each(|report| print(&report));
            for full_subnet::Wait { nodes, describe_budget_percent: share, slowest_ms } in waits {
                println!(
                    "\n{nodes} nodes that wait for a full subnet use {share}% of the budget for Describe calls, \
                     and all find a new one within {} s",
                    slowest_ms.div_ceil(SECOND)
                );
            }
        }
        Output::Json => {
            let (workloads, waits): (Vec<_>, Vec<_>) = (reports.collect(), waits.collect());
            let Args { nodes, seed, .. } = args;
            println!(
                "{:#}",
                serde_json::json!({"nodes": nodes, "seed": seed, "note": CAVEAT, "workloads": workloads, "full_subnet": waits})
            );
        }
    }
}

#[test]
fn a_fleet_that_starts_at_once_converges_under_the_shared_rate_limits() {
    let args = Args::parse_from(["fleet", "--nodes=600", "--minutes=6"]);
    let row = simulate(&args, Workload::Cold, "podlane", None);
    let nodes = Workload::Cold.nodes(args.nodes, args.seed);
    let early =
        |&&(at, event): &&(Millis, Event)| at < 3 * MINUTE && matches!(event, Event::Add(_));
    assert!(row.pods >= nodes.iter().flat_map(|node| &node.events).filter(early).count());
    assert!(row.throttled_calls > 0, "the fleet is too small to meet the limits");
    assert_eq!((row.failed_adds_unthrottled, row.wait_p50_ms), (0, 0));
}
