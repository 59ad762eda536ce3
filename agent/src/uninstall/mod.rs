//! Takes away all that podlane has put on a node.

mod addresses;
mod guard;

use std::{fs, io, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use axum::{Router, http::StatusCode, routing::get};
use backon::{ConstantBuilder, Retryable};
use podlane_cni::link;
use podlane_messages::output::{self, joined};
use tokio::sync::watch;

pub use self::guard::refuse_while_nodes_are_served;
use crate::{
    api, cluster, datapath,
    host::{
        Host, Link, Originals, Snapshot,
        files::{LASTING, STATE},
        install, nat, sysctl,
    },
    listener,
    pod::Label,
    policy,
    settings::Environment,
    store,
};

pub struct Options {
    /// Go on although pods use podlane.
    pub force: bool,
    pub keep_enis: bool,
}

/// Tries until it works and then idles, as the pod of a DaemonSet must. It is ready once the node is clean.
pub async fn run_and_stay(options: &Options) -> Result<()> {
    let port = listener::bind(api::PORT).await?;
    let (status, seen) = watch::channel(StatusCode::SERVICE_UNAVAILABLE);
    let ready = move || std::future::ready(*seen.borrow());
    let probes = Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready));
    tokio::spawn(listener::serve(port, probes));
    let pauses = ConstantBuilder::new().with_delay(Duration::from_secs(5)).without_max_times();
    (|| run(options)).retry(pauses).notify(|error, _| eprintln!("error: {error:#}")).await?;
    status.send_replace(StatusCode::OK);
    std::future::pending().await
}

/// Each step is tried whatever became of the others. The stored state goes last and only after
/// success, so that another run can finish the job.
pub async fn run(options: &Options) -> Result<()> {
    let _lock = store::lock().context("stop the agent first")?;
    let (host, environment) = (Host::connect()?, Environment::from_process()?);
    let snapshot = host.snapshot().await?;
    let pods: Vec<_> = snapshot
        .links
        .values()
        .filter_map(|link| Some((link, Label::parse(&link.alias)?)))
        .collect();
    let names = pods
        .iter()
        .map(|(_, label)| label.name.as_ref().map_or(label.key.to_string(), ToString::to_string));
    ensure!(
        pods.is_empty() || options.force,
        "pods depend on podlane: {}; drain the node, or pass --force",
        joined(names)
    );

    // After a reboot only the conflist says that podlane had the node, and it is the first to go.
    let mark = Path::new(STATE).join("leaving");
    if Path::new(install::CONFLIST).exists() || store::read_node_cache()?.is_some() {
        fs::write(&mark, "")?;
    }
    let give_back = async {
        if mark.exists() && !options.keep_enis {
            let given = addresses::give_back(&environment, &snapshot).await;
            given.context("cannot give the ENIs back (--keep-enis leaves them)")?;
        }
        Ok(())
    };
    let outcomes = [
        install::remove(),
        pods.iter()
            .try_for_each(|(link, _)| link::delete(&link.name))
            .context("cannot delete a pod's veth"),
        datapath::detach_all(
            &host,
            snapshot.links.values().filter(|link| pods.iter().all(|pod| pod.0.index != link.index)),
        )
        .await,
        host.delete_paths(&snapshot).await,
        nat::remove(),
        restore(&host, &snapshot).await,
        Box::pin(give_back).await,
        clear_node(&environment).await,
    ];
    let failures: Vec<_> =
        outcomes.into_iter().filter_map(|outcome| Some(format!("{:#}", outcome.err()?))).collect();
    ensure!(failures.is_empty(), "some of podlane is left: {}", failures.join("; "));
    [LASTING, STATE].into_iter().try_for_each(remove_folder)?;
    output::print("podlane is gone from this node")
}

fn remove_folder(folder: &str) -> Result<()> {
    use io::ErrorKind::{NotFound, ReadOnlyFilesystem, ResourceBusy};
    match fs::remove_dir_all(folder) {
        // In a container the folder is a mount point, and is only emptied.
        Err(error) if ![NotFound, ResourceBusy, ReadOnlyFilesystem].contains(&error.kind()) => {
            bail!("cannot remove {folder}: {error}")
        }
        _ => Ok(()),
    }
}

async fn restore(host: &Host, snapshot: &Snapshot) -> Result<()> {
    let mut originals = Originals::read();
    // Writing these overwrites each link's own. IPv6's must also be off before `accept_ra` goes back.
    let forwarding = [sysctl::FORWARDING, sysctl::IPV6_FORWARDING]
        .map(|name| originals.sysctls.remove_entry(name));
    for (name, value) in forwarding.into_iter().flatten().chain(originals.sysctls) {
        if sysctl::get(&name).is_some() {
            sysctl::set(&name, value)?;
        }
    }
    let mtus =
        originals.mtus.iter().filter_map(|(name, &mtu)| Some((snapshot.links.get(name)?, mtu)));
    for (link, mtu) in mtus.collect::<Vec<(&Link, u32)>>() {
        host.set_mtu(link, mtu).await?;
    }
    Ok(())
}

async fn clear_node(environment: &Environment) -> Result<()> {
    let Some(node) = cluster::connect(environment)? else { return Ok(()) };
    node.clear().await.context("cannot clear the Node")?;
    policy::withdraw_identities(&node).await.context("cannot delete the node's PodIdentities")
}
