//! `cargo xtask lab up`.

use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result};
use podlane_lab::{
    ClusterSpec, Containerd, Dns, Families, Iam, InstanceType, KubeProxy, Lab, NodeSpec, Server,
    Spec, SubnetSpec,
};

use crate::build::Binaries;
use crate::setup;

#[derive(clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Args {
    /// How many workers: node1, node2 and so on
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(..=64))]
    nodes: u8,
    /// How many control planes: cp1, cp2 and so on
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=9))]
    control_planes: u8,
    #[arg(long, value_name = "TYPE", default_value = "m5.large")]
    instance_type: String,
    /// The agents' settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A variable for the agents
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Leave the nodes bare
    #[arg(long)]
    no_agent: bool,
    /// The addresses that pods and Services get
    #[arg(long, value_name = "FAMILY", default_value = "ipv4")]
    ip_family: Families,
    /// The range of the nodes' subnet, `main`
    #[arg(long, value_name = "CIDR", default_value = "10.0.0.0/19")]
    subnet: ipnet::Ipv4Net,
    /// Spread the nodes over so many zones, each with a subnet as large as `main`
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=6))]
    zones: u8,
    /// Lead those subnets to the internet by a NAT gateway in the first zone
    #[arg(long)]
    nat_gateway: bool,
    /// Give them gateway endpoints for S3 and DynamoDB
    #[arg(long)]
    gateway_endpoints: bool,
    /// Compute checksums and segments in software on every link
    #[arg(long)]
    no_offloads: bool,
    /// The policy under deploy/iam that EC2 enforces
    #[arg(long, default_value = "plain")]
    iam: Iam,
    /// Run real Kubernetes, and install podlane from its chart
    #[arg(long)]
    kubernetes: bool,
    #[arg(long, value_name = "MODE", default_value = "iptables", requires = "kubernetes")]
    kube_proxy: KubeProxy,
    /// Run a stand-in for EKS's VPC resource controller, and have the agents ask it for trunks
    #[arg(long, requires = "kubernetes")]
    pod_security_groups: bool,
    /// Run CoreDNS as the cluster's DNS, with the zone lab.test for the lab's hosts
    #[arg(long, requires = "kubernetes")]
    dns: bool,
    /// Run that, and a node-local cache on every node
    #[arg(long, requires = "kubernetes", conflicts_with = "no_agent")]
    node_local_dns: bool,
    /// The major version of containerd on every node
    #[arg(long, value_name = "VERSION", default_value = "2", requires = "kubernetes")]
    containerd: Containerd,
    /// Values for the chart
    #[arg(long, value_name = "FILE", requires = "kubernetes")]
    values: Option<PathBuf>,
    /// A flag for every kubelet, such as --max-pods=58
    #[arg(long, value_name = "FLAG", requires = "kubernetes", allow_hyphen_values = true)]
    kubelet_flag: Vec<String>,
    #[command(flatten)]
    binaries: Binaries,
}

pub fn read(file: &Path) -> Result<String> {
    fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
}

fn parse_variable(text: &str) -> Result<(String, String)> {
    let (key, value) = text
        .split_once('=')
        .filter(|(key, _)| !key.is_empty())
        .context("write it like KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

impl Args {
    /// Returns kubelet's `maxPods`: the node's addresses, plus one for podlane's own pod. Returns
    /// nothing if the agents have settings, which can change the number of addresses.
    fn max_pods(&self) -> Option<usize> {
        let is_plain = !self.no_agent
            && !self.pod_security_groups
            && self.config.is_none()
            && self.env.is_empty()
            && self.values.is_none();
        let limits =
            InstanceType::ALL.into_iter().find(|limits| limits.name == self.instance_type)?;
        (is_plain && self.ip_family != Families::Ipv6)
            .then(|| limits.enis_per_card * (limits.ips_per_eni - 1) + 1)
    }

    fn spec(&self) -> Result<Spec> {
        let mut spec = Spec::workers(self.nodes.into()).ip_family(self.ip_family);
        spec.nodes.extend(
            (1..=self.control_planes).map(|number| NodeSpec::control_plane(&format!("cp{number}"))),
        );
        if let Some(file) = &self.config {
            spec.settings = read(file)?;
        }
        if self.pod_security_groups {
            spec = spec.pod_security_groups();
        }
        spec.env.extend(self.env.iter().cloned());
        spec.agents = !self.no_agent;
        spec.bin_dir = (!self.no_agent || self.binaries.bin_dir.is_some())
            .then(|| self.binaries.folder())
            .transpose()?;
        if self.kubernetes {
            let values = self.values.as_deref().map(read).transpose()?.unwrap_or_default();
            let values: Option<_> =
                serde_saphyr::from_str(&values).context("the chart's values are not YAML")?;
            let values = values.unwrap_or_else(|| serde_json::json!({}));
            let dns = match (self.node_local_dns, self.dns) {
                (true, _) => Dns::NodeLocal,
                (_, true) => Dns::Cluster,
                _ => Dns::None,
            };
            spec = spec.kubernetes(ClusterSpec { dns, ..self.kube_proxy.with_values(values) });
        }
        for node in &mut spec.nodes {
            node.containerd = self.containerd;
            node.kubelet_flags.clone_from(&self.kubelet_flag);
            if let Some(pods) = self.max_pods() {
                node.kubelet_config = serde_json::json!({"maxPods": pods});
            }
        }
        let mut main = SubnetSpec::new("main", &self.subnet.to_string());
        main.routes.endpoints = self.gateway_endpoints;
        let spec = spec.instance_type(&self.instance_type).subnet(main).zones(self.zones)?;
        let spec = if self.nat_gateway { spec.nat_gateway() } else { spec };
        Ok(spec.offloads(!self.no_offloads).iam(self.iam))
    }
}

pub fn run(name: &str, args: &Args) -> Result<()> {
    setup::lab()?;
    if args.kubernetes {
        setup::kubernetes()?;
    }
    if args.dns || args.node_local_dns {
        setup::coredns()?;
    }
    let spec = args.spec()?;
    eprintln!("Starting the lab {name}");
    start_server(name, &spec)?;
    let lab = Lab::open(name)?;
    if let Err(error) = lab.provision() {
        Lab::down(name)?;
        return Err(error);
    }
    for node in lab.status()?.nodes {
        eprintln!("{} is ready at {}", node.name, node.primary_ip);
    }
    Ok(())
}

/// Runs [`serve`] in a session of its own, and waits until it has started the lab or failed.
fn start_server(name: &str, spec: &Spec) -> Result<()> {
    let mut starter = Command::new("setsid")
        .arg("--fork")
        .arg(env::current_exe()?)
        .args(["lab", "serve", "--name", name])
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot run setsid, which is in the package util-linux")?;
    starter.stdin.take().expect("stdin is piped").write_all(&serde_json::to_vec(spec)?)?;
    let mut verdict = String::new();
    BufReader::new(starter.stdout.take().expect("stdout is piped")).read_line(&mut verdict)?;
    starter.wait()?;
    let failure: Option<String> =
        serde_json::from_str(&verdict).context("the lab's server ended unexpectedly")?;
    failure.map_or(Ok(()), |cause| Err(anyhow::Error::msg(cause)))
}

/// Reads a spec, prints null or why it failed as a line of JSON, and serves until `down`.
pub fn serve(name: &str) -> Result<()> {
    let server = Server::start(name, serde_json::from_reader(io::stdin())?);
    println!("{}", serde_json::json!(server.as_ref().err().map(|error| format!("{error:#}"))));
    server?.wait();
    Ok(())
}
