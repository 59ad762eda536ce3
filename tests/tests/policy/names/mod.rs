//! Egress by domain name, with CoreDNS as the server and other people's resolvers as the clients.

pub mod outages;
pub mod reports;
pub mod resolvers;
pub mod scenarios;
pub mod table;

use std::fs;
use std::net::IpAddr;

use podlane_tests::{Context, Echo, Result, ZONE_NAME, ensure, host_records, ipv4, tools};
use serde_json::{Value, json};

use crate::kinds::tcp_and_udp;
use crate::probe::Call;
use crate::site::{Site, only};

/// The port that the rules open for names. A host also listens on the next one.
pub const PORT: u16 = 443;
/// No grant with this TTL expires during a test.
const LONG_TTL: u32 = 3600;

/// A server on the host `peer`, at an address that no pod has looked up yet.
pub struct Host {
    /// The first label of its names.
    pub label: String,
    pub address: IpAddr,
    ipv4: IpAddr,
    _servers: [Echo; 2],
}

impl Host {
    pub fn new(site: &Site) -> Result<Self> {
        let number = 20 + site.hosts_made.replace(site.hosts_made.get() + 1);
        let ipv4 = ipv4(10, 100, 0, number);
        let (address, peer) = (site.family.twin(ipv4), site.lab.netns("peer")?);
        // Being deprecated, it is used only by a socket that asks for it.
        let flags = site.family.pick("", "nodad preferred_lft 0");
        site.lab.sh("peer", &format!("ip address add {address} dev lo {flags}"))?;
        let listen = |port| Echo::named("peer", &peer, (address, port));
        let servers = [listen(PORT)?, listen(PORT + 1)?];
        Ok(Self { label: format!("h{number}"), address, ipv4, _servers: servers })
    }

    pub fn several<const COUNT: usize>(site: &Site) -> Result<[Self; COUNT]> {
        let hosts = (0..COUNT).map(|_| Self::new(site)).collect::<Result<Vec<_>>>()?;
        hosts.try_into().ok().context("there are so many")
    }

    /// Its name in a domain of the lab's zone.
    pub fn name(&self, domain: &str) -> String {
        format!("{}.{domain}.{ZONE_NAME}", self.label)
    }

    /// The lines of the zone that give it that name.
    pub fn records(&self, domain: &str) -> String {
        self.records_of(&self.name(domain), LONG_TTL)
    }

    pub fn records_of(&self, name: &str, ttl: u32) -> String {
        host_records(&format!("{name}."), ttl, self.ipv4)
    }

    pub fn called_by<'a>(&self, site: &'a Site, pod: &str, is_allowed: bool) -> Call<'a> {
        (&site.get(pod).netns, (self.address, PORT), is_allowed)
    }
}

/// Publishes hosts in the domain `open`, which [`open_domain`] allows.
pub fn publish(site: &Site, hosts: &[Host]) -> Result<()> {
    site.cluster.set_zone(&hosts.iter().map(|host| host.records("open")).collect::<String>())
}

pub fn open_domain() -> String {
    format!("*.open.{ZONE_NAME}")
}

/// Allows DNS as manifests for EKS Auto Mode do.
pub fn dns_rule(resolver: IpAddr) -> Value {
    json!({"to": [{"ipBlock": {"cidr": only(resolver)}}], "ports": tcp_and_udp([53])})
}

pub fn name_rule(names: &[String]) -> Value {
    json!({"to": [{"domainNames": names}], "ports": tcp_and_udp([PORT])})
}

/// The spec of a policy that confines the egress of the pods in `x` to these rules.
pub fn egress(rules: &[Value]) -> Value {
    json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": rules})
}

/// Lets the pods in `x` reach only the cluster's DNS and the domain `open`. Returns the policy's name.
pub fn allow_open_domain(site: &Site) -> Result<String> {
    let rules = [dns_rule(site.cluster.dns_address()), name_rule(&[open_domain()])];
    Ok(site.set_policies(&[egress(&rules)])? + "-0")
}

/// A program that looks names up.
#[derive(Clone, Copy, Debug)]
pub enum Client {
    Glibc,
    Busybox,
    /// With these options.
    Dig(&'static str),
}

impl Client {
    pub const ALL: [Self; 4] = [Self::Glibc, Self::Busybox, Self::Dig("+notcp"), Self::Dig("+tcp")];

    /// Asks the cluster's DNS from a pod. The answer must have the host's address.
    pub fn look_up(self, site: &Site, pod: &str, name: &str, host: &Host) -> Result<()> {
        self.look_up_at(site, (pod, site.cluster.dns_address()), name, host)
    }

    pub fn look_up_at(
        self,
        site: &Site,
        asker: (&str, IpAddr),
        name: &str,
        host: &Host,
    ) -> Result<()> {
        let kind = site.family.pick("A", "AAAA");
        let command = match self {
            Self::Glibc => format!("getent ahosts {name}"),
            Self::Busybox => format!("{} nslookup {name}", tools::find("busybox")?.display()),
            Self::Dig(options) => format!("dig +short {options} {name} {kind}"),
        };
        let said = run_with_resolver(site, asker, &command)?;
        let has_address = said.split_whitespace().any(|word| word.parse() == Ok(host.address));
        ensure!(has_address, "{self:?} does not find {} for {name}: {said}", host.address);
        Ok(())
    }
}

/// Runs a script in a pod's network, with the machine's programs and a `resolv.conf` that has one resolver.
pub fn run_with_resolver(
    site: &Site,
    (pod, resolver): (&str, IpAddr),
    script: &str,
) -> Result<String> {
    let file = site.lab.folder().join("resolv.conf");
    fs::write(&file, format!("nameserver {resolver}\n"))?;
    // The command has a mount namespace of its own.
    site.lab.sh(pod, &format!("mount --bind {} /etc/resolv.conf\n{script}", file.display()))
}
