//! aws-node's variables as values for podlane's chart.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::settings::{self, Environment, Settings};

/// These have no key in the settings, and keep their meaning as variables.
const PASSED_ON: [&str; 5] = [
    "AWS_EC2_ENDPOINT",
    "DISABLE_LEAKED_ENI_CLEANUP",
    "ENI_CONFIG_ANNOTATION_DEF",
    "ENI_CONFIG_LABEL_DEF",
    "MANAGE_UNTAGGED_ENI",
];

/// The command has refused these already, or has been told to go on without them.
const GIVEN_UP: [&str; 2] = ["ENABLE_POD_ENI", "NETWORK_POLICY_ENFORCING_MODE"];

pub fn render(variables: &BTreeMap<String, String>) -> Result<String> {
    let kept = variables.clone().into_iter().filter(|(name, _)| !GIVEN_UP.contains(&name.as_str()));
    let theirs = settings::load(&[], &Environment::from_vars(kept)?)?.settings;
    let passed_on: BTreeMap<_, _> =
        PASSED_ON.iter().filter_map(|&name| Some((name, variables.get(name)?))).collect();
    let endpoint = variables.get("CLUSTER_ENDPOINT");
    let values = json!({"clusterEndpoint": endpoint, "env": passed_on, "settings": keys(&theirs)});
    let changed = difference(values, &json!({"settings": keys(&Settings::default())}));
    Ok(serde_saphyr::to_string(&changed.unwrap_or(json!({})))?)
}

/// The keys that a variable can set.
fn keys(settings: &Settings) -> Value {
    let (pool, housekeeping) = (&settings.addresses.pool, &settings.addresses.housekeeping);
    let mtu = &settings.mtu;
    json!({
        "clusterName": housekeeping.cluster_name,
        "cooldownSeconds": housekeeping.cooldown / 1000,
        "eniTags": housekeeping.eni_tags,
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
        "cni": {"vethPrefix": settings.cni.veth_prefix},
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
mod tests {
    use super::*;

    #[test]
    fn the_printed_settings_mean_what_the_variables_did() {
        let variables = BTreeMap::from(
            [
                ("WARM_IP_TARGET", "3"),
                ("MINIMUM_IP_TARGET", "10"),
                ("MAX_ENI", "2"),
                ("ENABLE_PREFIX_DELEGATION", "true"),
                ("AWS_VPC_K8S_CNI_EXTERNALSNAT", "true"),
                ("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS", "10.1.0.0/16, 10.2.0.0/16"),
                ("AWS_VPC_ENI_MTU", "1500"),
                ("POD_MTU", "1400"),
                ("CLUSTER_NAME", "123"),
                ("IP_COOLDOWN_PERIOD", "5"),
                ("ADDITIONAL_ENI_TAGS", r#"{"team": "a: #b", "on": "no"}"#),
            ]
            .map(|(name, value)| (name.to_owned(), value.to_owned())),
        );
        let values: Value = serde_saphyr::from_str(&render(&variables).unwrap()).unwrap();
        let printed = settings::parse(
            "values".as_ref(),
            &values["settings"].to_string(),
            &Environment::default(),
        );
        let original = settings::load(&[], &Environment::from_vars(variables).unwrap());
        assert_eq!(printed.unwrap().settings, original.unwrap().settings);
    }
}
