//! Settings, parsed once into validated types.
//!
//! aws-node's environment variables give the defaults, the files override them, and the first
//! profile that matches overrides those.

mod chart;
mod document;
mod environment;
mod error;
mod file;
mod limits;
mod outline;
#[cfg(test)]
mod tests;
mod texts;
mod values;

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

pub use chart::load_with_values;
pub use environment::Environment;
pub use error::Error;
use ipnet::IpNet;
use podlane_ipam::{Housekeeping, Profiles};
pub use texts::Texts;
pub use values::{
    DnsServer, EnforcingMode, FastPath, IpFamilies, LogLevel, LoggedConnections, PolicyMode,
    ServiceMode,
};

use self::{
    document::Document,
    file::{ConnectionLogSection, Encryption, File, PolicySection, RouterSection},
    values::{Mtu as MtuValue, Range},
};

/// The largest MTU that a VPC carries.
const VPC_MTU: u16 = 9001;
/// The smallest MTU that IPv6 allows.
pub const IPV6_MTU: u16 = 1280;

pub const DEFAULT_TAINT_KEY: &str =
    "status-taint.cluster-autoscaler.kubernetes.io/podlane-addresses";

/// Every setting, with defaults filled in.
#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub log_level: LogLevel,
    pub connection_log: ConnectionLog,
    pub traffic: Traffic,
    pub ip_family: IpFamilies,
    /// Whether pods can open connections in the family that they have no address of.
    pub other_family_egress: bool,
    /// Profiles, the cluster's name and the rest of address management.
    pub addresses: Profiles,
    pub snat: Snat,
    pub mtu: Mtu,
    pub datapath: Datapath,
    pub services: Services,
    /// Absent if it is left at its default.
    pub policy_mode: Option<PolicyMode>,
    pub dns: Dns,
    pub pod_security_groups: PodSecurityGroups,
    pub multi_nic: bool,
    pub cni: Cni,
    pub capacity: Capacity,
}

/// Records of connections, for a log shipper.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ConnectionLog {
    pub records: LoggedConnections,
    pub per_second: u32,
    /// Where an OpenTelemetry collector takes logs.
    pub collector: Option<http::Uri>,
}

impl ConnectionLog {
    fn of(section: Option<&ConnectionLogSection>) -> Self {
        Self {
            records: section.and_then(|it| it.records).unwrap_or_default(),
            per_second: section.and_then(|it| it.per_second).unwrap_or(100),
            collector: section.and_then(|it| it.otlp_endpoint.clone()).map(values::Collector::get),
        }
    }
}

/// The counts of bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Traffic {
    pub enabled: bool,
    pub open_cost_metrics: bool,
}

/// Which answers count for network policy's rules with domain names, and for how long.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dns {
    /// They are trusted besides the usual ones.
    pub servers: Vec<DnsServer>,
    pub grace_seconds: u32,
}

impl Dns {
    fn of(section: PolicySection) -> Self {
        Self {
            servers: section.dns_servers.into_iter().flatten().map(values::Resolver::get).collect(),
            grace_seconds: section.dns_grace_seconds.map_or(60, values::Grace::get),
        }
    }
}

/// Source NAT for traffic that leaves the VPC.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Snat {
    pub enabled: bool,
    pub exclude: Vec<IpNet>,
    pub port_range: RangeInclusive<u16>,
    pub randomize_ports: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PodSecurityGroups {
    pub enabled: bool,
    pub mode: EnforcingMode,
}

/// Packet sizes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mtu {
    pub eni: u16,
    /// As set, or else the ENI's less the overhead.
    pub pod: u16,
    pub overhead: u16,
    pub paths: BTreeMap<IpNet, u16>,
}

/// The eBPF programs' options.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Datapath {
    pub fast_path: FastPath,
    pub stack_ranges: Vec<IpNet>,
    pub routers: Vec<Router>,
    pub max_flows: u32,
}

/// Pods that may send from other addresses or MACs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Router {
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    pub sources: Vec<IpNet>,
}

/// Who implements Services.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Services {
    pub mode: ServiceMode,
}

/// The conflist and the pods' links.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cni {
    /// Plugin objects, each with a `type`.
    pub chain: Vec<serde_json::Value>,
    pub veth_prefix: String,
    pub bandwidth: bool,
    pub disable_ipv6: bool,
    pub annotate_pod_ip: bool,
}

/// How the node tells the scheduler about its room.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Capacity {
    pub taint: bool,
    pub taint_key: String,
    pub advertise: bool,
    pub startup_taint: String,
    pub return_pods: bool,
    pub reserve: u32,
}

/// Valid settings, and what a person should know about them.
#[derive(Debug, Clone, PartialEq)]
pub struct Loaded {
    pub settings: Settings,
    pub warnings: Vec<String>,
}

/// Reads `files` in order. A later one replaces an earlier one's top-level keys.
pub fn load(files: &[PathBuf], environment: &Environment) -> Result<Loaded, Error> {
    Texts::read(files)?.load(environment)
}

/// Like [`load`], for the text of one file.
pub fn parse(name: &Path, text: &str, environment: &Environment) -> Result<Loaded, Error> {
    resolve(vec![Document::parse(name, text)?], environment)
}

/// The JSON Schema of a settings file.
pub fn schema() -> String {
    format!("{:#}\n", schemars::schema_for!(File).as_value())
}

impl Settings {
    pub fn cluster_name(&self) -> Option<&str> {
        self.addresses.housekeeping.cluster_name.as_deref()
    }
}

impl Default for Settings {
    fn default() -> Self {
        let mtu = Mtu { eni: VPC_MTU, pod: VPC_MTU, overhead: 0, paths: BTreeMap::new() };
        fill_in(File::default(), &Environment::default(), mtu)
    }
}

fn resolve(mut documents: Vec<Document>, environment: &Environment) -> Result<Loaded, Error> {
    let mtu_source = documents.iter().rfind(|document| document.file.mtu.is_some());
    let mtu = resolve_mtu(mtu_source, environment)?;
    let mut warnings = environment.warnings.clone();
    warnings.extend(environment.misspellings().map(|error| error.to_string()));
    warnings.extend(documents.iter().flat_map(Document::warnings));
    let ip_family = documents.iter().rev().find_map(|document| document.file.ip_family);
    check_mtus_for_ipv6(&mtu, ip_family.unwrap_or(environment.ip_family), mtu_source)?;
    let files = documents.iter_mut().map(|document| std::mem::take(&mut document.file));
    let file = files.fold(File::default(), |lower, upper| upper.over(lower));
    let settings = fill_in(file, environment, mtu);
    limits::check(&settings, |key, message| {
        Some(documents.iter().rfind(|document| document.has(key))?.error(key, message))
    })?;
    Ok(Loaded { settings, warnings })
}

fn resolve_mtu(source: Option<&Document>, environment: &Environment) -> Result<Mtu, Error> {
    let section = source.and_then(|document| document.file.mtu.clone()).unwrap_or_default();
    let eni = section.eni.or(environment.eni_mtu).map_or(VPC_MTU, MtuValue::get);
    let overhead = section.overhead.unwrap_or(0);
    let room = eni.saturating_sub(overhead);
    let pod = section.pod.or(environment.pod_mtu).map_or(room, MtuValue::get);
    if let Err(message) = MtuValue::try_from(u32::from(room)) {
        let message = format!("{overhead} leaves pods {room} of the ENI's {eni}, but {message}");
        return Err(blame_mtu(source, "mtu.overhead", message));
    }
    if pod > room {
        let message = format!(
            "a pod MTU of {pod} is more than the ENI carries: its MTU is {eni}, less an overhead \
             of {overhead}"
        );
        return Err(blame_mtu(source, "mtu.pod", message));
    }
    let paths = section.paths.into_iter().flatten().map(|(range, mtu)| (range.get(), mtu.get()));
    Ok(Mtu { eni, pod, overhead, paths: paths.collect() })
}

fn check_mtus_for_ipv6(
    mtu: &Mtu,
    family: IpFamilies,
    source: Option<&Document>,
) -> Result<(), Error> {
    let of_pods = family.has_ipv6().then_some(("mtu.pod", mtu.pod));
    let paths = mtu.paths.iter().filter(|(range, _)| range.addr().is_ipv6());
    let mut all = of_pods.into_iter().chain(paths.map(|(_, &mtu)| ("mtu.paths", mtu)));
    let Some((key, small)) = all.find(|&(_, mtu)| mtu < IPV6_MTU) else { return Ok(()) };
    Err(blame_mtu(source, key, format!("IPv6 needs an MTU of at least {IPV6_MTU}, not {small}")))
}

fn blame_mtu(source: Option<&Document>, key: &str, message: String) -> Error {
    match source {
        Some(document) => document.error(key, message),
        None => Error::Variable { name: "POD_MTU".to_owned(), message },
    }
}

fn router(section: RouterSection) -> Router {
    Router {
        namespace: section.namespace.get(),
        labels: section.labels.unwrap_or_default(),
        sources: section.sources.into_iter().flatten().map(Range::get).collect(),
    }
}

fn fill_in(file: File, environment: &Environment, mtu: Mtu) -> Settings {
    let snat = file.snat.unwrap_or_default();
    let datapath = file.datapath.unwrap_or_default();
    let policy = file.policy.unwrap_or_default();
    let traffic = file.traffic.unwrap_or_default();
    let cni = file.cni.unwrap_or_default();
    let groups = file.pod_security_groups.unwrap_or_default();
    let capacity = file.capacity.unwrap_or_default();
    let defaults = environment.housekeeping.clone();
    let housekeeping = Housekeeping {
        cooldown: file.cooldown_seconds.map_or(defaults.cooldown, |s| u64::from(s.get()) * 1000),
        cluster_name: file
            .cluster_name
            .map_or(defaults.cluster_name.clone(), values::ClusterName::get),
        eni_tags: file.eni_tags.map_or(defaults.eni_tags.clone(), values::Tags::get),
        ..defaults
    };
    let exclude = snat.exclude.unwrap_or_else(|| environment.snat_exclude.clone());
    let stack_ranges =
        datapath.stack_ranges.unwrap_or_else(|| environment.external_services.clone());
    let veth_prefix = cni.veth_prefix.or_else(|| environment.veth_prefix.clone());
    let ip_family = file.ip_family.unwrap_or(environment.ip_family);
    let other_family_egress = match ip_family {
        IpFamilies::Ipv4 => file.other_family_egress.or(environment.ipv6_egress).unwrap_or(false),
        IpFamilies::Ipv6 => file.other_family_egress.or(environment.ipv4_egress).unwrap_or(true),
        IpFamilies::Dual => false,
    };
    Settings {
        ip_family,
        other_family_egress,
        pod_security_groups: PodSecurityGroups {
            enabled: groups.enabled.unwrap_or(environment.pod_security_groups),
            mode: groups.mode.or(environment.enforcing_mode).unwrap_or_default(),
        },
        multi_nic: file.multi_nic.unwrap_or(environment.multi_nic),
        connection_log: ConnectionLog::of(file.connection_log.as_ref()),
        traffic: Traffic {
            enabled: traffic.enabled.unwrap_or(true),
            open_cost_metrics: traffic.open_cost_metrics.unwrap_or(false),
        },
        log_level: file.log_level.or(environment.log_level).unwrap_or_default(),
        addresses: Profiles {
            pool: file.pool.unwrap_or_default().over(&environment.pool),
            max_pods: file.max_pods,
            list: file.profiles.unwrap_or_default(),
            housekeeping,
            eni_config_keys: environment.eni_config_keys.clone(),
            networks: file.networks.unwrap_or_default(),
            requires_encryption: file.encryption == Some(Encryption::Required),
        },
        snat: Snat {
            enabled: snat.enabled.unwrap_or(!environment.external_snat),
            exclude: exclude.into_iter().map(Range::get).collect(),
            port_range: snat.port_range.map_or(1024..=65535, values::PortRange::get),
            randomize_ports: snat.randomize_ports.unwrap_or(!environment.keeps_ports),
        },
        mtu,
        datapath: Datapath {
            fast_path: datapath.fast_path.unwrap_or_default(),
            stack_ranges: stack_ranges.into_iter().map(Range::get).collect(),
            routers: datapath.routers.into_iter().flatten().map(router).collect(),
            max_flows: datapath.max_flows.map_or(250_000, values::MaxFlows::get),
        },
        services: Services { mode: file.services.and_then(|s| s.mode).unwrap_or_default() },
        policy_mode: policy.mode.or(environment.policy_mode),
        dns: Dns::of(policy),
        cni: Cni {
            chain: cni.chain.into_iter().flatten().map(values::Plugin::get).collect(),
            veth_prefix: veth_prefix.map_or("eni".to_owned(), values::VethPrefix::get),
            bandwidth: cni.bandwidth.unwrap_or(environment.bandwidth),
            disable_ipv6: cni.disable_ipv6.unwrap_or(environment.disable_ipv6),
            annotate_pod_ip: cni.annotate_pod_ip.unwrap_or(environment.annotate_pod_ip),
        },
        capacity: Capacity {
            taint: capacity.taint.unwrap_or(true),
            taint_key: capacity
                .taint_key
                .map_or(DEFAULT_TAINT_KEY.to_owned(), values::TaintKey::get),
            advertise: capacity.advertise.unwrap_or(false),
            return_pods: capacity.return_pods.unwrap_or(true),
            reserve: capacity.reserve.map_or(1, u32::from),
            startup_taint: (capacity.startup_taint)
                .map_or("podlane.io/not-ready".to_owned(), values::TaintKey::get),
        },
    }
}
