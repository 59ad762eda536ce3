use serde_json::{Value, from_value, json};

use super::*;

fn pod(name: &str, last: u8, labels: &Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    let status = json!({"podIPs": [{"ip": format!("10.0.0.{last}")}]});
    let metadata = json!({"namespace": namespace, "name": name, "labels": labels});
    json!({"metadata": metadata, "spec": {"nodeName": "one", "containers": []}, "status": status})
}

/// The Service `shop/db` is at 172.20.0.5:80, and the cluster's DNS at 10.0.0.53.
fn inventory() -> Inventory {
    let mut inventory = Inventory::default();
    for pod in [
        pod("shop/web-1", 1, &json!({"app": "shop", "tier": "web", "pod-template-hash": "1"})),
        pod("shop/web-2", 2, &json!({"app": "shop", "tier": "web", "pod-template-hash": "2"})),
        pod(
            "shop/db-0",
            3,
            &json!({"app": "shop", "tier": "db", "apps.kubernetes.io/pod-index": "0"}),
        ),
        pod("y/client", 4, &json!({"app": "on", "team": "a"})),
        pod("kube-system/coredns", 53, &json!({"k8s-app": "kube-dns"})),
    ] {
        inventory.add_pod(from_value(pod).unwrap());
    }
    let addresses = json!([{"type": "InternalIP", "address": "10.0.0.100"}]);
    inventory.add_node(
        from_value(json!({"metadata": {"name": "one"}, "status": {"addresses": addresses}}))
            .unwrap(),
    );
    let spec = json!({"clusterIPs": ["172.20.0.5"], "ports": [{"port": 80}]});
    inventory.add_service(
        from_value(json!({"metadata": {"namespace": "shop", "name": "db"}, "spec": spec})).unwrap(),
    );
    let metadata = json!({"namespace": "shop", "labels": {"kubernetes.io/service-name": "db"}});
    let slice = json!({"metadata": metadata, "addressType": "IPv4", "endpoints": [{"addresses": ["10.0.0.3"]}], "ports": [{"port": 5432}]});
    inventory.add_slice(from_value(slice).unwrap());
    inventory.cluster_dns = Some([("k8s-app".into(), "kube-dns".into())].into());
    inventory
}

/// Each connection is `PROTOCOL CLIENT SERVER PORT [HOST]`.
fn suggest(connections: &[&str]) -> Suggestion {
    let seen = connections.iter().map(|line| {
        let words: Vec<_> = line.split(' ').collect();
        let port: u16 = words[3].parse().unwrap();
        let destination = json!({"address": words[2], "port": port, "host": words.get(4)});
        let source = json!({"address": words[1], "port": 40_000});
        let record = json!({"time": "", "verdict": "opened", "protocol": words[0], "source": source, "destination": destination});
        Seen::of(from_value(record).unwrap())
    });
    let inventory = inventory();
    Suggestion::of(&Needs::of("shop", &seen.collect(), &inventory), &inventory, 60)
}

fn tcp(port: u16) -> Value {
    json!([{"protocol": "TCP", "port": port}])
}

#[test]
fn replicas_share_a_policy_and_a_service_stands_for_its_backends() {
    let policies = json!(
        suggest(&[
            "tcp 10.0.0.1 172.20.0.5 80",
            "tcp 10.0.0.2 10.0.0.3 5432",
            "udp 10.0.0.1 10.0.0.53 53"
        ])
        .policies
    );
    let names: Vec<_> = (0..3).map(|place| policies[place]["metadata"]["name"].clone()).collect();
    assert_eq!(names, ["suggested-db", "suggested-web", "suggested-default-deny"]);
    let tier = |name| json!({"matchLabels": {"tier": name}});
    let from_web = json!([{"from": [{"podSelector": tier("web")}], "ports": tcp(5432)}]);
    assert_eq!(
        policies[0]["spec"],
        json!({"podSelector": tier("db"), "policyTypes": ["Ingress"], "ingress": from_web})
    );
    let (to_db, dns) = (
        json!({"to": [{"podSelector": tier("db")}], "ports": tcp(5432)}),
        &policies[2]["spec"]["egress"][0],
    );
    assert_eq!(policies[1]["spec"]["egress"], json!([to_db, dns]));
    assert_eq!(dns["to"][0]["podSelector"], json!({"matchLabels": {"k8s-app": "kube-dns"}}));
}

#[test]
fn a_host_goes_by_its_name_unless_a_rule_with_that_name_would_mean_something_else() {
    let policies = json!(
        suggest(&[
            "tcp 10.0.0.1 203.0.113.1 443",
            "tcp 10.0.0.1 203.0.113.1 443 api.example.com",
            "tcp 10.0.0.1 203.0.113.2 443 *.example.com",
            "tcp 10.0.0.1 203.0.113.3 443",
            "tcp 10.0.0.1 169.254.170.23 443 credentials.example.com",
        ])
        .policies
    );
    let blocks =
        ["169.254.170.23/32", "203.0.113.2/31"].map(|range| json!({"ipBlock": {"cidr": range}}));
    assert_eq!(policies[0]["kind"], "ApplicationNetworkPolicy");
    assert_eq!(policies[0]["spec"]["egress"][0], json!({"to": blocks, "ports": tcp(443)}));
    assert_eq!(
        policies[0]["spec"]["egress"][1],
        json!({"to": [{"domainNames": ["api.example.com"]}], "ports": tcp(443)})
    );
}

#[test]
fn the_own_node_needs_no_rule_and_what_no_rule_can_allow_is_named() {
    let suggestion = suggest(&[
        "tcp 10.0.0.100 10.0.0.1 8080",
        "tcp 10.0.0.1 10.0.0.100 10250",
        "icmp 10.0.0.1 10.0.0.3 0",
    ]);
    assert_eq!(suggestion.policies.len(), 1);
    assert!(suggestion.notes[0].contains("for 60 s") && suggestion.notes[2].contains("ICMP"));
}

/// kubectl reads YAML 1.1, in which these words are true without quotes.
#[test]
fn names_that_yaml_would_take_for_booleans_stay_text() {
    let yaml = suggest(&["tcp 10.0.0.4 10.0.0.1 80"]).to_yaml().unwrap();
    assert!(yaml.contains(r#"metadata.name: "y""#) && yaml.contains(r#"app: "on""#), "{yaml}");
}

#[test]
fn a_selector_has_as_many_labels_as_it_takes_and_says_if_none_would_do() {
    let workload = |labels| selectors::Workload::new("shop".into(), from_value(labels).unwrap());
    let all = [
        json!({"a": "1", "b": "1", "c": "1"}),
        json!({"a": "1", "b": "2", "c": "1"}),
        json!({"a": "2", "b": "1", "c": "1"}),
        json!({"c": "1"}),
    ]
    .map(workload);
    let selector = |place: usize| json!(all[place].selector(all.iter()));
    assert_eq!(selector(0), json!([{"a": "1", "b": "1"}, true]));
    assert_eq!(selector(1), json!([{"b": "2"}, true]));
    assert_eq!(selector(3), json!([{"c": "1"}, false]));
}
