//! `podlane uninstall`: takes away all that podlane has put on a node.

use std::{fs, io, net::Ipv4Addr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use axum::{Router, http::StatusCode, routing::get};
use podlane_cni::link;
use podlane_ipam::{Action, Api, Failure, Instance, tags};
use tokio::{net::TcpListener, sync::watch, time::sleep};

use super::output::{self, joined};
use crate::{
    api,
    cloud::Cloud,
    cluster,
    daemon::{
        Label,
        store::{self, Memory},
    },
    datapath,
    host::{Host, Link, Originals, Snapshot, files::STATE, install, sysctl},
    settings::Environment,
};

/// Remove podlane from this node, once its agent has stopped
///
/// The chart's cleanup.enabled runs this on every node.
#[derive(clap::Args)]
pub struct Args {
    /// Go on although pods use podlane; they lose their network
    #[arg(long)]
    force: bool,
    /// Leave the ENIs and addresses attached, for aws-node to adopt
    #[arg(long)]
    keep_enis: bool,
    /// Try until it works and then idle, answering the DaemonSet's probes
    #[arg(long)]
    stay: bool,
}

pub async fn run(args: &Args) -> Result<()> {
    if !args.stay {
        return uninstall(args).await;
    }
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, api::PORT)).await?;
    let (status, seen) = watch::channel(StatusCode::SERVICE_UNAVAILABLE);
    let ready = move || std::future::ready(*seen.borrow());
    let probes = Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready));
    tokio::spawn(axum::serve(listener, probes).into_future());
    while let Err(error) = uninstall(args).await {
        eprintln!("error: {error:#}");
        sleep(Duration::from_secs(5)).await;
    }
    status.send_replace(StatusCode::OK);
    std::future::pending().await
}

/// Each step is tried whatever became of the others. The stored state goes last and only after
/// success, so that another run can finish the job.
async fn uninstall(args: &Args) -> Result<()> {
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
        pods.is_empty() || args.force,
        "pods depend on podlane: {}; drain the node, or pass --force",
        joined(names)
    );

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
        restore(&host, &snapshot).await,
        if args.keep_enis { Ok(()) } else { Box::pin(give_back(&environment)).await },
        clear_node(&environment).await,
    ];
    let failures: Vec<_> =
        outcomes.into_iter().filter_map(|outcome| Some(format!("{:#}", outcome.err()?))).collect();
    ensure!(failures.is_empty(), "some of podlane is left: {}", failures.join("; "));
    match fs::remove_dir_all(STATE) {
        // In a container the folder is a mount point, and is only emptied.
        Err(error)
            if ![io::ErrorKind::ResourceBusy, io::ErrorKind::ReadOnlyFilesystem]
                .contains(&error.kind()) =>
        {
            bail!("cannot remove {STATE}: {error}")
        }
        _ => output::print("podlane is gone from this node"),
    }
}

async fn restore(host: &Host, snapshot: &Snapshot) -> Result<()> {
    let mut originals = Originals::read();
    // Writing this one overwrites each link's own.
    let forwarding = originals.sysctls.remove_entry(sysctl::FORWARDING);
    for (name, value) in forwarding.into_iter().chain(originals.sysctls) {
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
    node.clear().await.context("cannot clear the Node")
}

/// Deletes the ENIs that were made for this instance, and unassigns the pool's addresses on others.
async fn give_back(environment: &Environment) -> Result<()> {
    let Some((memory, ledger)) = Memory::read()?.zip(store::read_ledger()?) else { return Ok(()) };
    let instance = &memory.instance;
    let cloud = Cloud::connect(environment.ec2_endpoint.as_deref(), Some(&instance.region)).await?;
    let hint = "cannot give the ENIs back (--keep-enis leaves them)";
    for eni in cloud.enis(instance).await.context(hint)? {
        let (id, known) = (eni.id.clone(), ledger.eni(&eni.id));
        let is_ours = eni.tags.get(tags::INSTANCE) == Some(&instance.id)
            && known.is_none_or(|k| k.owner == podlane_ipam::Owner::Podlane);
        let actions = match eni.attachment.filter(|_| is_ours && id != instance.primary.id) {
            Some(attachment) => vec![
                Action::Detach { eni: id.clone(), attachment: attachment.id },
                Action::Delete { eni: id },
            ],
            None if id == instance.primary.id => {
                let (single, prefixes) =
                    eni.blocks.into_iter().partition::<Vec<_>, _>(|block| block.prefix_len() == 32);
                let lists = [single, prefixes].into_iter().filter(|blocks| !blocks.is_empty());
                lists.map(|blocks| Action::Unassign { eni: id.clone(), blocks }).collect()
            }
            None => Vec::new(),
        };
        for action in actions {
            insist(&cloud, instance, &action).await.context(hint)?;
        }
    }
    Ok(())
}

/// A detach takes some seconds, during which the delete is refused.
async fn insist(cloud: &Cloud, instance: &Instance, action: &Action) -> Result<()> {
    let mut attempts = 1..30;
    loop {
        match cloud.execute(instance, action).await {
            Ok(_) => return Ok(()),
            Err(failure) => {
                let may_pass = matches!(failure, Failure::Throttled)
                    || action.api() == Api::DeleteNetworkInterface;
                ensure!(may_pass && attempts.next().is_some(), "cannot {action}: {failure}");
            }
        }
        sleep(Duration::from_secs(1)).await;
    }
}
