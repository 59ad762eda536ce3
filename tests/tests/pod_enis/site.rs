//! A dual-stack cluster of two nodes whose agents are plain processes, so that a test can restart them
//! at once. The test makes each pod's sandbox in kubelet's place.

use podlane_tests::{
    Cluster, Context, Families, Fault, KubeProxy, Pod, PodSpec, Result, Spec, TestLab, merge,
};
use serde_json::{Value, json};

/// The group `db` admits `peer` to the first, and the VPC to the second.
pub const FOR_PEER: u16 = 7;
pub const FOR_VPC: u16 = 8;

pub struct Site {
    pub cluster: Cluster,
    pub lab: TestLab,
}

/// Makes a group, and a policy that gives it to the pods whose label `group` has its name.
pub fn add_group(lab: &TestLab, name: &str, rules: &[String]) -> Result<String> {
    let allow = rules.iter().map(|rule| rule.parse()).collect::<Result<_>>()?;
    let id = lab.fault(Fault::AddGroup { name: name.into(), allow })?.context("it has no id")?;
    let spec = json!({"podSelector": {"matchLabels": {"group": name}}, "securityGroups": {"groupIds": [id]}});
    lab.cluster()?.apply(&[json!({
        "apiVersion": "vpcresources.k8s.aws/v1beta1", "kind": "SecurityGroupPolicy",
        "metadata": {"name": name}, "spec": spec,
    })])?;
    Ok(id)
}

pub fn pod_object(name: &str, node: &str, metadata: &Value) -> Value {
    let container = json!({"name": "main", "image": podlane_tests::BUSYBOX});
    let mut pod = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"name": name}},
        "spec": {"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [container]},
    });
    merge(&mut pod["metadata"], metadata);
    pod
}

pub fn in_group(name: &str) -> Value {
    json!({"labels": {"group": name}})
}

/// Whether a TCP connection is accepted within a second.
impl Site {
    pub fn up(instance_type: &str) -> Result<Self> {
        let spec = Spec::workers(2).instance_type(instance_type).ip_family(Families::Dual);
        let lab =
            TestLab::up(spec.pod_security_groups().no_agent().kubernetes(KubeProxy::Iptables))?;
        let site = Self { cluster: lab.cluster()?, lab };
        site.cluster.prepare_for_plain_agents()?;
        let peer =
            ["10.100.0.0/24", "2001:db8:ffff::10.100.0.0/120"].map(|it| format!("{it}:{FOR_PEER}"));
        let vpc = ["10.0.0.0/16", "2001:db8::/56"].map(|range| format!("{range}:{FOR_VPC}"));
        add_group(&site.lab, "db", &[peer, vpc].concat())?;
        for node in ["node1", "node2"] {
            site.cluster.start_plain_agent(node, &Self::settings(&json!({})))?;
        }
        Ok(site)
    }

    fn settings(more: &Value) -> String {
        let mut settings = json!({
            "ipFamily": "dual", "podSecurityGroups": {"enabled": true}, "multiNic": true,
            "cooldownSeconds": 1, "policy": {"mode": "enforce"},
        });
        merge(&mut settings, more);
        settings.to_string()
    }

    pub fn restart_with(&self, settings: &Value) -> Result<()> {
        let agent = self.lab.agent("node1")?;
        agent.stop()?;
        agent.set_settings(&Self::settings(settings))?;
        agent.start()
    }

    pub fn create(&self, name: &str, node: &str, metadata: &Value) -> Result<PodSpec> {
        self.cluster.api()?.create_pod("default", &pod_object(name, node, metadata))
    }

    pub fn start(&self, node: &str, spec: impl Into<PodSpec>, metadata: &Value) -> Result<Pod> {
        let spec: PodSpec = spec.into();
        let uid = self.create(&spec.name, node, metadata)?.uid;
        let pod = self.lab.add_pod(node, PodSpec { uid, ..spec })?;
        let ips: Vec<_> = pod.ips.iter().take(2).map(|ip| json!({"ip": ip})).collect();
        let status = json!({"status": {"phase": "Running", "podIP": pod.ip, "podIPs": ips}});
        let path = format!("/api/v1/namespaces/default/pods/{}/status", pod.name);
        self.cluster.api()?.call("PATCH", &path, &status).map(|_| pod)
    }

    pub fn delete(&self, names: &[&str]) -> Result<()> {
        names.iter().try_for_each(|name| self.lab.del_pod(name))?;
        self.cluster.run(&format!("delete pod --force {}", names.join(" "))).map(drop)
    }
}
