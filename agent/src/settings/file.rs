//! A settings file as people write it. The doc comments on its keys are the schema's descriptions.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use podlane_ipam::{ExpressionError, Limits, Match, MaxPods, PoolSettings, Profile, Variables};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_saphyr::{MessageFormatter, UserMessageFormatter};

use super::{
    Error,
    error::unknown,
    outline::Outline,
    values::{
        ClusterName, Cooldown, FastPath, LogLevel, MaxFlows, Mtu, Namespace, Plugin, PortRange,
        Range, ServiceMode, Tags, TaintKey, VethPrefix,
    },
};

/// The most that a ConfigMap holds.
const SIZE_LIMIT: u64 = 1 << 20;
const MOST_PROFILES: usize = 1000;

/// An instance type on which to try expressions out.
const SAMPLE: Variables<'static> = Variables {
    instance_type: "m5.4xlarge",
    limits: &Limits {
        enis: 8,
        ips_per_eni: 30,
        network_card: 0,
        prefixes: true,
        vcpus: 16,
        memory_mib: 65536,
    },
};

/// Settings of the podlane agent. Every key is optional.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(title = "podlane settings")]
pub(super) struct File {
    /// Tags the ENIs, and lets the leak sweep cover the whole cluster.
    pub cluster_name: Option<ClusterName>,
    /// Default: info.
    pub log_level: Option<LogLevel>,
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
    pub snat: Option<SnatSection>,
    pub mtu: Option<MtuSection>,
    pub datapath: Option<DatapathSection>,
    pub services: Option<ServicesSection>,
    pub cni: Option<CniSection>,
    pub capacity: Option<CapacitySection>,
}

/// Source NAT for traffic that leaves the VPC.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct SnatSection {
    /// Handover it off where a NAT gateway does the job. Default: true.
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
pub(super) struct MtuSection {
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
pub(super) struct DatapathSection {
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
pub(super) struct RouterSection {
    pub namespace: Namespace,
    /// Labels that the pods must have. Default: every pod of the namespace.
    pub labels: Option<BTreeMap<String, String>>,
    /// The ranges that they may send from, besides their own address.
    pub sources: Option<Vec<Range>>,
}

/// Who implements Services.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ServicesSection {
    /// Default: hybrid.
    pub mode: Option<ServiceMode>,
}

/// The conflist and the pods' links.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct CniSection {
    /// CNI plugins to run after podlane's, as they stand in a conflist.
    pub chain: Option<Vec<Plugin>>,
    /// How the names of pods' host-side links start, in up to 4 characters. Default: eni.
    pub veth_prefix: Option<VethPrefix>,
}

/// How the node tells the scheduler about its room.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct CapacitySection {
    /// Taint the node while no further pod can get an address. Default: true.
    pub taint: Option<bool>,
    /// Default: status-taint.cluster-autoscaler.kubernetes.io/podlane-addresses.
    pub taint_key: Option<TaintKey>,
    /// Advertise the extended resource podlane.io/address. Default: false.
    pub advertise: Option<bool>,
    /// A taint to remove once pods can start. Default: podlane.io/not-ready.
    pub startup_taint: Option<TaintKey>,
}

impl File {
    pub fn over(self, lower: Self) -> Self {
        Self {
            cluster_name: self.cluster_name.or(lower.cluster_name),
            log_level: self.log_level.or(lower.log_level),
            eni_tags: self.eni_tags.or(lower.eni_tags),
            cooldown_seconds: self.cooldown_seconds.or(lower.cooldown_seconds),
            pool: self.pool.or(lower.pool),
            max_pods: self.max_pods.or(lower.max_pods),
            profiles: self.profiles.or(lower.profiles),
            snat: self.snat.or(lower.snat),
            mtu: self.mtu.or(lower.mtu),
            datapath: self.datapath.or(lower.datapath),
            services: self.services.or(lower.services),
            cni: self.cni.or(lower.cni),
            capacity: self.capacity.or(lower.capacity),
        }
    }
}

/// A parsed file that still knows where each of its keys stands.
#[derive(Debug)]
pub(super) struct Document {
    pub file: File,
    path: PathBuf,
    outline: Outline,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let unreadable = |cause| Error::Unreadable { path: path.to_owned(), cause };
        let mut bytes = Vec::new();
        let file = fs::File::open(path).map_err(unreadable)?;
        if file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64
            > SIZE_LIMIT
        {
            return Err(Error::TooLarge { path: path.to_owned(), limit: SIZE_LIMIT });
        }
        Self::parse(path, &io::read_to_string(&bytes[..]).map_err(unreadable)?)
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self, Error> {
        let (path, outline) = (path.to_owned(), Outline::of(text));
        match serde_saphyr::from_str::<Option<File>>(text) {
            Ok(file) => Self { file: file.unwrap_or_default(), path, outline }.checked(),
            Err(error) => {
                let (line, error) =
                    (error.location().map_or(1, |at| at.line()), error.without_snippet());
                let message = describe(error) + hidden_cause(text, line);
                Err(Error::File { path, line, key: culprit(error, &outline).to_owned(), message })
            }
        }
    }

    pub fn error(&self, key: &str, message: String) -> Error {
        let line = self.outline.line_of(key);
        Error::File { path: self.path.clone(), line, key: key.to_owned(), message }
    }

    fn profiles(&self) -> &[Profile] {
        self.file.profiles.as_deref().unwrap_or_default()
    }

    /// The top level and each profile, with the start of its keys' paths.
    fn layers(&self) -> impl Iterator<Item = (String, Option<&PoolSettings>, Option<&MaxPods>)> {
        let profiles = self.profiles().iter().enumerate().map(|(index, profile)| {
            (format!("profiles[{index}]."), Some(&profile.pool), profile.max_pods.as_ref())
        });
        [(String::new(), self.file.pool.as_ref(), self.file.max_pods.as_ref())]
            .into_iter()
            .chain(profiles)
    }

    /// Finds the mistakes that no single value shows.
    fn checked(self) -> Result<Self, Error> {
        if self.profiles().len() > MOST_PROFILES {
            return Err(self.error("profiles", format!("there may be at most {MOST_PROFILES}")));
        }
        for (index, Profile { name, .. }) in self.profiles().iter().enumerate() {
            let key = format!("profiles[{index}].name");
            if name.trim().is_empty() || name.contains(char::is_control) {
                return Err(self.error(&key, "a profile's name is one line of text".to_owned()));
            }
            if self.profiles()[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(self.error(&key, format!("an earlier profile is also named {name:?}")));
            }
        }
        for (prefix, pool, max_pods) in self.layers() {
            if let Some((key, message)) = pool.and_then(contradiction) {
                return Err(self.error(&format!("{prefix}pool.{key}"), message.to_owned()));
            }
            if let Some(error) = max_pods.and_then(failure_on_every_type) {
                return Err(self.error(&format!("{prefix}maxPods"), error.to_string()));
            }
        }
        Ok(self)
    }

    pub fn warnings(&self) -> Vec<String> {
        let catch_all = self.profiles().iter().position(|p| p.matches == Match::default());
        let unreachable =
            catch_all.filter(|index| index + 1 < self.profiles().len()).map(|index| {
                let message = "never applies, because an earlier profile matches every node";
                self.error(&format!("profiles[{}]", index + 1), message.to_owned())
            });
        let overridden = self.layers().filter_map(|(prefix, pool, _)| {
            pool?.warm_ips.and(pool?.warm_enis.or(pool?.warm_prefixes))?;
            let message = "overrides the warmEnis or warmPrefixes beside it";
            Some(self.error(&format!("{prefix}pool.warmIps"), message.to_owned()))
        });
        unreachable.into_iter().chain(overridden).map(|warning| warning.to_string()).collect()
    }
}

fn contradiction(pool: &PoolSettings) -> Option<(&'static str, &'static str)> {
    let has_target = pool.warm_ips.or(pool.warm_enis).or(pool.warm_prefixes).is_some();
    if pool.adaptive == Some(has_target) {
        Some((
            "adaptive",
            "a pool is either adaptive or has one of warmIps, warmEnis and warmPrefixes",
        ))
    } else if pool
        .minimum_ips
        .zip(pool.max_ips)
        .is_some_and(|(least, most)| u32::from(least) > most)
    {
        Some(("minimumIps", "is more than maxIps"))
    } else if pool.mode().custom_networking && pool.mode().max_enis == Some(1) {
        Some((
            "maxEnis",
            "leaves no ENI for pods, since the primary carries none with these settings",
        ))
    } else {
        None
    }
}

/// A result of zero or less may hold for the sample alone; a wrong type or function never does.
fn failure_on_every_type(max_pods: &MaxPods) -> Option<ExpressionError> {
    max_pods.evaluate(SAMPLE).err().filter(|error| match error {
        ExpressionError::NotPositive { .. } => {
            matches!(max_pods, MaxPods::Expression(expression) if expression.is_constant())
        }
        _ => true,
    })
}

/// The key that an error is about. The parser places these two kinds at the key itself.
fn culprit<'a>(error: &serde_saphyr::Error, outline: &'a Outline) -> &'a str {
    use serde_saphyr::Error::{SerdeInvalidType, SerdeInvalidValue};
    error.location().map_or("", |at| match error {
        SerdeInvalidType { .. } | SerdeInvalidValue { .. } => outline.key_at(at),
        _ => outline.owner_at(at),
    })
}

/// Text that was pasted from a web page can look right and not be.
fn hidden_cause(text: &str, line: u64) -> &'static str {
    let has_one = (1..).zip(text.lines()).any(|(n, text)| n == line && text.contains('\u{a0}'));
    if has_one {
        " (this line has a no-break space, which YAML does not take for a space)"
    } else {
        ""
    }
}

fn describe(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::Error::{
        InvalidScalar, NullIntoString, SerdeUnknownField, SerdeUnknownVariant, Unexpected,
    };
    match error {
        SerdeUnknownField { field, expected, .. } => unknown("key", field, expected),
        SerdeUnknownVariant { variant, expected, .. } => unknown("value", variant, expected),
        InvalidScalar { ty: "u16", .. } => "expected a whole number from 0 to 65535".to_owned(),
        InvalidScalar { ty: "u32", .. } => "expected a whole number, not negative".to_owned(),
        InvalidScalar { ty: "boolean", .. } => "expected true or false".to_owned(),
        Unexpected { expected: "mapping start", .. } => {
            "expected keys with values, or {} for none".to_owned()
        }
        Unexpected { expected: "sequence start", .. } => {
            "expected a list, or [] for none".to_owned()
        }
        NullIntoString { .. } => r#"has no value; write "" for an empty one"#.to_owned(),
        other => UserMessageFormatter.format_message(other).replace("a nonzero u32", "1 or more"),
    }
}
