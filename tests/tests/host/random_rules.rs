//! Composes firewalls from the hooks, matches and targets that real ones use.

use fastrand::Rng;
use podlane_tests::Family;

/// Something in iptables' words, and in those of nftables. `IP` stands for `ip` or `ip6`.
type Phrase = (&'static str, &'static str);

/// A table and a chain, with the matches and targets that only they allow.
struct Place {
    iptables: (&'static str, &'static str),
    nftables: &'static str,
    /// These keep a rule away from the node's own traffic, such as neighbour discovery and EC2's API.
    parties: &'static [Phrase],
    matches: &'static [Phrase],
    targets: &'static [Phrase],
}

const DROP: Phrase = ("DROP", "drop");
const ACCEPT: Phrase = ("ACCEPT", "accept");
/// This is a VPN's mark, without the bit for which portmap's rules would masquerade a packet.
const MARK: Phrase = ("MARK --set-mark 0x19d20", "meta mark set 0x19d20");
const FROM_PODS: Phrase = ("-i eni+", "iifname \\\"eni*\\\"");
const FROM_ENI: Phrase = ("-i $ENI", "iifname $ENI");
const TO_ENI: Phrase = ("-o $ENI", "oifname $ENI");
const TO_SECOND_ENI: Phrase = ("-o $SECOND_ENI", "oifname $SECOND_ENI");
const NEW: Phrase = ("-m conntrack --ctstate NEW", "ct state new");

const PARTIES: [Phrase; 4] = [
    ("-s $CLIENT", "IP saddr $CLIENT"),
    ("-s $SERVER", "IP saddr $SERVER"),
    ("-s $PEER", "IP saddr $PEER"),
    ("-s $SECOND", "IP saddr $SECOND"),
];

/// The last two exempt a connection from NAT. That works only in the iptables that has aws-node's rules.
const PLACES: [Place; 9] = [
    Place {
        iptables: ("raw", "PREROUTING"),
        nftables: "filter hook prerouting priority -300",
        parties: &PARTIES,
        matches: &[FROM_PODS, FROM_ENI, ("-p tcp --dport 8080", "tcp dport 8080")],
        targets: &[DROP],
    },
    Place {
        iptables: ("mangle", "PREROUTING"),
        nftables: "filter hook prerouting priority -151",
        parties: &PARTIES,
        matches: &[FROM_PODS, FROM_ENI, NEW, ("-p udp --dport 8081", "udp dport 8081")],
        targets: &[DROP, MARK, ACCEPT],
    },
    Place {
        iptables: ("filter", "FORWARD"),
        nftables: "filter hook forward priority 0",
        parties: &PARTIES,
        matches: &[FROM_PODS, TO_ENI, TO_SECOND_ENI, NEW],
        targets: &[DROP, ("REJECT", "reject"), ACCEPT],
    },
    Place {
        iptables: ("filter", "FORWARD"),
        nftables: "filter hook forward priority 0",
        parties: &PARTIES,
        matches: &[
            NEW,
            ("-m conntrack --ctstate DNAT", "ct status dnat"),
            ("-m conntrack ! --ctstate ESTABLISHED", "ct state != established"),
            ("-m mark --mark 0x19d00/0xfff00", "meta mark and 0xfff00 == 0x19d00"),
        ],
        targets: &[DROP],
    },
    Place {
        iptables: ("mangle", "POSTROUTING"),
        nftables: "filter hook postrouting priority -150",
        parties: &PARTIES,
        matches: &[TO_ENI, TO_SECOND_ENI, NEW],
        targets: &[DROP, MARK, ACCEPT],
    },
    Place {
        iptables: ("nat", "PREROUTING"),
        nftables: "nat hook prerouting priority -101",
        parties: &PARTIES,
        matches: &[("-i eni+ -d $PEER", "iifname \\\"eni*\\\" IP daddr $PEER")],
        targets: &[
            ("DNAT --to $NEIGHBOUR", "dnat to $NEIGHBOUR"),
            ("DNAT --to $NODE", "dnat to $NODE"),
        ],
    },
    Place {
        iptables: ("nat", "POSTROUTING"),
        nftables: "nat hook postrouting priority 99",
        parties: &PARTIES,
        matches: &[TO_ENI, TO_SECOND_ENI, ("-d $SERVER", "IP daddr $SERVER")],
        targets: &[("MASQUERADE", "masquerade")],
    },
    Place {
        iptables: ("nat", "PREROUTING"),
        nftables: "nat hook prerouting priority -101",
        parties: &[PARTIES[2]],
        matches: &[FROM_ENI, ("-p tcp --dport 8080", "tcp dport 8080")],
        targets: &[ACCEPT],
    },
    // aws-node sends an exempt packet of a further ENI's pod by the primary ENI, where the VPC drops it.
    Place {
        iptables: ("nat", "POSTROUTING"),
        nftables: "nat hook postrouting priority 99",
        parties: &[PARTIES[0]],
        matches: &[TO_ENI, ("-p udp -d $PEER", "meta l4proto udp IP daddr $PEER")],
        targets: &[ACCEPT],
    },
];

/// Shell scripts for a [`crate::site::Site`].
pub struct Firewall {
    pub apply: String,
    pub undo: String,
}

impl Firewall {
    pub fn random(family: Family, rng: &mut Rng) -> Self {
        let iptables = family.pick("iptables", "ip6tables");
        let flavour = rng.choice([Some("nft"), Some("legacy"), None]).unwrap();
        let (mut apply, mut undo) = (Vec::new(), Vec::new());
        // The rules may all be harmless, and this one makes sure that the agent has to notice them.
        let sentinel = (&PLACES[2], ("-s $CLIENT -p sctp", "meta l4proto sctp"), ("", ""), DROP);
        let count = rng.usize(2..=5);
        let rules = (0..count).map(|_| {
            let place =
                &PLACES[rng.usize(..PLACES.len() - if flavour == Some("legacy") { 2 } else { 0 })];
            let mut pick = |phrases: &[Phrase]| phrases[rng.usize(..phrases.len())];
            (place, pick(place.parties), pick(place.matches), pick(place.targets))
        });
        let rules: Vec<_> = rules.chain([sentinel]).collect();
        for (number, (place, party, condition, target)) in rules.into_iter().enumerate() {
            if let Some(flavour) = flavour {
                let ((table, chain), parts) = (place.iptables, [party.0, condition.0].join(" "));
                let command = |verb| {
                    format!(
                        "{iptables}-{flavour} -w -t {table} {verb} {chain} {parts} -j {}",
                        target.0
                    )
                };
                // Before aws-node's own rules there, this one would break aws-node's way back from a port.
                let goes_last = (table, chain, target) == ("mangle", "PREROUTING", ACCEPT);
                apply.push(command(if goes_last { "-A" } else { "-I" }));
                undo.push(command("-D"));
            } else {
                let ip = family.pick("ip", "ip6");
                let rule =
                    [party.1, condition.1, target.1].join(" ").replace("IP ", &format!("{ip} "));
                let chain = format!("chain c {{ type {}; {rule}; }};", place.nftables);
                apply.push(format!("nft \"table {ip} owner{number} {{ {chain} }}\""));
                undo.push(format!("nft delete table {ip} owner{number}"));
            }
        }
        Self { apply: apply.join("\n"), undo: undo.join("\n") }
    }
}
