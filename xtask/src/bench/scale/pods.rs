//! Pods as Deployments make them, 5 to 10 kB each, on nodes that do not exist.
//!
//! The replicas of one application share their spec, and differ in all that is random in a real cluster,
//! so that lists of them compress about as real ones do.

use std::iter::repeat_with;
use std::net::Ipv4Addr;

use fastrand::Rng;
use serde_json::{Map, Value, json};

pub const PODS_PER_NAMESPACE: u32 = 100;
const REPLICAS: u32 = 5;
const PODS_PER_NODE: u32 = 30;

pub fn namespace_name(number: u32) -> String {
    format!("team-{number}")
}

fn hex(random: &mut Rng, length: usize) -> String {
    repeat_with(|| random.digit(16)).take(length).collect()
}

fn word(random: &mut Rng, length: usize) -> String {
    repeat_with(|| random.lowercase()).take(length).collect()
}

pub fn uid(random: &mut Rng) -> String {
    [8, 4, 4, 4, 12].map(|length| hex(random, length)).join("-")
}

pub fn time(random: &mut Rng) -> String {
    let [day, hour, minute, second] = [1..29, 0..24, 0..60, 0..60].map(|range| random.u8(range));
    format!("2026-03-{day:02}T{hour:02}:{minute:02}:{second:02}Z")
}

/// The pod with this number. It is the same in every run.
pub fn running(number: u32) -> Value {
    let mut shared = Rng::with_seed(u64::from(number / REPLICAS));
    let mut own = Rng::with_seed(u64::MAX - u64::from(number));
    let (app, hash) =
        (format!("app{}", number % PODS_PER_NAMESPACE / REPLICAS), hex(&mut shared, 10));
    let labels = json!({
        "app": app, "app.kubernetes.io/instance": word(&mut shared, 12), "pod-template-hash": hash,
        "app.kubernetes.io/version": format!("1.{}.{}", shared.u8(..40), shared.u8(..10)),
    });
    let owner = json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-{hash}"),
        "uid": uid(&mut shared), "controller": true, "blockOwnerDeletion": true,
    });
    let mut metadata = json!({
        "namespace": namespace_name(number / PODS_PER_NAMESPACE), "labels": labels,
        "name": format!("{app}-{hash}-{}", word(&mut own, 5)), "ownerReferences": [owner],
        "annotations": {"checksum/config": hex(&mut shared, 64), "prometheus.io/scrape": "true"},
    });
    let mut spec = spec(&mut shared, &format!("kube-api-access-{}", word(&mut own, 5)));
    let status = status(&mut own, number, &spec["containers"][0]["image"]);
    let managed = [
        ("kube-controller-manager", json!({"metadata": metadata, "spec": spec})),
        ("kubelet", json!({"status": status})),
    ];
    metadata["managedFields"] = json!(managed.map(|(manager, fields)| json!({
        "manager": manager, "operation": "Update", "apiVersion": "v1", "time": time(&mut own),
        "fieldsType": "FieldsV1", "fieldsV1": field_set(&fields),
    })));
    metadata["uid"] = uid(&mut own).into();
    metadata["creationTimestamp"] = time(&mut own).into();
    spec["nodeName"] =
        format!("ip-{}.us-west-2.compute.internal", host(number).to_string().replace('.', "-"))
            .into();
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status})
}

/// The address of a pod's node. A namespace's pods are spread over many nodes.
fn host(number: u32) -> Ipv4Addr {
    let node = number % PODS_PER_NAMESPACE + number / (PODS_PER_NAMESPACE * PODS_PER_NODE) * 100;
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 1, 0, 1).to_bits() + node)
}

fn spec(random: &mut Rng, token: &str) -> Value {
    let count = random.usize(2..32);
    let variable = |_| {
        let length = random.usize(4..48);
        json!({"name": word(random, 14).to_uppercase(), "value": word(random, length)})
    };
    let env: Value = (0..count).map(variable).collect();
    let probe = json!({"httpGet": {"path": "/healthz", "port": "http", "scheme": "HTTP"}, "periodSeconds": 10});
    let size = json!({"cpu": format!("{}m", 50 * random.u32(1..20)), "memory": format!("{}Mi", 64 * random.u32(1..15))});
    let container = json!({
        "name": "main", "env": env, "readinessProbe": probe, "resources": {"requests": size},
        "image": format!("111122223333.dkr.ecr.us-west-2.amazonaws.com/{}:{}", word(random, 10), hex(random, 12)),
        "ports": [{"name": "http", "containerPort": 8080, "protocol": "TCP"}],
        "volumeMounts": [{"name": token, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "readOnly": true}],
    });
    let sources = json!([
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]);
    let tolerations = ["not-ready", "unreachable"].map(|state| {
        json!({"key": format!("node.kubernetes.io/{state}"), "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300})
    });
    json!({
        "containers": [container], "serviceAccountName": "default", "tolerations": tolerations,
        "volumes": [{"name": token, "projected": {"sources": sources}}],
    })
}

fn status(random: &mut Rng, number: u32, image: &Value) -> Value {
    let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 2, 0, 0).to_bits() + number);
    let started = time(random);
    let conditions =
        ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
            .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": started}));
    let digest = hex(&mut Rng::with_seed(u64::from(number / REPLICAS) << 32), 64);
    let container = json!({
        "name": "main", "image": image, "ready": true, "started": true, "restartCount": 0,
        "imageID": format!("{}@sha256:{digest}", image.as_str().unwrap_or_default()),
        "containerID": format!("containerd://{}", hex(random, 64)),
        "state": {"running": {"startedAt": started}},
    });
    json!({
        "phase": "Running", "conditions": conditions, "containerStatuses": [container],
        "hostIP": host(number), "hostIPs": [{"ip": host(number)}], "podIP": address, "podIPs": [{"ip": address}],
        "startTime": started, "qosClass": "Burstable",
    })
}

/// The `fieldsV1` of a manager that has set all of these fields.
pub fn field_set(value: &Value) -> Value {
    let keyed = |item: &Value| {
        let key = ["name", "type", "ip"].into_iter().find(|key| item.get(key).is_some())?;
        Some((format!("k:{}", json!({key: item[key]})), field_set(item)))
    };
    let mut set: Map<_, _> = match value {
        Value::Object(all) => {
            all.iter().map(|(key, it)| (format!("f:{key}"), field_set(it))).collect()
        }
        Value::Array(all) => all.iter().filter_map(keyed).collect(),
        _ => Map::new(),
    };
    if !set.is_empty() {
        set.insert(".".into(), json!({}));
    }
    set.into()
}
