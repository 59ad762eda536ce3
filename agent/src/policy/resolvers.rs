//! Which resolvers are trusted: only their answers count for rules with domain names.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::{IpNet, Ipv4Net};
use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::util::intstr::IntOrString};
use podlane_abi::DNS_PORT;
use podlane_policy::{Backends, DnsService, TargetPort, parse_address, protocol_number};

use crate::{
    cluster::watch::Name,
    settings::{Dns, DnsServer},
};

const CLUSTER_DNS: &str = "kube-system/kube-dns";
const NODE_LOCAL: IpAddr = IpAddr::V4(Ipv4Addr::new(169, 254, 20, 10));
/// The VPC's resolver is also at the third address of the VPC's range.
const OF_VPC: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 169, 253)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x253)),
];

/// In the order in which `explain` asks them.
#[derive(Clone, Copy)]
enum Rank {
    ClusterDns,
    Listed,
    NodeLocal,
    Vpc,
    Backend,
}

/// What the API server has said of the resolvers' Services, each by its `namespace/name`.
#[derive(Default)]
pub struct Resolvers(pub BTreeMap<String, Watched>);

#[derive(Default)]
pub struct Watched {
    /// It has at most one. The backends of one without a selector are not filled in.
    pub service: BTreeMap<Name, DnsService>,
    pub slices: BTreeMap<Name, Vec<IpAddr>>,
}

impl Watched {
    fn endpoints(&self) -> BTreeSet<IpAddr> {
        self.slices.values().flatten().copied().collect()
    }
}

/// The Services to watch. `on_dns_port` has the ClusterIPs of all that have the DNS port. `None` if the
/// settings have an address, which may be one of those, and they are not known yet.
pub fn service_names(
    dns: &Dns,
    on_dns_port: Option<&BTreeMap<Name, Vec<IpAddr>>>,
) -> Option<BTreeSet<String>> {
    let mut names = BTreeSet::from([CLUSTER_DNS.to_owned()]);
    for server in &dns.servers {
        match server {
            DnsServer::Service(name) => names.extend([name.clone()]),
            // A wider range could make every node watch whatever Services tenants create in it.
            DnsServer::Range(range) if *range == range.addr().into() => {
                let owners = on_dns_port?.iter().filter(|(_, own)| own.contains(&range.addr()));
                names.extend(owners.map(|(name, _)| name.to_string()));
            }
            DnsServer::Range(_) => {}
        }
    }
    Some(names)
}

impl Resolvers {
    pub fn services(&self) -> Vec<DnsService> {
        let complete = |watched: &Watched| {
            let mut service = watched.service.values().next()?.clone();
            if let Backends::Listed(all) = &mut service.backends {
                all.extend(watched.endpoints());
            }
            Some(service)
        };
        self.0.values().filter_map(complete).collect()
    }

    /// Every trusted resolver, with its rank. The Services in `behind` are trusted without their backends, since
    /// another pod may have a backend's address by now.
    pub fn trusted(&self, dns: &Dns, vpc: &[Ipv4Net], behind: &[&str]) -> BTreeMap<IpNet, u8> {
        let mut all = BTreeMap::new();
        let mut trust = |range: IpNet, rank: Rank| {
            let known = all.entry(range).or_insert(u8::MAX);
            *known = (rank as u8).min(*known);
        };
        for (name, watched) in &self.0 {
            let rank = if name == CLUSTER_DNS { Rank::ClusterDns } else { Rank::Listed };
            let frontends = watched.service.values().flat_map(|service| &service.cluster_ips);
            frontends.for_each(|&address| trust(address.into(), rank));
            if !behind.contains(&name.as_str()) {
                watched.endpoints().into_iter().for_each(|it| trust(it.into(), Rank::Backend));
            }
        }
        for server in &dns.servers {
            if let DnsServer::Range(range) = server {
                trust(*range, Rank::Listed);
            }
        }
        trust(NODE_LOCAL.into(), Rank::NodeLocal);
        let in_vpc =
            vpc.iter().map(|range| Ipv4Addr::from_bits(range.network().to_bits() + 2).into());
        in_vpc.chain(OF_VPC).for_each(|address| trust(address.into(), Rank::Vpc));
        all
    }
}

pub fn service(service: core::Service) -> Option<DnsService> {
    let (namespace, spec) = (service.metadata.namespace?, service.spec?);
    let target = |port: core::ServicePort| {
        let target = match port.target_port {
            Some(IntOrString::String(name)) => TargetPort::Name(name),
            Some(IntOrString::Int(number)) => TargetPort::Number(number.try_into().ok()?),
            None => TargetPort::Number(DNS_PORT),
        };
        Some((protocol_number(port.protocol.as_deref())?, target))
    };
    let for_dns = spec.ports.into_iter().flatten().filter(|port| port.port == i32::from(DNS_PORT));
    Some(DnsService {
        cluster_ips: spec.cluster_ips.iter().flatten().filter_map(|it| parse_address(it)).collect(),
        backends: match spec.selector.filter(|labels| !labels.is_empty()) {
            Some(labels) => Backends::Selected { namespace, labels },
            None => Backends::Listed(Vec::new()),
        },
        targets: for_dns.filter_map(target).collect(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn dns(servers: &str) -> Dns {
        crate::test_settings(&format!("policy: {{dnsServers: [{servers}]}}")).dns
    }

    fn cluster_dns() -> Resolvers {
        let spec = json!({"clusterIPs": ["172.20.0.10"], "ports": [{"port": 53}]});
        let object = json!({"metadata": {"namespace": "kube-system"}, "spec": spec});
        let watched = Watched {
            service: [(CLUSTER_DNS.into(), service(from_value(object).unwrap()).unwrap())].into(),
            slices: [("slice".into(), vec![[10, 0, 3, 3].into()])].into(),
        };
        Resolvers([(CLUSTER_DNS.to_owned(), watched)].into())
    }

    #[test]
    fn by_default_the_cluster_dns_with_its_backends_the_node_and_the_vpc_are_trusted() {
        let (resolvers, vpc) = (cluster_dns(), "10.0.0.0/16".parse().unwrap());
        let trusted = resolvers.trusted(&dns("192.168.0.0/24"), &[vpc], &[]);
        let expected = "{10.0.0.2/32: 3, 10.0.3.3/32: 4, 169.254.20.10/32: 2, 169.254.169.253/32: 3, \
                        172.20.0.10/32: 0, 192.168.0.0/24: 1, fd00:ec2::253/128: 3}";
        assert_eq!(format!("{trusted:?}"), expected);
        assert_eq!(resolvers.services()[0].backends, Backends::Listed(vec![[10, 0, 3, 3].into()]));
    }

    #[test]
    fn a_service_whose_watch_is_behind_is_trusted_only_at_its_cluster_ip() {
        let trusted = cluster_dns().trusted(&dns(""), &[], &[CLUSTER_DNS]);
        let is_trusted = |range: &str| trusted.contains_key(&range.parse().unwrap());
        assert_eq!(["172.20.0.10/32", "10.0.3.3/32"].map(is_trusted), [true, false]);
    }

    #[test]
    fn a_service_is_named_by_its_name_or_by_its_cluster_ip() {
        let known = [("a/dns", 7), ("b/dns", 8)]
            .map(|(name, last)| (name.into(), vec![[172, 20, 0, last].into()]));
        let listed = dns("' C/Dns ', 172.20.0.7, 172.20.0.0/16");
        let names = service_names(&listed, Some(&known.into())).unwrap();
        assert_eq!(Vec::from_iter(names), ["a/dns", "c/dns", CLUSTER_DNS]);
        assert_eq!(service_names(&listed, None), None);
    }
}
