//! `cargo xtask demo`: podlane at work, in a lab that goes away afterwards.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use podlane_lab::{
    BUSYBOX, Connection, Echo, INTERNET, KubeProxy, Lab, NodeSpec, Pod, Protocol, Run, Server,
    Spec, Stream, forwarded, transfer, wait_for,
};
use serde_json::json;

use crate::build::Binaries;
use crate::setup;

const PATIENCE: Duration = Duration::from_mins(2);
const PORT: u16 = 8080;
const PODS: [(&str, &str); 2] = [("node1", "client"), ("node2", "server")];

#[derive(clap::Args)]
pub struct Args {
    /// Install podlane from its chart on real Kubernetes, beside kube-proxy
    #[arg(long)]
    kubernetes: bool,
    #[command(flatten)]
    binaries: Binaries,
}

pub fn run(args: &Args) -> Result<()> {
    let mut spec = Spec::workers(2).node(NodeSpec::control_plane("cp1"));
    setup::lab()?;
    if args.kubernetes {
        setup::kubernetes()?;
        spec = spec.kubernetes(KubeProxy::Iptables);
    }
    let name = format!("demo-{}", std::process::id());
    let server = Server::start(&name, spec.bin_dir(args.binaries.folder()?))?;
    let lab = Lab::open(&name)?;
    heading("Starting podlane on two workers and a control plane, in a simulated VPC");
    lab.provision()?;

    heading("Starting a pod on each worker");
    let [client, backend] = if args.kubernetes { schedule_pods(&lab)? } else { add_pods(&lab)? };
    let _echoes = [Echo::start(&backend.netns, PORT)?, Echo::start(&lab.netns("internet")?, PORT)?];
    show_addresses(&lab)?;
    show_traffic(&lab, &client, &backend)?;
    if args.kubernetes {
        show_service(&lab, &client)?;
    } else {
        show_restart(&lab, &client)?;
    }
    heading("podlane status, on node1");
    print!("{}", lab.command("node1", "podlane")?.arg("status").run()?);
    drop(server);
    heading("The lab is gone. `cargo xtask lab up` starts one that stays.");
    Ok(())
}

fn heading(text: &str) {
    println!("\n== {text}");
}

fn add_pods(lab: &Lab) -> Result<[Pod; 2]> {
    let [client, server] = PODS.map(|(node, name)| lab.add_pod(node, name));
    Ok([client?, server?])
}

fn schedule_pods(lab: &Lab) -> Result<[Pod; 2]> {
    let cluster = lab.cluster()?;
    cluster.apply(&PODS.map(|(node, name)| {
        let container = json!({"name": "main", "image": BUSYBOX, "command": ["sleep", "3600"]});
        let metadata = json!({"name": name, "labels": {"app": name}});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"nodeName": node, "containers": [container]}})
    }))?;
    cluster.run("wait pods --all --for=condition=Ready --timeout=120s")?;
    print!("{}", cluster.run("get pods --all-namespaces --output=wide")?);
    let [client, server] = PODS.map(|(_, name)| lab.pod(name));
    Ok([client?, server?])
}

fn show_addresses(lab: &Lab) -> Result<()> {
    let status = lab.status()?;
    for pod in &status.pods {
        let eni =
            status.node(&pod.node).eni_of(pod.ip).context("a pod's address is not in the VPC")?;
        println!("{} has {}, which EC2 assigned to {} of {}", pod.name, pod.ip, eni.id, pod.node);
    }
    heading("What each node holds, according to EC2");
    for node in &status.nodes {
        println!(
            "{:<6} ENIs: {}  secondary addresses: {}",
            node.name,
            node.enis.len(),
            node.addresses().len()
        );
    }
    Ok(())
}

fn show_traffic(lab: &Lab, client: &Pod, server: &Pod) -> Result<()> {
    heading("Sending 10 MB each way from the client");
    let node = lab.netns(&client.node)?;
    for (name, address) in
        [("the server", server.ip), ("the internet, behind a 1500-byte hop,", INTERNET)]
    {
        let before = forwarded(&node)?;
        let source = transfer(&client.netns, (address, PORT), 10_000_000)?.source.ip();
        let whose =
            if source == client.ip { "the pod's own address" } else { "the node's address" };
        let by_stack = forwarded(&node)? - before;
        println!("{name} saw {source}, {whose}; the node's IP stack forwarded {by_stack} packets");
    }
    Ok(())
}

fn show_restart(lab: &Lab, client: &Pod) -> Result<()> {
    heading("Killing and restarting the agent under UDP traffic");
    let stream = Stream::start(&client.netns, Protocol::Udp, (INTERNET, PORT))?;
    let agent = lab.agent(&client.node)?;
    agent.kill()?;
    agent.start()?;
    println!("{} round trips, none lost", stream.finish()?);
    Ok(())
}

fn show_service(lab: &Lab, client: &Pod) -> Result<()> {
    heading("Connecting through a Service, which kube-proxy translates");
    let cluster = lab.cluster()?;
    cluster.run(&format!("expose pod server --port=80 --target-port={PORT}"))?;
    let address: IpAddr =
        serde_json::from_value(cluster.get("service server")?["spec"]["clusterIP"].take())?;
    let reply = wait_for("the Service", PATIENCE, || {
        Connection::once(&client.netns, Protocol::Tcp, (address, 80))
    })?;
    println!("{address}:80 led to the server, which saw {}", reply.source.ip());
    Ok(())
}
