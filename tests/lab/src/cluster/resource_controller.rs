//! A stand-in for EKS's VPC resource controller and its webhook. It runs in the lab's server.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::time::Instant;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Api, Cluster, PATIENCE, merge};
use crate::cloud::Cloud;
use crate::{Family, Run, tools, wait_for};

/// Where the server takes the webhook's requests, on the host `aws`.
pub const WEBHOOK: (IpAddr, u16) = (Family::V4.loopback(), 9080);
const POD_ENI: &str = "vpc.amazonaws.com/pod-eni";
const CNI_NODES: &str = "/apis/vpcresources.k8s.aws/v1alpha1/cninodes";

impl Cluster {
    pub(super) fn install_resource_controller(&self) -> Result<()> {
        self.api()?;
        let (key, certificate) = (self.file("webhook.key"), self.file("webhook.pem"));
        let (key, pem) = (key.display(), certificate.display());
        self.lab.sh("aws", &format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2 -subj /CN=webhook \\
                -addext subjectAltName=IP:127.0.0.1 -keyout {key} -out {pem}"
        ))?;
        let front =
            format!("OPENSSL-LISTEN:9443,bind=127.0.0.1,fork,verify=0,cert={pem},key={key}");
        let mut socat = self.lab.service("aws", "webhook")?.launcher(tools::find("socat")?)?;
        socat.args([front, format!("TCP:{}:{}", WEBHOOK.0, WEBHOOK.1)]).run()?;
        let objects = include_str!("resource_controller.yaml")
            .replace("CA_BUNDLE", &BASE64_STANDARD.encode(fs::read(&certificate)?));
        self.client("kubectl")?
            .args(["apply", "--validate=false", "--filename=-"])
            .feed(&objects)?;
        wait_for("the controller's resources", PATIENCE, || self.run("get cninodes,sgp").map(drop))
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// An absent selector selects everything.
fn selects(selector: &Value, labels: &Value) -> bool {
    let holds = |expression: &Value| {
        let label = &labels[text(&expression["key"])];
        let is_listed = items(&expression["values"]).any(|value| value == label);
        match text(&expression["operator"]) {
            "In" => is_listed,
            "NotIn" => !is_listed,
            operator => label.is_null() != (operator == "Exists"),
        }
    };
    selector["matchLabels"]
        .as_object()
        .into_iter()
        .flatten()
        .all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).all(holds)
}

/// The groups of every `SecurityGroupPolicy` that selects a pod.
fn groups_for(api: &Api, namespace: &str, pod: &Value) -> Result<Vec<String>> {
    let mut groups = Vec::new();
    let path =
        format!("/apis/vpcresources.k8s.aws/v1beta1/namespaces/{namespace}/securitygrouppolicies");
    for policy in api.list(&path)? {
        let (spec, account) = (&policy["spec"], text(&pod["spec"]["serviceAccountName"]));
        let account = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}");
        let account = api.call("GET", &account, &Value::Null).unwrap_or_default();
        if !(spec["podSelector"].is_null() && spec["serviceAccountSelector"].is_null())
            && selects(&spec["podSelector"], &pod["metadata"]["labels"])
            && selects(&spec["serviceAccountSelector"], &account["metadata"]["labels"])
        {
            groups.extend(items(&spec["securityGroups"]["groupIds"]).map(|id| text(id).to_owned()));
        }
    }
    Ok(groups)
}

/// Answers an `AdmissionReview`. A pod that a policy selects requests a branch in its first container.
pub fn review(api: &Api, mut review: Value) -> Result<Value> {
    let request = review["request"].take();
    let (pod, mut response) = (&request["object"], json!({"uid": request["uid"], "allowed": true}));
    if pod["spec"]["hostNetwork"] != true
        && !groups_for(api, text(&request["namespace"]), pod)?.is_empty()
    {
        let mut resources = pod["spec"]["containers"][0]["resources"].clone();
        merge(&mut resources, &json!({"requests": {POD_ENI: "1"}, "limits": {POD_ENI: "1"}}));
        let patch =
            json!([{"op": "add", "path": "/spec/containers/0/resources", "value": resources}]);
        let patch = BASE64_STANDARD.encode(patch.to_string());
        merge(&mut response, &json!({"patchType": "JSONPatch", "patch": patch}));
    }
    review["response"] = response;
    Ok(review)
}

/// Runs some work on the cloud, and returns when the network agrees with it.
pub type InCloud<'a> = &'a dyn Fn(&mut dyn FnMut(&mut Cloud) -> Result<()>) -> Result<()>;

#[derive(Default)]
pub struct Controller {
    /// By the pod's uid: its branch, and when the pod was last seen.
    branches: BTreeMap<String, (String, Instant)>,
}

impl Controller {
    /// Looks at the cluster once. One object's failure does not hold up the others.
    pub fn round(&mut self, api: &Api, in_cloud: InCloud<'_>) -> Result<()> {
        let cni_nodes = api.list(CNI_NODES)?;
        for node in api.list("/api/v1/nodes")? {
            let own =
                cni_nodes.iter().find(|it| it["metadata"]["name"] == node["metadata"]["name"]);
            serve_node(api, in_cloud, &node, own).ok();
        }
        let now = Instant::now();
        for pod in
            api.list("/api/v1/pods?fieldSelector=status.phase!=Succeeded,status.phase!=Failed")?
        {
            self.serve_pod(api, in_cloud, &pod, now).ok();
        }
        in_cloud(&mut |cloud| {
            let cooldown = cloud.timing.branch_cooldown;
            for (_, (eni, _)) in self.branches.extract_if(.., |_, (_, seen)| *seen + cooldown < now)
            {
                cloud.enis.remove(&eni);
            }
            Ok(())
        })
    }

    fn serve_pod(
        &mut self,
        api: &Api,
        in_cloud: InCloud<'_>,
        pod: &Value,
        now: Instant,
    ) -> Result<()> {
        let (metadata, spec) = (&pod["metadata"], &pod["spec"]);
        let (uid, namespace) = (text(&metadata["uid"]), text(&metadata["namespace"]));
        if let Some((_, seen)) = self.branches.get_mut(uid) {
            *seen = now;
        }
        let wants_one = !spec["containers"][0]["resources"]["requests"][POD_ENI].is_null();
        if !wants_one || spec["nodeName"].is_null() || !metadata["annotations"][POD_ENI].is_null() {
            return Ok(());
        }
        let (groups, mut annotation) = (groups_for(api, namespace, pod)?, Value::Null);
        in_cloud(&mut |cloud| {
            if !self.branches.contains_key(uid) {
                let eni = cloud.add_branch(text(&spec["nodeName"]), &groups)?;
                self.branches.insert(uid.into(), (eni, now));
            }
            let eni = cloud.enis.get(&self.branches[uid].0).context("the branch has gone")?;
            let subnet = &cloud.subnets[&eni.subnet];
            annotation = json!([{
                "eniId": eni.id, "ifAddress": eni.mac, "privateIp": eni.primary_ip,
                "ipv6Addr": eni.ipv6.map(|it| it.to_string()).unwrap_or_default(),
                "vlanId": eni.branch.as_ref().map(|branch| branch.vlan), "subnetCidr": subnet.cidr,
                "subnetV6Cidr": subnet.ipv6.map(|it| it.to_string()).unwrap_or_default(),
            }]);
            Ok(())
        })?;
        let change =
            json!({"metadata": {"uid": uid, "annotations": {POD_ENI: annotation.to_string()}}});
        let path = format!("/api/v1/namespaces/{namespace}/pods/{}", text(&metadata["name"]));
        api.call("PATCH", &path, &change).map(drop)
    }
}

fn serve_node(
    api: &Api,
    in_cloud: InCloud<'_>,
    node: &Value,
    cni_node: Option<&Value>,
) -> Result<()> {
    let name = text(&node["metadata"]["name"]);
    let Some(cni_node) = cni_node else {
        let object = json!({"apiVersion": "vpcresources.k8s.aws/v1alpha1", "kind": "CNINode", "metadata": {"name": name}, "spec": {}});
        return api.call("POST", CNI_NODES, &object).map(drop);
    };
    let feature = |name: &str| items(&cni_node["spec"]["features"]).find(|it| it["name"] == name);
    if feature("SecurityGroupsForPods").is_none() || !node["status"]["capacity"][POD_ENI].is_null()
    {
        return Ok(());
    }
    let eni_config = feature("CustomNetworking").map(|feature| {
        let path =
            format!("/apis/crd.k8s.amazonaws.com/v1alpha1/eniconfigs/{}", text(&feature["value"]));
        api.call("GET", &path, &Value::Null)
    });
    let subnet = eni_config.transpose()?.map(|config| text(&config["spec"]["subnet"]).to_owned());
    let mut branches = 0;
    in_cloud(&mut |cloud| {
        let instance = cloud.node(name)?;
        branches = instance.limits.branches();
        if cloud.trunk_of(&instance.id).is_none() {
            cloud.add_trunk(name, subnet.as_deref())?;
        }
        Ok(())
    })?;
    let amount = json!({POD_ENI: branches.to_string()});
    let patch = json!({"status": {"capacity": amount, "allocatable": amount}});
    api.call("PATCH", &format!("/api/v1/nodes/{name}/status"), &patch).map(drop)
}
