//! The settings and the variables in a values file of the Helm chart.

use std::{collections::BTreeMap, path::PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::{
    Environment, Error, Loaded,
    document::{self, Document},
    file::File,
    outline::Outline,
    resolve,
};

/// The chart's top-level keys. A settings file has none of them.
const KEYS: [&str; 28] = [
    "addressInjection",
    "affinity",
    "applicationNetworkPolicy",
    "checks",
    "cleanup",
    "clusterEndpoint",
    "cniBinDir",
    "cniConfDir",
    "env",
    "envFrom",
    "extraVolumeMounts",
    "extraVolumes",
    "flowSchema",
    "image",
    "imagePullSecrets",
    "maxUnavailable",
    "minReadySeconds",
    "monitoring",
    "nodeSelector",
    "ownNodePolicy",
    "podAnnotations",
    "podLabels",
    "priorityClassName",
    "resources",
    "serviceAccount",
    "settings",
    "tolerations",
    "watchdog",
];

/// Helm itself checks the other keys, against the chart's schema.
#[derive(Default, Deserialize)]
struct Values {
    settings: Option<File>,
    env: Option<BTreeMap<String, Value>>,
}

/// Like [`super::load`], except that a file may also be the chart's values. Its `env` is then added
/// to `variables`, among which a misspelt one is an error.
pub fn load_with_values(
    files: &[PathBuf],
    mut variables: BTreeMap<String, String>,
) -> Result<Loaded, Error> {
    let mut documents = Vec::new();
    // A shell's own variables are in lower case.
    variables.retain(|name, _| name.contains(char::is_uppercase));
    for path in files {
        let text = document::read(path)?;
        let outline = Outline::of(&text);
        if !KEYS.iter().any(|key| outline.has(key)) {
            documents.push(Document::parse(path, &text)?);
            continue;
        }
        let Values { settings, env } = document::deserialize(path, &text, &outline)?;
        if let Some(stray) = outline.top_level().find(|key| !KEYS.contains(key) && *key != "global")
        {
            let message =
                "is no value of the chart's; the agent's settings go under `settings`".to_owned();
            return Err(Error::File {
                path: path.clone(),
                line: outline.line_of(stray),
                key: stray.to_owned(),
                message,
            });
        }
        let as_text =
            |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        variables.extend(env.into_iter().flatten().map(|(name, value)| (name, as_text(value))));
        documents.push(Document::new(settings.unwrap_or_default(), path, outline, "settings.")?);
    }
    let environment = Environment::from_vars(variables)?;
    environment.misspellings().next().map_or(Ok(()), Err)?;
    resolve(documents, &environment)
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use super::*;

    fn check(values: &str) -> Result<Loaded, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, values).unwrap();
        load_with_values(&[file.path().into()], BTreeMap::new()).map_err(|error| error.to_string())
    }

    #[test]
    fn the_keys_are_those_of_the_charts_own_values() {
        let values = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/chart/values.yaml");
        let values = fs::read_to_string(values).unwrap();
        let outline = Outline::of(&values);
        let mut keys: Vec<_> = outline.top_level().collect();
        keys.sort_unstable();
        assert_eq!(keys, KEYS);
        check(&values).unwrap();
    }

    #[test]
    fn the_charts_values_show_every_setting_in_a_form_that_works() {
        fn keys(schema: &Value) -> Vec<String> {
            let own =
                schema["properties"].as_object().into_iter().flat_map(|all| all.keys().cloned());
            let parts = schema
                .as_object()
                .into_iter()
                .flat_map(|all| all.values())
                .chain(schema.as_array().into_iter().flatten());
            own.chain(parts.flat_map(keys)).collect()
        }
        let lines = include_str!("../../../deploy/chart/values.yaml")
            .lines()
            .filter_map(|line| line.strip_prefix("  #  "));
        let shown = lines.collect::<Vec<_>>().join("\n");
        check(&shown).unwrap();
        let mut missing = keys(&serde_json::from_str(&crate::schema()).unwrap());
        missing.retain(|key| !shown.contains(&format!("{key}:")));
        assert_eq!(missing, [""; 0]);
    }

    #[test]
    fn a_list_that_is_too_long_for_its_map_is_refused() {
        let ranges = |count: u32, suffix: &str| {
            let range =
                |n: u32| format!("{}/32{suffix}", std::net::Ipv4Addr::from_bits(0x6400_0000 + n));
            (0..count).map(range).collect::<Vec<_>>().join(",")
        };
        check(&format!("settings: {{snat: {{exclude: [{}]}}}}", ranges(3000, ""))).unwrap();
        for (values, key) in [
            (format!("settings: {{snat: {{exclude: [{}]}}}}", ranges(5000, "")), "snat.exclude"),
            (format!("settings: {{mtu: {{paths: {{{}}}}}}}", ranges(5000, ": 1400")), "mtu.paths"),
            (
                format!("settings: {{datapath: {{stackRanges: [{}]}}}}", ranges(17_000, "")),
                "stackRanges",
            ),
            (
                format!(
                    "settings: {{datapath: {{routers: [{{namespace: a, sources: [{}]}}]}}}}",
                    ranges(17_000, "")
                ),
                "routers",
            ),
            (
                format!("env: {{AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS: '{}'}}", ranges(5000, "")),
                "SNAT_CIDRS",
            ),
        ] {
            let error = check(&values).map(drop).unwrap_err();
            assert!(error.contains(key) && error.contains("at most"), "{error}");
        }
    }

    #[test]
    fn a_mistake_in_values_is_named_by_its_place_in_that_file() {
        for (values, words) in [
            (
                "image: {tag: v1}\nsettings:\n  maxPods: default_enis * ip_per_eni",
                "line 3: settings.maxPods",
            ),
            ("settings:\n  pool: {minimumIps: 9, maxIps: 2}", "line 2: settings.pool.minimumIps"),
            ("settings:\n  policy: {dnsServers: [dns.example.com]}", "not an address, a range or"),
            ("settings:\n  policy: {dnsServers: [10.0.0.0/33]}", "not an address, a range or"),
            ("settings:\n  policy: {dnsGraceSeconds: 9999999}", "from 0 to 604800"),
            (
                &format!("settings: {{policy: {{dnsServers: [{}]}}}}", "a/b,".repeat(17)),
                "at most 16",
            ),
            ("env:\n  WARM_IP_TARGET: two", "WARM_IP_TARGET"),
            ("env: {WARM_IP_TARGETS: 2}", "did you mean WARM_IP_TARGET?"),
            ("env: {enable_prefix_delegation: true}", "did you mean ENABLE_PREFIX_DELEGATION?"),
            ("env: {ENABLE_IPV6: true}", "did you mean ENABLE_IPv6?"),
            ("image: {tag: v1}\nmaxPods: 9", "line 2: maxPods: is no value of the chart's"),
        ] {
            let error = check(values).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
        check("env: {MY_POD_NAME: a, AWS_REGION: b, https_proxy: c, VPC_ID: d}").unwrap();
        assert_eq!(check("env: {POD_MTU: 1400}").unwrap().settings.mtu.pod, 1400);
    }
}
