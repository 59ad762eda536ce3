//! A reconstruction of what aws-node puts on a node, and a stand-in for its DaemonSet.

use std::fs;

use podlane_tests::{BUSYBOX, Context, EniSpec, Fault, Result, TestLab, eventually};
use serde_json::{Value, json};

/// Gives a node aws-node's ENI, rules, plugin and conflist. Its pods alternate between a
/// secondary ENI's addresses and a prefix on the primary.
pub fn install(lab: &TestLab, name: &str) -> Result<()> {
    let before = lab.node(name)?;
    lab.fault(Fault::AddAddresses { eni: before.enis[0].id.clone(), count: 1, prefixes: true })?;
    let eni =
        EniSpec::on(name).addresses(3).description(&format!("aws-K8S-{}", before.instance_id));
    lab.fault(Fault::AddEni(eni.tag("node.k8s.amazonaws.com/instance_id", &before.instance_id)))?;
    let (node, link) = eventually("the ENI's link", || {
        let node = lab.node(name)?;
        let link = node.enis[1].link.clone().context("it is not there")?;
        lab.sh(name, &format!("ip link set {link} mtu 9001 up"))?;
        Ok((node, link))
    })?;
    let (primary, second) = (&node.enis[0], &node.enis[1]);
    let pairs = primary.prefixes[0].hosts().zip(&second.addresses);
    let free: Vec<_> = pairs.map(|(a, b)| format!("{b} 2\n{a} main\n")).collect();
    let subnet = lab.status()?.subnets[0].cidr;
    let (gateway, own, ip) =
        (subnet.hosts().next().context("no router")?, second.primary_ip, node.primary_ip);
    lab.sh(name, &format!(
        "mkdir -p /var/run/aws-node /etc/cni/net.d
        printf '{free}' >/var/run/aws-node/free
        echo 1 >/proc/sys/net/ipv4/ip_forward
        for link in ens5 {link}; do echo 2 >/proc/sys/net/ipv4/conf/$link/rp_filter; done
        ip address add {own}/{length} dev {link} noprefixroute
        ip route add {gateway} dev {link} table 2
        ip route add default via {gateway} dev {link} table 2
        ip rule add priority 1024 fwmark 0x80/0x80 table main
        ip rule add priority 32765 from {own} table 2
        rule() {{ table=$1 comment=$2; shift 2; iptables -w -t $table \"$@\" -m comment --comment \"$comment\"; }}
        iptables -w -t nat -N AWS-SNAT-CHAIN-0
        iptables -w -t nat -N AWS-CONNMARK-CHAIN-0
        rule nat 'AWS SNAT CHAIN' -A POSTROUTING -j AWS-SNAT-CHAIN-0
        rule nat 'AWS SNAT CHAIN' -A AWS-SNAT-CHAIN-0 -d 10.0.0.0/16 -j RETURN
        rule nat 'AWS, SNAT' -A AWS-SNAT-CHAIN-0 -m addrtype ! --dst-type LOCAL -j SNAT --to-source {ip} --random-fully
        rule nat 'AWS, outbound connections' -A PREROUTING -i eni+ -j AWS-CONNMARK-CHAIN-0
        rule nat 'AWS, CONNMARK' -A PREROUTING -j CONNMARK --restore-mark --mask 0x80
        rule nat 'AWS CONNMARK CHAIN, VPC CIDR' -A AWS-CONNMARK-CHAIN-0 -d 10.0.0.0/16 -j RETURN
        rule nat 'AWS, CONNMARK' -A AWS-CONNMARK-CHAIN-0 -j CONNMARK --set-xmark 0x80/0x80
        rule mangle 'AWS, primary ENI' -A PREROUTING -i ens5 -m addrtype --dst-type LOCAL --limit-iface-in -j CONNMARK --set-xmark 0x80/0x80
        rule mangle 'AWS, primary ENI' -A PREROUTING -i eni+ -j CONNMARK --restore-mark --mask 0x80
        rule nat 'the operator wrote this' -A OUTPUT -d 198.51.100.1 -j RETURN
        nft add table ip aws-cni",
        free = free.concat(),
        length = subnet.prefix_len(),
    ))?;
    for plugin in ["loopback", "portmap", "tuning"] {
        lab.install_plugin(name, plugin)?;
    }
    fs::write(lab.path(name, "/opt/cni/bin/aws-cni")?, include_str!("aws_cni.sh"))?;
    let plugins = json!([
        {"type": "aws-cni"},
        {"type": "portmap", "capabilities": {"portMappings": true}, "snat": true},
        {"type": "tuning", "sysctl": {"net.core.somaxconn": "777"}},
    ]);
    let conflist = json!({"cniVersion": "0.4.0", "name": "aws-cni", "plugins": plugins});
    lab.sh(
        name,
        &format!(
            "chmod +x /opt/cni/bin/aws-cni; echo '{conflist}' >/etc/cni/net.d/10-aws.conflist"
        ),
    )
    .map(drop)
}

/// The definition of one of its kinds. That of ENIConfig differs from the chart's.
pub fn definition(group: &str, kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "description": "aws-node's", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group, "scope": "Cluster",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

/// Returns a DaemonSet whose process has the name and the capabilities of aws-node's, but which has
/// none of aws-node's labels.
pub fn daemon_set(variables: &Value, arguments: &[&str]) -> Value {
    let labels =
        json!({"app.kubernetes.io/managed-by": "Helm", "app.kubernetes.io/instance": "vpc"});
    let script = "printf '#!/bin/sh\\nsleep 9999; :' >/tmp/aws-k8s-agent; chmod +x /tmp/*; exec /tmp/aws-k8s-agent";
    let env: Vec<_> = variables
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect();
    json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet",
        "metadata": {"name": "vpc", "namespace": "kube-system", "labels": labels},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": {
            "hostNetwork": true, "tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "aws-node", "image": BUSYBOX, "command": ["sh", "-c", script], "args": arguments, "env": env,
                "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}}}],
        }}},
    })
}
