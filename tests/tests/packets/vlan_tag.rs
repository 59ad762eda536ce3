//! A branch's frame as it leaves by the trunk.

use podlane_abi::{CalledProgram, DropReason, Holder, REDIRECTED, TRUNK_ENI};
use podlane_tests::packet::*;

use crate::node::{Fate::*, *};

#[test]
fn a_frame_that_cannot_get_its_tag_is_dropped_and_counted() {
    let mut node = Node::new();
    node.give(A, Holder::POD, TRUNK_ENI + 1);
    let frame = udp((A, 2000), (REMOTE, 80)).frame();
    let send = |node: &mut Node| {
        node.run(TO_ENI, &frame, Skb { control_word: REDIRECTED, ..Skb::default() }).fate
    };
    assert_eq!(node.without(CalledProgram::VLAN_TAG, send), Dropped(DropReason::NOT_CONFIGURED));
    assert_eq!(send(&mut node), Passed);
}
