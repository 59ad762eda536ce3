//! Asking `kubectl podlane explain` about many connections at once.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use podlane_lab::{Cluster, Protocol, Run};
use serde_json::Value;

/// One way in which a connection could end.
#[derive(Debug)]
pub struct Explained {
    pub verdict: String,
    /// As the server would see it.
    pub client: IpAddr,
    pub server: SocketAddr,
}

/// The ways in which each connection could end. Outside clients reach external addresses by node1.
pub fn explain(
    cluster: &Cluster,
    connections: &[(IpAddr, SocketAddr, Protocol)],
) -> Result<Vec<Vec<Explained>>> {
    let lines: Vec<_> = connections
        .iter()
        .map(|(from, to, protocol)| format!("{from} {to}/{protocol:?}"))
        .collect();
    let mut command = cluster.client("kubectl")?;
    command.args("podlane explain --file - --via node1 --timeout 90 --output json".split(' '));
    let ran = command.output_for(lines.join("\n").as_bytes())?;
    let said = || String::from_utf8_lossy(&ran.stderr).into_owned();
    let all: Vec<Value> = serde_json::from_slice(&ran.stdout).with_context(said)?;
    ensure!(
        all.len() == lines.len()
            && ran.status.success() == all.iter().all(|it| it["works"] == true)
    );
    let read = |outcome: &Value| {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        ensure!(outcome["verdict"] != "unknown", "{outcome}");
        Ok(Explained {
            verdict: text(&outcome["verdict"]),
            client: text(&outcome["packet"]["source"]).parse()?,
            server: text(&outcome["packet"]["destination"]).parse()?,
        })
    };
    all.iter()
        .map(|it| it["outcomes"].as_array().into_iter().flatten().map(read).collect())
        .collect()
}
