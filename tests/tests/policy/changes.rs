//! Open connections while policies change, and while the agent dies.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use podlane_tests::{Connection, Protocol, Result, Stream, eventually};
use serde_json::{Value, json};

use crate::probe::{await_calls, await_cut, check_calls};
use crate::site::{Site, for_xa, labelled, policy};

fn from_namespaces(names: &[&str]) -> Value {
    let peers: Vec<_> =
        names.iter().map(|name| json!({"namespaceSelector": labelled("ns", name)})).collect();
    for_xa("Ingress", &json!([{"from": peers}]))
}

/// Connections to `xa` from its own node and from the other, directly and through its Service.
fn ways(
    site: &Site,
    clients: [&'static str; 2],
) -> Vec<(&'static str, Protocol, (std::net::IpAddr, u16))> {
    let xa = site.get("xa");
    let targets = Protocol::BOTH
        .map(|protocol| [(protocol, (xa.ip, 80)), (protocol, xa.through_service(80))])
        .concat();
    clients
        .into_iter()
        .flat_map(|client| targets.iter().map(move |&(protocol, to)| (client, protocol, to)))
        .collect()
}

fn streams(site: &Site, clients: [&'static str; 2]) -> Result<Vec<Stream>> {
    let start = |(client, protocol, to)| {
        Stream::with_pause(&site.get(client).netns, protocol, to, Duration::from_millis(20))
    };
    ways(site, clients).into_iter().map(start).collect()
}

/// The connections are older than the first policy.
pub fn a_change_cuts_only_the_connections_that_it_forbids(site: &Site) -> Result<()> {
    site.set_policies(&[])?;
    let spared = streams(site, ["ya", "yb"])?;
    let open = |(client, protocol, to)| Connection::open(&site.get(client).netns, protocol, to);
    let doomed = ways(site, ["za", "zb"]).into_iter().map(open).collect::<Result<Vec<_>>>()?;
    site.set_policies(&[from_namespaces(&["y", "z"])])?;
    doomed.iter().try_for_each(|connection| connection.round_trip().map(drop))?;
    site.set_policies(&[from_namespaces(&["y"]), for_xa("Egress", &json!([]))])?;
    doomed.iter().try_for_each(await_cut)?;
    spared.into_iter().try_for_each(|stream| stream.finish().map(drop))
}

/// Every edit makes a new generation of the maps. None of them allows the namespace `z`.
pub fn killing_the_agent_under_churn_opens_nothing(site: &Site) -> Result<()> {
    let name = site.set_policies(&[from_namespaces(&["y"])])? + "-0";
    let (xa, is_over) = (site.get("xa"), AtomicBool::new(false));
    let forbidden = ["za", "zb"].map(|client| (&site.get(client).netns, (xa.ip, 80), false));
    let (spared, cluster) = (streams(site, ["ya", "yb"])?, &site.cluster);
    thread::scope(|scope| {
        let knocking = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                check_calls(&forbidden.repeat(10))?;
            }
            Ok(())
        });
        let editing = scope.spawn(|| {
            let mut rounds = (0..).take_while(|_| !is_over.load(Relaxed));
            rounds.try_for_each(|round| {
                cluster.apply(&[policy(&name, &from_namespaces(&["y", &format!("n{round}")]))])
            })
        });
        let killing = (0..4).try_for_each(|_| {
            // A new pod is spared the pause that kubelet makes before it restarts a container.
            let pod = cluster.agent_pod("node1")?;
            eventually("an agent to kill", || cluster.signal_agent("node1", "SIGKILL"))?;
            cluster.run(&format!("delete --namespace kube-system pod {pod}"))?;
            cluster.wait_until_ready()
        });
        is_over.store(true, Relaxed);
        [knocking, editing]
            .into_iter()
            .try_for_each(|thread| thread.join().expect("it does not panic"))
            .and(killing)
    })?;
    spared.into_iter().try_for_each(|stream| stream.finish().map(drop))?;

    cluster.signal_agent("node1", "SIGSTOP")?;
    cluster.apply(&[policy(&name, &from_namespaces(&["z"]))])?;
    // Both are on that node. The other, which is up to date, would deny its own pod of `y` at once.
    let (y, z) = (&site.get("yb").netns, &site.get("za").netns);
    check_calls(&[(y, (xa.ip, 80), true), (z, (xa.ip, 80), false)])?;
    cluster.signal_agent("node1", "SIGKILL")?;
    await_calls(&[(y, (xa.ip, 80), false), (z, (xa.ip, 80), true)])?;
    cluster.wait_until_ready()
}
