//! A branch pod's ADD and DEL, early and late.

use std::thread;

use podlane_tests::{
    Connection, Context, Echo, Fault, Protocol, Result, Stream, SubnetSpec, connects, ensure,
    eventually,
};
use serde_json::json;

use crate::site::{FOR_PEER, Site, in_group};

fn vlan_of(site: &Site, address: std::net::IpAddr) -> Result<u8> {
    let branches = site.lab.status()?.branches;
    branches
        .iter()
        .find(|eni| eni.primary_ip == address)
        .and_then(|eni| eni.vlan)
        .context("it is no branch's")
}

/// Pods can be scheduled while no branch is free.
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/3018>
pub fn an_add_waits_for_its_annotation_and_then_names_the_cause(site: &Site) -> Result<()> {
    site.lab.await_output("status", &["Trunk", "security groups are strict"])?;
    site.lab.fault(Fault::StallController)?;
    let spec = site.create("late", "node1", &in_group("db"))?;
    let sandbox = site.lab.add_sandbox("node1", spec)?;
    let refusal = site.lab.cni("ADD", &sandbox).err().context("it started without its groups")?;
    ensure!(refusal.to_string().contains("has not given the pod a branch ENI"), "{refusal}");
    let result = thread::scope(|scope| {
        let add = scope.spawn(|| site.lab.cni("ADD", &sandbox));
        eventually("the plugin to call the agent", || {
            let sockets = site.lab.sh("node1", "ss --unix state established")?;
            ensure!(sockets.contains("agent.sock") && !add.is_finished(), sockets);
            Ok(())
        })?;
        site.lab.fault(Fault::Clear)?;
        add.join().expect("it does not panic")
    })?;
    vlan_of(site, podlane_tests::addresses_in(&result)[0])?;
    site.delete(&["late"])
}

/// Under aws-node, a pod that was created again under its name met the rules of the last.
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/1374>
pub fn a_late_del_does_not_harm_the_next_holder_of_its_vlan(site: &Site) -> Result<()> {
    let (lab, peer) = (&site.lab, site.lab.netns("peer")?);
    let first = site.start("node1", "again", &in_group("db"))?;
    let first_vlan = vlan_of(site, first.ip)?;
    site.delete(&["again"])?;
    let old = site.start("node1", "again", &in_group("db"))?;
    let (vlan, _server) = (vlan_of(site, old.ip)?, Echo::start(&old.netns, FOR_PEER)?);
    ensure!(vlan != first_vlan && connects(&peer, (old.ip, FOR_PEER))?);

    site.cluster.run("delete pod --force again")?;
    lab.fault(Fault::BranchCooldown { millis: 0 })?;
    eventually("the branches to go", || {
        lab.status()?.branches.is_empty().then_some(()).context("not yet")
    })?;
    let names: Vec<_> = (1..=vlan).map(|number| format!("new{number}")).collect();
    let started = names.iter().map(|name| site.start("node1", name.as_str(), &in_group("db")));
    let new = started.collect::<Result<Vec<_>>>()?.pop().context("none has started")?;
    ensure!(vlan_of(site, new.ip)? == vlan);
    ensure!(
        lab.sh("again", "ip link show eth0").is_err(),
        "the old sandbox can send as the new pod"
    );

    let _server = Echo::start(&new.netns, FOR_PEER)?;
    let stream = Stream::start(&peer, Protocol::Tcp, (new.ip, FOR_PEER))?;
    lab.del_pod("again")?;
    ensure!(stream.finish()? > 0 && connects(&peer, (new.ip, FOR_PEER))?);
    site.delete(&names.iter().map(String::as_str).collect::<Vec<_>>())
}

pub fn without_the_api_server_no_unknown_pod_starts(site: &Site) -> Result<()> {
    let running = site.start("node1", "running", &in_group("db"))?;
    let _server = Echo::start(&running.netns, FOR_PEER)?;
    site.lab.service("aws", "kube-apiserver")?.kill()?;
    site.restart_with(&json!({"policy": {"mode": "off"}}))?;
    let refusal = site.lab.add_pod("node1", "unknown").err().context("it has started")?;
    ensure!(refusal.to_string().contains("the API server has not said"), "{refusal}");
    let to = (running.ip, FOR_PEER);
    ensure!(connects(&site.lab.netns("peer")?, to)? && !connects(&site.lab.netns("node1")?, to)?);
    Ok(())
}

/// The controller uses the ENIConfig's current subnet, and the trunk stays in the one that it was made in.
pub fn a_branch_in_another_subnet_than_the_trunks_has_its_own_router(site: &Site) -> Result<()> {
    let (lab, peer) = (&site.lab, site.lab.netns("peer")?);
    lab.fault(Fault::AddSubnet(SubnetSpec::new("later", "10.0.64.0/24")))?;
    lab.fault(Fault::BranchSubnet { subnet: "later".into() })?;
    let pod = site.start("node1", "moved", &in_group("db"))?;
    let _server = Echo::start(&pod.netns, FOR_PEER)?;
    let is_reached = || {
        pod.ips
            .iter()
            .try_for_each(|&ip| Connection::once(&peer, Protocol::Tcp, (ip, FOR_PEER)).map(drop))
    };
    is_reached()?;
    site.restart_with(&json!({"datapath": {"fastPath": false}}))?;
    is_reached()?;
    site.restart_with(&json!({}))?;
    lab.fault(Fault::BranchSubnet { subnet: "main".into() })?;
    site.delete(&["moved"])
}
