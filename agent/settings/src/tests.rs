use podlane_ipam::PoolSettings;

use crate::*;

fn variables(pairs: &[(&str, &str)]) -> Result<Environment, Error> {
    Environment::from_vars(pairs.iter().map(|&(name, value)| (name.into(), value.into())))
}

fn read(text: &str, pairs: &[(&str, &str)]) -> Loaded {
    parse(Path::new("s.yaml"), text, &variables(pairs).unwrap()).unwrap()
}

fn mistake(text: &str) -> String {
    parse(Path::new("s.yaml"), text, &Environment::default()).unwrap_err().to_string()
}

const FULL: &str = "\
clusterName: prod
profiles:
  - name: control-plane
    match: { labels: { node-role.kubernetes.io/control-plane: \"\" } }
    pool: { warmIps: 0, maxEnis: 1 }
  - name: batch
    match: { ec2Tags: { team: batch }, instanceTypes: [\"c7g.*\"] }
    pool: { prefixDelegation: true, warmPrefixes: 2, subnets: [subnet-0a] }
    maxPods: default_enis * (ips_per_eni - 1)
snat: { exclude: [10.100.0.0/16] }
mtu:
  overhead: 50
  paths: { 10.100.0.0/16: 8500 }
services: { mode: ebpf }
";

#[test]
fn every_section_is_read() {
    let Loaded { settings, warnings } = read(FULL, &[]);
    let range = "10.100.0.0/16".parse().unwrap();
    assert_eq!(warnings, [""; 0]);
    assert_eq!(settings.cluster_name(), Some("prod"));
    assert_eq!(settings.addresses.list[1].pool.warm_prefixes, Some(2));
    assert_eq!((settings.mtu.pod, settings.mtu.paths[&range]), (8951, 8500));
    assert_eq!(settings.snat.exclude, [range]);
    assert_eq!(settings.services.mode, ServiceMode::Ebpf);
}

#[test]
fn a_file_that_says_nothing_gives_the_defaults() {
    for text in ["", "{}", "# nothing yet\n", "---\n", "\u{feff}", "pool:\nprofiles:\n"] {
        assert_eq!(read(text, &[]).settings, Settings::default(), "{text:?}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    for text in [
        FULL.replace('\n', "\r\n"),
        format!("\u{feff}{FULL}"),
        format!("---\n{}\n\n", FULL.replace('\n', "  \n")),
        FULL.replace("ebpf", "eBPF").replace("subnet-0a", "\" Subnet-0A \""),
        FULL.replace("10.100.0.0/16", "10.100.0.7/16"),
    ] {
        assert_eq!(read(&text, &[]), read(FULL, &[]), "{text:?}");
    }
}

#[test]
fn a_mistake_names_its_line_its_key_and_the_cause() {
    for (text, place, cause) in [
        ("pool:\n  warmIP: 2", "line 2: pool", r#"did you mean "warmIps"?"#),
        ("\nprofile: []", "line 2", r#"did you mean "profiles"?"#),
        ("zebra: 1", "line 1", "use one of clusterName"),
        ("pool:\n  warmIps: -1", "line 2: pool.warmIps", "whole number"),
        ("pool:\n  warmIps: 1\n  warmIps: 2", "line 3", "duplicate"),
        ("pool:\n  maxEnis: 0", "line 2: pool.maxEnis", "1 or more"),
        ("pool:\n  prefixDelegation: maybe", "line 2: pool.prefixDelegation", "true or false"),
        ("pool:\n  subnets: [sg-1]", "line 2: pool.subnets[0]", "not a subnet id"),
        ("pool:\n  subnets: subnet-1", "line 2: pool.subnets", "expected a list"),
        ("pool:\n  maxIps: 2\n  minimumIps: 3", "line 3: pool.minimumIps", "more than maxIps"),
        ("pool: {adaptive: true, warmIps: 1}", "line 1: pool.adaptive", "either"),
        ("pool: {customNetworking: true, maxEnis: 1}", "line 1: pool.maxEnis", "no ENI for pods"),
        ("profiles:\n- name: a\n- name: a", "line 3: profiles[1].name", "also named"),
        ("profiles:\n- name: a\n- pool: {}", "line 3: profiles[1]", "name"),
        ("profiles:\n- name: a\n  maxPods: enis * 2", "line 3: profiles[0].maxPods", "variable"),
        ("profiles:\n- name: a\n  maxPods: 1.5", "line 3: profiles[0].maxPods", "positive"),
        ("maxPods: vcpus > 2", "line 1: maxPods", "not an integer"),
        ("snat:\n  exclude:\n  - 10.0.0.0/33", "line 3: snat.exclude[0]", "not a range"),
        ("snat:\n  portRange: 9-1", "line 2: snat.portRange", "rising range"),
        ("mtu:\n  eni: 1500\n  pod: 1501", "line 3: mtu.pod", "more than the ENI carries"),
        ("mtu:\n  overhead: 9000", "line 2: mtu.overhead", "from 576"),
        ("services:\n  mode: kubeproxy", "line 2: services.mode", r#"mean "kube-proxy"?"#),
        ("eniTags: {'aws:x': y}", "line 1: eniTags", "reserved"),
        ("capacity:\n  taintKey: a b", "line 2: capacity.taintKey", "not a taint key"),
        (&format!("profiles:\n{}", "- name: a\n".repeat(1001)), "line 1: profiles", "at most 1000"),
        ("clusterName:\u{a0}prod", "line 1", "no-break space"),
        ("pool:\n\u{a0}\u{a0}warmIps: 1", "line 2", "no-break space"),
        ("pool:\n\twarmIps: 1", "line 2", "tab"),
    ] {
        let message = mistake(text);
        let named = message.starts_with(&format!("s.yaml: {place}")) && message.contains(cause);
        assert!(named, "{text:?} gives: {message}");
    }
}

#[test]
fn settings_that_cannot_take_effect_get_a_warning() {
    let text = "profiles:\n- name: all\n- name: never\n  pool: {warmIps: 1, warmEnis: 1}";
    let warnings = read(text, &[("DISABLE_METRICS", "true"), ("VPC_ID", "vpc-1")]).warnings;
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    assert!(warnings[0].ends_with("no effect: DISABLE_METRICS, VPC_ID"));
    assert!(warnings[1].contains("line 3: profiles[1]: never applies"));
    assert!(warnings[2].contains("line 4: profiles[1].pool.warmIps: overrides"));
}

#[test]
fn the_file_overrides_variables_and_a_profile_overrides_both() {
    let pairs = [("WARM_IP_TARGET", "5"), ("MAX_ENI", "2"), ("IP_COOLDOWN_PERIOD", "9")];
    let text = "pool: {maxEnis: 3}\nprofiles: [{name: own, pool: {warmEnis: 1}}]";
    let profiles = read(text, &pairs).settings.addresses;
    let pool = |name| profiles.named(name).unwrap().pool;
    assert_eq!((pool("worker").warm_ips, pool("worker").mode().max_enis), (Some(5), Some(3)));
    assert_eq!((pool("own").warm_ips, pool("own").warm_enis), (None, Some(1)));
    assert_eq!(pool("control-plane").warm_ips, Some(0));
    assert_eq!(profiles.housekeeping.cooldown, 9000);
}

#[test]
fn variables_mean_what_they_mean_to_aws_node() {
    let pool = |pairs: &[_]| read("", pairs).settings.addresses.pool;
    let unset = [("WARM_IP_TARGET", "0"), ("MINIMUM_IP_TARGET", "-1"), ("MAX_ENI", "")];
    assert_eq!(pool(&unset), PoolSettings::default());
    let floor = pool(&[("MINIMUM_IP_TARGET", " 10 "), ("WARM_ENI_TARGET", "1")]);
    assert_eq!((floor.warm_ips, floor.minimum_ips), (Some(0), Some(10)));

    let pairs = [
        ("AWS_VPC_K8S_CNI_EXTERNALSNAT", "True"),
        ("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS", "10.1.0.0/16, 10.2.0.0/16,"),
        ("AWS_VPC_ENI_MTU", "1500"),
        ("AWS_VPC_K8S_CNI_LOGLEVEL", "DEBUG"),
        ("DISABLE_LEAKED_ENI_CLEANUP", "true"),
        ("ENABLE_IPv6", "false"),
    ];
    let Settings { snat, mtu, log_level, addresses, .. } = read("", &pairs).settings;
    assert_eq!((snat.enabled, snat.exclude.len(), mtu.pod), (false, 2, 1500));
    assert_eq!((log_level, addresses.housekeeping.sweep_cluster), (LogLevel::Debug, false));
}

#[test]
fn a_bad_variable_or_a_missing_feature_is_refused_by_name() {
    for (name, value) in [
        ("POD_SECURITY_GROUP_ENFORCING_MODE", "lax"),
        ("ENABLE_MULTI_NIC", "maybe"),
        ("NETWORK_POLICY_ENFORCING_MODE", "strcit"),
        ("ENABLE_PREFIX_DELEGATION", "yes please"),
        ("WARM_IP_TARGET", "2.5"),
        ("POD_MTU", "100"),
        ("ADDITIONAL_ENI_TAGS", "team=net"),
        ("AWS_VPC_K8S_CNI_VETHPREFIX", "eth"),
    ] {
        let message = variables(&[(name, value)]).unwrap_err().to_string();
        assert!(message.starts_with(&format!("environment variable {name}: ")), "{message}");
    }
}

#[test]
fn a_later_file_replaces_whole_sections_and_a_huge_one_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    let files = [file("a", FULL), file("b", "mtu: {eni: 1500}")];
    let settings = load(&files, &Environment::default()).unwrap().settings;
    assert_eq!((settings.mtu.pod, settings.cluster_name()), (1500, Some("prod")));
    let huge = load(&[file("c", &"#\n".repeat(1 << 20))], &Environment::default());
    assert!(matches!(huge, Err(Error::TooLarge { .. })));
}

#[test]
fn a_mistake_in_a_network_or_an_enis_option_is_named() {
    let network = |rest: &str| format!("networks:\n  - {{name: pci, {rest}}}\n");
    let good = network("namespaces: {names: [a]}, subnets: [subnet-0a]");
    for (text, words) in [
        (network("namespaces: {}, subnets: [subnet-0a]"), "the network pci selects no namespace"),
        (network("namespaces: {names: [a]}, subnets: []"), "the network pci has no subnet"),
        (network("namespaces: {names: [a]}, subnets: [sg-0a]"), "sg-0a"),
        (
            format!("{good}{}", good.replace("networks:\n", "").replace("pci", "PCI")),
            "the network pci is defined twice",
        ),
        (format!("{good}pool: {{reservedNetworks: [web]}}"), "reservedNetworks has web"),
        ("profiles: [{name: a, pool: {enaQueues: 3}}]".to_owned(), "a power of two"),
        ("pool: {connectionTracking: {tcpSeconds: 59}}".to_owned(), "tcpSeconds must be from 60"),
    ] {
        let error = crate::parse("settings.yaml".as_ref(), &text, &Environment::default())
            .unwrap_err()
            .to_string();
        assert!(error.contains(words) && error.contains("settings.yaml"), "{text}: {error}");
    }
}
