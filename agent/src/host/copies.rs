//! Tells the addresses that a network manager has copied from IMDS to the host from the operator's own.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    net::{IpAddr, Ipv4Addr},
    path::Path,
};

use ipnet::Ipv4Net;

use super::{Snapshot, processes::read_on_node};

/// cloud-init writes this anew from IMDS at each boot and each attach.
const CLOUD_INIT: &str = "/etc/netplan/50-cloud-init.yaml";

/// The host's IPv4 addresses, without those that are there only as copies.
///
/// A link's first address is no copy. Nor is one that somebody else has added too, or that a socket is
/// bound to.
pub fn operators_addresses(snapshot: &Snapshot) -> BTreeSet<Ipv4Addr> {
    let (mut counts, mut copies) = (BTreeMap::<_, u32>::new(), BTreeSet::new());
    for link in snapshot.links.values() {
        let ipv4 = |address: &IpAddr| if let IpAddr::V4(it) = *address { Some(it) } else { None };
        let own: Vec<_> = link.addresses.iter().filter_map(ipv4).collect();
        for &address in &own {
            *counts.entry(address).or_default() += 1;
        }
        if let [_, further @ ..] = &own[..]
            && !further.is_empty()
        {
            let ec2_net_utils =
                format!("/run/systemd/network/70-{}.network.d/ec2net_alias.conf", link.name);
            let listed: BTreeSet<_> =
                [CLOUD_INIT, &ec2_net_utils].into_iter().flat_map(listed_in).collect();
            copies.extend(further.iter().copied().filter(|address| listed.contains(address)));
        }
    }
    copies.retain(|address| counts[address] == 1);
    if !copies.is_empty() {
        // While the sockets cannot be read, any address may have one.
        copies = bound_addresses().map(|bound| &copies - &bound).unwrap_or_default();
    }
    counts.into_keys().filter(|it| !copies.contains(it)).collect()
}

/// Both files give an address with the length of a prefix.
fn listed_in(path: &str) -> Vec<Ipv4Addr> {
    let text = read_on_node(Path::new(path)).unwrap_or_default();
    let words = text.split(|it: char| !(it.is_ascii_digit() || it == '.' || it == '/'));
    words.filter_map(|word| Some(word.parse::<Ipv4Net>().ok()?.addr())).collect()
}

fn bound_addresses() -> io::Result<BTreeSet<Ipv4Addr>> {
    let tables = [fs::read_to_string("/proc/net/tcp")?, fs::read_to_string("/proc/net/udp")?];
    let local = |line: &str| {
        let (address, _port) = line.split_whitespace().nth(1)?.split_once(':')?;
        Some(u32::from_str_radix(address, 16).ok()?.to_ne_bytes().into())
    };
    Ok(tables.iter().flat_map(|table| table.lines()).filter_map(local).collect())
}
