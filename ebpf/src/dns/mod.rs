//! The program that reads pods' DNS messages, and opens the addresses in the answers.
//!
//! The pipeline ends with a tail call to it, so it has the verifier's budgets to itself, and runs before
//! the packet goes on. It only reads the packet, and returns the verdict that the pipeline has reached.

mod answer;
mod client;
pub mod handoff;
mod lookups;
mod message;
mod name;
mod queries;
mod streams;
mod workspace;

use aya_ebpf::btf_maps::lpm_trie::Key;
use podlane_abi::{Addr6, Address, AnswerOutcome, Carrier, DnsClient};

pub use self::workspace::Workspace;
use crate::{
    kernel::{self, Skb, Verdict},
    maps::{COUNTERS, DNS_CONFIG, DNS_HANDOFF, RESOLVERS},
    observe,
    shared::Lookup,
};

/// How many messages of a stream are read at one packet. Any others wait for its next packet.
const MOST_MESSAGES: u32 = 256;

#[inline(always)]
pub fn run(skb: &mut Skb) -> Verdict {
    let Some(handoff) = DNS_HANDOFF.lookup(0) else { return Verdict::CONTINUE };
    let verdict = Verdict(handoff.get().verdict);
    let (Some(work), Some(config)) = (workspace::own(), DNS_CONFIG.read(0)) else { return verdict };
    (work.packet, work.config, work.now) = (handoff.get(), config, kernel::now());
    if RESOLVERS.get(&Key::new(Addr6::BITS, work.packet.server)).is_none() {
        return verdict;
    }
    if !client::with_lock(work.packet.pod, |client| read_packet(skb, work, client)) {
        count(work, AnswerOutcome::LOST);
    }
    verdict
}

#[inline(always)]
fn read_packet(skb: &mut Skb, work: &mut Workspace, client: &mut DnsClient) {
    if work.packet.carrier == Carrier::DATAGRAM {
        work.message.load_datagram(skb, &work.packet);
        read_message(work, client);
    } else if streams::receive_part(skb, work, client) {
        kernel::repeat_while(MOST_MESSAGES, |_| {
            let has_message = streams::take_message(work, client);
            if has_message {
                read_message(work, client);
            }
            has_message
        });
        streams::finish_part(work, client);
    }
}

#[inline(always)]
fn read_message(work: &mut Workspace, client: &mut DnsClient) {
    if work.packet.is_answer == 0 {
        queries::note_query(work, client);
    } else {
        let outcome = answer::read_answer(work, client);
        count(work, AnswerOutcome(outcome));
    }
}

#[inline(never)]
fn count(work: &Workspace, outcome: AnswerOutcome) {
    if work.packet.is_answer != 0 {
        observe::count(&COUNTERS, outcome.counter());
    }
}
