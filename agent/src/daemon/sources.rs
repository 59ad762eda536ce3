//! The tasks that watch for what has no notification of its own.

use std::{
    fs,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use aya::Ebpf;
use aya_log::EbpfLogger;
use podlane_abi::IpFamily;
use podlane_ipam::Topology;
use tokio::{
    sync::{mpsc::UnboundedSender, watch},
    task::block_in_place,
    time::sleep,
};
use tracing::warn;

use super::{event::Event, model::Model};
use crate::{
    cloud::Cloud,
    firewall::{self, Exemptions, Ruleset},
    host::processes::{OtherDaemons, Scanner},
    readable,
    settings::{Environment, ServiceMode, Texts},
    traffic,
};

/// Reloads the settings once their files have changed and then stood still, since an editor may be
/// half way through writing one. The first round reloads too, in case they changed during start-up.
pub async fn settings(
    files: Vec<PathBuf>,
    environment: Environment,
    events: UnboundedSender<Event>,
) {
    let stamp = |file: &PathBuf| fs::metadata(file).and_then(|m| Ok((m.modified()?, m.len()))).ok();
    let stamps = || files.iter().map(stamp).collect::<Vec<_>>();
    let mut loaded = Vec::new();
    loop {
        let seen = stamps();
        let is_new = seen != loaded;
        sleep(Duration::from_millis(if is_new { 200 } else { 1000 })).await;
        if is_new && stamps() == seen {
            loaded = seen;
            let load = |texts: Texts| Ok((Box::new(texts.load(&environment)?.settings), texts));
            let settings = Texts::read(&files).and_then(load);
            let _ = events.send(Event::Settings(settings.map_err(Into::into)));
        }
    }
}

/// Starts to follow the VPC's subnets and routes, for as long as the returned switch is on.
pub fn topology(
    cloud: &Cloud,
    model: &Model,
    events: &UnboundedSender<Event>,
) -> watch::Sender<bool> {
    let (switch, is_on) = watch::channel(model.configuration.settings().traffic.enabled);
    let (vpc, events) = (model.configuration.cache().instance.vpc_id.clone(), events.clone());
    let report = move |topology: Topology| drop(events.send(Event::Topology(topology.into())));
    tokio::spawn(traffic::follow_topology(
        cloud.clone(),
        vpc,
        model.topology.clone(),
        is_on,
        report,
    ));
    switch
}

pub fn other_daemons() -> watch::Receiver<OtherDaemons> {
    let mut scanner = Scanner::default();
    let (sender, receiver) = watch::channel(scanner.scan());
    // Reading /proc takes a while on a busy node.
    thread::spawn(move || {
        loop {
            thread::sleep(Duration::from_secs(2));
            let seen = scanner.scan();
            sender.send_if_modified(|known| std::mem::replace(known, seen) != seen);
        }
    });
    receiver
}

/// Returns the firewall's rules, and from then on reports each change. Legacy iptables announces
/// none, so they are read every second, or every two if that takes long.
pub fn firewall(
    families: &'static [IpFamily],
    services: ServiceMode,
    events: UnboundedSender<Event>,
) -> Ruleset {
    let mut reader = firewall::Reader::new(families);
    if services == ServiceMode::Hybrid {
        block_in_place(|| reader.include_service_chains());
    }
    let first = block_in_place(|| reader.read());
    let needs_markers = |ruleset: &_| Exemptions::of(ruleset, |_| false).has_misplaced_markers();
    let (mut known, mut lacks_markers, mut took) =
        (first.clone(), needs_markers(&first), Duration::ZERO);
    thread::spawn(move || {
        loop {
            thread::sleep((took * 20).clamp(Duration::from_secs(1), Duration::from_secs(2)));
            let start = Instant::now();
            let ruleset = reader.read();
            took = start.elapsed();
            let is_new = ruleset != known;
            if is_new {
                lacks_markers = needs_markers(&ruleset);
            }
            known = ruleset.clone();
            // Between two looks, the agent may have placed its markers and a reload may have removed them.
            if is_new || lacks_markers {
                let _ = events.send(Event::Firewall(ruleset));
            }
        }
    });
    first
}

/// Passes the programs' log lines on to tracing.
pub async fn program_log(mut object: Ebpf) {
    let relay = async {
        let mut logger = EbpfLogger::init(&mut object)?;
        drop(object);
        let lines = readable::watch(&logger)?;
        while let Ok(mut ready) = lines.readable().await {
            logger.flush();
            ready.clear_ready();
        }
        anyhow::Ok(())
    };
    if let Err(error) = relay.await {
        warn!(error = format!("{error:#}"), "cannot read the programs' log");
    }
}
