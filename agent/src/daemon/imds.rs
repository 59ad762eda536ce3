//! The tasks that follow what IMDS says of the instance.

use std::time::Duration;

use podlane_abi::IpFamily;
use podlane_ipam::{Ipv6Facts, Mac};
use tokio::{
    sync::{mpsc::UnboundedSender, watch},
    time::{sleep, timeout},
};
use tracing::debug;

use super::{event::Event, model::Model};
use crate::{
    cloud::Cloud,
    notices::{Notices, Problem},
};

/// What decides how the node's addresses are polled.
#[derive(Clone, Copy, PartialEq)]
pub struct PoolOutline {
    pub enis: u32,
    pub may_have_prefixes: bool,
    /// A pod is bound to the node, and has no address yet.
    pub expects_pods: bool,
}

/// Starts the tasks that follow what IMDS says. `is_cached` says that the instance is known only from
/// an earlier agent.
pub fn follow(
    cloud: &Cloud,
    model: &Model,
    is_cached: bool,
    notices: &Notices,
    events: &UnboundedSender<Event>,
) -> watch::Sender<PoolOutline> {
    let (known, settings) = (&model.configuration.cache().instance, model.configuration.settings());
    let (mac, provisions) = (known.primary.mac, settings.addresses.housekeeping.provisions);
    tokio::spawn(instance(cloud.clone(), mac, is_cached, events.clone()));
    tokio::spawn(eni_changes(cloud.clone(), mac, provisions, events.clone()));
    let (outline, pools) =
        watch::channel(PoolOutline { enis: 0, may_have_prefixes: true, expects_pods: false });
    tokio::spawn(addresses(
        cloud.clone(),
        model.inventory.ip_family().has_ipv6(),
        pools,
        notices.clone(),
        events.clone(),
    ));
    if model.inventory.families().contains(&IpFamily::V6) {
        tokio::spawn(ipv6_facts(cloud.clone(), mac, known.ipv6.clone(), events.clone()));
    }
    outline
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
///
/// The requests are most of what an idle agent does, so a node with many ENIs waits longer between two polls. A pod that
/// is on its way to an address ends that wait.
async fn addresses(
    cloud: Cloud,
    with_ipv6: bool,
    mut pools: watch::Receiver<PoolOutline>,
    notices: Notices,
    events: UnboundedSender<Event>,
) {
    const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
    const PAUSE_FOR_AN_ENI: Duration = Duration::from_secs(2);
    /// A single poll can fail while an ENI comes or goes.
    const TOLERATED_FAILURES: u32 = 2;
    let mut failures = 0;
    loop {
        let PoolOutline { enis, may_have_prefixes, .. } = *pools.borrow();
        let listing = cloud.addresses_in_imds(may_have_prefixes, with_ipv6).await;
        failures = if listing.is_ok() { 0 } else { failures + 1 };
        let explain = |error| {
            format!(
                "IMDS does not list the node's addresses, so one that is unassigned from outside may go to a pod: {error}"
            )
        };
        let problem = listing.as_ref().err().filter(|_| failures > TOLERATED_FAILURES).map(explain);
        notices.set_announcing_once(Problem::ImdsUnreachable, problem);
        // A listing without prefixes would cast doubt on one that has come meanwhile.
        if let Some(listing) =
            listing.ok().filter(|_| may_have_prefixes || !pools.borrow().may_have_prefixes)
        {
            let _ = events.send(Event::ListedInImds(listing));
        }
        let pods_arrive =
            timeout(enis * PAUSE_FOR_AN_ENI, pools.wait_for(|pools| pools.expects_pods));
        tokio::join!(sleep(SHORTEST_PAUSE), async { drop(pods_arrive.await) });
    }
}
