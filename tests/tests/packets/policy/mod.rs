//! Network policy: the real compiler fills the maps, and the real programs judge the packets.

mod answers;
mod audit;
mod dns;
mod hairpin;
mod limits;
mod names;
mod parser;
mod paths;
pub mod random;
mod remote_ends;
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
        node.clear("DENIALS");
        node.clear("DENIAL_COUNTS");
        // Epochs never repeat, so no earlier test has used the generations from here on.
        let generation = node.configure(|_| ()) * 2;
        let mut guarded = Self { node, compiler: Compiler::new(generation), is_audit: false };
        guarded.set_up_dns();
        guarded.follow(world);
        guarded
    }

    /// Returns how many edits that took.
    pub fn follow(&mut self, world: &World) -> usize {
        self.follow_in_steps(world, |_| ())
    }

    /// Puts a new compiler in the old one's place, as a restart of the agent does.
    fn restart(&mut self) {
        self.compiler = Compiler::new(self.node.configure(|_| ()) * 2);
    }

    /// Calls `look` after each edit.
    fn follow_in_steps(&mut self, world: &World, mut look: impl FnMut(&mut Self)) -> usize {
        self.compiler.facts.name_key = dns::KEY;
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
            look(self);
        }
        let switch = PolicySwitch { generation: update.generation, is_audit: self.is_audit.into() };
        self.node.store("POLICY", 0, switch);
        self.node.configure(|_| ());
        update.edits.len()
    }

    /// Whether a packet gets past the first program that it meets.
    #[track_caller]
    pub fn lets_in(&mut self, packet: &Packet) -> bool {
        is_passing(self.node.send(entrance(packet.src.0), packet).fate, packet)
    }

    /// As [`Self::lets_in`], but a pod's packet for the wire must also get out of the stack if it is
    /// sent there.
    #[track_caller]
    fn lets_pass(&mut self, packet: &Packet) -> bool {
        let at = entrance(packet.src.0);
        let leaves = at != FROM_ENI && ![A, B, NODE].contains(&packet.dst.0);
        match self.node.send(at, packet).fate {
            Passed if leaves => self.lets_out(TO_ENI, packet, at.1),
            fate => is_passing(fate, packet),
        }
    }

    /// Whether a packet gets out of the stack, which received it by the link `came_by`.
    fn lets_out(&mut self, at: At, packet: &Packet, came_by: u32) -> bool {
        self.node.run(at, &packet.frame(), Skb { came_by, ..Skb::default() }).fate != DENIED
    }

    /// Whether a packet gets through the stack, which makes `translated` of it as kube-proxy's rules
    /// would. Test-run keeps no `tc_index`, so the programs go by their CPU's newest note.
    fn lets_through(&mut self, packet: &Packet, translated: &Packet) -> bool {
        self.lets_in(packet)
            && self.lets_out(exit(translated.dst.0), translated, entrance(packet.src.0).1)
    }
}

#[track_caller]
fn is_passing(fate: Fate, packet: &Packet) -> bool {
    match fate {
        Into(_) | Out | Passed => true,
        DENIED | Dropped(DropReason::NO_FLOW) => false,
        other => panic!("{other:?} for {packet:?}"),
    }
}

fn entrance(source: IpAddr) -> At {
    match source {
        A => FROM_A,
        B => FROM_B,
        _ => FROM_ENI,
    }
}

fn exit(destination: IpAddr) -> At {
    match destination {
        A => TO_A,
        B => At(TO_A.0, FROM_B.1),
        _ => TO_ENI,
    }
}
