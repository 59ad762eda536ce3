//! What `observe` says of a connection.

use std::collections::BTreeSet;
use std::time::Duration;

use podlane_tests::*;
use serde_json::{Value, json};

use super::{Site, knock, with_traffic};
use crate::meter::PORT;

const NOBODY_LISTENS: u16 = 7001;
const IGNORED: u16 = 7002;
const ABORTED: u16 = 7003;

pub fn each_connection_is_shown_once_with_its_outcome_bytes_workloads_and_zones(
    site: &Site,
) -> Result<()> {
    let (web, open, db) =
        (site.pod("web", "node1")?, site.pod("open", "node2")?, site.pod("hidden-db", "node2")?);
    let (_servers, service) = (
        [Echo::start(&open.netns, PORT)?, Echo::start(&open.netns, ABORTED)?],
        site.cluster_ip("blue", "open")?,
    );
    let ignore = format!(
        "table ip deaf {{ chain in {{ type filter hook input priority 0; tcp dport {IGNORED} drop; }}; }}\n"
    );
    open.netns.enter(|| std::process::Command::new("nft").args(["-f", "-"]).feed(&ignore))?;
    let traffic = || {
        transfer(&web.netns, (service, PORT), 50_000)?;
        for server in [(open.ip, NOBODY_LISTENS), (open.ip, IGNORED), (db.ip, PORT)] {
            ensure!(!knock(&web, server)?);
        }
        Ok(Connection::open(&web.netns, Protocol::Tcp, (open.ip, ABORTED))?
            .socket
            .set_linger(Some(Duration::ZERO))?)
    };
    // The first goes by exec, and the others by Queries.
    for (user, scope) in [("admin", ""), ("admin", " -n red"), ("red", " -n red")] {
        let printed = with_traffic(traffic, || {
            site.podlane(user, &format!("observe --seconds 3 -o json{scope}"))
        })?;
        let records =
            printed.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        let mut seen = BTreeSet::new();
        for record in records.iter().filter(|it| it["source"]["workload"] == "web") {
            let key = json!([
                record["verdict"],
                record["source"]["port"],
                record["destination"]["address"],
                record["destination"]["port"]
            ]);
            ensure!(seen.insert(key.to_string()), "{user}{scope}: {key} is shown twice");
        }
        let last_of = |address, port: u16| {
            let is_meant = |it: &&Value| {
                it["destination"]["address"] == json!(address) && it["destination"]["port"] == port
            };
            records
                .iter()
                .filter(is_meant)
                .max_by_key(|it| it["verdict"] == "closed")
                .with_context(|| format!("{user}{scope}: nothing for {port} in\n{printed}"))
        };
        for (address, port, outcome) in [
            (service, PORT, "answered"),
            (open.ip, NOBODY_LISTENS, "refused"),
            (open.ip, IGNORED, "unanswered"),
            (open.ip, ABORTED, "reset"),
            (db.ip, PORT, "denied"),
        ] {
            let record = last_of(address, port)?;
            ensure!(record["outcome"] == outcome, "{user}{scope}: {record}");
        }
        let record = last_of(service, PORT)?;
        let ends = ["source", "backend"].map(|end| {
            json!([record[end]["workload"], record[end]["workload_kind"], record[end]["zone"]])
        });
        ensure!(
            json!(ends)
                == json!([
                    ["web", "Deployment", "us-west-2a"],
                    ["open", "Deployment", "us-west-2b"]
                ]),
            "{record}"
        );
        ensure!(record["backend"]["name"] == format!("blue/{}", open.name), "{record}");
        ensure!(
            ["sent_bytes", "received_bytes"]
                .iter()
                .all(|it| (Some(50_000)..Some(55_000)).contains(&record[it].as_u64())),
            "{record}"
        );
    }
    Ok(())
}
