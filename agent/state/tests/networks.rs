//! A model test of a node whose ENI slots three networks and the ordinary pods compete for. Pods come and go, calls
//! fail or lose their replies, and the agent is killed before, during and after its calls.

#![allow(clippy::unwrap_used, clippy::missing_panics_doc, reason = "it is a test")]

#[expect(dead_code, reason = "the pool's own tests use the rest")]
#[path = "../../ipam/tests/pool/ec2.rs"]
mod ec2;

use std::collections::BTreeMap;

use ipnet::IpNet;
use podlane_ipam::{Failure, Key, Load, Millis, NetworkName, Start};
use podlane_settings::Environment;
use podlane_state::{
    Configuration, Ec2Answer, Ec2Call, Inventory, NodeCache, Saved, Shortfall,
    pod::{Interface, Pods, Veth},
};

use self::ec2::Ec2;

const NETWORKS: [&str; 3] = ["a", "b", "c"];
const MINUTE: Millis = 60_000;

type Wish = (Key, Option<NetworkName>);

struct World {
    ec2: Ec2,
    configuration: Configuration,
    node: Inventory,
    now: Millis,
    rng: fastrand::Rng,
    waiting: Vec<Wish>,
    running: Vec<Wish>,
    /// One call in so many meets a fault or a kill.
    odds: Option<u32>,
}

impl World {
    fn new(settings: &str, seed: u64) -> Self {
        let mut ec2 = Ec2::launch("m5.large", "10.0.0.0/24");
        for (number, name) in (1..).zip(NETWORKS) {
            ec2.add_subnet(
                &format!("subnet-{name}"),
                &format!("10.0.{number}.0/24"),
                &[("for", name)],
            );
        }
        let network = |name| {
            let subnets = if name == "c" {
                "{tags: {for: c}}".to_owned()
            } else {
                format!("[subnet-{name}]")
            };
            format!(
                "{{name: {name}, namespaces: {{names: [{name}]}}, subnets: {subnets}, securityGroups: [sg-{name}]}}"
            )
        };
        let yaml = format!("{settings}\nnetworks: [{}]", NETWORKS.map(network).join(", "));
        let settings = podlane_settings::parse("test".as_ref(), &yaml, &Environment::default())
            .unwrap()
            .settings;
        let configuration =
            Configuration::new(settings, NodeCache::new(ec2.instance.clone())).unwrap();
        let node = start(&configuration, Saved::default(), 0, seed);
        let rng = fastrand::Rng::with_seed(seed);
        Self {
            ec2,
            configuration,
            node,
            now: 0,
            rng,
            waiting: Vec::new(),
            running: Vec::new(),
            odds: Some(8),
        }
    }

    /// The next agent finds the ledger, or only the pods' veths, or after a boot nothing.
    fn kill(&mut self) {
        let interfaces: Vec<Interface> =
            self.node.pods().interfaces().map(|(_, it)| it.clone()).collect();
        let (mut saved, loss) =
            (Saved { pods: Pods::default(), ..Saved::default() }, self.rng.u8(..8));
        if loss > 1 {
            let pools = self
                .node
                .sources()
                .pools()
                .map(|(id, pool)| (id, pool.ledger()))
                .collect::<Vec<_>>();
            let pools: Vec<_> =
                serde_json::from_str(&serde_json::to_string(&pools).unwrap()).unwrap();
            saved.pools = pools.into_iter().collect();
            for interface in &interfaces {
                saved.pods.insert(None, interface.clone());
            }
        }
        self.node = start(&self.configuration, saved, self.now, self.rng.u64(..));
        if loss == 0 {
            return self.running.clear();
        }
        for interface in interfaces {
            self.node.adopt(None, interface, self.now).unwrap();
        }
    }

    fn serve(&mut self) {
        self.node.set_ready(&self.ec2.attached().map(|eni| eni.id.clone()).collect::<Vec<_>>());
        self.tell_load();
        for (key, network) in std::mem::take(&mut self.waiting) {
            let outcome = match network {
                Some(name) => {
                    self.node.allocate_in_network(name, (&key, None, Veth::default()), self.now)
                }
                None => self.node.allocate(&key, None, Veth::default(), self.now),
            };
            match outcome {
                Ok(()) => self.running.push((key, network)),
                Err(Shortfall::Wait(_)) => self.waiting.push((key, network)),
                Err(Shortfall::Refuse(_)) => {}
            }
        }
        self.tell_load();
    }

    fn tell_load(&mut self) {
        let (mut ordinary, mut arriving) = (0, BTreeMap::<_, (u32, u32)>::new());
        for (_, network) in &self.waiting {
            *network.map_or(&mut ordinary, |name| &mut arriving.entry(name).or_default().0) += 1;
        }
        self.node.set_load(Load { waiting: ordinary, ..Load::default() }, Load::default());
        self.node.set_network_loads(&arriving, self.now);
    }

    /// Makes the calls that are due, or else waits for the next deadline.
    fn step(&mut self, until: Millis) {
        self.serve();
        let mut calls = self.node.plan(self.now);
        self.now = if calls.is_empty() {
            self.node.next_wake(self.now).clamp(self.now + 1, until)
        } else {
            self.now + 100
        };
        self.rng.shuffle(&mut calls);
        for call in calls {
            let mishap =
                self.odds.filter(|&odds| self.rng.u32(..odds) == 0).map(|_| self.rng.u8(..4));
            let answer = match call {
                _ if mishap == Some(0) => return self.kill(),
                Ec2Call::Prefix(call) => Ec2Answer::Prefix(
                    call,
                    Ok(vec![("2001:db8::ffff:0:0:0/80".parse().unwrap(), None)]),
                ),
                Ec2Call::Pool(id, action) if mishap == Some(1) => {
                    Ec2Answer::Pool(id, action, Err(Failure::Throttled))
                }
                Ec2Call::Pool(id, action) => {
                    let outcome = self.ec2.apply(&action, self.now);
                    let lost = Failure::Unreachable("timeout".into());
                    Ec2Answer::Pool(id, action, if mishap == Some(2) { Err(lost) } else { outcome })
                }
            };
            if mishap == Some(3) {
                return self.kill();
            }
            self.node.complete(answer, self.now);
        }
    }

    fn run(&mut self, duration: Millis) {
        let end = self.now + duration;
        while self.now < end {
            self.step(end);
            self.check_placement();
        }
    }

    fn check_placement(&self) {
        for (key, network) in &self.running {
            let own = self.node.pods().get(key).unwrap().1.addresses.own();
            for address in own.filter(|address| address.is_ipv4() || network.is_some()) {
                let eni = self.ec2.attached().find(|eni| {
                    let ranges = eni
                        .blocks
                        .iter()
                        .copied()
                        .map(IpNet::V4)
                        .chain(eni.ipv6_prefixes.iter().copied().map(IpNet::V6));
                    ranges.into_iter().any(|range| range.contains(&address))
                });
                let eni = eni.unwrap_or_else(|| {
                    panic!("no attached ENI has {address}, of {key} in {network:?}")
                });
                let (subnet, group) = network.map_or(("main".into(), "nodes".into()), |name| {
                    (name.to_string(), name.to_string())
                });
                let found =
                    (eni.network(), eni.subnet_id.to_string(), eni.security_groups[0].to_string());
                assert_eq!(
                    found,
                    (*network, format!("subnet-{subnet}"), format!("sg-{group}")),
                    "{key}"
                );
            }
        }
    }

    fn delete(&mut self, count: usize) {
        for _ in 0..count.min(self.running.len()) {
            let (key, _) = self.running.swap_remove(self.rng.usize(..self.running.len()));
            self.node.release(&key, self.now).unwrap();
        }
    }
}

fn start(configuration: &Configuration, saved: Saved, now: Millis, seed: u64) -> Inventory {
    let (cache, policy) = (configuration.cache(), configuration.selection().policy.clone());
    let start = Start { now, unix_seconds: 1_800_000_000 + now / 1000, seed };
    Inventory::new(saved, cache.addressing, (cache.instance.clone(), policy), start)
}

#[test]
fn no_kill_puts_a_pod_on_the_wrong_network_or_leaks_an_eni() {
    let modes = ["", "pool: {prefixDelegation: true}", "ipFamily: dual", "ipFamily: ipv6"];
    for (seed, settings) in (0..120).zip(modes.into_iter().cycle()) {
        println!("seed {seed}, with {settings:?}");
        let mut world = World::new(settings, seed);
        for round in 0..25 {
            let network = NETWORKS.get(world.rng.usize(..4)).map(|name| name.parse().unwrap());
            let wishes = (0..world.rng.u8(..6))
                .map(|number| (Key::new(format!("pod-{round}-{number}"), "eth0"), network));
            world.waiting = wishes.collect();
            let (duration, leaving) = (world.rng.u64(200..MINUTE), world.rng.usize(..6));
            world.run(duration);
            world.delete(leaving);
        }
        world.odds = None;
        world.waiting.clear();
        world.delete(usize::MAX);
        world.run(120 * MINUTE);
        let left = world
            .ec2
            .enis
            .values()
            .filter(|eni| eni.network().is_some() || eni.attachment.is_none());
        assert_eq!(
            left.map(|eni| (&eni.id, eni.network(), &eni.attachment)).collect::<Vec<_>>(),
            []
        );

        for name in &NETWORKS[1..] {
            world.waiting.push((Key::new(*name, "eth0"), name.parse().ok()));
        }
        world.run(MINUTE);
        assert_eq!(world.running.len(), 2, "each free slot goes to a network that asks");
    }
}

#[test]
fn a_reserved_slot_is_held_without_pods_and_goes_to_no_other_network() {
    let mut world = World::new("pool: {reservedNetworks: [a]}", 1);
    world.odds = None;
    world.run(60 * MINUTE);
    for name in ["b", "c", "a"] {
        world.waiting.push((Key::new(name, "eth0"), name.parse().ok()));
        world.run(MINUTE);
    }
    assert_eq!(
        world.running.iter().map(|(key, _)| key.container_id.as_str()).collect::<Vec<_>>(),
        ["b", "a"]
    );
}

#[test]
fn max_pods_counts_all_networks_together() {
    let mut world = World::new("maxPods: 5", 1);
    world.odds = None;
    for (number, network) in ["a", "b", "", "a", "b", "", "a", "b"].into_iter().enumerate() {
        world.waiting.push((Key::new(format!("pod-{number}"), "eth0"), network.parse().ok()));
        world.run(MINUTE);
    }
    assert_eq!((world.running.len(), world.node.room(world.now).pods), (5, 0));
}
