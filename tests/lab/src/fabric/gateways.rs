//! A subnet's router and its way out of the VPC. The host `aws` plays both the routers and the NAT gateways.

use std::fmt::Write;

use anyhow::Result;

use super::ip;
use crate::Run;
use crate::cloud::{NatGateway, Subnet};
use crate::machine::Machine;

/// Returns what the fabric's sets gain by it.
pub fn connect(aws: Machine, subnet: &Subnet, gateway: Option<&NatGateway>) -> Result<String> {
    let (router, range) = (subnet.router(), subnet.cidr);
    ip(aws, &format!("address add {router}/32 dev lo\n"))?;
    if let Some(NatGateway { address, .. }) = gateway {
        for (name, value) in
            [("all/forwarding", "1"), ("all/send_redirects", "0"), ("eth0/send_redirects", "0")]
        {
            aws.netns().set_sysctl(&format!("ipv4/conf/{name}"), value)?;
        }
        let hook = "type nat hook postrouting priority srcnat";
        let rule = format!("ip saddr {range} ip daddr 203.0.113.0/24 snat to {address}");
        aws.command("nft")
            .args(["-f", "-"])
            .feed(&format!("table ip gateways {{ chain leaving {{ {hook}; {rule}; }}; }}\n"))?;
    }
    let mut script = format!("add element netdev vpc routers {{ {router} }}\n");
    for (set, is_in) in [
        ("translated", gateway.is_some()),
        ("isolated", subnet.routes.isolated),
        ("with_endpoints", subnet.routes.endpoints),
    ] {
        if is_in {
            writeln!(script, "add element netdev vpc {set} {{ {range} }}")?;
        }
    }
    if let Some(range) = subnet.ipv6.filter(|_| subnet.routes.isolated) {
        writeln!(script, "add element netdev vpc isolated6 {{ {range} }}")?;
    }
    Ok(script)
}
