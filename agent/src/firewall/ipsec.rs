//! Whether the node has IPsec policies. Only the stack applies them, and no route shows them.

use std::fs;

use anyhow::{Context, Result};
use rtnetlink::{
    packet_core::{NLM_F_REQUEST, NlasIterator},
    sys::{Socket, protocols::NETLINK_XFRM},
};

const GET_POLICY_COUNTS: u16 = 0x25;
const COUNTS: u16 = 1;

/// Whether the kernel takes IPsec policies at all. Asking for them would load the module on a node
/// that does without it.
pub fn is_loaded() -> Result<bool> {
    let sockets = fs::read_to_string("/proc/net/netlink")?;
    let protocol = NETLINK_XFRM.to_string();
    Ok(sockets.lines().any(|line| line.split_whitespace().nth(1) == Some(&protocol)))
}

pub fn has_policies() -> Result<bool> {
    // The header is followed by four bytes of flags, in the request and in the reply.
    let request = [
        &20_u32.to_ne_bytes()[..],
        &GET_POLICY_COUNTS.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 12],
    ];
    let socket = Socket::new(NETLINK_XFRM)?;
    socket.send(&request.concat(), 0)?;
    let (reply, _) = socket.recv_from_full()?;
    let mut attributes = NlasIterator::new(reply.get(20..).unwrap_or_default()).flatten();
    let counts = attributes.find(|attribute| attribute.kind() == COUNTS);
    // They are those for incoming, outgoing and forwarded packets. The first concern only the node.
    let passing = counts.as_ref().and_then(|counts| counts.value().get(4..12));
    Ok(passing.context("cannot count the IPsec policies")? != [0; 8])
}
