//! The sysctls of the node's network namespace.

use std::{fs, path::Path};

use anyhow::{Context, Result};

use super::Originals;

const ROOT: &str = "/proc/sys/net";
pub const FORWARDING: &str = "ipv4/ip_forward";
pub const IPV6_FORWARDING: &str = "ipv6/conf/all/forwarding";

/// Lets the stack take packets from a link whatever a program has made of their source: an address
/// that it routes another way, or one of the node's own.
const ON_LINKS: [(&str, u32); 3] = [("rp_filter", 2), ("accept_local", 1), ("forwarding", 1)];

/// `name` is a path under `net/`.
pub fn get(name: &str) -> Option<u32> {
    fs::read_to_string(Path::new(ROOT).join(name)).ok()?.trim().parse().ok()
}

pub fn set(name: &str, value: u32) -> Result<()> {
    fs::write(Path::new(ROOT).join(name), value.to_string())
        .with_context(|| format!("cannot set net/{name} to {value}"))
}

fn overwrite(name: &str, value: u32) -> Result<()> {
    match get(name) {
        Some(present) if present == value => return Ok(()),
        Some(present) => Originals::note(|originals| &mut originals.sysctls, name, present)?,
        None => {}
    }
    set(name, value)
}

fn of_link(link: &str) -> impl Iterator<Item = (String, u32)> {
    ON_LINKS.into_iter().map(move |(name, value)| (format!("ipv4/conf/{link}/{name}"), value))
}

/// Turns forwarding on, and lets the stack receive packets on `lo` that were not sent there.
pub fn prepare_node() -> Result<()> {
    overwrite(FORWARDING, 1)?;
    overwrite("ipv4/conf/lo/route_localnet", 1)?;
    prepare_link("lo")
}

/// Turns IPv6 forwarding on. That deletes the routes that `links` have learnt from advertisements,
/// unless they are first told to go on accepting those. Where a network manager listens for them in
/// the kernel's place, the setting is 0, and stays so.
pub fn forward_ipv6<'a>(links: impl Iterator<Item = &'a str>) -> Result<()> {
    let settings = links.map(|link| format!("ipv6/conf/{link}/accept_ra"));
    settings.filter(|name| get(name) == Some(1)).try_for_each(|name| overwrite(&name, 2))?;
    overwrite(IPV6_FORWARDING, 1)
}

/// Gives the host's end of a veth IPv6, whatever the node's default is, and keeps it from taking the
/// pod for a router.
pub fn prepare_veth_for_ipv6(link: &str) -> Result<()> {
    ["accept_ra", "disable_ipv6"]
        .iter()
        .try_for_each(|name| set(&format!("ipv6/conf/{link}/{name}"), 0))
}

pub fn prepare_link(link: &str) -> Result<()> {
    of_link(link).try_for_each(|(name, value)| overwrite(&name, value))
}

/// A veth goes with its pod, so its earlier values are not kept.
pub fn prepare_veth(link: &str) -> Result<()> {
    wrong_values(link).try_for_each(|(name, value)| set(&name, value))
}

/// The sysctls of a link that are not as podlane needs them, with the right values.
pub fn wrong_values(link: &str) -> impl Iterator<Item = (String, u32)> {
    of_link(link).filter(|(name, value)| get(name).is_some_and(|found| found != *value))
}

/// Conntrack's timeouts for unanswered UDP and for a stream, or 0 where it is not loaded.
pub fn udp_timeouts() -> (u32, u32) {
    let timeout = |suffix| get(&format!("netfilter/nf_conntrack_udp_timeout{suffix}")).unwrap_or(0);
    (timeout(""), timeout("_stream"))
}
