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

use aya_ebpf::btf_maps::lpm_trie::Key;
use podlane_abi::{Addr6, Address, AnswerOutcome, Carrier, DnsClient};

use crate::{
    family::global,
    kernel::{self, Skb, Verdict},
    maps::{COUNTERS, DNS_CONFIG, DNS_HANDOFF, RESOLVERS},
    observe,
    shared::Lookup,
    workspace::Workspace,
};

/// How many messages of a stream are read at one packet. Any others wait for its next packet.
const MOST_MESSAGES: u32 = 256;
/// It is more than those messages and all the records that a stream has room for.
const MOST_STEPS: u32 = 1 << 16;

#[inline(always)]
pub fn run(skb: &mut Skb) -> Verdict {
    if let Some(work) = client::workspace()
        && begin(work)
        && !client::with_lock(work.packet.pod, |client| read_packet(skb, work, client))
    {
        count(work, AnswerOutcome::LOST);
    }
    Verdict(pipelines_verdict())
}

#[inline(never)]
fn pipelines_verdict() -> i32 {
    DNS_HANDOFF.lookup(0).map_or(Verdict::CONTINUE.0, |handoff| handoff.get().verdict)
}

global! {
    /// Sets the workspace up for the packet. Returns whether its server is a trusted resolver.
    fn begin(work: &mut Workspace) -> bool, else false, {
        let (Some(handoff), Some(config)) = (DNS_HANDOFF.lookup(0), DNS_CONFIG.read(0)) else { return false };
        (work.packet, work.config, work.now) = (handoff.get(), config, kernel::now());
        (work.messages_left, work.answer.records_left) = (0, 0);
        RESOLVERS.get(&Key::new(Addr6::BITS, work.packet.server)).is_some()
    }
}

/// One loop goes over both the messages and their records, because Linux 6.1 allows only eight frames, and
/// each loop within another takes two.
#[inline(always)]
fn read_packet(skb: &mut Skb, work: &mut Workspace, client: &mut DnsClient) {
    if work.packet.carrier == Carrier::DATAGRAM {
        work.message.load_datagram(skb, &work.packet);
        read_message(work, client);
    } else if streams::receive_part(skb, work, client) {
        work.messages_left = MOST_MESSAGES;
    } else {
        return;
    }
    kernel::repeat_while(MOST_STEPS, |_| take_step(work, client));
    if work.packet.carrier != Carrier::DATAGRAM {
        streams::finish_part(work, client);
    }
}

/// Opens an answer's next record, or else reads the stream's next message. Returns false if there is neither.
#[inline(always)]
fn take_step(work: &mut Workspace, client: &mut DnsClient) -> bool {
    if work.answer.records_left != 0 {
        answer::open_next_record(work, client);
        if work.answer.records_left == 0 {
            let is_lost = work.answer.has_lost_address;
            count(work, if is_lost { AnswerOutcome::LOST } else { AnswerOutcome::READ });
        }
        return true;
    }
    let has_message = work.messages_left != 0 && streams::take_message(work, client);
    if has_message {
        work.messages_left -= 1;
        read_message(work, client);
    }
    has_message
}

#[inline(always)]
fn read_message(work: &mut Workspace, client: &mut DnsClient) {
    if work.packet.is_answer == 0 {
        queries::note_query(work, client);
        return;
    }
    let outcome = answer::read_answer(work, client);
    if work.answer.records_left == 0 {
        count(work, AnswerOutcome(outcome));
    }
}

#[inline(never)]
fn count(work: &Workspace, outcome: AnswerOutcome) {
    if work.packet.is_answer != 0 {
        observe::count(&COUNTERS, outcome.counter());
    }
}
