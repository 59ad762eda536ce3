//! Each client's share of the flow table. No agent runs here, so the programs alone free entries.

use aya::maps::{Array, HashMap};
use podlane_abi::{Admissions, Batch, BatchKey, DropReason, TableEvent};

use crate::Addr;
use crate::lifetimes::establish;
use crate::node::{Fate::*, *};
use podlane_tests::packet::*;

const CONNECTIONS: u32 = ENTRIES / 2;

/// Opens a TCP connection that pod A takes part in. Returns false if it is refused.
fn shake_hands(node: &mut Node, first: &Packet) -> bool {
    let (there, back) = if first.src.0 == A { (FROM_A, FROM_ENI) } else { (FROM_ENI, FROM_A) };
    let outcome = node.send(there, first);
    if outcome.fate == Dropped(DropReason::TABLE_FULL) {
        return false;
    }
    let [seen, _] = ends(&outcome.frame);
    node.send(back, &first.from(seen).reply());
    node.send(there, &first.reply().reply());
    true
}

#[track_caller]
fn assert_that_b_has_room(node: &mut Node) {
    for port in 0..4 {
        node.masquerades(FROM_B, &syn((B, port), (INTERNET, 443)));
    }
}

#[test]
fn a_pods_unanswered_flows_give_way_and_nobody_elses_do() {
    let mut node = Node::new();
    let (_, server) = establish(&mut node);
    let question = node.masquerades(FROM_B, &udp((B, 1), (INTERNET, 53)));
    let evicted = node.counter("COUNTERS", TableEvent::EVICTED.counter());
    for port in 1..=1000 {
        node.masquerades(FROM_A, &udp((A, 1), (INTERNET, port)));
    }
    let evicted = node.counter("COUNTERS", TableEvent::EVICTED.counter()) - evicted;
    assert!(evicted >= u64::from(1000 - CONNECTIONS), "{evicted} gave way");
    assert_that_b_has_room(&mut node);
    assert_eq!(node.send(FROM_ENI, &server).fate, Into(A));
    assert_eq!(node.send(FROM_ENI, &question.reply()).fate, Into(B));
}

#[test]
fn a_pod_alone_gets_most_of_the_table_but_never_all() {
    let mut node = Node::new();
    let opened = (1..).take_while(|&port| shake_hands(&mut node, &syn((A, port), (INTERNET, 443))));
    let opened = u32::try_from(opened.count()).unwrap();
    assert!((CONNECTIONS * 9 / 10..CONNECTIONS).contains(&opened), "{opened}");
    assert_that_b_has_room(&mut node);
}

#[test]
fn outside_senders_leave_room_for_pods_however_many_addresses_they_use() {
    let mut node = Node::new();
    let sender = |number: u32| (after(ip(198, 18, 0, 0), number), 1);
    for is_completed in [false, true] {
        node.reset();
        for number in 0..600 {
            let first = syn(sender(number), (A, 80));
            if is_completed {
                shake_hands(&mut node, &first);
            } else {
                node.send(FROM_ENI, &first);
            }
        }
        assert_that_b_has_room(&mut node);
    }
}

#[test]
fn new_connections_free_those_that_have_expired() {
    let mut node = Node::new();
    for round in 0..5 {
        for port in 0..150 {
            assert!(shake_hands(&mut node, &syn((A, 1000 * round + port), (INTERNET, 443))));
        }
        assert_eq!(node.flows().len(), 300);
        node.idle(u32::MAX);
    }
}

fn change_queues(node: &mut Node, change: impl FnOnce(&mut Admissions<Addr>)) {
    let mut map: Array<_, Admissions<Addr>> = node.map("ADMISSIONS");
    let mut all = map.get(&0, 0).unwrap();
    change(&mut all);
    map.set(0, all, 0).unwrap();
}

#[test]
fn a_queue_that_another_cpu_holds_is_passed_by_and_one_that_no_cpu_uses_is_emptied() {
    let mut node = Node::new();
    let own = rustix::thread::sched_getcpu() % QUEUES as usize;
    for (is_taken, first_port) in [(1, 1000), (0, 2000), (0, 3000)] {
        change_queues(&mut node, |all| all.queues[own].is_taken = is_taken);
        for port in first_port..first_port + 200 {
            assert!(shake_hands(&mut node, &syn((A, port), (INTERNET, 443))), "{port}");
        }
        change_queues(&mut node, |all| {
            assert_eq!(all.queues[own].tail == 0, is_taken != 0);
            assert!((200..220).contains(&all.usage.total), "{:?}", all.usage);
        });
        node.idle(u32::MAX);
    }
    let batches = node.map::<HashMap<_, BatchKey, Batch<Addr>>>("ADMITTED_BATCHES").keys().count();
    assert!(batches <= 5, "{batches} batches hold about 200 connections");
}

#[test]
fn a_remote_pod_over_its_share_does_not_fill_the_table_by_way_of_its_servers_replies() {
    let mut node = Node::new();
    for port in 2000..2600 {
        let first = syn((REMOTE, port), (A, 80));
        if node.send(FROM_ENI, &first).fate == Passed {
            node.send(TO_A, &first);
        }
        if node.send(FROM_A, &first.reply()).fate == Passed {
            node.send(TO_ENI, &first.reply());
        }
        node.send(FROM_ENI, &first.reply().reply());
    }
    node.host_port((ANY, 8080), (B, 80));
    for port in 2000..2004 {
        let other = syn((ip(10, 0, 9, 77), port), (NODE, 8080));
        assert_eq!(node.send(FROM_ENI, &other).fate, Into(B));
    }
}
