//! The network between ENIs and hosts.
//!
//! Each ENI is a veth pair whose other end is a port in the fabric's namespace. nftables moves
//! frames from port to port at ingress, without routing them, so that the fabric costs little and,
//! like a VPC, never changes a TTL. The fabric's own stack only answers ARP.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::net::Ipv4Addr;

use anyhow::Result;
use ipnet::Ipv4Net;

use crate::cloud::{Cloud, Eni, Subnet};
use crate::machine::Machine;
use crate::{API_SERVER, EC2, IMDS, INTERNET, PEER, Run};

const HOST_MAC: &str = "02:c0:00:00:00:01";
const HOST_ROUTER_MAC: &str = "02:c0:00:00:00:02";

pub struct Fabric {
    switch: Machine,
    aws: Machine,
    offloads: bool,
    /// The serial numbers of the attachments that have links.
    ports: BTreeSet<u32>,
    /// The port that each address is delivered to.
    owners: BTreeMap<Ipv4Addr, u32>,
    routers: BTreeSet<Ipv4Addr>,
}

fn ip(machine: Machine, batch: &str) -> Result<()> {
    machine.command("ip").args(["-batch", "-"]).feed(batch).map(drop)
}

/// The arguments of `ethtool` that make a link compute its checksums and segments in software.
pub fn offloads_off(link: &str) -> Vec<&str> {
    ["-K", link]
        .into_iter()
        .chain(["tx", "rx", "sg", "tso", "gso", "gro"].into_iter().flat_map(|name| [name, "off"]))
        .collect()
}

impl Fabric {
    pub fn new(machines: &BTreeMap<String, Machine>, offloads: bool) -> Result<Self> {
        let fabric = Self {
            switch: machines["fabric"],
            aws: machines["aws"],
            offloads,
            ports: BTreeSet::new(),
            owners: BTreeMap::new(),
            routers: BTreeSet::new(),
        };
        // Proxy ARP answers for any address that has a route through another link.
        for (name, value) in [("forwarding", "1"), ("proxy_arp", "1"), ("rp_filter", "0")] {
            for scope in ["all", "default"] {
                fabric.switch.netns().set_sysctl(&format!("ipv4/conf/{scope}/{name}"), value)?;
            }
        }
        let hop = "link add hop_in mtu 9001 gso_max_segs 1 up type veth peer hop_out mtu 9001 gso_max_segs 1\n\
                   link set hop_out up\n\
                   route add default dev hop_in\n";
        ip(fabric.switch, hop)?;
        let mut rules = include_str!("fabric.nft").to_owned();
        for (name, addresses, onward) in [
            ("aws", &[EC2, IMDS, API_SERVER][..], "goto deliver"),
            ("peer", &[PEER], "goto deliver"),
            ("internet", &[INTERNET], "fwd to \"hop_out\""),
        ] {
            fabric.plug_host(name, machines[name], addresses)?;
            rules +=
                &port_rules(name, HOST_MAC, HOST_ROUTER_MAC, &format!("ether type ip {onward}"));
        }
        fabric.nft(&rules)?;
        Ok(fabric)
    }

    fn nft(&self, script: &str) -> Result<()> {
        self.switch.command("nft").args(["-f", "-"]).feed(script).map(drop)
    }

    /// Makes a port, and its other end in `machine`: down, with the MTU of a new device.
    fn wire(
        &self,
        port: &str,
        port_mac: &str,
        machine: Machine,
        link: &str,
        mac: &str,
    ) -> Result<()> {
        let peer = format!("peer {link} address {mac} netns {}", machine.pid);
        // The fabric has its own PID namespace, where the machine's process id would mean nothing.
        let add = format!("link add {port} address {port_mac} mtu 9001 up type veth {peer}\n");
        self.switch
            .netns()
            .enter(|| std::process::Command::new("ip").args(["-batch", "-"]).feed(&add))?;
        self.switch.netns().set_sysctl(&format!("ipv4/neigh/{port}/proxy_delay"), "0")?;
        if !self.offloads {
            self.switch.command("ethtool").args(offloads_off(port)).run()?;
            machine.command("ethtool").args(offloads_off(link)).run()?;
        }
        Ok(())
    }

    fn plug_host(&self, name: &str, host: Machine, addresses: &[Ipv4Addr]) -> Result<()> {
        self.wire(name, HOST_ROUTER_MAC, host, "eth0", HOST_MAC)?;
        let mut batch = "link set eth0 mtu 9001 up\n".to_owned();
        for address in addresses {
            writeln!(batch, "address add {address}/32 dev eth0")?;
        }
        writeln!(batch, "neighbour add 169.254.0.1 lladdr {HOST_ROUTER_MAC} dev eth0")?;
        ip(host, &(batch + "route add default via 169.254.0.1 dev eth0 onlink\n"))
    }

    /// Makes the links and the delivery of addresses agree with the cloud.
    pub fn sync(&mut self, cloud: &Cloud, machines: &BTreeMap<String, Machine>) -> Result<()> {
        let mut script = String::new();
        for router in cloud.subnets.values().map(Subnet::router) {
            if self.routers.insert(router) {
                ip(self.aws, &format!("address add {router}/32 dev lo\n"))?;
                writeln!(script, "add element netdev vpc routers {{ {router} }}")?;
            }
        }
        let (mut ports, mut owners) = (BTreeSet::new(), BTreeMap::new());
        for eni in cloud.enis.values() {
            let Some(attachment) = &eni.attachment else { continue };
            let Some(link) = attachment.link() else { continue };
            if !self.ports.contains(&attachment.serial) {
                let node = machines[&cloud.instance(&attachment.instance)?.name];
                script += &self.plug_eni(eni, &cloud.subnets[&eni.subnet], node, &link)?;
            }
            ports.insert(attachment.serial);
            let routed =
                cloud.routes.iter().filter(|(_, id)| **id == eni.id).map(|(&address, _)| address);
            owners.extend(
                eni.all_addresses().chain(routed).map(|address| (address, attachment.serial)),
            );
        }
        // Only what changed is touched, in one transaction, so other traffic never notices.
        for (address, port) in
            self.owners.iter().filter(|(address, port)| owners.get(address) != Some(port))
        {
            writeln!(script, "delete element netdev vpc owners {{ {address} }}")?;
            writeln!(script, "delete element netdev vpc own_p{port} {{ {address} }}")?;
        }
        for (address, port) in
            owners.iter().filter(|(address, port)| self.owners.get(address) != Some(port))
        {
            writeln!(script, "add element netdev vpc owners {{ {address} : goto to_p{port} }}")?;
            writeln!(script, "add element netdev vpc own_p{port} {{ {address} }}")?;
        }
        if !script.is_empty() {
            self.nft(&script)?;
        }
        for port in self.ports.difference(&ports) {
            ip(self.switch, &format!("link delete p{port}\n"))?;
        }
        (self.ports, self.owners) = (ports, owners);
        Ok(())
    }

    /// Returns the rules of the new port.
    fn plug_eni(&self, eni: &Eni, subnet: &Subnet, node: Machine, link: &str) -> Result<String> {
        let attachment = eni.attachment.as_ref().expect("only attached ENIs are plugged in");
        let port = format!("p{}", attachment.serial);
        let [a, b, c, d] = subnet.router().octets();
        let router_mac = format!("02:a0:{a:02x}:{b:02x}:{c:02x}:{d:02x}");
        self.wire(&port, &router_mac, node, link, &eni.mac)?;
        let mut rules = format!("add set netdev vpc own_{port} {{ type ipv4_addr; }}\n");
        let ingress = format!(
            "ether saddr != {} drop; arp daddr ip {} accept; ether daddr {router_mac} ip saddr @own_{port} goto route",
            eni.mac, subnet.cidr,
        );
        rules += &port_rules(&port, &eni.mac, &router_mac, &ingress);
        if attachment.is_primary() {
            // This sets the address and routes that DHCP would set on a real instance.
            let address = Ipv4Net::new(eni.primary_ip, subnet.cidr.prefix_len())?;
            let up = format!("link set {link} mtu 9001 up\naddress add {address} dev {link}\n");
            ip(node, &format!("{up}route add default via {} dev {link}\n", subnet.router()))?;
            writeln!(rules, "add element netdev vpc primaries {{ {} }}", eni.primary_ip)?;
        }
        Ok(rules)
    }
}

fn port_rules(port: &str, mac: &str, router_mac: &str, ingress: &str) -> String {
    format!(
        "table netdev vpc {{
            chain to_{port} {{ ether saddr set {router_mac} ether daddr set {mac} fwd to \"{port}\"; }}
            chain from_{port} {{ type filter hook ingress device \"{port}\" priority 0; policy drop; {ingress}; }}
        }}\n"
    )
}
