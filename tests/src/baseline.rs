//! A bare node set up as aws-node would: the kernel's routing, conntrack and SNAT.

use std::net::IpAddr;

use anyhow::{Context, Result};
use podlane_lab::{Family, Fault, Lab, Pod, PodSpec, tools};
use serde_json::json;

/// The node's pods all have addresses of its primary ENI, which is aws-node's cheapest case.
pub struct Baseline<'a> {
    lab: &'a Lab,
    node: &'a str,
    family: Family,
}

impl<'a> Baseline<'a> {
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
        let ip = self.new_address()?;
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
