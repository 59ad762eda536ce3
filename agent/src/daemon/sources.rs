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
use podlane_ipam::{Ipv6Facts, Mac, Topology};
use tokio::{
    sync::{mpsc::UnboundedSender, watch},
    task::block_in_place,
    time::sleep,
};
use tracing::{debug, warn};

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

/// Starts the tasks that follow what IMDS says. `is_cached` says that the instance is known only from
/// an earlier agent.
pub fn follow_instance(
    cloud: &Cloud,
    model: &Model,
    is_cached: bool,
    events: &UnboundedSender<Event>,
) {
    let (known, settings) = (&model.configuration.cache().instance, model.configuration.settings());
    let (mac, provisions) = (known.primary.mac, settings.addresses.housekeeping.provisions);
    tokio::spawn(instance(cloud.clone(), mac, is_cached, events.clone()));
    tokio::spawn(eni_changes(cloud.clone(), mac, provisions, events.clone()));
    tokio::spawn(addresses(cloud.clone(), model.inventory.ip_family().has_ipv6(), events.clone()));
    if model.inventory.families().contains(&IpFamily::V6) {
        tokio::spawn(ipv6_facts(cloud.clone(), mac, known.ipv6.clone(), events.clone()));
    }
}

/// Follows the VPC's ranges. A cached instance is first learnt anew, as its tags may be old.
async fn instance(cloud: Cloud, mac: Mac, mut is_cached: bool, events: UnboundedSender<Event>) {
    loop {
        let news = if is_cached {
            cloud.instance().await.map(|instance| Event::Instance(instance.into()))
        } else {
            cloud.vpc_ranges(mac).await.map(Event::VpcRanges)
        };
        let pause = if news.is_err() && is_cached { fastrand::u64(30..90) } else { 10 };
        match news {
            Ok(event) => {
                is_cached = false;
                let _ = events.send(event);
            }
            Err(error) => debug!(error = error.to_string(), "cannot refresh the instance's facts"),
        }
        sleep(Duration::from_secs(pause)).await;
    }
}

/// Follows the VPC's IPv6 ranges, and the primary ENI's IPv6 addresses.
async fn ipv6_facts(cloud: Cloud, mac: Mac, mut known: Ipv6Facts, events: UnboundedSender<Event>) {
    loop {
        sleep(Duration::from_secs(30)).await;
        if let Ok(facts) = cloud.ipv6_facts(mac).await
            && std::mem::replace(&mut known, facts) != known
        {
            let _ = events.send(Event::Ipv6Facts(known.clone()));
        }
    }
}

/// Tells when IMDS shows that somebody else has changed the primary ENI's security groups, or any
/// ENI of a node on which podlane changes none itself. Asking IMDS costs the account nothing.
async fn eni_changes(cloud: Cloud, primary: Mac, provisions: bool, events: UnboundedSender<Event>) {
    let look = async || {
        let enis = if provisions { Vec::new() } else { cloud.enis_in_imds().await.ok()? };
        Some((cloud.security_groups_in_imds(primary).await.ok()?, enis))
    };
    let mut known = None;
    loop {
        if let Some(seen) = look().await
            && known.replace(seen.clone()).is_some_and(|before| before != seen)
        {
            let _ = events.send(Event::EnisChanged);
        }
        sleep(Duration::from_secs(10)).await;
    }
}

/// Passes on which addresses IMDS lists, so that one that was unassigned from outside goes to no pod.
async fn addresses(cloud: Cloud, with_ipv6: bool, events: UnboundedSender<Event>) {
    loop {
        if let Ok(listing) = cloud.addresses_in_imds(with_ipv6).await {
            let _ = events.send(Event::ListedInImds(listing));
        }
        sleep(Duration::from_secs(5)).await;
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
    let (mut known, mut took) = (first.clone(), Duration::ZERO);
    thread::spawn(move || {
        loop {
            thread::sleep((took * 20).clamp(Duration::from_secs(1), Duration::from_secs(2)));
            let start = Instant::now();
            let ruleset = reader.read();
            took = start.elapsed();
            // Between two looks, the agent may have placed its markers and a reload may have removed them.
            if ruleset != known || Exemptions::of(&ruleset, |_| false).has_misplaced_markers() {
                known = ruleset.clone();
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
