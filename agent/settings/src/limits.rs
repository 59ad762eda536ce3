//! Refuses what no single key shows to be wrong, such as lists that would not fit into the programs' maps.

use std::collections::BTreeSet;

use ipnet::IpNet;

use crate::{Error, Settings};

/// The maps have room for 4,096 and 16,384 ranges of each family. The rest is for the VPC's ranges and
/// the node's routes.
const MOST_PATHS: usize = 4000;
const MOST_RANGES: usize = 16_000;
/// Each Service among them takes two watches on every node.
const MOST_DNS_SERVERS: usize = 16;

pub(crate) fn check(
    settings: &Settings,
    blame: impl Fn(&str, String) -> Option<Error>,
) -> Result<(), Error> {
    if let Some((key, message)) = settings.addresses.mistake() {
        let section = key.split(['[', '.']).next().unwrap_or_default();
        let in_file = blame(&key, message.clone()).or_else(|| blame(section, message.clone()));
        return Err(
            in_file.unwrap_or(Error::Variable { name: "ADDITIONAL_ENI_TAGS".into(), message })
        );
    }
    let Settings { snat, mtu, datapath, .. } = settings;
    let paths = snat.exclude.iter().chain(mtu.paths.keys());
    let longer = if snat.exclude.len() >= mtu.paths.len() { "snat.exclude" } else { "mtu.paths" };
    let sources = datapath.routers.iter().flat_map(|router| &router.sources);
    for (key, variable, count, most, scope) in [
        (
            longer,
            "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS",
            in_one_family(paths),
            MOST_PATHS,
            " in snat.exclude and mtu.paths together",
        ),
        (
            "datapath.stackRanges",
            "AWS_EXTERNAL_SERVICE_CIDRS",
            in_one_family(&datapath.stack_ranges),
            MOST_RANGES,
            "",
        ),
        ("datapath.routers", "", in_one_family(sources), MOST_RANGES, ""),
    ] {
        if count > most {
            let message = format!(
                "there are {count} ranges of one family{scope}, and there may be at most {most}"
            );
            return Err(blame(key, message.clone())
                .unwrap_or(Error::Variable { name: variable.into(), message }));
        }
    }
    let count = settings.dns.servers.len();
    let message =
        format!("there are {count} DNS servers, and there may be at most {MOST_DNS_SERVERS}");
    blame("policy.dnsServers", message).filter(|_| count > MOST_DNS_SERVERS).map_or(Ok(()), Err)
}

/// How many different ranges the family has that has more.
fn in_one_family<'a>(ranges: impl IntoIterator<Item = &'a IpNet>) -> usize {
    let different: BTreeSet<_> = ranges.into_iter().collect();
    let ipv4 = different.iter().filter(|range| range.addr().is_ipv4()).count();
    ipv4.max(different.len() - ipv4)
}
