//! iptables' matches and targets. Their options are the same structs in legacy iptables and in nftables,
//! and stand in `linux/netfilter/xt_*.h`.

use podlane_abi::{NODE_ROUTE_BIT, protocol};

use super::ruleset::{Condition, Effect};

fn word(options: &[u8], at: usize) -> Option<u32> {
    options.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

fn half_word(options: &[u8], at: usize) -> Option<u16> {
    options.get(at..)?.first_chunk().copied().map(u16::from_ne_bytes)
}

/// Some of the conditions of a match.
pub fn conditions(name: &str, options: &[u8]) -> Vec<Condition> {
    let byte = |at: usize| options.get(at).copied();
    let port = |ip_protocol, inversions_at| {
        const INVERTS_DESTINATION: u8 = 2;
        let is_plain = byte(inversions_at).is_some_and(|it| it & INVERTS_DESTINATION == 0);
        let only =
            half_word(options, 4).filter(|&it| is_plain && half_word(options, 6) == Some(it));
        only.map(Condition::DestinationPort).into_iter().chain([Condition::Protocol(ip_protocol)])
    };
    match name {
        // A packet without a socket matches only if every test is inverted.
        "owner" if byte(16) != byte(17) => vec![Condition::LocalSocket],
        "mark" if byte(8) == Some(0) => Vec::from_iter(word(options, 0).map(Condition::Mark)),
        "conntrack" if matches_only_invalid(options) => vec![Condition::Invalid],
        "tcp" => port(protocol::TCP, 11).collect(),
        "udp" => port(protocol::UDP, 8).collect(),
        _ => Vec::new(),
    }
}

/// Reads the fields that are tested, those that are inverted, and the states. Each is 1 here.
fn matches_only_invalid(options: &[u8]) -> bool {
    [146, 148, 150].map(|at| half_word(options, at)) == [Some(1), Some(0), Some(1)]
}

pub fn effect(target: &str, options: &[u8]) -> Effect {
    const CT_NOTRACK_FLAGS: u16 = 3;
    match target {
        // It keeps only the bit of a connection's mark that aws-node routes by.
        "CONNMARK" if word(options, 4) == Some(NODE_ROUTE_BIT) => Effect::None,
        "MARK" => word(options, 0).map_or(Effect::Other, Effect::SetMark),
        "NOTRACK" => Effect::Untrack,
        "CT" if half_word(options, 0).is_some_and(|flags| flags & CT_NOTRACK_FLAGS != 0) => {
            Effect::Untrack
        }
        _ => Effect::Other,
    }
}
