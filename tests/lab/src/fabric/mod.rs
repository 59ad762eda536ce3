//! The network between ENIs and hosts.
//!
//! Each ENI is a veth pair whose other end is a port in the fabric's namespace. nftables moves
//! frames from port to port at ingress, without routing them, so that the fabric costs little and,
//! like a VPC, never changes a TTL. The fabric's own stack only answers ARP and neighbour
//! solicitations, and advertises itself as a router.

mod advertiser;
mod gateways;
mod ports;
mod trunk;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use ipnet::{IpNet, Ipv4Net};

use self::advertiser::Advertiser;
pub use self::advertiser::ROUTER_LIFETIME;
use self::ports::Chains;
use crate::cloud::{Cloud, Eni, Subnet};
use crate::machine::Machine;
use crate::{
    API_SERVER, DYNAMODB, EC2, Family, IMDS, INTERNET, INTERNET_WITH_ERRORS, PEER, Run, S3,
};

const HOST_MAC: &str = "02:c0:00:00:00:01";
const HOST_ROUTER_MAC: &str = "02:c0:00:00:00:02";

pub struct Fabric {
    switch: Machine,
    aws: Machine,
    offloads: bool,
    /// The serial numbers of the attachments that have links.
    ports: BTreeSet<u32>,
    /// Those of them that have had a branch.
    trunks: BTreeSet<u32>,
    chains: Chains,
    /// Absent in a lab without IPv6.
    advertiser: Option<Advertiser>,
    /// The port that each address, or IPv6 prefix, is delivered to.
    owners: BTreeMap<IpNet, u32>,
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
    pub fn new(
        machines: &BTreeMap<String, Machine>,
        offloads: bool,
        has_ipv6: bool,
    ) -> Result<Self> {
        let fabric = Self {
            switch: machines["fabric"],
            aws: machines["aws"],
            offloads,
            advertiser: has_ipv6
                .then(|| Advertiser::start(&machines["fabric"].netns()))
                .transpose()?,
            ports: BTreeSet::new(),
            trunks: BTreeSet::new(),
            chains: Chains::new(),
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
        let mut rules = include_str!("vpc.nft").to_owned();
        if has_ipv6 {
            rules += include_str!("vpc6.nft");
            for (name, value) in [("all/forwarding", "1"), ("default/accept_dad", "0")] {
                fabric.switch.netns().set_sysctl(&format!("ipv6/conf/{name}"), value)?;
            }
        }
        for (name, addresses, onward) in [
            ("aws", &[EC2, IMDS, API_SERVER][..], ["goto out_of_aws", "goto deliver6"]),
            ("peer", &[PEER], ["goto deliver", "goto deliver6"]),
            ("internet", &[INTERNET], ["fwd to \"hop_out\""; 2]),
        ] {
            fabric.plug_host(name, machines[name], addresses)?;
            let mut ingress = format!("ether type ip {}", onward[0]);
            if has_ipv6 {
                add_twins(machines[name], addresses)?;
                write!(ingress, "; ether type ip6 {}", onward[1])?;
            }
            rules += &host_rules(name, &ingress);
        }
        ip(
            machines["internet"],
            &format!("address add {S3}/32 dev lo\naddress add {DYNAMODB}/32 dev lo\n"),
        )?;
        if has_ipv6 {
            add_reporting_hop(fabric.aws, machines["internet"])?;
        }
        fabric.nft(&rules)?;
        Ok(fabric)
    }

    fn nft(&self, script: &str) -> Result<()> {
        self.switch.command("nft").args(["-f", "-"]).feed(script).map(drop)
    }

    /// Makes a port, and its other end in `machine`, which has the MTU of a new device. Both are down.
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
        let add = format!("link add {port} address {port_mac} mtu 9001 type veth {peer}\n");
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

    fn bring_up(&self, port: &str) -> Result<()> {
        ip(self.switch, &format!("link set {port} up\n"))
    }

    fn plug_host(&self, name: &str, host: Machine, addresses: &[IpAddr]) -> Result<()> {
        self.wire(name, HOST_ROUTER_MAC, host, "eth0", HOST_MAC)?;
        self.bring_up(name)?;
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
        for subnet in cloud.subnets.values() {
            if self.routers.insert(subnet.router()) {
                script += &gateways::connect(self.aws, subnet, cloud.nat_gateway_of(subnet))?;
            }
        }
        let (mut ports, mut owners, mut chains) = (BTreeSet::new(), BTreeMap::new(), Chains::new());
        for eni in cloud.enis.values() {
            let carrier = eni.branch.as_ref().map_or(Some(eni), |it| cloud.enis.get(&it.trunk));
            let Some(attachment) = carrier.and_then(|eni| eni.attachment.as_ref()) else {
                continue;
            };
            let Some(link) = attachment.link() else { continue };
            let port = eni.branch.as_ref().map_or(attachment.serial, |branch| branch.serial);
            if !self.chains.contains_key(&format!("to_p{port}")) {
                script += &ports::declare(port, eni.branch.is_none());
            }
            if eni.branch.is_none() && ports.insert(port) && !self.ports.contains(&port) {
                let node = machines[&cloud.instance(&attachment.instance)?.name];
                script += &self.plug_eni(eni, &cloud.subnets[&eni.subnet], node, &link)?;
            }
            if cloud.branches_on(&eni.id).next().is_some() && self.trunks.insert(port) {
                trunk::attach(self.switch, &format!("p{port}"))?;
            }
            chains.extend(ports::chains(cloud, eni, port, attachment.serial));
            let routed = cloud.routes.iter().filter(|(_, id)| **id == eni.id);
            let ranges = eni.ranges().chain(routed.map(|(&address, _)| address.into()));
            owners.extend(ranges.map(|range| (range, port)));
        }
        for (name, rules) in chains.iter().filter(|(name, new)| self.chains.get(*name) != Some(new))
        {
            writeln!(script, "flush chain netdev vpc {name}")?;
            rules
                .iter()
                .try_for_each(|rule| writeln!(script, "add rule netdev vpc {name} {rule}"))?;
        }
        // Only what changed is touched, in one transaction, so other traffic never notices.
        let element = |range: &IpNet| match range {
            IpNet::V4(range) => ("", range.addr().to_string()),
            IpNet::V6(range) => ("6", range.to_string()),
        };
        for (range, port) in
            self.owners.iter().filter(|(range, port)| owners.get(range) != Some(port))
        {
            let (six, key) = element(range);
            writeln!(script, "delete element netdev vpc owners{six} {{ {key} }}")?;
            writeln!(script, "delete element netdev vpc own{six}_p{port} {{ {key} }}")?;
        }
        for (range, port) in
            owners.iter().filter(|(range, port)| self.owners.get(range) != Some(port))
        {
            let (six, key) = element(range);
            writeln!(script, "add element netdev vpc owners{six} {{ {key} : goto to_p{port} }}")?;
            writeln!(script, "add element netdev vpc own{six}_p{port} {{ {key} }}")?;
        }
        if !script.is_empty() {
            self.nft(&script)?;
        }
        // An ENI gets its carrier only now, or a node's first packets could come before the rules for them.
        ports.difference(&self.ports).try_for_each(|port| self.bring_up(&format!("p{port}")))?;
        for port in self.ports.difference(&ports) {
            ip(self.switch, &format!("link delete p{port}\n"))?;
        }
        (self.ports, self.owners, self.chains) = (ports, owners, chains);
        Ok(())
    }

    /// Returns what the fabric's sets gain by it.
    fn plug_eni(&self, eni: &Eni, subnet: &Subnet, node: Machine, link: &str) -> Result<String> {
        let attachment = eni.attachment.as_ref().expect("only attached ENIs are plugged in");
        let port = format!("p{}", attachment.serial);
        self.wire(&port, &ports::router_mac(subnet), node, link, &eni.mac)?;
        let mut rules = String::new();
        if self.advertiser.is_some() {
            // The router answers at this address, and advertises itself under the one from its MAC.
            ip(self.switch, &format!("address add fe80:ec2::1/64 dev {port} preferred_lft 0\n"))?;
        }
        if attachment.is_primary() {
            self.bring_up(&port)?;
            // This sets the address and routes that DHCP would set on a real instance.
            let address = Ipv4Net::new(eni.primary_ip, subnet.cidr.prefix_len())?;
            let up = format!("link set {link} mtu 9001 up\naddress add {address} dev {link}\n");
            ip(node, &format!("{up}route add default via {} dev {link}\n", subnet.router()))?;
            writeln!(rules, "add element netdev vpc primaries {{ {} }}", eni.primary_ip)?;
            if let Some((advertiser, address)) = self.advertiser.as_ref().zip(eni.ipv6) {
                ip(node, &format!("address add {address}/128 dev {link} nodad\n"))?;
                advertiser.add(&port);
            }
        }
        Ok(rules)
    }
}

/// Gives a host the IPv6 twins of its addresses.
fn add_twins(host: Machine, addresses: &[IpAddr]) -> Result<()> {
    let mut batch = format!("neighbour add fe80::1 lladdr {HOST_ROUTER_MAC} dev eth0\n");
    for &address in addresses {
        writeln!(batch, "address add {}/128 dev eth0 nodad", Family::V6.twin(address))?;
    }
    ip(host, &(batch + "route add ::/0 via fe80::1 dev eth0\n"))
}

/// Has a real kernel say "packet too big" of what does not fit the hop to [`INTERNET_WITH_ERRORS`].
fn add_reporting_hop(router: Machine, internet: Machine) -> Result<()> {
    router.netns().set_sysctl("ipv6/conf/all/forwarding", "1")?;
    ip(router, &format!("route add {INTERNET_WITH_ERRORS} via fe80::1 dev eth0 mtu lock 1500\n"))?;
    // Being deprecated, it is used only by a socket that asks for it.
    ip(
        internet,
        &format!("address add {INTERNET_WITH_ERRORS}/128 dev eth0 nodad preferred_lft 0\n"),
    )
}

fn host_rules(port: &str, ingress: &str) -> String {
    format!(
        "table netdev vpc {{
            chain to_{port} {{ ether saddr set {HOST_ROUTER_MAC} ether daddr set {HOST_MAC} fwd to \"{port}\"; }}
            chain from_{port} {{ type filter hook ingress device \"{port}\" priority 0; policy drop; {ingress}; }}
        }}\n"
    )
}
