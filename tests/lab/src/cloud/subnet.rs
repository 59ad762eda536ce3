//! Subnets, and the addresses that are free in them.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use ipnet::{Ipv4AddrRange, Ipv4Net, Ipv6Net};

use super::{Cloud, Eni, Refusal, refuse, subnet_id};
use crate::{SubnetRoutes, SubnetSpec, Tags, VPC_IPV6};

pub struct Subnet {
    pub id: String,
    pub name: String,
    pub cidr: Ipv4Net,
    pub ipv6: Option<Ipv6Net>,
    pub zone: String,
    pub routes: SubnetRoutes,
    pub tags: Tags,
    /// Addresses that others in the account hold.
    pub taken: BTreeSet<Ipv4Addr>,
}

impl Subnet {
    pub fn router(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.cidr.network().to_bits() + 1)
    }
}

/// Every address of a range, its first and last included.
pub fn span(range: Ipv4Net) -> Ipv4AddrRange {
    Ipv4AddrRange::new(range.network(), range.broadcast())
}

/// The free addresses of a subnet.
pub struct Free(pub BTreeSet<Ipv4Addr>);

impl Free {
    pub fn holds(&self, range: Ipv4Net) -> bool {
        span(range).all(|address| self.0.contains(&address))
    }

    /// The aligned /28s that are wholly free.
    pub fn prefixes(&self) -> impl Iterator<Item = Ipv4Net> {
        let starts = self.0.iter().filter(|address| address.to_bits().is_multiple_of(16));
        starts.map(|&start| Ipv4Net::new_assert(start, 28)).filter(|&prefix| self.holds(prefix))
    }
}

impl Cloud {
    pub fn add_subnet(&mut self, spec: &SubnetSpec) -> Result<String> {
        let (id, cidr) = (subnet_id(&spec.name), spec.cidr.trunc());
        ensure!(
            (16..=28).contains(&cidr.prefix_len()),
            "a subnet is between a /16 and a /28, and {cidr} is not"
        );
        for other in self.subnets.values() {
            ensure!(other.id != id, "there is already a subnet named {}", spec.name);
            ensure!(
                !other.cidr.contains(&cidr) && !cidr.contains(&other.cidr),
                "{cidr} overlaps {}",
                other.cidr
            );
        }
        if !self.ranges.iter().any(|range| range.contains(&cidr)) {
            self.ranges.push(cidr);
        }
        let ipv6 = VPC_IPV6.subnets(64)?.nth(1 + self.subnets.len());
        let ipv6 = ipv6.filter(|_| self.has_ipv6 && !spec.ipv4_only);
        let SubnetSpec { name, zone, routes, tags, .. } = spec.clone();
        self.subnets.insert(
            id.clone(),
            Subnet { id: id.clone(), name, cidr, ipv6, zone, routes, tags, taken: BTreeSet::new() },
        );
        Ok(id)
    }

    pub fn subnet(&self, id: &str) -> Result<&Subnet, Refusal> {
        match self.subnets.get(id) {
            Some(subnet) => Ok(subnet),
            None => {
                refuse("InvalidSubnetID.NotFound", format!("The subnet ID '{id}' does not exist"))
            }
        }
    }

    /// AWS reserves a subnet's first four addresses and its last.
    pub fn free(&self, subnet: &Subnet) -> Free {
        let mut free: BTreeSet<_> = span(subnet.cidr).skip(4).collect();
        free.pop_last();
        for used in
            self.enis.values().flat_map(Eni::all_addresses).chain(subnet.taken.iter().copied())
        {
            free.remove(&used);
        }
        Free(free)
    }
}
