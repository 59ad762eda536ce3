//! `cargo xtask soak`: short connections beside long transfers, while pods and the agent come and go.

mod pressure;

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use podlane_lab::{
    Connection, Echo, Family, INTERNET, Lab, Netns, Protocol, Server, Spec, Stream, in_parallel,
    wait_for,
};
use podlane_tests::Pins;
use rustix::net::sockopt::set_socket_linger;

use crate::build::Binaries;
use crate::setup;

const ECHO: u16 = 7;
const SHORT: u16 = 9;
const NODES: [&str; 2] = ["node1", "node2"];
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// How many short connections to make
    #[arg(long, default_value_t = 100_000)]
    connections: u32,
    /// How often to kill the agent; half way, it also gets another table size
    #[arg(long, default_value_t = 20)]
    kills: u32,
    /// For how many seconds to go on afterwards with the agent stopped
    #[arg(long, default_value_t = 600)]
    without_agent: u64,
    #[command(flatten)]
    binaries: Binaries,
}

/// A client, a server, and the address at which one reaches the other.
struct Route {
    name: &'static str,
    client: Netns,
    server: Netns,
    address: IpAddr,
}

struct Soak<'a> {
    args: &'a Args,
    lab: &'a Lab,
    started: AtomicU32,
    kills: AtomicU32,
    is_over: AtomicBool,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "the soak needs root");
    setup::lab()?;
    let name = format!("soak-{}", std::process::id());
    let spec = Spec::workers(2).env("IP_COOLDOWN_PERIOD", "1").bin_dir(args.binaries.folder()?);
    let _server = Server::start(&name, spec)?;
    let (lab, start) = (Lab::open(&name)?, Instant::now());
    lab.provision()?;
    let routes = routes(&lab)?;
    let idle = NODES.map(|node| entries(&lab, node));

    let soak = Soak { args, lab: &lab, started: 0.into(), kills: 0.into(), is_over: false.into() };
    let greedy = lab.add_pod("node1", "greedy")?;
    pressure::beside_a_flood(&greedy, || {
        soak.run(&routes)?;
        pressure::connect_without_agent(&lab, Duration::from_secs(args.without_agent))
    })?;
    let busy = NODES.map(|node| entries(&lab, node));
    for ((node, idle), busy) in NODES.into_iter().zip(idle).zip(busy) {
        let (idle, busy) = (idle?, busy?);
        let left = wait_for("the table to empty", Duration::from_mins(10), || {
            let left = entries(&lab, node)?;
            ensure!(left <= idle, "{node} has {left} entries, and had {idle} when idle");
            Ok(left)
        })?;
        println!("{node}: {idle} entries for pods before, {busy} at the end, {left} after a rest");
    }
    println!("The soak passed in {} s.", start.elapsed().as_secs());
    Ok(())
}

fn routes(lab: &Lab) -> Result<Vec<Route>> {
    let (client, near) = (lab.add_pod("node1", "client")?, lab.add_pod("node1", "near")?);
    let (far, public) = (lab.add_pod("node2", "far")?, lab.add_pod("node1", "public")?);
    let route = |name, client: &Netns, server: &Netns, address| Route {
        name,
        client: client.clone(),
        server: server.clone(),
        address,
    };
    Ok(vec![
        route("same node", &client.netns, &near.netns, near.ip),
        route("across nodes", &client.netns, &far.netns, far.ip),
        route("SNAT", &client.netns, &lab.netns("internet")?, INTERNET),
        route("from outside", &lab.netns("peer")?, &public.netns, public.ip),
    ])
}

/// Counts the entries of a node's flow table, leaving out the agent's own calls to EC2 and IMDS,
/// which never stop.
fn entries(lab: &Lab, node: &str) -> Result<usize> {
    let is_of_aws = |address: podlane_abi::Addr| {
        [podlane_lab::EC2, podlane_lab::IMDS].contains(&address.into())
    };
    let flows = Pins::of(lab, node)?.flows()?;
    Ok(flows
        .iter()
        .filter(|(key, _)| !is_of_aws(key.tuple.src) && !is_of_aws(key.tuple.dst))
        .count())
}

impl Soak<'_> {
    fn run(&self, routes: &[Route]) -> Result<()> {
        let _servers = routes
            .iter()
            .map(|route| Echo::start(&route.server, ECHO))
            .collect::<Result<Vec<_>>>()?;
        let streams = routes
            .iter()
            .map(|route| Stream::start(&route.client, Protocol::Udp, (route.address, ECHO)));
        let streams = streams.collect::<Result<Vec<_>>>()?;
        let mut jobs: Vec<Box<dyn Fn() -> Result<String> + Send + Sync>> =
            vec![Box::new(|| self.kill()), Box::new(|| self.churn())];
        for route in routes {
            jobs.push(Box::new(|| {
                self.connect(route)
                    .with_context(|| format!("a short connection failed, {}", route.name))
            }));
            jobs.push(Box::new(|| {
                self.transfer(route).with_context(|| format!("the transfer broke, {}", route.name))
            }));
        }
        // The first job that ends stops the others, whether it passed or failed.
        let outcomes = in_parallel(jobs, |job| (job(), self.is_over.store(true, Relaxed)).0);
        for outcome in outcomes {
            println!("{}", outcome?);
        }
        for (route, stream) in routes.iter().zip(streams) {
            println!("{}: {} UDP round trips, none lost", route.name, stream.finish()?);
        }
        Ok(())
    }

    fn is_running(&self) -> bool {
        !self.is_over.load(Relaxed)
    }

    /// Kills are spread evenly over the short connections.
    fn kill_is_due(&self) -> bool {
        let (kills, share) =
            (self.kills.load(Relaxed), self.args.connections / (self.args.kills + 1));
        kills < self.args.kills && self.started.load(Relaxed) >= (kills + 1) * share
    }

    fn kill(&self) -> Result<String> {
        let agent = self.lab.agent("node1")?;
        while self.is_running() {
            if self.kill_is_due() {
                agent.kill()?;
                let kills = self.kills.fetch_add(1, Relaxed) + 1;
                eprintln!("Kill {kills}, after {} connections", self.started.load(Relaxed));
                if kills == self.args.kills.div_ceil(2) {
                    agent.set_settings("datapath: {maxFlows: 300000}")?;
                }
                agent.start()?;
            }
            sleep(Duration::from_millis(20));
        }
        let capacity = Pins::of(self.lab, "node1")?.capacity()?;
        Ok(format!(
            "{} kills of the agent, and a table that ends with room for {} flows",
            self.kills.load(Relaxed),
            capacity / 2
        ))
    }

    fn churn(&self) -> Result<String> {
        let mut pods = 0;
        while self.is_running() {
            let pod = self.lab.add_pod("node1", &format!("churn{pods}"))?;
            for protocol in Protocol::BOTH {
                Connection::once(&pod.netns, protocol, (INTERNET, ECHO))
                    .context("a new pod has no network")?;
            }
            self.lab.del_pod(&pod.name)?;
            pods += 1;
        }
        Ok(format!("{pods} pods came and went"))
    }

    fn transfer(&self, route: &Route) -> Result<String> {
        let connection = Connection::open(&route.client, Protocol::Tcp, (route.address, ECHO))?;
        let (block, mut blocks): (Vec<u8>, _) = ((0..=250).cycle().take(1 << 15).collect(), 0);
        while self.is_running() {
            connection.exchange(&block)?;
            blocks += 1;
            sleep(Duration::from_millis(1));
        }
        Ok(format!("{}: {} MiB each way on one connection", route.name, blocks >> 5))
    }

    /// Makes short connections. They end in three ways in turn: the client closes first, the server
    /// closes first, or the client resets.
    fn connect(&self, route: &Route) -> Result<String> {
        let listener = route.server.enter(|| Ok(TcpListener::bind((Family::V4.any(), SHORT))?))?;
        route.client.enter(|| {
            let mut made = 0;
            while self.is_running() {
                if self.kill_is_due() {
                    sleep(Duration::from_millis(5));
                    continue;
                }
                if self.started.fetch_add(1, Relaxed) >= self.args.connections {
                    break;
                }
                let mut client =
                    TcpStream::connect_timeout(&(route.address, SHORT).into(), PATIENCE)?;
                client.write_all(b"?")?;
                let (mut server, _) = listener.accept()?;
                for end in [&client, &server] {
                    end.set_read_timeout(Some(PATIENCE))?;
                }
                server.read_exact(&mut [0])?;
                server.write_all(b"!")?;
                client.read_exact(&mut [0])?;
                if made % 3 == 2 {
                    set_socket_linger(&client, Some(Duration::ZERO))?;
                }
                drop(if made % 3 == 1 { (server, client) } else { (client, server) });
                made += 1;
            }
            Ok(format!("{}: {made} short connections", route.name))
        })
    }
}
