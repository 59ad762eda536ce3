use super::*;

fn aws_node(name: &str, variables: &Value, more: &Value) -> AwsNode {
    let container = json!({"name": "aws-node", "env": more["env"], "volumeMounts": more["mounts"]});
    let spec = json!({"hostNetwork": true, "containers": [container], "volumes": more["volumes"]});
    let set = json!({
        "metadata": {"name": name, "namespace": "kube-system", "resourceVersion": "1"},
        "spec": {"selector": {}, "template": {"spec": spec}},
    });
    let mut aws_node = AwsNode::of(serde_json::from_value(set).unwrap()).unwrap();
    aws_node.variables = serde_json::from_value(variables.clone()).unwrap();
    aws_node
}

fn printed(aws_nodes: &[AwsNode]) -> (Value, String) {
    let Translation { yaml, notes } = translate(aws_nodes, None).unwrap();
    (serde_saphyr::from_str(&yaml).unwrap(), notes.join("\n"))
}

#[test]
fn the_printed_values_mean_what_the_variables_did() {
    let variables = json!({
        "WARM_IP_TARGET": "3",
        "MINIMUM_IP_TARGET": "10",
        "MAX_ENI": "2",
        "ENABLE_PREFIX_DELEGATION": "true",
        "AWS_VPC_K8S_CNI_EXTERNALSNAT": "true",
        "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS": "10.1.0.0/16, 10.2.0.0/16",
        "AWS_VPC_K8S_CNI_LOGLEVEL": "WARN",
        "AWS_VPC_K8S_CNI_RANDOMIZESNAT": "none",
        "AWS_EXTERNAL_SERVICE_CIDRS": "172.16.0.0/12",
        "AWS_VPC_ENI_MTU": "1500",
        "POD_MTU": "1400",
        "CLUSTER_NAME": "123",
        "IP_COOLDOWN_PERIOD": "5",
        "ADDITIONAL_ENI_TAGS": r#"{"team": "a: #b", "on": "no"}"#,
        "ANNOTATE_POD_IP": "true",
        "DISABLE_POD_V6": "true",
        "ENABLE_BANDWIDTH_PLUGIN": "true",
        "ENABLE_IMDS_ONLY_MODE": "true",
        "ENI_CONFIG_LABEL_DEF": "topology.kubernetes.io/zone",
    });
    let environment = |variables: &Value| {
        Environment::from_vars(serde_json::from_value::<BTreeMap<_, _>>(variables.clone()).unwrap())
            .unwrap()
    };
    let (values, notes) = printed(&[aws_node("vpc", &variables, &json!({}))]);
    let ours = settings::parse(
        "values".as_ref(),
        &values["settings"].to_string(),
        &environment(&values["env"]),
    );
    assert_eq!(
        ours.unwrap().settings,
        settings::load(&[], &environment(&variables)).unwrap().settings
    );
    assert_eq!(notes, "");
}

#[test]
fn the_role_the_proxy_and_the_certificates_come_along_and_the_rest_is_named() {
    let variables = json!({"https_proxy": "http://proxy:3128", "AWS_CA_BUNDLE": "/company/ca.pem", "AWS_MANAGE_ENIS_NON_SCHEDULABLE": "true", "DISABLE_METRICS": "false"});
    let (mount, volume) = (
        json!({"name": "ca", "mountPath": "/company"}),
        json!({"name": "ca", "configMap": {"name": "ca"}}),
    );
    let more = json!({
        "mounts": [mount, {"name": "logs", "mountPath": "/comp"}, {"name": "pki", "mountPath": "/etc/pki/tls"}],
        "volumes": [volume, {"name": "logs", "emptyDir": {}}],
        "env": [{"name": "NO_PROXY", "valueFrom": {"secretKeyRef": {"name": "proxy", "key": "no"}}}],
    });
    let mut aws_node = aws_node("vpc", &variables, &more);
    aws_node.annotations =
        serde_json::from_value(json!({ROLE: "arn:role/cni", "meta.helm.sh/release-name": "vpc"}))
            .unwrap();
    let (values, notes) = printed(&[aws_node]);
    let expected = json!({
        "env": {"https_proxy": "http://proxy:3128", "AWS_CA_BUNDLE": "/company/ca.pem"},
        "extraVolumeMounts": [mount],
        "extraVolumes": [volume],
        "serviceAccount": {"annotations": {ROLE: "arn:role/cni"}},
    });
    assert_eq!(values, expected);
    for words in [
        "kube-system/vpc: AWS_MANAGE_ENIS_NON_SCHEDULABLE\n",
        "not read: NO_PROXY",
        "certificates at /etc/pki/tls",
        "trust policy of arn:role/cni",
    ] {
        assert!(notes.contains(words), "{notes}");
    }
}

#[test]
fn two_daemon_sets_give_one_document_and_their_differences_are_named() {
    let sets = [("most", "1"), ("few", "9")]
        .map(|(name, warm)| aws_node(name, &json!({"WARM_IP_TARGET": warm}), &json!({})));
    let (values, notes) = printed(&sets);
    assert_eq!(values, json!({"settings": {"pool": {"warmIps": 1}}}));
    assert!(
        notes.contains("kube-system/few differs from kube-system/most in WARM_IP_TARGET"),
        "{notes}"
    );
}

#[test]
fn the_nodes_the_folders_and_the_conflist_come_along() {
    let more = json!({
        "mounts": [{"name": "bin", "mountPath": "/host/opt/cni/bin"}, {"name": "conf", "mountPath": "/host/etc/cni/net.d/"}],
        "volumes": [{"name": "bin", "hostPath": {"path": "/var/lib/cni/bin"}}, {"name": "conf", "hostPath": {"path": "/etc/cni/net.d/"}}],
    });
    let mut sets = ["blue", "green"].map(|pool| {
        let mut aws_node = aws_node(pool, &json!({}), &more);
        let labels = json!({"pool": pool, "kubernetes.io/os": "linux"});
        aws_node.pod.node_selector = serde_json::from_value(labels).unwrap();
        let plugins =
            json!([{"type": "aws-cni", "mtu": "__MTU__"}, {"type": "portmap"}, {"type": "sbr"}]);
        aws_node.conflist = Some(json!({"plugins": plugins}).to_string().into());
        aws_node
    });
    let terms = ["blue", "green"].map(
        |pool| json!({"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]}),
    );
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    let (values, notes) = printed(&sets);
    let chain = json!({"cni": {"chain": [{"type": "sbr"}]}});
    assert_eq!(
        values,
        json!({"affinity": {"nodeAffinity": required}, "cniBinDir": "/var/lib/cni/bin", "settings": chain})
    );
    assert!(notes.ends_with("some other way: sbr"), "{notes}");
    sets[1].pod.node_selector = None;
    assert!(printed(&sets).0["affinity"].is_null(), "one of them runs on every node");
}
