//! Which profile a node gets, and what it resolves to.

use podlane_ipam::{
    EniConfig, EniConfigKeys, Expression, Instance, NodeRole, Placement, PoolSettings, Profile,
    Profiles, Selection, Taint, Target, Variables,
};
use serde_json::{Value, from_value, json};

use crate::ec2::{Ec2, limits, map};

fn instance(tags: &[(&str, &str)]) -> Instance {
    Instance { tags: map(tags), ..Ec2::launch("c7g.large", "10.0.0.0/24").instance }
}

fn labelled(labels: &[(&str, &str)]) -> NodeRole {
    NodeRole { labels: map(labels), ..NodeRole::default() }
}

fn tainted(key: &str) -> NodeRole {
    let taint =
        Taint { key: key.to_owned(), value: String::new(), effect: "NoSchedule".to_owned() };
    NodeRole { taints: vec![taint], ..NodeRole::default() }
}

fn profiles(pool: Value, list: Value) -> Profiles {
    let (pool, list): (PoolSettings, Vec<Profile>) =
        (from_value(pool).unwrap(), from_value(list).unwrap());
    Profiles { pool, list, ..Profiles::default() }
}

fn select(profiles: &Profiles, tags: &[(&str, &str)], node: Option<&NodeRole>) -> Selection {
    profiles.select(&instance(tags), node, None).unwrap()
}

#[test]
fn control_planes_are_recognised_without_settings_and_hold_nothing() {
    let hoarding =
        profiles(json!({"warmIps": 5, "minimumIps": 20, "prefixDelegation": true}), json!([]));
    let by_node = [
        labelled(&[("node-role.kubernetes.io/control-plane", "")]),
        labelled(&[("node-role.kubernetes.io/master", "true")]),
        labelled(&[("kubernetes.io/role", "master")]),
        tainted("node-role.kubernetes.io/control-plane"),
        tainted("node-role.kubernetes.io/master"),
    ];
    let by_tag = [
        ("k8s.io/role/control-plane", "1"),
        ("k8s.io/role/master", "1"),
        ("sigs.k8s.io/cluster-api-provider-aws/role", "control-plane"),
    ];
    let by_node = by_node.iter().map(|node| select(&hoarding, &[], Some(node)));
    for Selection { profile, policy, .. } in
        by_node.chain(by_tag.map(|t| select(&hoarding, &[t], None)))
    {
        assert_eq!(profile, "control-plane");
        let pool = (policy.target, policy.minimum_ips, policy.prefix_delegation);
        assert_eq!(pool, (Target::WarmIps(0), 0, false));
    }
}

#[test]
fn every_other_node_is_a_worker_with_an_adaptive_pool() {
    let tags = [("sigs.k8s.io/cluster-api-provider-aws/role", "node")];
    let selection =
        select(&Profiles::default(), &tags, Some(&labelled(&[("kubernetes.io/role", "node")])));
    assert_eq!((selection.profile.as_str(), selection.policy.target), ("worker", Target::Adaptive));
}

#[test]
fn the_first_profile_whose_conditions_all_hold_wins_and_says_why() {
    let profiles = profiles(
        json!({"maxEnis": 2}),
        json!([
            {"name": "x86", "match": {"ec2Tags": {"team": "batch"}, "instanceTypes": ["m5.*"]}},
            {"name": "arm", "match": {"ec2Tags": {"team": "b*"}, "instanceTypes": ["m7g.*", "C7G.*"]},
             "maxPods": "default_enis * (ips_per_eni - 1)"},
            {"name": "rest"},
        ]),
    );
    let selection = select(&profiles, &[("team", "batch")], None);
    assert_eq!(selection.profile, "arm");
    assert_eq!(selection.reason, "the node has EC2 tag team=batch and instance type c7g.large");
    assert_eq!((selection.policy.max_pods, selection.policy.max_enis), (Some(27), Some(2)));
}

#[test]
fn label_expressions_work_as_in_node_selectors_but_never_on_an_unknown_node() {
    let node = labelled(&[("gpus", "4")]);
    for (key, operator, values, expected) in [
        ("gpus", "In", json!(["4", "8"]), true),
        ("gpus", "NotIn", json!(["4"]), false),
        ("other", "NotIn", json!(["4"]), true),
        ("gpus", "Exists", json!([]), true),
        ("other", "DoesNotExist", json!([]), true),
        ("gpus", "Gt", json!(["3"]), true),
        ("gpus", "Lt", json!(["4"]), false),
    ] {
        let expressions = json!([{"key": key, "operator": operator, "values": values}]);
        let list = json!([{"name": "it", "match": {"labelExpressions": expressions}}]);
        let profiles = profiles(json!({}), list);
        assert_eq!(select(&profiles, &[], Some(&node)).profile == "it", expected, "{expressions}");
        assert_eq!(select(&profiles, &[], None).profile, "worker");
    }
}

#[test]
fn taints_match_by_key_and_optionally_by_effect() {
    for (effect, expected) in
        [(json!(null), "it"), (json!("NoSchedule"), "it"), (json!("NoExecute"), "worker")]
    {
        let list = json!([{"name": "it", "match": {"taints": [{"key": "gpu", "effect": effect}]}}]);
        assert_eq!(
            select(&profiles(json!({}), list), &[], Some(&tainted("gpu"))).profile,
            expected
        );
    }
}

#[test]
fn a_profile_can_return_to_the_adaptive_pool() {
    let profiles =
        profiles(json!({"warmEnis": 1}), json!([{"name": "it", "pool": {"adaptive": true}}]));
    assert_eq!(select(&profiles, &[], None).policy.target, Target::Adaptive);
}

#[test]
fn cordons_and_autoscalers_taints_mean_draining() {
    assert!(NodeRole { unschedulable: true, ..NodeRole::default() }.is_draining());
    assert!(tainted("karpenter.sh/disrupted").is_draining());
    assert!(tainted("ToBeDeletedByClusterAutoscaler").is_draining());
    assert!(!tainted("gpu").is_draining());
}

#[test]
fn the_eni_config_is_named_as_aws_node_names_it_and_gives_the_placement() {
    let (keys, key) = (EniConfigKeys::default(), "k8s.amazonaws.com/eniConfig");
    assert_eq!(keys.name(&NodeRole::default()), "default");
    let mut node = labelled(&[(key, "label")]);
    assert_eq!(keys.name(&node), "label");
    node.annotations = map(&[(key, "annotation")]);
    assert_eq!(keys.name(&node), "annotation");
    node.labels.extend(map(&[("vpc.amazonaws.com/externalEniConfig", "external")]));
    assert_eq!(keys.name(&node), "external");

    let profiles = profiles(json!({"customNetworking": true}), json!([]));
    assert_eq!(select(&profiles, &[], None).policy.placement, Placement::AwaitingEniConfig);
    let config: EniConfig =
        from_value(json!({"subnet": "subnet-a", "securityGroups": ["sg-a"]})).unwrap();
    let placement = profiles.select(&instance(&[]), None, Some(&config)).unwrap().policy.placement;
    let subnets = config.subnet.into_iter().collect();
    assert_eq!(placement, Placement::Custom { subnets, security_groups: config.security_groups });
}

#[test]
fn expressions_give_a_positive_integer_or_say_what_is_wrong() {
    let variables = Variables { instance_type: "m5.xlarge", limits: &limits("m5.xlarge") };
    let evaluate = |text: &str| text.parse::<Expression>()?.evaluate(variables);
    for (text, pods) in [
        ("((default_enis - 1) * (ips_per_eni - 1)) + 2", 44),
        ("min(max_pods, vcpus * 10)", 40),
        ("instance_type.startsWith('m5.') ? memory_mib / 1024 : 1", 16),
        ("[2, 4].exists(n, n == vcpus) ? 20 : 30", 20),
    ] {
        assert_eq!(evaluate(text), Ok(pods), "{text}");
    }
    for (text, complaint) in [
        ("3 +* 2", "character 4"),
        ("vcpus > 99 ? ips : 1", "character 14"),
        ("1 + floor(2)", "unknown function floor at character 5"),
        ("max_pods - 58", "gives 0"),
        ("1.5", "not an integer"),
        ("max_pods / 0", "by zero"),
        ("", "Syntax error"),
        (&"1+".repeat(600), "longer than"),
    ] {
        let error = evaluate(text).unwrap_err().to_string();
        assert!(error.contains(complaint), "{text}: {error}");
    }
}

#[test]
fn an_expression_that_would_exhaust_the_stack_or_the_cpu_is_refused() {
    let nested = |open: &str, depth| format!("{}1{}", open.repeat(depth), ")".repeat(depth));
    let texts = [nested("(", 500), nested("[1, 2].map(x, ", 3), "true?1:".repeat(140) + "1"];
    // Unoptimised, the parser needs more than a test's usual stack.
    let parser = std::thread::Builder::new().stack_size(8 << 20);
    let parsed = parser.spawn(move || texts.map(|text| text.parse::<Expression>())).unwrap();
    for (outcome, cause) in parsed.join().unwrap().into_iter().zip(["nests", "loops", "nests"]) {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
