//! `kubectl podlane explain` says of each case of the table what real traffic does, and
//! `kubectl podlane connectivity` finds the cluster sound.

use std::collections::BTreeSet;
use std::net::IpAddr;

use podlane_tests::{
    Connection, Echo, Explained, Family, INTERNET, Protocol, Result, bail, ensure, explain,
};

use crate::objects::PORT;
use crate::table::scenarios;
use crate::testbed::Testbed;

/// In the form in which the table states it.
fn describe(testbed: &Testbed, Explained { verdict, client, server }: &Explained) -> String {
    let name = |address: IpAddr| {
        let host = testbed.hosts.iter().find(|(_, host)| host.ips.contains(&address));
        host.map_or(address.to_string(), |(name, _)| (*name).to_owned())
    };
    match verdict.as_str() {
        "refused" | "dropped" => verdict.clone(),
        // It does not claim to know whether a program listens, and here none does.
        _ if server.port() < PORT => "refused".into(),
        _ => format!("{} saw {}", name(server.ip()), name(*client)),
    }
}

pub fn it_agrees_with_the_table(testbed: &Testbed) -> Result<()> {
    let scenarios = scenarios(testbed);
    let cases: Vec<_> =
        scenarios.iter().flat_map(|it| Protocol::BOTH.map(|protocol| (it, protocol))).collect();
    let connections: Vec<_> = cases
        .iter()
        .map(|&(it, protocol)| {
            (testbed.ip_in(it.client, Family::of(it.target.0)), it.target.into(), protocol)
        })
        .collect();
    let mut mismatches = Vec::new();
    for ((scenario, protocol), outcomes) in
        cases.iter().zip(explain(&testbed.cluster, &connections)?)
    {
        let found: BTreeSet<_> =
            outcomes.iter().map(|outcome| describe(testbed, outcome)).collect();
        let found = Vec::from_iter(found).join(", ");
        mismatches
            .extend((found != scenario.expected).then(|| scenario.mismatch(*protocol, &found)));
    }
    ensure!(mismatches.is_empty(), "{} cases:\n{}", mismatches.len(), mismatches.join("\n"));
    Ok(())
}

pub fn the_probes_are_answered(testbed: &Testbed) -> Result<()> {
    let said = testbed.cluster.run("podlane connectivity")?;
    ensure!(said.contains("Between nodes") && said.contains("To a Service"), "{said}");
    Ok(())
}

pub fn both_follow_an_ipv6_pods_ipv4_egress(testbed: &Testbed) -> Result<()> {
    let outside = (INTERNET, PORT + 2);
    let _server = Echo::named("internet", testbed.netns("internet"), outside)?;
    let seen = Connection::once(testbed.netns("client"), Protocol::Tcp, outside)?.source;
    let connection = (testbed.ip("client"), outside.into(), Protocol::Tcp);
    let outcomes = explain(&testbed.cluster, &[connection])?.remove(0);
    let [Explained { verdict, client, .. }] = &outcomes[..] else { bail!("{outcomes:?}") };
    ensure!((verdict.as_str(), *client) == ("leaves", seen.ip()), "{outcomes:?}, but {seen} came");
    let said = testbed.cluster.run(&format!("podlane connectivity --outside {}", connection.1))?;
    ensure!(said.contains("To the outside"), "{said}");
    Ok(())
}
