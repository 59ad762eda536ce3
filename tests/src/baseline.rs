//! A bare node set up as aws-node would: the kernel's routing, conntrack and SNAT.

use std::net::IpAddr;

use anyhow::{Context, Result};
use podlane_lab::{EniSpec, Family, Fault, Lab, Pod, PodSpec, tools};
use serde_json::json;

/// Unless a test asks otherwise, the node's pods have addresses of its primary ENI, which is aws-node's
/// cheapest case.
pub struct Baseline<'a> {
    lab: &'a Lab,
    node: &'a str,
    family: Family,
}

impl<'a> Baseline<'a> {
    /// A node that has been set up already.
    pub fn on(family: Family, lab: &'a Lab, node: &'a str) -> Self {
        Self { lab, node, family }
    }

    pub fn install(lab: &'a Lab, node: &'a str) -> Result<Self> {
        let status = lab.status()?.node(node).clone();
        let (ip, link) = (status.primary_ip, status.enis[0].link.as_ref().context("no link")?);
        lab.netns(node)?.set_sysctl("ipv4/ip_forward", "1")?;
        lab.netns(node)?.set_sysctl(&format!("ipv4/conf/{link}/rp_filter"), "2")?;
        let script = format!(
            "ip rule add priority 1024 fwmark 0x80/0x80 table main
            nat() {{ iptables -w -t nat \"$@\"; }}
            mangle() {{ iptables -w -t mangle \"$@\"; }}
            nat -N AWS-SNAT-CHAIN-0
            nat -A POSTROUTING -j AWS-SNAT-CHAIN-0
            nat -A AWS-SNAT-CHAIN-0 -d 10.0.0.0/16 -j RETURN
            nat -A AWS-SNAT-CHAIN-0 ! -o vlan+ -m addrtype ! --dst-type LOCAL -j SNAT --to-source {ip} --random-fully
            nat -N AWS-CONNMARK-CHAIN-0
            nat -A PREROUTING -i eni+ -j AWS-CONNMARK-CHAIN-0
            nat -A PREROUTING -j CONNMARK --restore-mark --mask 0x80
            nat -A AWS-CONNMARK-CHAIN-0 -d 10.0.0.0/16 -j RETURN
            nat -A AWS-CONNMARK-CHAIN-0 -j CONNMARK --set-xmark 0x80/0x80
            mangle -A PREROUTING -i {link} -m addrtype --dst-type LOCAL --limit-iface-in -j CONNMARK --set-xmark 0x80/0x80
            mangle -A PREROUTING -i eni+ -j CONNMARK --restore-mark --mask 0x80"
        );
        lab.sh(node, &script)?;
        Ok(Self { lab, node, family: Family::V4 })
    }

    /// In IPv6, aws-node only routes.
    pub fn install_in(family: Family, lab: &'a Lab, node: &'a str) -> Result<Self> {
        if family == Family::V4 {
            return Self::install(lab, node);
        }
        let eni = lab.status()?.node(node).enis[0].clone();
        let link = eni.link.context("no link")?;
        lab.fault(Fault::AddIpv6Prefix { eni: eni.id })?;
        lab.netns(node)?.set_sysctl(&format!("ipv6/conf/{link}/accept_ra"), "2")?;
        lab.netns(node)?.set_sysctl("ipv6/conf/all/forwarding", "1")?;
        Ok(Self { lab, node, family })
    }

    fn new_address(&self) -> Result<IpAddr> {
        let eni = || anyhow::Ok(self.lab.status()?.node(self.node).enis[0].clone());
        let before = eni()?;
        if self.family == Family::V6 {
            let routes = self.lab.sh(self.node, "ip -6 rule show priority 512")?;
            let mut addresses = before.ipv6_prefixes[0].hosts();
            return addresses.nth(routes.lines().count()).context("the prefix is full");
        }
        self.lab.fault(Fault::AddAddresses { eni: before.id, count: 1, prefixes: false })?;
        let mut addresses = eni()?.addresses.into_iter();
        addresses.find(|ip| !before.addresses.contains(ip)).context("no new address")
    }

    /// Host ports are left to the real portmap plugin.
    pub fn add_pod(&self, spec: impl Into<PodSpec>) -> Result<Pod> {
        self.add_pod_at(self.new_address()?, spec.into())
    }

    /// Attaches a second ENI, and gives the pod an address of that.
    pub fn add_pod_on_second_eni(&self, spec: impl Into<PodSpec>) -> Result<Pod> {
        self.lab.fault(Fault::AddEni(EniSpec::on(self.node).addresses(1)))?;
        let (eni, link) = crate::eventually("the ENI's link", || {
            let eni = self.lab.status()?.node(self.node).enis[1].clone();
            Ok((eni.clone(), eni.link.context("it is not there")?))
        })?;
        let (own, ip) = (eni.primary_ip, eni.addresses[0]);
        let script = format!(
            "echo 2 >/proc/sys/net/ipv4/conf/{link}/rp_filter
            ip address add {own}/19 dev {link} noprefixroute; ip link set {link} mtu 9001 up
            ip route add 10.0.0.1 dev {link} table 2; ip route add default via 10.0.0.1 table 2
            ip rule add priority 1536 from {ip} table 2; ip rule add priority 32765 from {own} table 2"
        );
        self.lab.sh(self.node, &script)?;
        self.add_pod_at(ip, spec.into())
    }

    /// The caller sees to the address's ENI, and to the rule that leads there.
    pub fn add_pod_at(&self, ip: IpAddr, spec: PodSpec) -> Result<Pod> {
        let pod = Pod { ip, ips: vec![ip], ..self.lab.add_sandbox(self.node, spec)? };
        let name = &pod.name;
        let (link, mac) = (format!("eni{}", &pod.container_id[21..32]), "02:00:00:00:00:01");
        let (version, gateway) = self.family.pick(("-4", "169.254.1.1"), ("-6", "fe80::1"));
        let script = format!(
            "ip link add {link} address {mac} mtu 9001 up type veth peer eth0 mtu 9001 netns {name}
            ip -n {name} link set eth0 up
            ip route add {ip} dev {link}
            ip {version} rule add priority 512 to {ip} table main
            ip -n {name} address add {ip} dev eth0
            ip -n {name} route add {gateway} dev eth0
            ip -n {name} route add default via {gateway} dev eth0
            ip -n {name} neighbour add {gateway} lladdr {mac} dev eth0
            while ip -n {name} address show tentative | grep -q .; do sleep 0.1; done
            while ip address show dev {link} tentative | grep -q .; do sleep 0.1; done"
        );
        self.lab.sh(self.node, &script)?;
        if pod.runtime_config["portMappings"] != json!([]) {
            self.map_ports(&pod)?;
        }
        Ok(pod)
    }

    fn map_ports(&self, pod: &Pod) -> Result<()> {
        let portmap = self.lab.path(self.node, "/opt/cni/bin/portmap")?;
        std::fs::copy(tools::cni_plugin("portmap"), portmap)?;
        let config = json!({
            "cniVersion": "1.0.0",
            "name": "aws-cni",
            "type": "portmap",
            "runtimeConfig": pod.runtime_config,
            "prevResult": {"cniVersion": "1.0.0", "ips": [{"address": format!("{}/{}", pod.ip, self.family.pick(32, 128))}]},
        });
        let (env, input) = (pod.cni_env("ADD"), config.to_string());
        self.lab.plugin(self.node, "portmap", &env, input.as_bytes()).map(drop)
    }
}
