//! Whether an ENI's security groups admit a packet.

use std::net::IpAddr;

use podlane_messages::predictions::{GroupRule, Packet, SecurityGroup};

#[derive(Debug, PartialEq, Eq)]
pub enum Admission<'a> {
    By(&'a str),
    /// A rule names a prefix list, or a group whose members are not known.
    Perhaps,
    No,
}

/// The other end of a connection.
#[derive(Clone, Copy)]
pub struct Peer<'a> {
    pub address: IpAddr,
    /// Not known for a host outside the cluster.
    pub groups: Option<&'a [SecurityGroup]>,
}

pub fn judge<'a>(
    groups: &'a [SecurityGroup],
    rules: fn(&SecurityGroup) -> &[GroupRule],
    packet: Packet,
    peer: Peer<'_>,
) -> Admission<'a> {
    let mut admission = Admission::No;
    for group in groups {
        let is_for_port = |rule: &&GroupRule| {
            rule.protocol.is_none_or(|protocol| protocol == packet.protocol.number())
                && rule.ports.contains(&packet.destination.port())
        };
        for rule in rules(group).iter().filter(is_for_port) {
            let is_member =
                peer.groups.into_iter().flatten().any(|it| rule.groups.contains(&it.id));
            if is_member || rule.ranges.iter().any(|range| range.contains(&peer.address)) {
                return Admission::By(&group.id);
            }
            if rule.has_prefix_list || (peer.groups.is_none() && !rule.groups.is_empty()) {
                admission = Admission::Perhaps;
            }
        }
    }
    admission
}

#[cfg(test)]
mod tests {
    use podlane_messages::predictions::Protocol;

    use super::*;

    #[test]
    fn a_rule_admits_its_ranges_and_the_members_of_its_groups_on_its_ports() {
        let rule = GroupRule {
            protocol: Some(6),
            ports: 80..=81,
            ranges: vec!["10.0.0.0/24".parse().unwrap()],
            groups: vec!["sg-web".into()],
            has_prefix_list: false,
        };
        let group = |id: &str| SecurityGroup { id: id.into(), ..SecurityGroup::default() };
        let (db, web) =
            ([SecurityGroup { ingress: vec![rule], ..group("sg-db") }], [group("sg-web")]);
        for (third, port, protocol, groups, expected) in [
            (0, 81, Protocol::Tcp, None, Admission::By("sg-db")),
            (0, 82, Protocol::Tcp, None, Admission::No),
            (0, 80, Protocol::Udp, None, Admission::No),
            (1, 80, Protocol::Tcp, Some(&web[..]), Admission::By("sg-db")),
            (1, 80, Protocol::Tcp, Some(&db[..]), Admission::No),
            (1, 80, Protocol::Tcp, None, Admission::Perhaps),
        ] {
            let source = [10, 0, third, 9].into();
            let packet = Packet { source, destination: ([10, 9, 9, 9], port).into(), protocol };
            let peer = Peer { address: source, groups };
            assert_eq!(judge(&db, |it| &it.ingress, packet, peer), expected, "{packet:?}");
        }
    }
}
