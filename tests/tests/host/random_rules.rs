//! Composes firewalls from the hooks, matches and targets that real ones use.

use fastrand::Rng;
use podlane_tests::Family;

/// Something in iptables' words, and in those of nftables. `IP` stands for `ip` or `ip6`.
type Phrase = (&'static str, &'static str);

/// A table and a chain, with the matches and targets that only they allow.
struct Place {
    iptables: (&'static str, &'static str),
    nftables: &'static str,
    matches: &'static [Phrase],
    targets: &'static [Phrase],
}

const DROP: Phrase = ("DROP", "drop");
/// This is a VPN's mark, without the bit for which portmap's rules would masquerade a packet.
const MARK: Phrase = ("MARK --set-mark 0x19d20", "meta mark set 0x19d20");
const FROM_PODS: Phrase = ("-i eni+", "iifname \\\"eni*\\\"");
const FROM_ENI: Phrase = ("-i $ENI", "iifname $ENI");
const TO_ENI: Phrase = ("-o $ENI", "oifname $ENI");
const TO_SECOND_ENI: Phrase = ("-o $SECOND_ENI", "oifname $SECOND_ENI");
const NEW: Phrase = ("-m conntrack --ctstate NEW", "ct state new");

const PLACES: [Place; 7] = [
    Place {
        iptables: ("raw", "PREROUTING"),
        nftables: "filter hook prerouting priority -300",
        matches: &[FROM_PODS, FROM_ENI, ("-p tcp --dport 8080", "tcp dport 8080")],
        targets: &[DROP],
    },
    Place {
        iptables: ("mangle", "PREROUTING"),
        nftables: "filter hook prerouting priority -151",
        matches: &[FROM_PODS, FROM_ENI, NEW, ("-p udp --dport 8081", "udp dport 8081")],
        targets: &[DROP, MARK],
    },
    Place {
        iptables: ("filter", "FORWARD"),
        nftables: "filter hook forward priority 0",
        matches: &[FROM_PODS, TO_ENI, TO_SECOND_ENI, NEW],
        targets: &[DROP, ("REJECT", "reject"), ("ACCEPT", "accept")],
    },
    Place {
        iptables: ("filter", "FORWARD"),
        nftables: "filter hook forward priority 0",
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
        matches: &[TO_ENI, TO_SECOND_ENI, NEW],
        targets: &[DROP, MARK],
    },
    Place {
        iptables: ("nat", "PREROUTING"),
        nftables: "nat hook prerouting priority -101",
        matches: &[("-i eni+ -d $PEER", "iifname \\\"eni*\\\" IP daddr $PEER")],
        targets: &[
            ("DNAT --to $NEIGHBOUR", "dnat to $NEIGHBOUR"),
            ("DNAT --to $NODE", "dnat to $NODE"),
        ],
    },
    Place {
        iptables: ("nat", "POSTROUTING"),
        nftables: "nat hook postrouting priority 99",
        matches: &[TO_ENI, TO_SECOND_ENI, ("-d $SERVER", "IP daddr $SERVER")],
        targets: &[("MASQUERADE", "masquerade")],
    },
];

/// These keep a rule away from the node's own traffic, such as neighbour discovery and EC2's API.
const PARTIES: [Phrase; 4] = [
    ("-s $CLIENT", "IP saddr $CLIENT"),
    ("-s $SECOND", "IP saddr $SECOND"),
    ("-s $PEER", "IP saddr $PEER"),
    ("-s $SERVER", "IP saddr $SERVER"),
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
            let place = &PLACES[rng.usize(..PLACES.len())];
            let mut pick = |phrases: &[Phrase]| phrases[rng.usize(..phrases.len())];
            (place, pick(&PARTIES), pick(place.matches), pick(place.targets))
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
                apply.push(command("-I"));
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
