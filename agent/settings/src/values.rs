//! Single settings that check themselves, whether they come from a file or from a variable.

use std::{borrow::Cow, collections::BTreeMap, fmt, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use podlane_ipam::tags;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Map, Value};

use crate::{VPC_MTU, error::unknown};

/// Declares a type that is made only by `$check`, from a `$raw`.
macro_rules! checked {
    ($(#[$meta:meta])* $name:ident($inner:ty) from $raw:literal $type:ty, $check:expr) => {
        #[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
        #[serde(try_from = $raw)]
        #[schemars(inline, with = $raw)]
        $(#[$meta])*
        pub(crate) struct $name($inner);

        impl $name {
            pub fn get(self) -> $inner {
                self.0
            }
        }

        impl TryFrom<$type> for $name {
            type Error = String;

            fn try_from(raw: $type) -> Result<Self, String> {
                $check(raw).map(Self)
            }
        }
    };
}

type TagMap = BTreeMap<String, String>;
type Object = Map<String, Value>;

checked!(#[derive(Copy)] Mtu(u16) from "u32" u32, |n| within(n, 576..=VPC_MTU, "an MTU"));
checked!(#[derive(Copy)] Cooldown(u16) from "u32" u32, |n| within(n, 0..=3600, "a cooldown"));
checked!(MaxFlows(u32) from "u32" u32, |n| within(n, 16..=16_000_000, "a table size"));
checked!(#[derive(PartialOrd, Ord)] Range(IpNet) from "String" String, |s: String| range(&s));
checked!(PortRange(RangeInclusive<u16>) from "String" String, |s: String| port_range(&s));
checked!(VethPrefix(String) from "String" String, |s: String| veth_prefix(s.trim()));
checked!(TaintKey(String) from "String" String, |s: String| taint_key(s.trim()));
checked!(ClusterName(Option<String>) from "String" String, |s: String| cluster_name(s.trim()));
checked!(Namespace(String) from "String" String, |s: String| namespace(s.trim()));
checked!(Grace(u32) from "u32" u32, |n| within(n, 0..=604_800, "a grace"));
checked!(Resolver(DnsServer) from "String" String, |s: String| dns_server(s.trim()));
checked!(Collector(http::Uri) from "String" String, |s: String| collector(s.trim()));
checked!(Tags(TagMap) from "TagMap" TagMap, eni_tags);
checked!(Plugin(Value) from "Object" Object, plugin);

fn within<N>(number: u32, range: RangeInclusive<N>, what: &str) -> Result<N, String>
where
    N: TryFrom<u32> + PartialOrd + fmt::Display,
{
    N::try_from(number).ok().filter(|number| range.contains(number)).ok_or_else(|| {
        format!("{what} must be from {} to {}, not {number}", range.start(), range.end())
    })
}

fn range(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let range = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    range
        .map(|range| range.trunc())
        .map_err(|_| format!("{text:?} is not a range such as 10.100.0.0/16 or 2001:db8::/56"))
}

/// OTLP has the logs at `v1/logs` below the endpoint.
fn collector(text: &str) -> Result<http::Uri, String> {
    let base = text.trim_end_matches('/').trim_end_matches("/v1/logs");
    let is_plain = |url: &http::Uri| {
        url.scheme() == Some(&http::uri::Scheme::HTTP)
            && url.query().is_none()
            && url.authority().is_some_and(|it| !it.as_str().contains('@'))
    };
    let url = format!("{base}/v1/logs").parse().ok().filter(is_plain);
    url.ok_or_else(|| {
        "a collector is written like http://localhost:4318, with no TLS and no password".into()
    })
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let port = |text: &str| text.trim().parse::<u16>().ok().filter(|&port| port > 0);
    (text.split_once('-').and_then(|(first, last)| Some(port(first)?..=port(last)?)))
        .filter(|range| !range.is_empty())
        .ok_or_else(|| format!("{text:?} is not a rising range of ports such as 1024-65535"))
}

fn is_made_of(text: &str, most: usize, punctuation: &str) -> bool {
    (1..=most).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn veth_prefix(text: &str) -> Result<String, String> {
    if !is_made_of(text, 4, "-_") {
        Err(format!("{text:?} is not 1 to 4 letters or digits"))
    } else if ["eth", "lo", "vlan", "en", "ens", "enp"].contains(&text) {
        Err(format!("{text:?} is how the node's own links are named; choose another prefix"))
    } else {
        Ok(text.to_owned())
    }
}

fn taint_key(text: &str) -> Result<String, String> {
    let is_part = |part: &str, most, punctuation| {
        is_made_of(part, most, punctuation)
            && part.trim_matches(|c: char| !c.is_ascii_alphanumeric()) == part
    };
    let (domain, name) = text.split_once('/').unwrap_or(("a", text));
    if is_part(domain, 253, "-.") && domain == domain.to_lowercase() && is_part(name, 63, "-_.") {
        Ok(text.to_owned())
    } else {
        Err(format!("{text:?} is not a taint key such as example.com/name"))
    }
}

fn namespace(text: &str) -> Result<String, String> {
    if is_made_of(text, 63, "-") && text == text.to_lowercase() {
        Ok(text.to_owned())
    } else {
        Err(format!("{text:?} is not the name of a namespace, such as kube-system"))
    }
}

/// A resolver that network policy trusts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DnsServer {
    Range(IpNet),
    /// As `namespace/name`.
    Service(String),
}

fn dns_server(text: &str) -> Result<DnsServer, String> {
    let name = text.to_lowercase();
    let is_service = |(space, name): (&str, &str)| {
        namespace(space).is_ok() && namespace(name).is_ok() && name.contains(char::is_alphabetic)
    };
    match range(text) {
        Ok(range) => Ok(DnsServer::Range(range)),
        Err(_) if name.split_once('/').is_some_and(is_service) => Ok(DnsServer::Service(name)),
        Err(_) => Err(format!("{text:?} is not an address, a range or a Service's NAMESPACE/NAME")),
    }
}

fn cluster_name(text: &str) -> Result<Option<String>, String> {
    if text.chars().count() > 256 || text.contains(char::is_control) {
        return Err("a cluster's name is one line of at most 256 characters".to_owned());
    }
    Ok((!text.is_empty()).then(|| text.to_owned()))
}

fn eni_tags(map: TagMap) -> Result<TagMap, String> {
    // EC2 allows 50, and podlane adds three.
    if map.len() > 47 {
        return Err(format!("an ENI takes 47 tags besides podlane's own, not {}", map.len()));
    }
    for (key, value) in &map {
        let own = [tags::INSTANCE, tags::CREATED_AT, tags::CLUSTER, tags::NO_MANAGE];
        if own.contains(&key.as_str()) || key.to_lowercase().starts_with("aws:") {
            return Err(format!("the tag {key:?} is reserved"));
        }
        if !(1..=128).contains(&key.chars().count()) || value.chars().count() > 256 {
            return Err(format!(
                "the tag {key:?} needs a key of 1 to 128 characters and a value of at most 256"
            ));
        }
    }
    Ok(map)
}

fn plugin(object: Object) -> Result<Value, String> {
    match object.get("type").and_then(Value::as_str) {
        Some(name) if is_made_of(name, 255, "-_.") => Ok(object.into()),
        _ => Err("a plugin needs a `type` that names its executable".to_owned()),
    }
}

fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>();
    found.map(|(_, value)| *value).ok_or_else(|| unknown("value", text, &names()))
}

/// How much the agent logs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(!try_from, inline, rename_all = "lowercase")]
pub enum LogLevel {
    Trace,
    Debug,
    #[default]
    Info,
    Warn,
    Error,
}

impl LogLevel {
    /// The name that a tracing filter takes.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Trace => "trace",
            Self::Debug => "debug",
            Self::Info => "info",
            Self::Warn => "warn",
            Self::Error => "error",
        }
    }
}

impl TryFrom<String> for LogLevel {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let levels = [Self::Trace, Self::Debug, Self::Info, Self::Warn, Self::Error];
        choice(&text, &levels.map(|level| (level.as_str(), level)))
    }
}

/// The connections that the agent writes a record of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(!try_from, inline, rename_all = "lowercase")]
pub enum LoggedConnections {
    #[default]
    None,
    Denied,
    All,
}

impl TryFrom<String> for LoggedConnections {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        choice(&text, &[("none", Self::None), ("denied", Self::Denied), ("all", Self::All)])
    }
}

/// Whether connections may skip the kernel's stack.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum FastPath {
    /// They may, unless the node has a firewall rule that could apply to them.
    #[default]
    Auto,
    Always,
    Never,
}

impl<'de> Deserialize<'de> for FastPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match Value::deserialize(deserializer)? {
            Value::String(text) => text,
            other => other.to_string(),
        };
        let choices = [("auto", Self::Auto), ("true", Self::Always), ("false", Self::Never)];
        choice(&text, &choices).map_err(de::Error::custom)
    }
}

impl JsonSchema for FastPath {
    fn schema_name() -> Cow<'static, str> {
        "FastPath".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["boolean", "string"], "enum": [true, false, "auto"]})
    }
}

/// What becomes of a connection that network policy does not allow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", rename_all = "kebab-case")]
#[schemars(!try_from, inline)]
pub enum PolicyMode {
    Enforce,
    Audit,
    Strict,
    Off,
}

impl PolicyMode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Audit => "audit",
            Self::Strict => "strict",
            Self::Off => "off",
        }
    }

    pub fn denies(self) -> bool {
        matches!(self, Self::Enforce | Self::Strict)
    }
}

impl TryFrom<String> for PolicyMode {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // Helm and kubectl read YAML 1.1, in which a bare `off` is false.
        if text == "false" {
            return Ok(Self::Off);
        }
        choice(
            &text,
            &[Self::Enforce, Self::Audit, Self::Strict, Self::Off]
                .map(|mode| (mode.as_str(), mode)),
        )
    }
}

/// Who implements Services.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", rename_all = "kebab-case")]
#[schemars(!try_from, inline)]
pub enum ServiceMode {
    #[default]
    Hybrid,
    KubeProxy,
    Ebpf,
}

impl ServiceMode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hybrid => "hybrid",
            Self::KubeProxy => "kube-proxy",
            Self::Ebpf => "ebpf",
        }
    }
}

impl TryFrom<String> for ServiceMode {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        choice(
            &text,
            &[Self::Hybrid, Self::KubeProxy, Self::Ebpf].map(|mode| (mode.as_str(), mode)),
        )
    }
}

/// The addresses that pods get.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", rename_all = "lowercase")]
#[schemars(!try_from, inline)]
pub enum IpFamilies {
    #[default]
    Ipv4,
    Ipv6,
    Dual,
}

impl IpFamilies {
    pub fn has_ipv4(self) -> bool {
        self != Self::Ipv6
    }

    pub fn has_ipv6(self) -> bool {
        self != Self::Ipv4
    }
}

impl TryFrom<String> for IpFamilies {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        choice(&text, &[("ipv4", Self::Ipv4), ("ipv6", Self::Ipv6), ("dual", Self::Dual)])
    }
}

/// Which of a pod's connections its security groups apply to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", rename_all = "lowercase")]
#[schemars(!try_from, inline)]
pub enum EnforcingMode {
    #[default]
    Strict,
    Standard,
}

impl EnforcingMode {
    pub fn as_str(self) -> &'static str {
        if self == Self::Strict { "strict" } else { "standard" }
    }
}

impl TryFrom<String> for EnforcingMode {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        choice(&text, &[("strict", Self::Strict), ("standard", Self::Standard)])
    }
}
