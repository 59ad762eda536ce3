//! aws-node's settings as values for podlane's chart.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::Result;
use k8s_openapi::api::core::v1::{Volume, VolumeMount};
use podlane_settings::{self as settings, Environment, IpFamilies, LogLevel, PolicyMode, Settings};
use serde_json::{Map, Value, json};

use super::{aws_node::AwsNode, placement};

/// These become keys of the settings, or other values of the chart.
const TRANSLATED: [&str; 31] = [
    "ADDITIONAL_ENI_TAGS",
    "ANNOTATE_POD_IP",
    "AWS_EXTERNAL_SERVICE_CIDRS",
    "AWS_VPC_ENI_MTU",
    "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG",
    "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS",
    "AWS_VPC_K8S_CNI_EXTERNALSNAT",
    "AWS_VPC_K8S_CNI_LOGLEVEL",
    "AWS_VPC_K8S_CNI_RANDOMIZESNAT",
    "AWS_VPC_K8S_CNI_VETHPREFIX",
    "CLUSTER_ENDPOINT",
    "CLUSTER_NAME",
    "DISABLE_POD_V6",
    "ENABLE_BANDWIDTH_PLUGIN",
    "ENABLE_IPv4",
    "ENABLE_IPv6",
    "ENABLE_MULTI_NIC",
    "ENABLE_POD_ENI",
    "ENABLE_PREFIX_DELEGATION",
    "ENABLE_SUBNET_DISCOVERY",
    "ENABLE_V4_EGRESS",
    "ENABLE_V6_EGRESS",
    "IP_COOLDOWN_PERIOD",
    "MAX_ENI",
    "MINIMUM_IP_TARGET",
    "NETWORK_POLICY_ENFORCING_MODE",
    "POD_MTU",
    "POD_SECURITY_GROUP_ENFORCING_MODE",
    "WARM_ENI_TARGET",
    "WARM_IP_TARGET",
    "WARM_PREFIX_TARGET",
];

/// These have no key in the settings, and keep their meaning as variables, in either letter case.
const PASSED_ON: [&str; 20] = [
    "AWS_CA_BUNDLE",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_ENDPOINT",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "AWS_ENDPOINT_URL_EC2",
    "AWS_ENDPOINT_URL_STS",
    "AWS_REGION",
    "AWS_USE_DUALSTACK_ENDPOINT",
    "AWS_USE_FIPS_ENDPOINT",
    "DISABLE_LEAKED_ENI_CLEANUP",
    "DISABLE_NETWORK_RESOURCE_PROVISIONING",
    "ENABLE_IMDS_ONLY_MODE",
    "ENI_CONFIG_ANNOTATION_DEF",
    "ENI_CONFIG_LABEL_DEF",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "MANAGE_UNTAGGED_ENI",
    "NO_PROXY",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
];

/// These name files, which need their volumes.
const CERTIFICATES: [&str; 3] = ["AWS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE"];
const ROLE: &str = "eks.amazonaws.com/role-arn";

pub struct Translation {
    pub yaml: String,
    /// What the values do not carry, and what else is left to do.
    pub notes: Vec<String>,
}

/// The values are those of the first DaemonSet, for the nodes of all.
pub fn translate(aws_nodes: &[AwsNode], policy_mode: Option<PolicyMode>) -> Result<Translation> {
    let (first, mut notes) = (&aws_nodes[0], Vec::new());
    let yaml = serde_saphyr::to_string(&values(aws_nodes, policy_mode)?)?;
    if let chain @ [_, ..] = &placement::chain(first)?[..] {
        let kinds: Vec<_> = chain.iter().filter_map(|plugin| plugin["type"].as_str()).collect();
        notes.push(format!(
            "podlane installs no other plugin, so new nodes must get these some other way: {}",
            kinds.join(", ")
        ));
    }
    for aws_node in aws_nodes {
        notes.extend(omissions(aws_node));
        notes.extend(placement::omissions(first, aws_node));
        let differing = differences(first, aws_node);
        if !differing.is_empty() {
            let (title, differing) = (aws_node.title(), differing.join(", "));
            notes.push(format!("not carried over: {title} differs from {} in {differing}. A profile can give its nodes another pool", first.title()));
        }
    }
    Ok(Translation {
        yaml: format!("# Chart values that match the DaemonSet {}\n{yaml}", first.title()),
        notes,
    })
}

fn is_passed_on(name: &str) -> bool {
    PASSED_ON.contains(&name.to_uppercase().as_str())
}

fn is_carried(name: &str) -> bool {
    TRANSLATED.contains(&name) || is_passed_on(name) || name.starts_with("HOST_CNI_")
}

fn values(aws_nodes: &[AwsNode], policy_mode: Option<PolicyMode>) -> Result<Value> {
    let (aws_node, variables) = (&aws_nodes[0], &aws_nodes[0].variables);
    let translated =
        variables.clone().into_iter().filter(|(name, _)| TRANSLATED.contains(&name.as_str()));
    let mut theirs = settings::load(&[], &Environment::from_vars(translated)?)?.settings;
    theirs.cni.chain = placement::chain(aws_node)?;
    let [plugins, configuration] = placement::folders(aws_node);
    let passed_on: BTreeMap<_, _> =
        variables.iter().filter(|(name, _)| is_passed_on(name)).collect();
    let annotations: BTreeMap<_, _> = aws_node
        .annotations
        .iter()
        .filter(|(key, _)| key.starts_with("eks.amazonaws.com/"))
        .collect();
    let (mounts, volumes) = certificate_volumes(aws_node);
    let values = json!({
        "affinity": placement::affinity(aws_nodes),
        "clusterEndpoint": variables.get("CLUSTER_ENDPOINT"),
        "cniBinDir": plugins,
        "cniConfDir": configuration,
        "env": passed_on,
        "extraVolumeMounts": mounts,
        "extraVolumes": volumes,
        "serviceAccount": {"annotations": annotations},
        "settings": keys(&Settings { policy_mode, ..theirs }),
    });
    let defaults = json!({"extraVolumeMounts": [], "extraVolumes": [], "settings": keys(&Settings::default())});
    Ok(difference(values, &defaults).unwrap_or(json!({})))
}

/// The mounts that hold certificates: those that a variable names, and those in the system's place.
fn certificate_volumes(aws_node: &AwsNode) -> (Vec<&VolumeMount>, Vec<&Volume>) {
    let files: Vec<_> = CERTIFICATES
        .iter()
        .filter_map(|&name| aws_node.variables.get(name))
        .map(Path::new)
        .collect();
    let is_needed = |mount: &&VolumeMount| {
        files.iter().any(|file| file.starts_with(&mount.mount_path))
            || Path::new(&mount.mount_path).starts_with("/etc/ssl")
    };
    let mounts: Vec<_> =
        aws_node.container.volume_mounts.iter().flatten().filter(is_needed).collect();
    let volumes = aws_node
        .pod
        .volumes
        .iter()
        .flatten()
        .filter(|volume| mounts.iter().any(|mount| mount.name == volume.name))
        .collect();
    (mounts, volumes)
}

fn omissions(aws_node: &AwsNode) -> Vec<String> {
    let (title, container, mut notes) = (aws_node.title(), &aws_node.container, Vec::new());
    let is_off = |value: &str| ["", "false"].contains(&value.trim().to_lowercase().as_str());
    let dropped =
        aws_node.variables.iter().filter(|(name, value)| !is_carried(name) && !is_off(value));
    let dropped: Vec<_> = dropped.map(|(name, _)| name.as_str()).collect();
    if !dropped.is_empty() {
        notes.push(format!(
            "not carried over: podlane has nothing for these variables of {title}: {}",
            dropped.join(", ")
        ));
    }
    let by_name = container.env.iter().flatten().filter(|variable| {
        variable.value_from.as_ref().is_some_and(|from| from.secret_key_ref.is_some())
    });
    let whole = container
        .env_from
        .iter()
        .flatten()
        .filter_map(|source| Some(format!("all of {}", source.secret_ref.as_ref()?.name)));
    let secret: Vec<_> = by_name.map(|variable| variable.name.clone()).chain(whole).collect();
    if !secret.is_empty() {
        notes.push(format!("not carried over: {title} takes these from Secrets, which are not read: {}. The value envFrom takes a Secret", secret.join(", ")));
    }
    let (carried, _) = certificate_volumes(aws_node);
    for mount in container.volume_mounts.iter().flatten().filter(|mount| !carried.contains(mount)) {
        // Go trusts these by itself.
        if Path::new(&mount.mount_path).starts_with("/etc/pki") {
            notes.push(format!("not carried over: {title} has certificates at {}. Mount them with extraVolumes, and name their file in AWS_CA_BUNDLE", mount.mount_path));
        }
    }
    if let Some(role) = aws_node.annotations.get(ROLE) {
        notes.push(format!("the trust policy of {role} must also allow the ServiceAccount podlane, in the namespace that you install it in"));
    }
    if aws_node.has_pod_identity {
        notes.push(format!("not carried over: {title} has its role from Pod Identity. Associate that role with the ServiceAccount podlane too, before you install"));
    }
    notes
}

/// The names of what the values carry, in which two DaemonSets differ.
fn differences<'a>(first: &'a AwsNode, other: &'a AwsNode) -> Vec<&'a str> {
    let names: BTreeSet<_> =
        first.variables.keys().chain(other.variables.keys()).map(String::as_str).collect();
    let variables = names
        .into_iter()
        .filter(|&name| is_carried(name) && first.variables.get(name) != other.variables.get(name));
    variables
        .chain((first.annotations.get(ROLE) != other.annotations.get(ROLE)).then_some(ROLE))
        .collect()
}

/// The keys that a variable can set.
fn keys(settings: &Settings) -> Value {
    let (pool, housekeeping) = (&settings.addresses.pool, &settings.addresses.housekeeping);
    let (mtu, cni) = (&settings.mtu, &settings.cni);
    json!({
        "clusterName": housekeeping.cluster_name,
        "cooldownSeconds": housekeeping.cooldown / 1000,
        "eniTags": housekeeping.eni_tags,
        "ipFamily": settings.ip_family,
        // Its default depends on the family, so it is written only where it differs from that.
        "otherFamilyEgress": (settings.other_family_egress == settings.ip_family.has_ipv4()
            && settings.ip_family != IpFamilies::Dual).then_some(settings.other_family_egress),
        "pool": {
            "warmIps": pool.warm_ips,
            "warmEnis": pool.warm_enis,
            "warmPrefixes": pool.warm_prefixes,
            "minimumIps": pool.minimum_ips,
            "maxEnis": pool.max_enis,
            "prefixDelegation": pool.prefix_delegation,
            "customNetworking": pool.custom_networking,
            "subnetDiscovery": pool.subnet_discovery,
        },
        "snat": {"enabled": settings.snat.enabled, "exclude": settings.snat.exclude, "randomizePorts": settings.snat.randomize_ports},
        "mtu": {"eni": mtu.eni, "pod": (mtu.pod != mtu.eni).then_some(mtu.pod)},
        "datapath": {"stackRanges": settings.datapath.stack_ranges},
        "multiNic": settings.multi_nic,
        "podSecurityGroups": {"enabled": settings.pod_security_groups.enabled, "mode": settings.pod_security_groups.mode},
        "policy": {"mode": settings.policy_mode},
        "cni": {"chain": cni.chain, "vethPrefix": cni.veth_prefix, "bandwidth": cni.bandwidth, "disableIpv6": cni.disable_ipv6, "annotatePodIp": cni.annotate_pod_ip},
        // aws-node's own default is debug, which says nothing of what the operator wants.
        "logLevel": match settings.log_level {
            LogLevel::Error => "error",
            LogLevel::Warn => "warn",
            _ => "info",
        },
    })
}

/// What `value` says beyond `default`.
fn difference(value: Value, default: &Value) -> Option<Value> {
    let Value::Object(fields) = value else { return (value != *default).then_some(value) };
    let fields: Map<_, _> = fields
        .into_iter()
        .filter_map(|(key, value)| Some((key.clone(), difference(value, &default[key])?)))
        .collect();
    (!fields.is_empty()).then(|| fields.into())
}

#[cfg(test)]
mod tests;
