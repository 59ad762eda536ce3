//! Random blocks of addresses that nest, overlap and share ports, against a naive reading.

use fastrand::Rng;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::node::{Node, address, egress, pod};

struct Rule {
    /// Each range with its exceptions.
    blocks: Vec<(IpNet, Vec<IpNet>)>,
    port: u16,
    /// Whether it is for both pods, or only for the first.
    is_shared: bool,
}

/// A range within the first 32 addresses of 11.0.0.0, where the remote pods are too.
fn range(random: &mut Rng, shortest: u8) -> IpNet {
    IpNet::new(address(11, random.u32(..32)), random.u8(shortest..=32)).unwrap().trunc()
}

impl Rule {
    fn random(random: &mut Rng) -> Self {
        let (count, port, is_shared) = (random.usize(1..4), random.u16(1..3), random.bool());
        let block =
            |_| (range(random, 27), (0..random.u8(..4)).map(|_| range(random, 29)).collect());
        Self { blocks: (0..count).map(block).collect(), port, is_shared }
    }

    fn policy(&self) -> Value {
        let block =
            |(range, except): &(_, _)| json!({"ipBlock": {"cidr": range, "except": except}});
        let rule = json!({"to": self.blocks.iter().map(block).collect::<Value>(), "ports": [{"port": self.port}]});
        egress(&if self.is_shared { json!({}) } else { json!({"is": "first"}) }, [rule])
    }

    fn holds(&self, server: std::net::IpAddr) -> bool {
        self.blocks.iter().any(|(range, except)| {
            range.contains(&server) && !except.iter().any(|hole| hole.contains(&server))
        })
    }
}

#[test]
fn blocks_allow_exactly_their_addresses_while_pods_come_to_have_some() {
    for seed in 0..100 {
        let (mut random, mut node) = (Rng::with_seed(seed), Node::new());
        let rules: Vec<_> = (0..5).map(|_| Rule::random(&mut random)).collect();
        for (number, rule) in rules.iter().enumerate() {
            node.policy(&format!("a/{number}"), &rule.policy());
        }
        let by_selector = json!({"to": [{"podSelector": {}}], "ports": [{"port": 3}]});
        node.policy("a/pods", &egress(&json!({}), [by_selector]));
        let clients = ["first", "second"].map(|name| node.local(pod("a", &json!({"is": name}))));
        node.update();
        for number in 1..=32 {
            let is_selected = random.bool();
            let server = node.remote(pod(if is_selected { "a" } else { "b" }, &json!({})));
            for (client, port) in clients.into_iter().flat_map(|it| [(it, 1), (it, 2), (it, 3)]) {
                let mut own = rules.iter().filter(|rule| rule.is_shared || client == clients[0]);
                let is_allowed = (port == 3 && is_selected)
                    || own.any(|rule| rule.port == port && rule.holds(server));
                assert_eq!(
                    node.lets_out(client, server, port),
                    is_allowed,
                    "seed {seed}, pod {number}"
                );
            }
        }
    }
}
