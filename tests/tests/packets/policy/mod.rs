//! Network policy: the real compiler fills the maps, and the real programs judge the packets.

mod limits;
mod paths;
pub mod random;
pub mod specification;
pub mod world;

use std::net::IpAddr;

use aya::maps::HashMap;
use podlane_abi::{DropReason, PolicySwitch, wide::Subject};
use podlane_policy::{Compiler, Edit};
use podlane_tests::packet::*;

use self::world::World;
use crate::node::{Fate::*, *};

const DENIED: Fate = Dropped(DropReason::POLICY_DENIED);

/// A node whose maps follow a [`World`].
pub struct Guarded {
    pub node: Node,
    compiler: Compiler,
    is_audit: bool,
}

impl Guarded {
    pub fn new(world: &World) -> Self {
        let mut node = Node::new();
        node.clear("SUBJECTS");
        node.clear("EXCHANGES");
        node.clear("DENIALS");
        node.clear("DENIAL_COUNTS");
        // Epochs never repeat, so no earlier test has used the generations from here on.
        let generation = node.configure(|_| ()) * 2;
        let mut guarded = Self { node, compiler: Compiler::new(generation), is_audit: false };
        guarded.follow(world);
        guarded
    }

    /// Returns how many edits that took.
    pub fn follow(&mut self, world: &World) -> usize {
        world.tell(&mut self.compiler.facts);
        self.compiler.collect();
        let update = self.compiler.update();
        for &edit in &update.edits {
            match edit {
                Edit::Rule(key, ruling) => self.node.edit_trie("POLICY_RULES", key, ruling),
                Edit::Peer(key, class) => self.node.edit_trie("PEERS", key, class),
                Edit::Subject(key, Some(subject)) => self.node.insert("SUBJECTS", key, subject),
                Edit::Subject((_, key), None) => {
                    self.node
                        .map::<HashMap<_, _, Stored<Subject>>>("SUBJECTS")
                        .remove(&key)
                        .unwrap();
                }
            }
        }
        let switch = PolicySwitch { generation: update.generation, is_audit: self.is_audit.into() };
        self.node.store("POLICY", 0, switch);
        self.node.configure(|_| ());
        update.edits.len()
    }

    /// Whether a packet gets past the first program that it meets.
    #[track_caller]
    pub fn lets_in(&mut self, packet: &Packet) -> bool {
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

fn entrance(source: IpAddr) -> At {
    match source {
        A => FROM_A,
        B => FROM_B,
        _ => FROM_ENI,
    }
}
