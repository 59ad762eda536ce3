//! What a lab is made of.

mod subnet;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Context;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::subnet::{SubnetRoutes, SubnetSpec};
use crate::{Containerd, Families, REGION};

pub type Tags = BTreeMap<String, String>;

/// A whole lab. The VPC is 10.0.0.0/16, and its subnet `main` is 10.0.0.0/19.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub nodes: Vec<NodeSpec>,
    pub ip_family: Families,
    /// The subnets. One that lies outside the VPC's ranges adds a range to the VPC.
    pub subnets: Vec<SubnetSpec>,
    /// The names of security groups, besides `nodes`, which every primary ENI is in.
    pub security_groups: Vec<String>,
    /// The folder that holds `podlane` and `podlane-cni`.
    pub bin_dir: Option<PathBuf>,
    /// Whether to start an agent on each node.
    pub agents: bool,
    /// The agents' settings file.
    pub settings: String,
    /// Added to the agents' environment.
    pub env: BTreeMap<String, String>,
    /// Without offloads, every link computes real checksums and sends real segments.
    pub offloads: bool,
    pub iam: Iam,
    /// The cluster has a stand-in for EKS's VPC resource controller.
    pub resource_controller: bool,
    /// With a cluster, the agents, their settings and their environment come from the chart.
    pub kubernetes: Option<ClusterSpec>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterSpec {
    pub kube_proxy: KubeProxy,
    /// An IPv6 cluster has its twin.
    pub service_range: Ipv4Net,
    /// Values for the chart.
    pub values: Value,
    pub dns: Dns,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dns {
    None,
    /// CoreDNS runs in a pod.
    Cluster,
    /// Each node also has a cache in front of it.
    NodeLocal,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum KubeProxy {
    #[default]
    Iptables,
    Nftables,
    None,
}

impl From<KubeProxy> for ClusterSpec {
    fn from(kube_proxy: KubeProxy) -> Self {
        Self {
            kube_proxy,
            service_range: Ipv4Net::new_assert([172, 20, 0, 0].into(), 16),
            values: json!({}),
            dns: Dns::None,
        }
    }
}

impl KubeProxy {
    /// A cluster in this mode, with these values for the chart.
    pub fn with_values(self, values: Value) -> ClusterSpec {
        ClusterSpec { values, ..self.into() }
    }
}

/// Which of the policies under `deploy/iam` the instances' role has for IPv4. With IPv6 it has
/// `policy-ipv6.json` too, or that alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Iam {
    #[default]
    Plain,
    /// Scoped to the cluster `lab`. It allows nothing that aws-node's scoped policy does not.
    Scoped,
}

impl Spec {
    /// Workers `node1`, `node2` and so on, of type m5.large.
    pub fn workers(count: usize) -> Self {
        Self::of((1..=count).map(|number| NodeSpec::new(&format!("node{number}"))))
    }

    pub fn of(nodes: impl IntoIterator<Item = NodeSpec>) -> Self {
        Self {
            nodes: nodes.into_iter().collect(),
            ip_family: Families::Ipv4,
            subnets: vec![SubnetSpec::new("main", "10.0.0.0/19")],
            security_groups: Vec::new(),
            bin_dir: None,
            agents: true,
            settings: "{}\n".into(),
            env: BTreeMap::new(),
            offloads: true,
            iam: Iam::Plain,
            resource_controller: false,
            kubernetes: None,
        }
    }

    #[must_use]
    pub fn node(mut self, node: NodeSpec) -> Self {
        self.nodes.push(node);
        self
    }

    /// Gives the VPC these families, and tells the agents so by aws-node's variables.
    #[must_use]
    pub fn ip_family(mut self, ip_family: Families) -> Self {
        if ip_family.has_ipv6() {
            let has_ipv4 = (ip_family == Families::Dual).to_string();
            self = self.env("ENABLE_IPv6", "true").env("ENABLE_IPv4", &has_ipv4);
        }
        Self { ip_family, ..self }
    }

    /// Sets the type of every node so far.
    #[must_use]
    pub fn instance_type(mut self, name: &str) -> Self {
        for node in &mut self.nodes {
            node.instance_type = name.into();
        }
        self
    }

    /// Adds a subnet, or replaces the one of the same name.
    #[must_use]
    pub fn subnet(mut self, subnet: SubnetSpec) -> Self {
        self.subnets.retain(|other| other.name != subnet.name);
        self.subnets.push(subnet);
        self
    }

    /// Spreads the nodes so far over the zones a, b and so on, each with a subnet like `main`, named `zone-b` and so on.
    pub fn zones(mut self, count: u8) -> anyhow::Result<Self> {
        let mut subnets = vec![
            self.subnets
                .iter()
                .find(|it| it.name == "main")
                .context("there is no subnet main")?
                .clone(),
        ];
        for letter in ('b'..='z').take(usize::from(count).saturating_sub(1)) {
            let last = &subnets[subnets.len() - 1];
            let start = last
                .cidr
                .broadcast()
                .to_bits()
                .checked_add(1)
                .context("no range follows the subnet")?;
            let cidr = Ipv4Net::new(start.into(), last.cidr.prefix_len())?;
            subnets.push(SubnetSpec {
                name: format!("zone-{letter}"),
                cidr,
                zone: format!("{REGION}{letter}"),
                ..last.clone()
            });
        }
        for (node, subnet) in self.nodes.iter_mut().zip(subnets.iter().cycle()) {
            node.subnet.clone_from(&subnet.name);
        }
        Ok(subnets.into_iter().fold(self, Self::subnet))
    }

    /// Leads the subnets so far to one NAT gateway, in a further subnet `public` of the first zone.
    #[must_use]
    pub fn nat_gateway(mut self) -> Self {
        self.subnets =
            self.subnets.into_iter().map(|subnet| subnet.nat_gateway_in("public")).collect();
        self.subnet(SubnetSpec::new("public", "10.0.255.0/24"))
    }

    #[must_use]
    pub fn security_group(mut self, name: &str) -> Self {
        self.security_groups.push(name.into());
        self
    }

    #[must_use]
    pub fn settings(self, yaml: &str) -> Self {
        Self { settings: yaml.into(), ..self }
    }

    #[must_use]
    pub fn env(mut self, key: &str, value: &str) -> Self {
        self.env.insert(key.into(), value.into());
        self
    }

    /// Turns security groups for pods on, in the cluster and in the agents.
    #[must_use]
    pub fn pod_security_groups(self) -> Self {
        Self { resource_controller: true, ..self.env("ENABLE_POD_ENI", "true") }
    }

    #[must_use]
    pub fn no_agent(self) -> Self {
        Self { agents: false, ..self }
    }

    #[must_use]
    pub fn offloads(self, offloads: bool) -> Self {
        Self { offloads, ..self }
    }

    #[must_use]
    pub fn iam(self, iam: Iam) -> Self {
        Self { iam, ..self }
    }

    #[must_use]
    pub fn kubernetes(self, cluster: impl Into<ClusterSpec>) -> Self {
        Self { kubernetes: Some(cluster.into()), ..self }
    }

    #[must_use]
    pub fn bin_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { bin_dir: Some(folder.into()), ..self }
    }
}

/// An instance, and how it joins a cluster if there is one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeSpec {
    pub name: String,
    pub instance_type: String,
    pub subnet: String,
    pub tags: Tags,
    pub control_plane: bool,
    pub labels: Tags,
    pub cordoned: bool,
    /// IMDS says that the instance was launched with the lab, and not a day before.
    pub is_new: bool,
    pub containerd: Containerd,
    pub kubelet_flags: Vec<String>,
    /// Fields that override those of the lab's `KubeletConfiguration`.
    pub kubelet_config: Value,
}

impl NodeSpec {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            instance_type: "m5.large".into(),
            subnet: "main".into(),
            tags: Tags::new(),
            control_plane: false,
            labels: Tags::new(),
            cordoned: false,
            is_new: false,
            containerd: Containerd::default(),
            kubelet_flags: Vec::new(),
            kubelet_config: json!({}),
        }
    }

    /// A node with the EC2 tag of a control plane, and in a cluster its label and taint.
    pub fn control_plane(name: &str) -> Self {
        Self { control_plane: true, ..Self::new(name) }.tag("k8s.io/role/control-plane", "1")
    }

    #[must_use]
    pub fn instance_type(self, name: &str) -> Self {
        Self { instance_type: name.into(), ..self }
    }

    #[must_use]
    pub fn subnet(self, name: &str) -> Self {
        Self { subnet: name.into(), ..self }
    }

    #[must_use]
    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    #[must_use]
    pub fn cordoned(self) -> Self {
        Self { cordoned: true, ..self }
    }

    #[must_use]
    pub fn containerd(self, containerd: Containerd) -> Self {
        Self { containerd, ..self }
    }

    #[must_use]
    pub fn kubelet_flag(mut self, flag: &str) -> Self {
        self.kubelet_flags.push(flag.into());
        self
    }

    #[must_use]
    pub fn kubelet_config(self, kubelet_config: Value) -> Self {
        Self { kubelet_config, ..self }
    }

    #[must_use]
    pub fn tag(mut self, key: &str, value: &str) -> Self {
        self.tags.insert(key.into(), value.into());
        self
    }
}

/// An ENI that somebody other than the agent makes.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
pub struct EniSpec {
    /// Attach it to this node, at the first free device index
    #[arg(long)]
    pub node: Option<String>,
    /// The network card to attach it to
    #[arg(long, default_value_t = 0)]
    pub card: usize,
    #[arg(long, default_value = "main")]
    pub subnet: String,
    #[arg(long, default_value = "interface", value_parser = ["interface", "trunk", "efa", "efa-only"])]
    pub interface_type: String,
    #[arg(long, default_value = "")]
    pub description: String,
    /// How many secondary addresses it has
    #[arg(long, default_value_t = 0)]
    pub addresses: usize,
    /// Give it an IPv6 address, and no IPv4 address
    #[arg(long)]
    pub ipv6_only: bool,
    #[arg(skip)]
    pub tags: Tags,
}

impl EniSpec {
    pub fn detached() -> Self {
        Self {
            node: None,
            card: 0,
            subnet: "main".into(),
            interface_type: "interface".into(),
            description: String::new(),
            addresses: 0,
            ipv6_only: false,
            tags: Tags::new(),
        }
    }

    pub fn on(node: &str) -> Self {
        Self { node: Some(node.into()), ..Self::detached() }
    }

    #[must_use]
    pub fn interface_type(self, name: &str) -> Self {
        Self { interface_type: name.into(), ..self }
    }

    #[must_use]
    pub fn description(self, text: &str) -> Self {
        Self { description: text.into(), ..self }
    }

    #[must_use]
    pub fn addresses(self, addresses: usize) -> Self {
        Self { addresses, ..self }
    }

    #[must_use]
    pub fn tag(mut self, key: &str, value: &str) -> Self {
        self.tags.insert(key.into(), value.into());
        self
    }
}
