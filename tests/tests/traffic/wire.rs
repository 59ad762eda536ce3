//! podlane's counts against the lab's, for every path and class.

use std::net::IpAddr;

use podlane_tests::*;
use serde_json::Value;

use crate::meter::{self, PORT, mixed_traffic};
use crate::{Bytes, bytes_in, ensure_agreement, growth};

/// node1 and node2 are in a public subnet. node3 is in another zone, and has only a NAT gateway in the first. node4
/// has that too, and gateway endpoints.
fn vpc() -> Spec {
    let private =
        |name, range| SubnetSpec::new(name, range).zone("us-west-2b").nat_gateway_in("main");
    Spec::workers(2)
        .node(NodeSpec::new("node3").subnet("private"))
        .node(NodeSpec::new("node4").subnet("linked"))
        .subnet(private("private", "10.0.32.0/19"))
        .subnet(private("linked", "10.0.64.0/19").endpoints())
}

fn report(lab: &TestLab, node: &str) -> Result<Value> {
    lab.podlane(node, &["traffic"])
}

fn await_routes(lab: &TestLab, node: &str) -> Result<()> {
    eventually("the routes to be in the maps", || {
        let limitations = report(lab, node)?["limitations"].take();
        ensure!(limitations.as_array().is_some_and(Vec::is_empty), "{limitations}");
        // The agent's loop puts them there before it answers anything else.
        lab.podlane(node, &["status"]).map(drop)
    })
}

/// The growth of a pod's count for one class, and of all its counts.
struct Reading<'a> {
    lab: &'a TestLab,
    pod: Pod,
    before: Value,
}

impl<'a> Reading<'a> {
    fn begin(lab: &'a TestLab, pod: &str) -> Result<Self> {
        let pod = lab.pod(pod)?;
        Ok(Self { before: report(lab, &pod.node)?, lab, pod })
    }

    /// Nothing may have been counted a second time in another class.
    fn ensure(&self, what: &str, class: &str, metered: Bytes) -> Result<()> {
        let after = report(self.lab, &self.pod.node)?;
        [Some(class), None].into_iter().try_for_each(|peer| {
            let [before, after] =
                [&self.before, &after].map(|it| bytes_in(it, &self.pod.name, peer));
            ensure_agreement(
                &format!("{what}, {} as {peer:?}", self.pod.name),
                growth(before, after),
                metered,
            )
        })
    }
}

/// `server` is the pod or the host that has `address`.
fn compare(
    lab: &TestLab,
    client: &str,
    (server, address): (&str, IpAddr),
    class: &str,
) -> Result<()> {
    let _server = Echo::named(server, &lab.netns(server)?, (address, PORT))?;
    let (readings, netns) =
        ([client, server].map(|pod| Reading::begin(lab, pod)), lab.netns(client)?);
    let sizes: &[_] = if ["node", "zone", "other-zone"].contains(&class) {
        &[1, 1200, 20_000]
    } else {
        &[1, 1200]
    };
    let work = || mixed_traffic(&netns, (address, PORT), sizes);
    let [sent, received] = match class {
        "node" => meter::in_the_client(lab, client, address, work)?,
        _ => meter::on_the_wire(lab, address, work)?,
    };
    let what = format!("{client} to {server} at {address}");
    ensure!(readings.iter().any(Result::is_ok), "neither end is a pod");
    let ends = readings.iter().zip([[sent, received], [received, sent]]);
    ends.filter_map(|(reading, bytes)| Some((reading.as_ref().ok()?, bytes)))
        .try_for_each(|(it, bytes)| it.ensure(&what, class, bytes))
}

fn every_class(lab: &TestLab) -> Result<()> {
    let mut cases = vec![
        ("c", ("internet", INTERNET), "nat-gateway"),
        ("c", ("internet", S3), "nat-gateway"),
        ("d", ("internet", S3), "s3"),
        ("d", ("internet", DYNAMODB), "dynamodb"),
        ("c", ("internet", Family::V6.twin(INTERNET)), "internet"),
    ];
    for family in Family::BOTH {
        for (client, server, class) in [
            ("a", "beside", "node"),
            ("a", "node1", "node"),
            ("a", "b", "zone"),
            ("a", "c", "other-zone"),
            ("a", "node3", "other-zone"),
            ("a", "peer", "peered"),
            ("peer", "a", "peered"),
            ("a", "internet", "internet"),
        ] {
            cases.push((client, (server, lab.ip_in(family, server)?), class));
        }
    }
    let failures = cases
        .into_iter()
        .filter_map(|(client, server, class)| compare(lab, client, server, class).err());
    let failures: Vec<_> = failures.map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

fn counts_agree(offloads: bool) -> Result<()> {
    let lab = TestLab::up(vpc().ip_family(Families::Dual).offloads(offloads))?;
    let nodes = ["node1", "node2", "node3", "node4"];
    for (node, pod) in nodes.into_iter().zip(["a", "b", "c", "d"]).chain([("node1", "beside")]) {
        lab.add_pod(node, pod)?;
        await_routes(&lab, node)?;
    }
    if offloads {
        meter::segment_on_the_wire(&lab)?;
    }
    every_class(&lab).context("on the fast path")?;

    // The agents restart in the middle of a reading, and traffic flows while they are down.
    let (reading, far) = (Reading::begin(&lab, "a")?, lab.pod("c")?);
    let (client, server) = (lab.netns("a")?, Echo::start(&far.netns, PORT)?);
    let metered = meter::on_the_wire(&lab, far.ip, || {
        for node in nodes {
            let agent = lab.agent(node)?;
            agent.kill()?;
            transfer(&client, (far.ip, PORT), 100_000)?;
            agent.set_settings("datapath: {fastPath: false}")?;
            agent.start()?;
        }
        Ok(())
    })?;
    reading.ensure("through a restart", "other-zone", metered)?;
    drop(server);
    every_class(&lab).context("through the stack")?;

    let before = bytes_in(&report(&lab, "node1")?, "a", None);
    lab.del_pod("a")?;
    lab.agent("node1")?.kill()?;
    lab.agent("node1")?.start()?;
    lab.add_pod("node1", "heir")?;
    let after = report(&lab, "node1")?;
    ensure_agreement("after its deletion", bytes_in(&after, "a", None), before)?;
    ensure!(bytes_in(&after, "heir", None).iter().sum::<u64>() < 1000, "{after}");
    Ok(())
}

#[test]
fn counts_agree_with_the_wire_with_offloads() -> Result<()> {
    counts_agree(true)
}

#[test]
fn counts_agree_with_the_wire_without_offloads() -> Result<()> {
    counts_agree(false)
}

#[test]
fn without_the_right_to_read_routes_there_are_fewer_classes_and_the_node_says_so() -> Result<()> {
    let lab = TestLab::up(Spec::workers(2).zones(2)?.nat_gateway().no_agent())?;
    lab.fault(Fault::Deny(Calls::to("DescribeRouteTables").from("node1")))?;
    for (node, pod) in [("node1", "a"), ("node2", "b")] {
        lab.agent(node)?.start()?;
        lab.add_pod(node, pod)?;
    }
    await_routes(&lab, "node2")?;
    eventually("the denial", || {
        let checks = doctor_checks(&lab, "")?;
        let check = checks
            .as_array()
            .into_iter()
            .flatten()
            .find(|it| it["name"] == "traffic")
            .context("there is no such check")?;
        ensure!(
            check["status"] == "warn"
                && check.to_string().contains("IAM denies ec2:DescribeRouteTables"),
            "{check}"
        );
        Ok(())
    })?;
    meter::segment_on_the_wire(&lab)?;
    compare(&lab, "a", ("b", lab.ip("b")?), "other-zone")?;
    compare(&lab, "a", ("internet", INTERNET), "internet")?;
    compare(&lab, "b", ("internet", INTERNET), "nat-gateway")?;

    let readings = || anyhow::Ok(lab.status()?.ec2_calls.get("DescribeRouteTables").copied());
    let before = readings()?;
    lab.agent("node2")?.stop()?;
    lab.agent("node2")?.start()?;
    await_routes(&lab, "node2")?;
    ensure!(before == Some(2) && readings()? == before, "the routes were read {before:?} times");
    Ok(())
}
