//! Traffic on several CPUs at once, so that they contend for the flow table.

use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use podlane_lab::{in_parallel, raise_file_limit};

use super::arena::PORT;
use super::probe::{Path, connect, cpu, cpus, exchange, pin, time_on};
use super::report::Report;
use super::traffic::{CPU, Contenders, ROUNDS, interleaved};

/// How many connections each CPU keeps open.
const OPEN: usize = 500;

pub fn measure(contenders: &Contenders, report: &mut Report) -> Result<()> {
    raise_file_limit()?;
    let trips = interleaved(ROUNDS, contenders, round_trips_over_many_flows)?;
    report.add("Round trip, same node, 500 flows on each core", CPU, trips, &[]);
    let connections = interleaved(ROUNDS, contenders, connections_on_every_cpu)?;
    report.add("Connection, same node, on every core at once", CPU, connections, &[]);
    let tail = interleaved(ROUNDS, contenders, p99_beside_new_connections)?;
    report.add("Round trip's p99, same node, while another core connects", "µs", tail, &[]);
    Ok(())
}

/// Runs `work` in the client's namespace once for each CPU, with the CPU and a port of its own.
/// Returns the mean of the results.
fn on_every_cpu(path: &Path, work: impl Fn(usize, u16) -> Result<f64> + Sync) -> Result<f64> {
    let cpus = cpus()?;
    let start = Barrier::new(cpus.len());
    let results = in_parallel(cpus.into_iter().zip(PORT..), |(cpu, port)| {
        start.wait();
        path.client.enter(|| work(cpu, port))
    });
    let count = f64::from(u32::try_from(results.len())?);
    Ok(results.into_iter().sum::<Result<f64>>()? / count)
}

fn round_trips_over_many_flows(path: &Path) -> Result<f64> {
    on_every_cpu(path, |cpu, port| {
        let listener = path.listen(port)?;
        let open = (0..OPEN).map(|_| connect(&listener, path.addresses[0]));
        let (mut open, mut turn) = (open.collect::<Result<Vec<_>>>()?, 0);
        time_on(cpu, 2000, || {
            turn = (turn + 1) % OPEN;
            exchange(&mut open[turn])
        })
    })
}

fn connections_on_every_cpu(path: &Path) -> Result<f64> {
    on_every_cpu(path, |cpu, port| {
        let listener = path.listen(port)?;
        time_on(cpu, 480, || exchange(&mut connect(&listener, path.addresses[0])?))
    })
}

/// In microseconds by the clock, so that waiting for a lock counts too.
fn p99_beside_new_connections(path: &Path) -> Result<f64> {
    let listeners = [path.listen(PORT)?, path.listen(PORT + 1)?];
    let round_trips = || {
        pin(cpu()?)?;
        let mut ends = connect(&listeners[0], path.addresses[0])?;
        let timed = |_| {
            let start = Instant::now();
            exchange(&mut ends).map(|()| start.elapsed())
        };
        (0..3000).map(timed).collect::<Result<Vec<_>>>()
    };
    let mut times = path.client.enter(|| {
        // The new thread starts in this one's namespace.
        thread::scope(|scope| {
            let measuring = scope.spawn(round_trips);
            pin(cpus()?[0])?;
            while !measuring.is_finished() {
                exchange(&mut connect(&listeners[1], path.addresses[0])?)?;
            }
            measuring.join().expect("measuring does not panic")
        })
    })?;
    times.sort();
    Ok(times[times.len() * 99 / 100].as_secs_f64() * 1e6)
}
