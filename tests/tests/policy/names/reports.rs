//! What an operator is told about hosts.

use podlane_tests::{Connection, Protocol, Result, ensure, eventually};

use super::{Client, Host, PORT, allow_open_domain, egress, name_rule, open_domain};
use crate::commands::has_line;
use crate::probe::check_calls;
use crate::site::{Site, pod};

pub fn the_commands_the_log_and_an_event_name_the_host(site: &Site) -> Result<()> {
    let [open, closed, unasked] = Host::several(site)?;
    let (cluster, open_name, closed_name) =
        (&site.cluster, open.name("open"), closed.name("closed"));
    cluster.set_zone(&(open.records("open") + &closed.records("closed")))?;
    let explain = |name: &str| cluster.run(&format!("podlane explain x/xb {name}:{PORT}"));
    site.set_policies(&[egress(&[name_rule(&[open_domain()])])])?;
    let refusal = explain(&open_name).err().map(|error| error.to_string()).unwrap_or_default();
    has_line(&refusal, &["the client cannot reach that resolver"])?;

    let policy = allow_open_domain(site)?;
    has_line(&explain(&open_name)?, &[&open_name, &open.address.to_string()])?;
    let refusal = explain(&closed_name).err().map(|error| error.to_string()).unwrap_or_default();
    has_line(&refusal, &[&policy])?;
    check_calls(&[open.called_by(site, "xb", false)])?;

    Client::Glibc.look_up(site, "xb", &open_name, &open)?;
    Client::Glibc.look_up(site, "xb", &closed_name, &closed)?;
    let _connection = Connection::open(&site.get("xb").netns, Protocol::Tcp, (open.address, PORT))?;
    check_calls(&[&closed, &unasked].map(|host| host.called_by(site, "xb", false)))?;
    let flows = cluster.run("podlane flows --namespace x --pod xb")?;
    has_line(&flows, &["node2", "x/xb", &open_name, "established"])?;
    has_line(&flows, &[&closed_name, &policy, "no rule allows this port for the name"])?;
    has_line(&flows, &[&format!("{}:{PORT}", unasked.address), &policy, "never asked"])?;
    has_line(&cluster.run("podlane observe --pod x/xb --seconds 1")?, &["x/xb", &open_name])?;
    has_line(&cluster.run("podlane drops --namespace x")?, &[&policy, "egress"])?;
    let elsewhere = cluster.run("podlane drops --namespace z")?;
    ensure!(!elsewhere.contains(&policy), "{elsewhere}");
    has_line(
        &site.lab.agent("node2")?.get(9712, "/metrics")?.1,
        &["podlane_dns_answers_total", "read"],
    )?;

    // The other pods have had their Event for this minute.
    site.start(&pod("fresh", "node2", "sleep 86400"))?;
    Client::Busybox.look_up(site, "fresh", &closed_name, &closed)?;
    let fresh = site.lab.netns("fresh")?;
    check_calls(&[(&fresh, (closed.address, PORT), false)])?;
    site.await_event(&["ConnectionDenied", "pod/fresh", &closed_name, &policy])?;

    cluster.run(&format!("annotate --namespace x anp/{policy} podlane.io/policy-mode=audit"))?;
    eventually("the audit to log the host", || {
        Connection::once(&fresh, Protocol::Tcp, (closed.address, PORT))?;
        has_line(&cluster.agent_log("node2"), &["would deny a connection", &closed_name, &policy])
    })?;
    cluster.run("delete pod --namespace x fresh").map(drop)
}
