//! Bytes by workload and peer. The programs count them, the [`Accountant`] notes whose they are, and
//! [`follow_topology`] reads the routes that decide their classes.

mod accountant;
mod topology;

pub use accountant::Accountant;
use anyhow::Result;
use podlane_messages::{report::ServiceName, traffic::NodeTraffic};
use podlane_state::{
    accounts::{Accounts, CountedEnd, Counts, Owner},
    peer_classes,
};
pub use topology::follow_topology;

use crate::{clock, datapath, store};

/// The counts and their owners. This needs no agent.
pub fn read() -> Result<(Accounts, Counts)> {
    // In this order, a pod that goes meanwhile is found in exactly one of the two.
    let counts = datapath::traffic_counts()?;
    Ok((store::read_accounts()?.unwrap_or_else(|| Accounts::starting_at(clock::second())), counts))
}

/// `services` names the frontends that the accountant has not come to yet.
pub fn report(namespace: Option<&str>, services: &[ServiceName]) -> Result<NodeTraffic> {
    let (mut accounts, counts) = read()?;
    for &source in counts.keys().filter(|it| matches!(it, CountedEnd::Frontend(..))) {
        accounts.open(source, service_at(source, services));
    }
    let mut traffic = accounts.rows(&counts);
    traffic.retain(|row| namespace.is_none_or(|it| it == row.namespace));
    let limitations = if datapath::is_counting_off()? {
        vec!["traffic.enabled is false, so no further byte is counted".to_owned()]
    } else {
        peer_classes::limitations(&store::read_topology()?)
    };
    Ok(NodeTraffic {
        traffic,
        seconds: clock::second().saturating_sub(accounts.since),
        limitations,
        encrypts: store::read_node_cache()?
            .and_then(|it| it.instance.features)
            .map(|it| it.encrypts),
    })
}

fn service_at(source: CountedEnd, services: &[ServiceName]) -> Owner {
    let CountedEnd::Frontend(frontend, protocol) = source else { return Owner::service(None) };
    let at_port =
        || services.iter().filter(|it| (it.port, it.protocol) == (frontend.port(), protocol));
    let found = at_port().find(|it| it.address == frontend.ip());
    let found = found.or_else(|| at_port().find(|it| it.address.is_unspecified()));
    Owner::service(found.map(|it| it.name.as_str()))
}
