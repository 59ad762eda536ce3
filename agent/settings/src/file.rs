//! A settings file as people write it. The doc comments on its keys are the schema's descriptions.

use std::collections::BTreeMap;

use podlane_ipam::{MaxPods, Network, PoolSettings, Profile};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::values::{
    ClusterName, Collector, Cooldown, EnforcingMode, FastPath, Grace, IpFamilies, LogLevel,
    LoggedConnections, MaxFlows, Mtu, Namespace, Plugin, PolicyMode, PortRange, Range, Resolver,
    ServiceMode, Tags, TaintKey, VethPrefix,
};

/// Settings of the podlane agent. Every key is optional.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(title = "podlane settings")]
pub(crate) struct File {
    /// Tags the ENIs, and lets the leak sweep cover the whole cluster. Default: the one that the instance's
    /// tags name, for new ENIs.
    pub cluster_name: Option<ClusterName>,
    /// Default: info.
    pub log_level: Option<LogLevel>,
    pub connection_log: Option<ConnectionLogSection>,
    pub traffic: Option<TrafficSection>,
    /// The addresses that pods get. It takes effect when the agent restarts. Default: ipv4.
    pub ip_family: Option<IpFamilies>,
    /// Let pods open connections in the other family, from the node's address. It takes effect when
    /// the agent restarts. Default: true with ipv6, and false with ipv4.
    pub other_family_egress: Option<bool>,
    /// Further tags for the ENIs that podlane creates.
    pub eni_tags: Option<Tags>,
    /// How long an address rests between two pods, up to 3600. Default: 30.
    pub cooldown_seconds: Option<Cooldown>,
    /// The pool settings that every profile starts from.
    pub pool: Option<PoolSettings>,
    /// The most pods on a node, hostNetwork ones included: a number or a CEL expression.
    pub max_pods: Option<MaxPods>,
    /// The first that matches applies. The built-in control-plane and worker come last.
    pub profiles: Option<Vec<Profile>>,
    /// Subnets and security groups for the pods of some namespaces. The first that matches applies.
    pub networks: Option<Vec<Network>>,
    /// With required, a node takes no pod unless Nitro encrypts its traffic with other such nodes. Default: optional.
    pub encryption: Option<Encryption>,
    pub snat: Option<SnatSection>,
    pub mtu: Option<MtuSection>,
    pub datapath: Option<DatapathSection>,
    pub services: Option<ServicesSection>,
    pub policy: Option<PolicySection>,
    pub pod_security_groups: Option<PodSecurityGroupsSection>,
    /// Give pods that ask an interface on each network card. It takes effect when the agent restarts.
    /// Default: false.
    pub multi_nic: Option<bool>,
    pub cni: Option<CniSection>,
    pub capacity: Option<CapacitySection>,
}

#[derive(Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(crate) enum Encryption {
    Optional,
    Required,
}

/// Records of connections, as JSON lines on the agent's standard output.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct ConnectionLogSection {
    /// Default: none.
    pub records: Option<LoggedConnections>,
    /// Further records are only counted. Default: 100.
    pub per_second: Option<u32>,
    /// An OpenTelemetry collector that takes the records by OTLP over HTTP, such as `http://localhost:4318`. Those that
    /// it does not take go to standard output.
    pub otlp_endpoint: Option<Collector>,
}

/// The counts of bytes, by workload and by where the other end is.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct TrafficSection {
    /// With false, no byte is counted, and the VPC's routes are not read. Default: true.
    pub enabled: Option<bool>,
    /// Also serve each pod's bytes as the series that OpenCost reads. Default: false.
    pub open_cost_metrics: Option<bool>,
}

/// Source NAT for traffic that leaves the VPC.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct SnatSection {
    /// Turn it off where a NAT gateway does the job. Default: true.
    pub enabled: Option<bool>,
    /// Ranges outside the VPC that see pods' own addresses.
    pub exclude: Option<Vec<Range>>,
    /// The source ports to use. Default: 1024-65535.
    pub port_range: Option<PortRange>,
    /// False keeps a connection's source port where that is free. Default: true.
    pub randomize_ports: Option<bool>,
}

/// Packet sizes. An MTU is from 576 to 9001.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct MtuSection {
    /// Default: 9001.
    pub eni: Option<Mtu>,
    /// Default: the ENI's, less the overhead.
    pub pod: Option<Mtu>,
    /// Bytes to leave for encapsulation. Default: 0.
    pub overhead: Option<u16>,
    /// The MTU towards each range. Outside the VPC the default is 1500.
    pub paths: Option<BTreeMap<Range, Mtu>>,
}

/// The eBPF programs' options.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct DatapathSection {
    /// Whether connections may skip the kernel's stack, and so the node's firewall. With auto they
    /// do unless a rule could apply to them. Default: auto.
    pub fast_path: Option<FastPath>,
    /// Connections to or from these ranges always cross the stack.
    pub stack_ranges: Option<Vec<Range>>,
    /// Pods that may send from other addresses or MACs, such as VPN gateways and virtual machines.
    pub routers: Option<Vec<RouterSection>>,
    /// The connections that a node can track. Default: 250000.
    pub max_flows: Option<MaxFlows>,
}

/// Pods that route for others. All their connections cross the stack.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RouterSection {
    pub namespace: Namespace,
    /// Labels that the pods must have. Default: every pod of the namespace.
    pub labels: Option<BTreeMap<String, String>>,
    /// The ranges that they may send from, besides their own address.
    pub sources: Option<Vec<Range>>,
}

/// Security groups for pods, with EKS's VPC resource controller.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct PodSecurityGroupsSection {
    /// Ask for a trunk ENI. It takes effect when the agent restarts. Default: false.
    pub enabled: Option<bool>,
    /// With strict, the groups also apply within the node and outside the VPC. It holds for new
    /// pods. Default: strict.
    pub mode: Option<EnforcingMode>,
}

/// Who implements Services.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ServicesSection {
    /// Default: hybrid.
    pub mode: Option<ServiceMode>,
}

/// Network policy.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct PolicySection {
    /// With audit, what would be denied is only counted and logged. With strict, a pod that no policy
    /// selects is isolated too. Default: enforce.
    pub mode: Option<PolicyMode>,
    /// Resolvers whose answers count for rules with domain names, besides the Service kube-system/kube-dns,
    /// node-local DNS and the VPC's. Each is an address, a range or a Service's NAMESPACE/NAME.
    pub dns_servers: Option<Vec<Resolver>>,
    /// For how long an answer opens its addresses after its TTL has run out, up to 604800. Default: 60.
    pub dns_grace_seconds: Option<Grace>,
}

/// The conflist and the pods' links.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct CniSection {
    /// CNI plugins to run after podlane's, as they stand in a conflist.
    pub chain: Option<Vec<Plugin>>,
    /// How the names of pods' host-side links start, in up to 4 characters. Default: eni.
    pub veth_prefix: Option<VethPrefix>,
    /// Enforce pods' bandwidth annotations, with no further plugin. Default: false.
    pub bandwidth: Option<bool>,
    /// Turn IPv6 off inside new pods. Default: false.
    pub disable_ipv6: Option<bool>,
    /// Keep each pod's address in its annotation vpc.amazonaws.com/pod-ips, for Calico. Default: false.
    pub annotate_pod_ip: Option<bool>,
}

/// How the node tells the scheduler about its room.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct CapacitySection {
    /// Taint the node while no further pod can get an address. Default: true.
    pub taint: Option<bool>,
    /// Default: status-taint.cluster-autoscaler.kubernetes.io/podlane-addresses.
    pub taint_key: Option<TaintKey>,
    /// Advertise the extended resource podlane.io/address. Default: false.
    pub advertise: Option<bool>,
    /// A taint to remove once pods can start, besides
    /// startup-taint.cluster-autoscaler.kubernetes.io/podlane. Default: podlane.io/not-ready.
    pub startup_taint: Option<TaintKey>,
    /// Delete a pod that cannot get an address and has never started, if its controller can replace
    /// it on another node. Default: true.
    pub return_pods: Option<bool>,
    /// Addresses to keep for DaemonSets and system-critical pods, where kubelet admits more pods than
    /// the node has addresses. At most a quarter are kept. Default: 1.
    pub reserve: Option<u16>,
}

impl File {
    pub fn over(self, lower: Self) -> Self {
        Self {
            cluster_name: self.cluster_name.or(lower.cluster_name),
            connection_log: self.connection_log.or(lower.connection_log),
            traffic: self.traffic.or(lower.traffic),
            log_level: self.log_level.or(lower.log_level),
            ip_family: self.ip_family.or(lower.ip_family),
            other_family_egress: self.other_family_egress.or(lower.other_family_egress),
            eni_tags: self.eni_tags.or(lower.eni_tags),
            cooldown_seconds: self.cooldown_seconds.or(lower.cooldown_seconds),
            pool: self.pool.or(lower.pool),
            max_pods: self.max_pods.or(lower.max_pods),
            profiles: self.profiles.or(lower.profiles),
            networks: self.networks.or(lower.networks),
            encryption: self.encryption.or(lower.encryption),
            snat: self.snat.or(lower.snat),
            mtu: self.mtu.or(lower.mtu),
            datapath: self.datapath.or(lower.datapath),
            services: self.services.or(lower.services),
            policy: self.policy.or(lower.policy),
            pod_security_groups: self.pod_security_groups.or(lower.pod_security_groups),
            multi_nic: self.multi_nic.or(lower.multi_nic),
            cni: self.cni.or(lower.cni),
            capacity: self.capacity.or(lower.capacity),
        }
    }
}
