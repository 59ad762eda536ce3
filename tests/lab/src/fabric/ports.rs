//! The rules of an ENI's port: whose frames it takes, and what its security groups admit.
//!
//! A branch has chains like any port's, and shares its trunk's link. The netdev family has no
//! conntrack, so a set remembers what each guarded ENI has sent, and admits the replies.

use std::collections::BTreeMap;

use ipnet::IpNet;

use crate::cloud::{Cloud, Eni, Subnet};

/// The rules of each chain, by its name.
pub type Chains = BTreeMap<String, Vec<String>>;

pub fn router_mac(subnet: &Subnet) -> String {
    let [a, b, c, d] = subnet.router().octets();
    format!("02:a0:{a:02x}:{b:02x}:{c:02x}:{d:02x}")
}

/// What a port needs before it can have rules. `link` is absent for a branch.
pub fn declare(port: u32, has_link: bool) -> String {
    let hook = format!("type filter hook ingress device \"p{port}\" priority 0; policy drop;");
    let memory = "size 65536; flags dynamic, timeout; timeout 10m";
    let rest = "inet_proto . inet_service . inet_service";
    format!(
        "table netdev vpc {{
            set own_p{port} {{ type ipv4_addr; }}
            set own6_p{port} {{ type ipv6_addr; flags interval; }}
            set sent_p{port} {{ type ipv4_addr . ipv4_addr . {rest}; {memory}; }}
            set sent6_p{port} {{ type ipv6_addr . ipv6_addr . {rest}; {memory}; }}
            chain guard_p{port} {{}}
            chain to_p{port} {{}}
            chain from_p{port} {{ {} }}
        }}\n",
        if has_link { &hook } else { "" }
    )
}

/// `link` is the port whose link carries the ENI's frames.
pub fn chains(cloud: &Cloud, eni: &Eni, port: u32, link: u32) -> Chains {
    let (subnet, mac) = (&cloud.subnets[&eni.subnet], &eni.mac);
    let (router, admitted) = (router_mac(subnet), cloud.admitted_by(eni));
    let (mut from, mut to, mut guard) = (Vec::new(), Vec::new(), Vec::new());
    let branches: Vec<_> = cloud.branches_on(&eni.id).collect();
    for (_, branch) in &branches {
        from.push(format!(
            "meta mark {} meta mark set 0 goto from_p{}",
            branch.vlan, branch.serial
        ));
    }
    from.extend((!branches.is_empty()).then(|| "meta mark != 0 drop".into()));
    from.push(format!("ether saddr != {mac} drop"));
    // The fabric's stack would answer a branch for the trunk's router, so its request is turned round here.
    from.extend(eni.branch.iter().map(|branch| {
        let (gateway, own) = (subnet.router(), eni.primary_ip);
        format!(
            "arp operation request arp daddr ip {gateway} arp operation set reply \
             arp saddr ether set {router} arp saddr ip set {gateway} arp daddr ether set {mac} arp daddr ip set {own} \
             meta mark set {} ether saddr set {router} ether daddr set {mac} fwd to \"p{link}\"",
            branch.vlan
        )
    }));
    from.push(format!("arp daddr ip {} accept", subnet.cidr));
    let families = [("ip", "", "icmp type { echo-reply, destination-unreachable, time-exceeded }")];
    let ipv6 = (
        "ip6",
        "6",
        "icmpv6 type { echo-reply, destination-unreachable, packet-too-big, time-exceeded }",
    );
    for (ip, six, answers) in families.into_iter().chain(cloud.has_ipv6.then_some(ipv6)) {
        let key = |near, far, own, theirs| {
            format!("{ip} {near} . {ip} {far} . meta l4proto . th {own} . th {theirs}")
        };
        if admitted.is_some() {
            let sent = key("saddr", "daddr", "sport", "dport");
            from.push(format!(
                "meta l4proto {{ tcp, udp }} update @sent{six}_p{port} {{ {sent} }}"
            ));
            guard.push(format!(
                "{} @sent{six}_p{port} return",
                key("daddr", "saddr", "dport", "sport")
            ));
            guard.push(format!("{answers} return"));
        }
        if ip == "ip6" {
            from.push("icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept".into());
        }
        from.push(format!("ether daddr {router} {ip} saddr @own{six}_p{port} goto route{six}"));
    }
    from.push("drop".into());
    if let Some(admitted) = admitted {
        guard.extend(admitted.iter().map(|(range, number)| {
            let ip = if matches!(range, IpNet::V4(_)) { "ip" } else { "ip6" };
            format!("{ip} saddr {range} tcp dport {number} return")
        }));
        // Only a datagram's first fragment has ports, and the others are no use without it.
        guard.extend(
            ["ip frag-off & 0x1fff != 0 return", "frag frag-off != 0 return", "drop"]
                .map(Into::into),
        );
        to.push(format!("jump guard_p{port}"));
    }
    to.extend(eni.branch.iter().map(|branch| format!("meta mark set {}", branch.vlan)));
    to.push(format!("ether saddr set {router} ether daddr set {mac} fwd to \"p{link}\""));
    let named = [("from", from), ("to", to), ("guard", guard)];
    named.into_iter().map(|(name, rules)| (format!("{name}_p{port}"), rules)).collect()
}
