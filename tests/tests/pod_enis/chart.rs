//! From the chart, under a real kubelet.

use podlane_tests::{
    Context, EniSpec, Fault, KubeProxy, NodeSpec, Result, Spec, SubnetSpec, TestLab, ensure,
    eventually, has_condition, merge, subnet_id,
};
use serde_json::json;

use crate::site::{add_group, in_group, pod_object};

/// aws-node asked for a trunk on a full node, kept a slot for one on a t3, and gave it pods' prefixes.
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/1202>
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/3094>
/// <https://github.com/aws/amazon-vpc-cni-k8s/issues/2792>
#[test]
fn a_trunk_is_asked_for_where_it_can_attach_and_probes_need_the_groups_consent() -> Result<()> {
    let nodes = [
        NodeSpec::new("node1").label("k8s.amazonaws.com/eniConfig", "pods"),
        NodeSpec::new("small").instance_type("t3.small"),
        NodeSpec::new("full"),
    ];
    let profile = "{name: custom, match: {labels: {kubernetes.io/hostname: node1}}, \
                   pool: {customNetworking: true, prefixDelegation: true}}";
    let spec =
        Spec::of(nodes).subnet(SubnetSpec::new("pods", "10.0.64.0/20")).pod_security_groups();
    let spec = spec.settings(&format!("{{cooldownSeconds: 1, profiles: [{profile}]}}"));
    let lab = TestLab::up(spec.no_agent().kubernetes(KubeProxy::Iptables))?;
    let cluster = lab.cluster()?;
    (0..2).try_for_each(|_| lab.fault(Fault::AddEni(EniSpec::on("full"))).map(drop))?;
    cluster.install(&json!({}))?;
    eventually("the ENIConfig to be accepted", || {
        cluster.apply(&[json!({
            "apiVersion": "crd.k8s.amazonaws.com/v1alpha1", "kind": "ENIConfig",
            "metadata": {"name": "pods"}, "spec": {"subnet": subnet_id("pods")},
        })])
    })?;
    cluster.wait_until_ready()?;
    let trunk = || {
        let mut enis = lab.node("node1")?.enis.into_iter();
        enis.find(|eni| eni.interface_type == "trunk").context("there is none")
    };
    assert_eq!(eventually("the trunk", trunk)?.subnet_id, subnet_id("pods"));
    eventually("the branches to be advertised", || {
        ensure!(
            cluster.get("node node1")?["status"]["allocatable"].to_string().contains("pod-eni")
        );
        Ok(())
    })?;

    let node = lab.ip("node1")?;
    for (name, rule) in [("probed", format!("{node}/32:80")), ("shut", "10.100.0.0/24:80".into())] {
        add_group(&lab, name, &[rule])?;
        let mut pod = pod_object(name, "node1", &in_group(name));
        let probe = json!({"tcpSocket": {"port": 80}, "periodSeconds": 1});
        merge(
            &mut pod["spec"]["containers"][0],
            &json!({"command": ["httpd", "-f"], "readinessProbe": probe}),
        );
        eventually("the pod to be accepted", || cluster.apply(&[pod.clone()]))?;
    }
    cluster.run("wait pod/probed --for condition=Ready --timeout 120s")?;
    eventually("the other probe to fail", || {
        ensure!(
            cluster
                .run("get events --field-selector involvedObject.name=shut")?
                .contains("Readiness probe failed")
        );
        Ok(())
    })?;
    assert!(!has_condition(&cluster.get("pod shut")?, "Ready"));
    assert_eq!(lab.sh("node1", "cat /proc/sys/net/ipv4/tcp_early_demux")?.trim(), "1");

    let trunk = trunk()?;
    assert!(trunk.addresses.is_empty() && trunk.prefixes.is_empty());
    let capacity =
        |node| anyhow::Ok(lab.podlane(node, &["status"])?["pool"]["room"]["capacity"].take());
    assert_eq!((capacity("node1")?, capacity("small")?), (json!(9 * 16), json!(9)));
    eventually("the full node to say so", || {
        ensure!(
            lab.podlane("full", &["status"])?["warnings"]
                .to_string()
                .contains("ENI slots are taken")
        );
        Ok(())
    })?;
    for node in ["small", "full"] {
        assert_eq!(cluster.get(&format!("cninode {node}"))?["spec"], json!({}), "{node} has asked");
    }
    Ok(())
}
