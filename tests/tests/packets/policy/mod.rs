//! Network policy: the real compiler fills the maps, and the real programs judge the packets.

mod analyzer;
mod limits;
mod paths;
mod random;
mod specification;
mod world;

use std::net::Ipv4Addr;

use aya::Pod;
use aya::maps::{HashMap, LpmTrie, lpm_trie::Key};
use podlane_abi::{Denial, DenialCause, DropReason, FlowKey, PolicySwitch, Subject, SubjectKey};
use podlane_policy::{Compiler, Edit};
use podlane_tests::packet::*;

use self::world::World;
use crate::node::{Fate::*, *};

const DENIED: Fate = Dropped(DropReason::POLICY_DENIED);

/// A node whose maps follow a [`World`].
struct Guarded {
    node: Node,
    compiler: Compiler,
    is_audit: bool,
}

impl Guarded {
    fn new(world: &World) -> Self {
        let mut node = Node::new();
        node.clear::<SubjectKey, Subject>("SUBJECTS");
        node.clear::<FlowKey, u32>("EXCHANGES");
        node.clear::<FlowKey, Denial>("DENIALS");
        node.clear::<DenialCause, u64>("DENIAL_COUNTS");
        // Epochs never repeat, so no earlier test has used the generations from here on.
        let generation = node.configure(|_| ()) * 2;
        let mut guarded = Self { node, compiler: Compiler::new(generation), is_audit: false };
        guarded.follow(world);
        guarded
    }

    /// Returns how many edits that took.
    fn follow(&mut self, world: &World) -> usize {
        world.tell(&mut self.compiler.facts);
        self.compiler.collect();
        let update = self.compiler.update();
        for &edit in &update.edits {
            match edit {
                Edit::Rule(key, ruling) => self.edit_trie("POLICY_RULES", key, ruling),
                Edit::Peer(key, class) => self.edit_trie("PEERS", key, class),
                Edit::Subject(key, Some(subject)) => self.node.insert("SUBJECTS", key, subject),
                Edit::Subject(key, None) => {
                    self.node.map::<HashMap<_, _, Subject>>("SUBJECTS").remove(&key).unwrap();
                }
            }
        }
        let switch = PolicySwitch { generation: update.generation, is_audit: self.is_audit.into() };
        self.node.store("POLICY", 0, switch);
        self.node.configure(|_| ());
        update.edits.len()
    }

    fn edit_trie<K: Pod, V: Pod>(&mut self, name: &str, (key, bits): (K, u32), value: Option<V>) {
        match value {
            Some(value) => self.node.trie(name, bits, key, value),
            None => self.node.map::<LpmTrie<_, K, V>>(name).remove(&Key::new(bits, key)).unwrap(),
        }
    }

    /// Whether a packet gets past the first program that it meets.
    #[track_caller]
    fn lets_in(&mut self, packet: &Packet) -> bool {
        match self.node.send(entrance(packet.src.0), packet).fate {
            Into(_) | Out | Passed => true,
            DENIED | Dropped(DropReason::NO_FLOW) => false,
            other => panic!("{other:?} for {packet:?}"),
        }
    }

    /// Whether a packet gets out of the stack, which received it by the link `came_by`.
    fn lets_out(&mut self, at: At, packet: &Packet, came_by: u32) -> bool {
        self.node.run(at, &packet.frame(), Skb { came_by, ..Skb::default() }).fate != DENIED
    }
}

fn entrance(source: Ipv4Addr) -> At {
    match source {
        A => FROM_A,
        B => FROM_B,
        _ => FROM_ENI,
    }
}
