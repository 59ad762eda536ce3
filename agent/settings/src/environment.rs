//! aws-node's environment variables, with the meaning that they have there.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
};

use podlane_ipam::{EniConfigKeys, Housekeeping, PoolSettings};

use crate::{
    Error,
    values::{
        ClusterName, Cooldown, EnforcingMode, IpFamilies, LogLevel, Mtu, PolicyMode, Range, Tags,
        VethPrefix,
    },
};

/// aws-node's variables that mean nothing to podlane.
const WITHOUT_EFFECT: [&str; 14] = [
    "AWS_MANAGE_ENIS_NON_SCHEDULABLE",
    "AWS_VPC_CNI_NODE_PORT_SUPPORT",
    "AWS_VPC_K8S_CNI_CONFIGURE_RPFILTER",
    "AWS_VPC_K8S_CNI_CONNMARK",
    "AWS_VPC_K8S_CNI_LOG_FILE",
    "AWS_VPC_K8S_PLUGIN_LOG_FILE",
    "AWS_VPC_K8S_PLUGIN_LOG_LEVEL",
    "DISABLE_INTROSPECTION",
    "DISABLE_METRICS",
    "DISABLE_TCP_EARLY_DEMUX",
    "ENABLE_NFTABLES",
    "INTROSPECTION_BIND_ADDRESS",
    "VPC_CNI_VERSION",
    "VPC_ID",
];

/// The defaults that the environment sets. It does not change while the agent runs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "each is a variable")]
pub struct Environment {
    /// `MY_NODE_NAME`.
    pub node_name: Option<String>,
    /// `CLUSTER_ENDPOINT`.
    pub cluster_endpoint: Option<String>,
    /// `AWS_EC2_ENDPOINT`.
    pub ec2_endpoint: Option<String>,
    /// `ENABLE_IMDS_ONLY_MODE`.
    pub is_imds_only: bool,
    pub(crate) ip_family: IpFamilies,
    pub(crate) ipv4_egress: Option<bool>,
    pub(crate) ipv6_egress: Option<bool>,
    pub(crate) pool: PoolSettings,
    pub(crate) housekeeping: Housekeeping,
    pub(crate) eni_config_keys: EniConfigKeys,
    pub(crate) external_snat: bool,
    pub(crate) keeps_ports: bool,
    pub(crate) snat_exclude: Vec<Range>,
    pub(crate) external_services: Vec<Range>,
    pub(crate) bandwidth: bool,
    pub(crate) disable_ipv6: bool,
    pub(crate) annotate_pod_ip: bool,
    pub(crate) eni_mtu: Option<Mtu>,
    pub(crate) pod_mtu: Option<Mtu>,
    pub(crate) veth_prefix: Option<VethPrefix>,
    pub(crate) log_level: Option<LogLevel>,
    pub(crate) policy_mode: Option<PolicyMode>,
    pub(crate) pod_security_groups: bool,
    pub(crate) enforcing_mode: Option<EnforcingMode>,
    pub(crate) multi_nic: bool,
    pub(crate) warnings: Vec<String>,
    /// The variables that podlane does not know, each with a known one that is spelt almost alike.
    pub(crate) misspelt: Vec<(String, &'static str)>,
}

impl Environment {
    pub fn from_process() -> Result<Self, Error> {
        Self::from_vars(Self::variables())
    }

    /// Whether the agent may change anything in EC2.
    pub fn provisions(&self) -> bool {
        self.housekeeping.provisions
    }

    /// An error for each variable that seems to be misspelt.
    pub(crate) fn misspellings(&self) -> impl Iterator<Item = Error> {
        self.misspelt.iter().map(|(name, meant)| Error::Variable {
            name: name.clone(),
            message: format!("is not known; did you mean {meant}?"),
        })
    }

    /// The variables of this process.
    pub fn variables() -> impl Iterator<Item = (String, String)> {
        std::env::vars_os().map(|(name, value)| {
            (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
        })
    }

    pub fn from_vars(vars: impl IntoIterator<Item = (String, String)>) -> Result<Self, Error> {
        let vars = Vars { all: vars.into_iter().collect(), known: RefCell::default() };
        let keys = EniConfigKeys::default();
        let ignored: Vec<_> =
            WITHOUT_EFFECT.into_iter().filter(|n| vars.text(n).is_some()).collect();
        let warning =
            format!("these variables of aws-node's have no effect: {}", ignored.join(", "));
        Ok(Self {
            node_name: vars.text("MY_NODE_NAME"),
            cluster_endpoint: vars.text("CLUSTER_ENDPOINT"),
            ec2_endpoint: vars.text("AWS_EC2_ENDPOINT"),
            ip_family: vars.ip_family()?,
            ipv4_egress: vars.switch("ENABLE_V4_EGRESS")?,
            ipv6_egress: vars.switch("ENABLE_V6_EGRESS")?,
            pool: vars.pool()?,
            housekeeping: vars.housekeeping()?,
            eni_config_keys: EniConfigKeys {
                label: vars.text("ENI_CONFIG_LABEL_DEF").unwrap_or(keys.label),
                annotation: vars.text("ENI_CONFIG_ANNOTATION_DEF").unwrap_or(keys.annotation),
            },
            external_snat: vars.is_on("AWS_VPC_K8S_CNI_EXTERNALSNAT")?,
            keeps_ports: (vars.text("AWS_VPC_K8S_CNI_RANDOMIZESNAT"))
                .is_some_and(|mode| mode.eq_ignore_ascii_case("none")),
            snat_exclude: vars
                .parse("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS", ranges)?
                .unwrap_or_default(),
            external_services: vars
                .parse("AWS_EXTERNAL_SERVICE_CIDRS", ranges)?
                .unwrap_or_default(),
            is_imds_only: vars.is_on("ENABLE_IMDS_ONLY_MODE")?,
            bandwidth: vars.is_on("ENABLE_BANDWIDTH_PLUGIN")?,
            disable_ipv6: vars.is_on("DISABLE_POD_V6")?,
            annotate_pod_ip: vars.is_on("ANNOTATE_POD_IP")?,
            eni_mtu: vars.checked_number("AWS_VPC_ENI_MTU")?,
            pod_mtu: vars.checked_number("POD_MTU")?,
            veth_prefix: vars.parse("AWS_VPC_K8S_CNI_VETHPREFIX", VethPrefix::try_from)?,
            log_level: vars.parse("AWS_VPC_K8S_CNI_LOGLEVEL", log_level)?,
            policy_mode: vars.parse("NETWORK_POLICY_ENFORCING_MODE", policy_mode)?.flatten(),
            pod_security_groups: vars.is_on("ENABLE_POD_ENI")?,
            enforcing_mode: vars
                .parse("POD_SECURITY_GROUP_ENFORCING_MODE", EnforcingMode::try_from)?,
            multi_nic: vars.is_on("ENABLE_MULTI_NIC")?,
            warnings: if ignored.is_empty() { Vec::new() } else { vec![warning] },
            // This comes last, when every known variable has been read.
            misspelt: vars.misspelt(),
        })
    }
}

struct Vars {
    all: BTreeMap<String, String>,
    /// The names that have been asked for.
    known: RefCell<BTreeSet<&'static str>>,
}

impl Vars {
    /// An empty variable counts as unset.
    fn text(&self, name: &'static str) -> Option<String> {
        self.known.borrow_mut().insert(name);
        self.all.get(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn misspelt(&self) -> Vec<(String, &'static str)> {
        let known = self.known.borrow();
        // Other programs have short names that are much like these two.
        let distinctive = known.iter().filter(|name| !["MY_NODE_NAME", "VPC_ID"].contains(name));
        let nearest = |name: &String| {
            let distance =
                |other: &&str| strsim::osa_distance(&name.to_uppercase(), &other.to_uppercase());
            let close =
                distinctive.clone().copied().filter(|other| name.len().abs_diff(other.len()) <= 2);
            close.min_by_key(distance).filter(|other| distance(other) <= 2)
        };
        let unknown = self.all.keys().filter(|name| !known.contains(name.as_str()));
        unknown.filter_map(|name| Some((name.clone(), nearest(name)?))).collect()
    }

    fn parse<T>(
        &self,
        name: &'static str,
        parse: impl FnOnce(String) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let parsed = self.text(name).map(parse).transpose();
        parsed.map_err(|message| Error::Variable { name: name.to_owned(), message })
    }

    fn switch(&self, name: &'static str) -> Result<Option<bool>, Error> {
        self.parse(name, |text| match text.to_lowercase().as_str() {
            "true" | "t" | "1" => Ok(true),
            "false" | "f" | "0" => Ok(false),
            _ => Err(format!("{text:?} is neither true nor false")),
        })
    }

    fn is_on(&self, name: &'static str) -> Result<bool, Error> {
        Ok(self.switch(name)? == Some(true))
    }

    /// A negative count is unset.
    fn count(&self, name: &'static str) -> Result<Option<u16>, Error> {
        let number = self.parse(name, |text| {
            text.parse::<i64>().map_err(|_| format!("{text:?} is not a whole number"))
        })?;
        Ok(number.filter(|&n| n >= 0).map(|n| n.try_into().unwrap_or(u16::MAX)))
    }

    fn checked_number<T: TryFrom<u32, Error = String>>(
        &self,
        name: &'static str,
    ) -> Result<Option<T>, Error> {
        self.parse(name, |text| {
            text.parse::<u32>().map_err(|_| format!("{text:?} is not a whole number"))?.try_into()
        })
    }

    /// aws-node refuses both at once, which here means dual-stack pods.
    fn ip_family(&self) -> Result<IpFamilies, Error> {
        match (self.switch("ENABLE_IPv4")?, self.is_on("ENABLE_IPv6")?) {
            (Some(true), true) => Ok(IpFamilies::Dual),
            (_, true) => Ok(IpFamilies::Ipv6),
            (Some(false), false) => Err(Error::Variable {
                name: "ENABLE_IPv4".to_owned(),
                message: "pods would have no address; unset it, or set ENABLE_IPv6".to_owned(),
            }),
            (_, false) => Ok(IpFamilies::Ipv4),
        }
    }

    fn pool(&self) -> Result<PoolSettings, Error> {
        let positive = |name| Ok(self.count(name)?.filter(|&n| n > 0));
        let minimum_ips = positive("MINIMUM_IP_TARGET")?;
        Ok(PoolSettings {
            // A minimum alone also turns the other targets off.
            warm_ips: positive("WARM_IP_TARGET")?.or(minimum_ips.map(|_| 0)),
            minimum_ips,
            warm_enis: self.count("WARM_ENI_TARGET")?,
            warm_prefixes: self.count("WARM_PREFIX_TARGET")?,
            max_enis: self.count("MAX_ENI")?.and_then(|n| NonZeroU32::new(n.into())),
            prefix_delegation: self.switch("ENABLE_PREFIX_DELEGATION")?,
            custom_networking: self.switch("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG")?,
            subnet_discovery: self.switch("ENABLE_SUBNET_DISCOVERY")?,
            ..PoolSettings::default()
        })
    }

    fn housekeeping(&self) -> Result<Housekeeping, Error> {
        let defaults = Housekeeping::default();
        let cooldown = self.checked_number::<Cooldown>("IP_COOLDOWN_PERIOD")?;
        let tags = self.parse("ADDITIONAL_ENI_TAGS", |text| {
            serde_json::from_str::<Tags>(&text).map_err(|e| format!("not a JSON map of tags: {e}"))
        })?;
        Ok(Housekeeping {
            cooldown: cooldown.map_or(defaults.cooldown, |seconds| u64::from(seconds.get()) * 1000),
            cluster_name: self
                .parse("CLUSTER_NAME", ClusterName::try_from)?
                .and_then(ClusterName::get),
            found_cluster: None,
            eni_tags: tags.map(Tags::get).unwrap_or_default(),
            sweep_cluster: !self.is_on("DISABLE_LEAKED_ENI_CLEANUP")?,
            use_untagged_enis: self.is_on("MANAGE_UNTAGGED_ENI")?,
            provisions: !self.is_on("DISABLE_NETWORK_RESOURCE_PROVISIONING")?
                && !self.is_on("ENABLE_IMDS_ONLY_MODE")?,
        })
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it has the signature of a `TryFrom<String>`")]
fn ranges(text: String) -> Result<Vec<Range>, String> {
    let items = text.split(',').filter(|item| !item.trim().is_empty());
    items.map(|item| item.to_owned().try_into()).collect()
}

fn log_level(text: String) -> Result<LogLevel, String> {
    if text.eq_ignore_ascii_case("fatal") { Ok(LogLevel::Error) } else { text.try_into() }
}

/// aws-node has `standard` also where it enforces no policy, so that chooses nothing.
#[expect(clippy::needless_pass_by_value, reason = "it has the signature of a `TryFrom<String>`")]
fn policy_mode(text: String) -> Result<Option<PolicyMode>, String> {
    match text.to_lowercase().as_str() {
        "standard" => Ok(None),
        "strict" => Ok(Some(PolicyMode::Strict)),
        _ => Err(format!("{text:?} is neither standard nor strict")),
    }
}
